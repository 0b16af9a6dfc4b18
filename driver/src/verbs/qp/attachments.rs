//! The multicast groups that a queue pair is attached to.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};

use mthca_abi::card::query::Capabilities;

use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::platform::sync::lock;

/// The queue pair holds the only lasting reference.
pub struct Attachments {
    groups: Mutex<BTreeSet<Ipv6Addr>>,
    queue_pair: u32,
    hca: Arc<Hca>,
}

impl Attachments {
    pub(super) fn new(hca: &Arc<Hca>, queue_pair: u32) -> Arc<Self> {
        Arc::new(Self { groups: Mutex::default(), queue_pair, hca: Arc::clone(hca) })
    }

    /// Returns whether it was not attached before.
    pub fn attach(&self, gid: Ipv6Addr) -> Result<bool> {
        self.hca.limits.require(Capabilities::UD_MULTICAST, "multicast")?;
        if !gid.is_multicast() {
            return Err(Error::Invalid("a multicast GID that does not start with ff"));
        }
        let mut groups = lock(&self.groups);
        self.hca.attach(gid, self.queue_pair)?;
        Ok(groups.insert(gid))
    }

    pub fn detach(&self, gid: Ipv6Addr) -> Result<()> {
        let mut groups = lock(&self.groups);
        if !groups.contains(&gid) {
            return Err(Error::Invalid("detaching from a group that was not attached"));
        }
        self.hca.detach(gid, self.queue_pair)?;
        groups.remove(&gid);
        Ok(())
    }

    pub(super) fn detach_all(&self) {
        let mut groups = lock(&self.groups);
        while let Some(gid) = groups.pop_first() {
            let left = self.hca.detach(gid, self.queue_pair);
            left.unwrap_or_else(|error| tracing::warn!(%error, "cannot leave a multicast group"));
        }
    }
}
