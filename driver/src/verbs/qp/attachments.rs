//! The multicast groups that a queue pair is attached to.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};

use mthca_abi::card::query::DevLimFlags;

use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::platform::sync::lock;

/// The multicast groups of one QP. The QP holds the only lasting strong reference to this value, so
/// a weak reference shows whether the QP still exists.
pub struct Attachments {
    groups: Mutex<BTreeSet<Ipv6Addr>>,
    qpn: u32,
    hca: Arc<Hca>,
}

impl Attachments {
    pub(super) fn new(hca: &Arc<Hca>, qpn: u32) -> Arc<Self> {
        Arc::new(Self { groups: Mutex::default(), qpn, hca: Arc::clone(hca) })
    }

    /// Attaches the QP to the group. Returns `true` if the QP was not attached to it before.
    pub fn attach(&self, mgid: Ipv6Addr) -> Result<bool> {
        self.hca.limits.require(DevLimFlags::UD_MULTICAST, "multicast")?;
        if !mgid.is_multicast() {
            return Err(Error::Invalid("a multicast GID that does not start with ff"));
        }
        let mut groups = lock(&self.groups);
        self.hca.attach_multicast(mgid, self.qpn)?;
        Ok(groups.insert(mgid))
    }

    pub fn detach(&self, mgid: Ipv6Addr) -> Result<()> {
        let mut groups = lock(&self.groups);
        if !groups.contains(&mgid) {
            return Err(Error::Invalid("detaching from a group that was not attached"));
        }
        self.hca.detach_multicast(mgid, self.qpn)?;
        groups.remove(&mgid);
        Ok(())
    }

    #[cfg(feature = "raw")]
    pub fn is_empty(&self) -> bool {
        lock(&self.groups).is_empty()
    }

    pub(super) fn detach_all(&self) {
        let mut groups = lock(&self.groups);
        while let Some(mgid) = groups.pop_first() {
            let detached = self.hca.detach_multicast(mgid, self.qpn);
            detached.unwrap_or_else(|error| log!(WARN, %error, "cannot leave a multicast group"));
        }
    }
}
