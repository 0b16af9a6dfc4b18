//! What only datagram queue pairs do: starting without a peer, and multicast.

use std::net::Ipv6Addr;

use mthca_abi::card::Number;
use mthca_abi::card::qp::{Optional, QpContext};
use mthca_abi::card::query::Capabilities;
use mthca_firmware_cmds::commands::Transition;

use super::{QueuePair, ReceiveQueue, SendQueue};
use crate::error::{Error, Refused, Result};
use crate::platform::sync::lock;
use crate::verbs::{Payload, Recipient, Request, Ud};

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
    /// If firmware fails. The queue pair is then dropped, and its receives complete as cancelled.
    pub fn activate(self) -> Result<(SendQueue<Ud>, ReceiveQueue<Ud>)> {
        let shared = &self.send.shared;
        let sending = QpContext { send_psn: Number::of(self.psn), ..shared.context };
        shared.hardware.modify(Transition::StartReceiving, &shared.context, Optional::empty())?;
        shared.hardware.modify(Transition::StartSending, &sending, Optional::empty())?;
        Ok((self.send, self.receive))
    }
}

impl SendQueue<Ud> {
    /// Posts a plain [`Request::send_to`].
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
    /// it with the subnet administrator.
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
        let hca = self.shared.domain.hca();
        hca.limits.require(Capabilities::UD_MULTICAST, "multicast")?;
        if !gid.is_multicast() {
            return Err(Error::Invalid("a multicast GID that does not start with ff"));
        }
        let mut groups = lock(&self.shared.groups);
        hca.attach(gid, self.queue_pair())?;
        groups.insert(gid);
        Ok(())
    }

    /// Undoes [`attach`](Self::attach).
    ///
    /// # Errors
    /// [`Error::Invalid`] if it is not attached to that group.
    pub fn detach(&self, gid: Ipv6Addr) -> Result<()> {
        let mut groups = lock(&self.shared.groups);
        if !groups.contains(&gid) {
            return Err(Error::Invalid("detaching from a group that was not attached"));
        }
        self.shared.domain.hca().detach(gid, self.queue_pair())?;
        groups.remove(&gid);
        Ok(())
    }
}
