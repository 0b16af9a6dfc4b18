//! The work that waits on the fabric or on the clock, each kind on threads of its own.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use mthca::{Error, Port, raw_cm};

use super::events::{Notice, status_of};
use super::id::Id;
use crate::abi::*;
use crate::card::lock;
use crate::export::Errno;

/// How long after a connection's end its queue pair may be used again. Linux waits about as long
/// with OpenSM's default packet lifetime.
const TIME_WAIT: Duration = Duration::from_secs(2);
const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// An address to find, and the time allowed for it.
type Resolution = (Ipv4Addr, Duration);

#[derive(Default)]
pub(super) struct Background {
    /// The identifiers that wait for each resolution, which they share.
    resolving: Mutex<HashMap<Resolution, Vec<Arc<Id>>>>,
    /// The identifiers in time wait, with when each leaves it, soonest first.
    time_wait: Mutex<VecDeque<(Instant, Weak<Id>)>>,
    /// The established connections to each port that is watched.
    peers: Mutex<BTreeMap<Ipv6Addr, Vec<Weak<Id>>>>,
}

/// Runs `work` on a new thread, which takes none of the program's signals.
pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), Errno> {
    raw_cm::spawn("mthca-cm", work).map(drop).map_err(|_| Errno::AGAIN)
}

impl Background {
    /// Finds the path to `address`, and tells `id`.
    pub fn resolve(
        &'static self,
        id: &Arc<Id>,
        port: &'static Port,
        address: Ipv4Addr,
        timeout: Duration,
    ) -> Result<(), Errno> {
        let (mut resolving, key) = (lock(&self.resolving), (address, timeout));
        if !resolving.contains_key(&key) {
            spawn(move || {
                let found = raw_cm::resolve(port, address, timeout);
                let waiting = lock(&self.resolving).remove(&key);
                for id in waiting.into_iter().flatten() {
                    id.notify(match &found {
                        Ok(record) => Notice::AddressResolved(Some(*record)),
                        Err(error) => Notice::plain(RDMA_CM_EVENT_ADDR_ERROR, status_of(error)),
                    });
                }
            })?;
        }
        resolving.entry(key).or_default().push(Arc::clone(id));
        Ok(())
    }

    /// Tells `id` when its time wait is over.
    pub fn start_time_wait(&'static self, id: &Arc<Id>) {
        let mut waiting = lock(&self.time_wait);
        // The thread runs for as long as the queue is not empty.
        if waiting.is_empty() && spawn(|| self.serve_time_wait()).is_err() {
            return;
        }
        waiting.push_back((Instant::now() + TIME_WAIT, Arc::downgrade(id)));
    }

    fn serve_time_wait(&self) {
        let mut next = lock(&self.time_wait).front().cloned();
        while let Some((end, id)) = next {
            sleep(end.saturating_duration_since(Instant::now()));
            id.upgrade().inspect(|id| id.notify(Notice::plain(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0)));
            let mut waiting = lock(&self.time_wait);
            waiting.pop_front();
            next = waiting.front().cloned();
        }
    }

    /// Ends the connection of `id` once the subnet administrator no longer knows the port with `gid`.
    pub fn watch_peer(&'static self, id: &Arc<Id>, port: &'static Port, gid: Ipv6Addr) {
        let mut peers = lock(&self.peers);
        if peers.contains_key(&gid) || spawn(move || self.serve_peer(port, gid)).is_ok() {
            peers.entry(gid).or_default().push(Arc::downgrade(id));
        }
    }

    fn serve_peer(&self, port: &Port, gid: Ipv6Addr) {
        loop {
            sleep(PEER_CHECK_INTERVAL);
            // Without a link, the switch itself has gone.
            let found = port.path_record(gid, PEER_CHECK_INTERVAL);
            let is_gone = matches!(found, Err(Error::UnknownGid { .. } | Error::LinkDown { .. }));
            let mut peers = lock(&self.peers);
            let ids = peers.entry(gid).or_default();
            ids.retain(|id| id.strong_count() > 0);
            if is_gone || ids.is_empty() {
                let ids = peers.remove(&gid).unwrap_or_default();
                drop(peers);
                return ids.iter().filter_map(Weak::upgrade).for_each(|id| id.lose_peer());
            }
        }
    }
}
