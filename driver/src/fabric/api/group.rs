//! Joining a UD queue pair to a multicast group, and sending to that group.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mthca_abi::wire::sa::McMemberRec;

use crate::error::{Error, Result};
use crate::fabric::qp1::gsi_handle::GsiHandle;
use crate::fabric::qp1::multicast::{CreateParams, path_of};
use crate::verbs::{
    AddressHandle, Attachments, Mtu, Port, ProtectionDomain, ReceiveQueue, Recipient, Ud,
    is_same_partition,
};

/// A queue pair's membership of a multicast group. Dropping it leaves the group.
///
/// The port joins again by itself after the subnet manager restarts or the link comes back.
#[doc(alias = "rdma_leave_multicast")]
#[must_use = "dropping it leaves the group"]
pub struct MulticastGroup {
    ah: AddressHandle,
    record: McMemberRec,
    /// The generation of the membership that `ah` and `record` were made from.
    generation: u32,
    guard: JoinGuard,
    pd: ProtectionDomain,
}

/// Detaches the queue pair and leaves the group when dropped, also if the join fails half way.
pub(super) struct JoinGuard {
    mgid: Ipv6Addr,
    /// The port increments this whenever the group's address handle must be replaced.
    generation: Arc<AtomicU32>,
    attachments: Weak<Attachments>,
    port: Port,
}

impl ReceiveQueue<Ud> {
    /// Joins the multicast group `gid` with the subnet administrator, and [attaches](Self::attach)
    /// the queue pair to it. The port joins as a full member. A member also receives the datagrams
    /// that it sends to the group.
    ///
    /// If the group does not exist, it is created with the queue pair's Q_Key and partition. Its
    /// service level, rate and MTU are then those of that partition's IPoIB broadcast group, as
    /// Linux's rdma_cm expects.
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
    /// | Error | Cause |
    /// |---|---|
    /// | [`Error::GroupExceedsPort`] | The group's rate or MTU is above the port's. |
    /// | [`Error::Administrator`] | The subnet administrator has refused the join for another reason. |
    /// | [`Error::WrongQkey`] | The group exists with another Q_Key than the queue pair's. |
    /// | [`Error::LinkDown`], [`Error::NoSubnetManager`] | The join has had no response within `timeout`. |
    /// | [`Error::Invalid`] | The queue pair is attached to the group already, or is in another partition. |
    ///
    /// The errors of [`attach`](Self::attach) are possible too.
    #[doc(alias = "rdma_join_multicast")]
    pub fn join(&self, gid: Ipv6Addr, timeout: Duration) -> Result<MulticastGroup> {
        let (pd, port, qp) = self.ud_qp_ref();
        if !self.attach_once(gid)? {
            return Err(Error::Invalid("joining a group that the queue pair is attached to"));
        }
        let qkey = qp.qkey;
        let guard = JoinGuard::join(
            port,
            gid,
            CreateParams { qkey, pkey_index: qp.pkey_index },
            qp.attachments,
        );
        let (record, generation) = guard.wait_for_record(timeout)?;
        if record.qkey != qkey {
            return Err(Error::WrongQkey { group: record.qkey.get(), queue_pair: qkey });
        }
        let qp_pkey = port.partitions()?.pkey(qp.pkey_index);
        if !is_same_partition(qp_pkey, record.pkey.get()) {
            return Err(Error::Invalid("joining a group of another partition"));
        }
        let ah = pd.address_handle(port, &path_of(&record))?;
        Ok(MulticastGroup { ah, record, generation, guard, pd: pd.clone() })
    }
}

impl MulticastGroup {
    /// The group's multicast GID (MGID).
    #[doc(alias = "mgid")]
    pub fn gid(&self) -> Ipv6Addr {
        self.guard.mgid
    }

    /// The group's MTU: the longest datagram that reaches every member.
    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.record.mtu.value())
    }

    /// The destination with which [`send_to`](crate::SendQueue::send_to) reaches all the group's
    /// members.
    ///
    /// Call this for each send, as a new subnet manager may give the group another LID. A call
    /// costs one atomic load, except for the first after such a change.
    ///
    /// # Errors
    /// Only the [common errors](crate::Error#common-errors).
    #[inline]
    pub fn recipient(&mut self) -> Result<Recipient<'_>> {
        if self.guard.generation.load(Relaxed) != self.generation {
            self.refresh_ah()?;
        }
        Ok(self.ah.group(self.record.qkey.get()))
    }

    #[cold]
    fn refresh_ah(&mut self) -> Result<()> {
        let (record, generation) = self.guard.wait_for_record(Duration::ZERO)?;
        self.ah = self.pd.address_handle(&self.guard.port, &path_of(&record))?;
        (self.record, self.generation) = (record, generation);
        Ok(())
    }
}

impl JoinGuard {
    pub fn join(
        port: &Port,
        mgid: Ipv6Addr,
        create: CreateParams,
        attachments: Weak<Attachments>,
    ) -> Self {
        let generation = GsiHandle::of(port).with(|gsi| {
            gsi.multicast.join(mgid, Some(create), &gsi.port, &mut gsi.timers, &mut gsi.mads)
        });
        Self { mgid, generation, attachments, port: port.clone() }
    }

    /// Returns the record from the last join that the subnet administrator granted, and its
    /// generation.
    pub fn wait_for_record(&self, timeout: Duration) -> Result<(McMemberRec, u32)> {
        let handle = GsiHandle::of(&self.port);
        let granted = handle.poll_until(timeout, |gsi| {
            let record = gsi.multicast.join_result(self.mgid);
            record.map_ok(|record| (record, self.generation.load(Relaxed)))
        })?;
        granted.ok_or_else(|| handle.with(|gsi| gsi.port.timeout_error(timeout)))
    }
}

impl Drop for JoinGuard {
    fn drop(&mut self) {
        // Detaching fails only if the application has detached the queue pair, or the card has
        // failed.
        let _ = self.attachments.upgrade().map(|groups| groups.detach(self.mgid));
        GsiHandle::of(&self.port)
            .with(|gsi| gsi.multicast.leave(self.mgid, &gsi.port, &mut gsi.timers, &mut gsi.mads));
    }
}

impl fmt::Debug for MulticastGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MulticastGroup").field(&self.gid()).finish()
    }
}
