//! The state that all handles of one open card share.

use std::sync::atomic::AtomicU16;
use std::sync::{Arc, OnceLock};

use super::{Capture, Inventory};
use crate::hca::{Counted, HandleKind, Hca};

/// An open card, as every handle refers to it. The card closes when the last handle has gone.
pub(crate) struct Context {
    /// `None` in the context of the service loop's own handles, which must not keep that loop
    /// running.
    pub services: Option<Services>,
    pub hca: Arc<Hca>,
    /// The queues that were made from this context.
    pub(super) inventory: Arc<Inventory>,
    /// The P_Key that the application has chosen for each port with `Port::set_partition`, or 0.
    pub(super) chosen_pkeys: [AtomicU16; 2],
    /// Set only in the context of the service loop's own handles, and only for `OpenOptions::pcap`.
    pub capture: OnceLock<Capture>,
}

/// What the layers above this one keep for an open card.
pub(crate) struct Services {
    /// The fabric layer's state for each port, in the order of the ports' numbers.
    pub ports: Vec<<Context as ClientData>::Data>,
    /// Stops the service loop when dropped.
    pub _guard: Box<dyn Send + Sync>,
}

/// Declares that a layer above this one keeps data with an open card, as a client of Linux's verbs
/// does with `ib_set_client_data`. The fabric layer adds methods such as `listen` to `Port`, and
/// this is how they find their state. That layer names the type, so the verbs hold the data but
/// cannot use it.
pub(crate) trait ClientData {
    type Data;
}

impl Context {
    pub fn new(hca: &Arc<Hca>, services: Option<Services>, inventory: Arc<Inventory>) -> Arc<Self> {
        Arc::new(Self {
            services,
            hca: Arc::clone(hca),
            inventory,
            chosen_pkeys: Default::default(),
            capture: OnceLock::new(),
        })
    }

    /// Counts a handle among those that hold the card open. The service loop's own do not.
    pub fn count(&self, kind: HandleKind) -> Option<Counted> {
        self.services.as_ref().map(|_| self.hca.count_handle(kind))
    }
}
