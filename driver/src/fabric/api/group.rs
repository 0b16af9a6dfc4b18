//! Joining a multicast group.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mthca_abi::wire::header::PKEY_FULL_MEMBER;
use mthca_abi::wire::sa::MemberRecord;

use crate::error::{Error, Result};
use crate::fabric::groups::{Founding, path_of};
use crate::fabric::member::Member;
use crate::verbs::{
    AddressHandle, Listing, Mtu, Port, ProtectionDomain, ReceiveQueue, Recipient, Ud,
};

/// A queue pair's membership of a multicast group, until this is dropped.
///
/// The port joins again by itself after the subnet manager restarts or the link comes back.
#[must_use = "dropping it leaves the group"]
pub struct MulticastGroup {
    handle: AddressHandle,
    record: MemberRecord,
    /// The revision that those two are of.
    seen: u32,
    membership: Membership,
    domain: ProtectionDomain,
}

struct Membership {
    gid: Ipv6Addr,
    revision: Arc<AtomicU32>,
    queue_pair: Listing,
    port: Port,
}

impl ReceiveQueue<Ud> {
    /// Joins the multicast group `gid` with the subnet administrator, and [attaches](Self::attach)
    /// the queue pair to it. If there is no such group, it is made with the queue pair's Q_Key and
    /// partition. A member gets its own datagrams too.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// use mthca::{Inline, Request};
    ///
    /// let (mut tx, mut rx) = pd.ud_queue_pair(&port, &cq).qkey(42).build()?.activate()?;
    /// let mut group = rx.join("ff12::1234".parse().unwrap(), TIMEOUT)?;
    /// rx.post(pd.buffer(64)?, 1)?;
    /// tx.post(Request::send_to(Inline(b"all"), group.recipient()?, 2).unsignaled())?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().into_buffer().as_deref(), Some(&b"all"[..]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Administrator`] if the join is refused, [`Error::WrongQkey`], [`Error::LinkDown`] or
    /// [`Error::NoSubnetManager`] after `timeout`, [`Error::Invalid`] if the queue pair is attached
    /// to the group already or is in another partition, and as for [`attach`](Self::attach).
    pub fn join(&self, gid: Ipv6Addr, timeout: Duration) -> Result<MulticastGroup> {
        let (domain, port, queue_pair) = self.listing();
        if !self.attach_once(gid)? {
            return Err(Error::Invalid("joining a group that the queue pair is attached to"));
        }
        let (member, qkey) = (Member::of(port), queue_pair.qkey);
        let founding = Some(Founding { qkey, pkey_index: queue_pair.pkey_index });
        let revision = member.visit(|node| node.groups.join(gid, founding, &mut node.local));
        let membership = Membership { gid, revision, queue_pair, port: port.clone() };
        let (record, seen) = membership.record(timeout)?;
        if record.qkey != qkey {
            return Err(Error::WrongQkey { group: record.qkey.get(), queue_pair: qkey });
        }
        let own = port.pkeys()?.get(usize::from(membership.queue_pair.pkey_index)).copied();
        if own.map(|pkey| pkey | PKEY_FULL_MEMBER) != Some(record.pkey.get() | PKEY_FULL_MEMBER) {
            return Err(Error::Invalid("joining a group of another partition"));
        }
        let handle = domain.address_handle(port, &path_of(&record))?;
        Ok(MulticastGroup { handle, record, seen, membership, domain: domain.clone() })
    }
}

impl MulticastGroup {
    /// Its GID.
    pub fn gid(&self) -> Ipv6Addr {
        self.membership.gid
    }

    /// The longest datagram that reaches every member.
    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.record.mtu.value())
    }

    /// All its members, for one [`send_to`](crate::SendQueue::send_to). Ask for each send, as a new
    /// subnet manager may give the group another LID. That costs one load, except at the first
    /// call after such a change.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    #[inline]
    pub fn recipient(&mut self) -> Result<Recipient<'_>> {
        if self.membership.revision.load(Relaxed) != self.seen {
            self.catch_up()?;
        }
        Ok(self.handle.group(self.record.qkey.get()))
    }

    #[cold]
    fn catch_up(&mut self) -> Result<()> {
        let (record, seen) = self.membership.record(Duration::ZERO)?;
        self.handle = self.domain.address_handle(&self.membership.port, &path_of(&record))?;
        (self.record, self.seen) = (record, seen);
        Ok(())
    }
}

impl Membership {
    /// The last that the administrator granted, and its revision.
    fn record(&self, timeout: Duration) -> Result<(MemberRecord, u32)> {
        Member::of(&self.port).wait_for(
            timeout,
            &mut (),
            |(), node| {
                let record = node.groups.record(self.gid)?;
                Some(record.map(|record| (record, self.revision.load(Relaxed))))
            },
            |(), node| node.local.no_administrator(timeout),
        )
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // It fails only if the queue pair was detached by hand, or the card has failed.
        let _ = self.queue_pair.attachments.upgrade().map(|groups| groups.detach(self.gid));
        Member::of(&self.port).visit(|node| node.groups.leave(self.gid, &mut node.local));
    }
}

impl fmt::Debug for MulticastGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MulticastGroup").field(&self.gid()).finish()
    }
}
