//! What only datagram queue pairs do: starting without a peer, and multicast.

use std::net::Ipv6Addr;
use std::sync::{Arc, Weak};

use mthca_abi::card::Number;
use mthca_abi::card::qp::{Optional, QpContext};
use mthca_firmware_cmds::commands::Transition;

use super::attachments::Attachments;
use super::{QueuePair, ReceiveQueue, SendQueue};
#[cfg(doc)]
use crate::error::Error;
use crate::error::{Refused, Result};
use crate::verbs::{Payload, Port, ProtectionDomain, Recipient, Request, Ud};

/// What the fabric may know of a datagram queue pair. It does not keep the queue pair alive.
pub struct Listing {
    pub number: u32,
    pub qkey: u32,
    pub pkey_index: u16,
    /// Gone once the queue pair is.
    pub attachments: Weak<Attachments>,
}

impl QueuePair<Ud> {
    /// Makes it ready to send and receive, and splits it into halves that can go to different
    /// threads. The queue pair lives until both are dropped.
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
    pub fn activate(self) -> Result<(SendQueue<Ud>, ReceiveQueue<Ud>)> {
        let shared = &self.send.shared;
        let sending = QpContext { send_psn: Number::of(self.psn), ..shared.context };
        shared.hardware.modify(Transition::StartReceiving, &shared.context, Optional::empty())?;
        shared.hardware.modify(Transition::StartSending, &sending, Optional::empty())?;
        Ok((self.send, self.receive))
    }
}

impl SendQueue<Ud> {
    /// Posts a plain [`Request::send_to`]. For several, each with its own destination, one
    /// [batch](Self::batch) rings one doorbell:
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
    /// Has the queue pair get a copy of each datagram for the multicast group `gid` that reaches
    /// its port, until it is detached or dropped. Attaching twice is the same as once.
    ///
    /// This tells only the card. Switches forward a group's datagrams to the ports that have joined
    /// it with the subnet administrator, and [`join`](Self::join) does both.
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
    /// [`Error::Invalid`] if `gid` is no multicast address, and [`Error::Exhausted`] if the group
    /// or the card's table is full.
    pub fn attach(&self, gid: Ipv6Addr) -> Result<()> {
        self.attach_once(gid).map(drop)
    }

    /// Returns whether it was not attached before.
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
    /// [`Error::Invalid`] if it is not attached to that group.
    pub fn detach(&self, gid: Ipv6Addr) -> Result<()> {
        self.shared.groups.detach(gid)
    }

    pub(crate) fn listing(&self) -> (&ProtectionDomain, &Port, Listing) {
        let shared = &self.shared;
        let listing = Listing {
            number: shared.number(),
            qkey: shared.qkey,
            pkey_index: shared.pkey_index.into(),
            attachments: Arc::downgrade(&shared.groups),
        };
        (&shared.domain, &shared.port, listing)
    }
}
