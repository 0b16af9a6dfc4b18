//! What only UD queue pairs do: reaching RTS without a peer, sending to an address, and multicast.

use std::net::Ipv6Addr;
use std::sync::{Arc, Weak};

use super::attachments::Attachments;
use super::{QueuePair, ReceiveQueue, SendQueue};
#[cfg(doc)]
use crate::error::Error;
use crate::error::{Refused, Result};
use crate::hca::{QpChanges, Transition};
use crate::verbs::{Payload, Port, ProtectionDomain, Recipient, Request, Ud};

/// What the fabric layer needs to know of a UD QP, to advertise it as a service or to join it to a
/// group. Holding it does not keep the QP alive.
pub struct UdQpRef {
    pub qpn: u32,
    pub qkey: u32,
    pub pkey_index: u16,
    /// Can no longer be upgraded once the QP has been dropped.
    pub attachments: Weak<Attachments>,
}

impl QueuePair<Ud> {
    /// Takes the queue pair to the ready-to-send (RTS) state, and splits it into halves that can go
    /// to different threads. The queue pair lives until both halves are dropped.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// use mthca::{Inline, Path, Request};
    ///
    /// let (mut tx, mut rx) = pd.ud_queue_pair(&port, &cq).qkey(42).build()?.activate()?;
    /// rx.post(pd.buffer(4)?, 1)?;
    /// let here = pd.address_handle(&port, &Path::to(port.info()?.lid))?;
    /// let ourselves = here.recipient(tx.queue_pair(), 42);
    /// tx.post(Request::send_to(Inline(b"ping"), ourselves, 2).unsignaled())?;
    ///
    /// let done = cq.wait(TIMEOUT)?.unwrap();
    /// let sender = done.sender().unwrap();
    /// let back = pd.reply_handle(&port, &sender)?;
    /// tx.send_to(done.buffers, back.recipient(sender.queue_pair, 42), 3)?;
    /// # assert_eq!((done.tag, done.len), (1, 4));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors). The queue pair is then dropped, and its
    /// receives complete as cancelled.
    #[doc(alias = "ibv_modify_qp")]
    pub fn activate(self) -> Result<(SendQueue<Ud>, ReceiveQueue<Ud>)> {
        let state_machine = self.send.shared.state_machine();
        state_machine.run(Transition::Init2Rtr)?;
        let changes = QpChanges { sq_psn: Some(self.psn), ..QpChanges::default() };
        state_machine.modify(Transition::Rtr2Rts, &changes)?;
        Ok((self.send, self.receive))
    }
}

impl SendQueue<Ud> {
    /// Posts a [`Request::send_to`] with no options. To send several datagrams with one doorbell,
    /// each to its own destination, use a [batch](Self::batch):
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// use mthca::{Inline, Path, Request};
    ///
    /// # let open = || pd.ud_queue_pair(&port, &cq).qkey(42).build()?.activate();
    /// # let ((mut tx, _), mut others) = (open()?, [open()?, open()?]);
    /// # let mut peers = Vec::new();
    /// # for (other, rx) in &mut others {
    /// #     rx.post(pd.buffer(4)?, 0)?;
    /// #     peers.push((pd.address_handle(&port, &Path::to(port.info()?.lid))?, other.queue_pair()));
    /// # }
    /// tx.batch(|batch| {
    ///     peers.iter().try_for_each(|(handle, queue_pair)| {
    ///         let to = handle.recipient(*queue_pair, 42);
    ///         batch.post(Request::send_to(Inline(b"news"), to, 1).unsignaled())
    ///     })
    /// })?;
    /// # for (_, queue_pair) in peers {
    /// #     assert_eq!(cq.wait(TIMEOUT)?.unwrap().queue_pair, queue_pair);
    /// # }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn send_to<P: Payload>(
        &mut self,
        payload: P,
        to: Recipient<'_>,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(Request::send_to(payload, to, tag))
    }
}

impl ReceiveQueue<Ud> {
    /// Makes the queue pair get a copy of each datagram for the multicast group `gid` that reaches
    /// its port, until it is detached or dropped. Attaching twice is the same as once.
    ///
    /// Attaching tells only the card. Switches forward a group's datagrams only to the ports that
    /// have joined the group with the subnet administrator. [`join`](Self::join) both joins and
    /// attaches.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// use mthca::{GlobalRoute, Inline, Path, Request};
    ///
    /// let (mut tx, mut rx) = pd.ud_queue_pair(&port, &cq).qkey(42).build()?.activate()?;
    /// let gid = "ff12::1234".parse().unwrap();
    /// rx.attach(gid)?;
    /// rx.post(pd.buffer(64)?, 1)?;
    ///
    /// let path = Path::to(0xc001).global_route(gid, GlobalRoute::default());
    /// let handle = pd.address_handle(&port, &path)?;
    /// tx.post(Request::send_to(Inline(b"all"), handle.group(42), 2).unsignaled())?;
    /// let sender = cq.wait(TIMEOUT)?.unwrap().sender().unwrap();
    /// assert_eq!(sender.global.unwrap().destination, gid);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] if `gid` is not a multicast address, and [`Error::Exhausted`] if the
    /// group or the card's table is full.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach(&self, gid: Ipv6Addr) -> Result<()> {
        self.attach_once(gid).map(drop)
    }

    /// Attaches the QP to the group. Returns `true` if the QP was not attached to it before.
    pub(crate) fn attach_once(&self, gid: Ipv6Addr) -> Result<bool> {
        self.shared.groups.attach(gid)
    }

    /// Undoes [`attach`](Self::attach).
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// let (_tx, rx) = pd.ud_queue_pair(&port, &cq).build()?.activate()?;
    /// let gid = "ff12::1234".parse().unwrap();
    /// rx.attach(gid)?;
    /// rx.detach(gid)?;
    /// assert!(rx.detach(gid).is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] if the queue pair is not attached to that group.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach(&self, gid: Ipv6Addr) -> Result<()> {
        self.shared.groups.detach(gid)
    }

    pub(crate) fn ud_qp_ref(&self) -> (&ProtectionDomain, &Port, UdQpRef) {
        let shared = &self.shared;
        let listing = UdQpRef {
            qpn: shared.number(),
            qkey: shared.qkey,
            pkey_index: shared.pkey_index.into(),
            attachments: Arc::downgrade(&shared.groups),
        };
        (&shared.domain, &shared.port, listing)
    }
}
