//! ARP over IPoIB, which is how rdma_cm finds the GID of an IPv4 address. The port speaks no other
//! part of IP.
//!
//! The port joins its partition's broadcast group as Linux's `ipoib_mcast_join_task` does
//! (`ulp/ipoib/ipoib_multicast.c`). Each frame starts with the header of `ipoib_hard_header`
//! (`ulp/ipoib/ipoib_main.c`).

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::task::{Poll, ready};
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::wire::arp::{self, ArpAddress, ArpFrame};
use mthca_abi::wire::sa::McMemberRec;
use zerocopy::{FromBytes, IntoBytes};

use super::arp_capture::ArpTap;
use super::mad_agent::MadAgent;
use super::management_info::ManagementInfo;
use super::multicast::{self, Memberships};
use super::port_cache::PortCache;
use super::query::{RetryAction, RetryTimer, TimedOut};
use super::timers::{Answer, Timers};
use super::two_way_map::TwoWayMap;
use crate::error::Result;
use crate::verbs::{
    AddressHandle, BufferPool, CompletionKind, CompletionQueue, Inline, Mtu, ProtectionDomain,
    ReceiveQueue, SendQueue, Sender, Ud, Wake,
};

const QUEUE_DEPTH: u32 = 32;
/// How long a neighbour's GID is remembered: long enough for a burst of connections to share one
/// ARP request, and short enough that an address which moves to another port is soon found there.
const NEIGHBOUR_LIFETIME: Duration = Duration::from_secs(2);
/// A silent neighbour is asked for again at most this often, however many requests wait for it. It
/// is less than the time between a request's retries, so that each retry can ask.
const RECHECK_INTERVAL: Duration = Duration::from_millis(400);
/// How long to wait after a failure before creating the queue pair again.
const REOPEN_DELAY: Duration = Duration::from_secs(1);

/// A port's IPv4 address, and the ARP requester and responder for it.
pub struct Arp {
    address: Ipv4Addr,
    /// The broadcast group of the port's partition. `None` while the port is not in that partition.
    broadcast_mgid: Option<Ipv6Addr>,
    /// `None` until the broadcast group has been joined, and from a failure until `reopen_at`.
    qp: Option<ArpQp>,
    reopen_at: Duration,
    neighbours: Neighbours,
    pd: ProtectionDomain,
}

/// What an IP address was resolved to.
#[derive(Clone, Copy)]
pub struct Neighbour {
    pub ip: Ipv4Addr,
    pub gid: Ipv6Addr,
    /// Whether the GID was remembered rather than asked for, so that the address may have moved.
    pub is_cached: bool,
}

/// The ARP cache. It holds only addresses that we have asked for, so other nodes cannot fill it.
#[derive(Default)]
struct Neighbours {
    /// When each address is forgotten.
    expiries: TwoWayMap<Ipv4Addr, Duration>,
    /// The GIDs of the neighbours that have replied.
    gids: BTreeMap<Ipv4Addr, Ipv6Addr>,
}

/// A UD queue pair that is attached to the broadcast group.
struct ArpQp {
    tx: SendQueue<Ud>,
    rx: ReceiveQueue<Ud>,
    cq: CompletionQueue,
    _pool: BufferPool,
    broadcast_ah: AddressHandle,
    /// The broadcast group's record. If this or `pkey_index` changes, the queue pair is replaced.
    record: McMemberRec,
    pkey_index: u16,
}

impl Arp {
    /// Starts to join the broadcast group. [`poll_open`](Self::poll_open) says when ARP is running.
    pub fn start(
        address: Ipv4Addr,
        pd: &ProtectionDomain,
        multicast: &mut Memberships,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> Self {
        let mut arp = Self {
            address,
            broadcast_mgid: None,
            qp: None,
            reopen_at: Duration::ZERO,
            neighbours: Neighbours::default(),
            pd: pd.clone(),
        };
        arp.follow_partition(multicast, port, timers, mads);
        arp
    }

    /// Leaves the broadcast group and destroys the queue pair.
    pub fn stop(
        self,
        multicast: &mut Memberships,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        if let Some(mgid) = self.broadcast_mgid {
            multicast.leave(mgid, port, timers, mads);
        }
    }

    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// Moves to the broadcast group of the port's partition, if that partition has changed.
    pub fn follow_partition(
        &mut self,
        multicast: &mut Memberships,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        let pkey = port.partitions().port_pkey_index().map(|index| port.partitions().pkey(index));
        let wanted = pkey.ok().map(|pkey| Ipv6Addr::from(arp::broadcast_gid(pkey)));
        if wanted == self.broadcast_mgid {
            return;
        }
        if let Some(old) = std::mem::replace(&mut self.broadcast_mgid, wanted) {
            multicast.leave(old, port, timers, mads);
        }
        if let Some(new) = wanted {
            multicast.join(new, None, port, timers, mads);
        }
        (self.qp, self.reopen_at) = (None, Duration::ZERO);
        self.neighbours = Neighbours::default();
    }

    /// Creates the queue pair once the broadcast group has been joined. `Ready(Ok(()))` means that
    /// the port is answering ARP requests.
    pub fn poll_open(
        &mut self,
        multicast: &Memberships,
        port: &PortCache,
        timers: &mut Timers,
        counters: &mut ManagementInfo,
    ) -> Poll<Result<()>> {
        let pkey_index = match port.partitions().port_pkey_index() {
            // Until the port is active, the subnet manager may still fill the port's P_Key table.
            Err(_) if !port.is_active() => return Poll::Pending,
            index => index?,
        };
        let Some(mgid) = self.broadcast_mgid else { return Poll::Pending };
        let record = ready!(multicast.join_result(mgid))?;
        self.qp.take_if(|qp| (qp.record, qp.pkey_index) != (record, pkey_index));
        if self.qp.is_none() {
            self.qp = Some(ArpQp::new(record, pkey_index, &self.pd, port)?);
            // A gratuitous ARP corrects neighbours that remember another GID or QPN for this
            // address.
            self.send_request(self.address, port);
            self.receive(port, timers, counters)?;
        }
        Poll::Ready(Ok(()))
    }

    /// Follows changes of the port, expires neighbours, and handles the frames that have arrived.
    pub fn step(
        &mut self,
        multicast: &mut Memberships,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        self.follow_partition(multicast, port, timers, mads);
        self.neighbours.expire(timers.now());
        if timers.poll_deadline(self.reopen_at).is_pending() {
            return;
        }
        let result = match self.poll_open(multicast, port, timers, mads.counters_mut()) {
            Poll::Ready(Err(error)) => Err(error),
            _ => self.receive(port, timers, mads.counters_mut()),
        };
        if let Err(error) = result {
            log!(WARN, %error, %self.address, "address resolution has failed");
            (self.qp, self.reopen_at) = (None, timers.now() + REOPEN_DELAY);
            timers.schedule_step(self.reopen_at);
        }
    }

    /// Returns the GID for `ip` if it is known, and otherwise sends an ARP request if `retry` says
    /// that one is due. While the port is not active, nothing is sent and no retry is used up.
    pub fn poll_resolve(
        &mut self,
        ip: Ipv4Addr,
        retry: &mut RetryTimer,
        port: &PortCache,
        timers: &mut Timers,
        counters: &mut ManagementInfo,
    ) -> Poll<Result<Neighbour, TimedOut>> {
        self.neighbours.expire(timers.now());
        let own = (ip == self.address).then_some(port.info().gid);
        if let Some(gid) = own.or(self.neighbours.gids.get(&ip).copied()) {
            let is_cached = own.is_none() && retry.sends() == 0;
            return Poll::Ready(Ok(Neighbour { ip, gid, is_cached }));
        }
        if port.is_active() {
            match retry.poll(timers, counters) {
                RetryAction::Wait => {}
                RetryAction::Send => self.ask_for(ip, port, timers),
                RetryAction::GiveUp => return Poll::Ready(Err(TimedOut)),
            }
        }
        timers.await_answer(Answer::Neighbour(ip));
        Poll::Pending
    }

    /// Forgets the GID for `ip`, so that the next resolution asks for it.
    pub fn forget(&mut self, ip: Ipv4Addr) {
        self.neighbours.gids.remove(&ip);
    }

    /// Whether another port now has the address of a neighbour that does not answer. If that is not
    /// known, this asks, and the reply wakes the caller.
    pub fn has_moved(&mut self, silent: Neighbour, port: &PortCache, timers: &mut Timers) -> bool {
        let Neighbour { ip, gid, .. } = silent;
        self.neighbours.expire(timers.now());
        if self.neighbours.gids.get(&ip).is_some_and(|&latest| latest != gid) {
            return true;
        }
        // An entry's lifetime starts again at each request for it and at each frame from it.
        let is_recent = |expiry| timers.now() + NEIGHBOUR_LIFETIME < expiry + RECHECK_INTERVAL;
        if ip != self.address && !self.neighbours.expiries.get(ip).is_some_and(is_recent) {
            self.ask_for(ip, port, timers);
        }
        timers.await_answer(Answer::Neighbour(ip));
        false
    }

    /// Sends a request for `ip`, and makes room for the reply in place of any GID that is known.
    fn ask_for(&mut self, ip: Ipv4Addr, port: &PortCache, timers: &Timers) {
        self.forget(ip);
        self.neighbours.expiries.insert(ip, timers.now() + NEIGHBOUR_LIFETIME);
        self.send_request(ip, port);
    }

    fn send_request(&mut self, target_ip: Ipv4Addr, port: &PortCache) {
        let Some(qp) = &mut self.qp else { return };
        let target = ArpAddress { ip: target_ip.octets(), ..ArpAddress::default() };
        let frame = ArpFrame::new(arp::REQUEST, qp.sender_address(self.address, port), target);
        let broadcast = qp.broadcast_ah.group(qp.record.qkey.get());
        // If the send queue is full, the request is lost, as it might be on the fabric.
        let is_sent = qp.tx.send_to(Inline(frame.as_bytes()), broadcast, 0).is_ok();
        if let Some(tap) = qp.tap(port).filter(|_| is_sent) {
            tap.broadcast(frame.as_bytes());
        }
    }

    /// Polls at most one CQ's worth of completions, and asks the service loop to run again if more
    /// may remain.
    fn receive(
        &mut self,
        port: &PortCache,
        timers: &mut Timers,
        counters: &mut ManagementInfo,
    ) -> Result<()> {
        for _ in 0..2 * QUEUE_DEPTH {
            let Some(qp) = &mut self.qp else { return Ok(()) };
            let Some(completion) = qp.cq.poll_or_arm(Wake::Any)? else { return Ok(()) };
            completion.result?;
            let (CompletionKind::Receive, Some(sender)) = (completion.kind, completion.sender())
            else {
                continue;
            };
            let Some(buffer) = completion.into_buffer() else { continue };
            let is_arp = buffer.starts_with(&arp::ETHERTYPE_ARP.to_be_bytes());
            if let Some(tap) = qp.tap(port).filter(|_| is_arp) {
                tap.received(&sender, &buffer);
            }
            let frame = ArpFrame::read_from_prefix(&buffer).ok().map(|(frame, _)| frame);
            qp.rx.post(buffer, 0)?;
            match frame.filter(ArpFrame::is_well_formed) {
                Some(frame) => self.handle_frame(&frame, &sender, port, timers, counters),
                None => counters.malformed += u64::from(is_arp),
            }
        }
        timers.schedule_step_now();
        Ok(())
    }

    /// Learns the sender's GID if we have asked for it, and replies to a request for our address.
    fn handle_frame(
        &mut self,
        frame: &ArpFrame,
        sender: &Sender,
        port: &PortCache,
        timers: &mut Timers,
        counters: &mut ManagementInfo,
    ) {
        let (ip, gid) = (Ipv4Addr::from(frame.sender.ip), Ipv6Addr::from(frame.sender.gid));
        if ip == self.address {
            if gid != port.info().gid {
                log!(WARN, %ip, %gid, "another port uses our IP address");
            }
            return;
        }
        if self.neighbours.expiries.contains(ip) {
            self.neighbours.expiries.insert(ip, timers.now() + NEIGHBOUR_LIFETIME);
            self.neighbours.gids.insert(ip, gid);
            timers.notify_answer(Answer::Neighbour(ip));
        }
        let is_for_us = frame.operation == arp::REQUEST && frame.target.ip == self.address.octets();
        let Some(qp) = self.qp.as_mut().filter(|_| is_for_us) else { return };
        let Ok(reply_ah) = self.pd.reply_handle(port.handle(), sender) else {
            return counters.malformed += 1;
        };
        let reply = ArpFrame::new(arp::REPLY, qp.sender_address(self.address, port), frame.sender);
        let requester = reply_ah.recipient(frame.sender.qpn.value(), qp.record.qkey.get());
        let is_sent = qp.tx.send_to(Inline(reply.as_bytes()), requester, 0).is_ok();
        if let Some(tap) = qp.tap(port).filter(|_| is_sent) {
            tap.reply(sender, frame.sender.qpn.value(), reply.as_bytes());
        }
    }
}

impl Neighbours {
    fn expire(&mut self, now: Duration) {
        for ip in self.expiries.keys_with(..=now).collect::<Vec<_>>() {
            self.expiries.remove(ip);
            self.gids.remove(&ip);
        }
    }
}

impl ArpQp {
    fn new(
        record: McMemberRec,
        pkey_index: u16,
        pd: &ProtectionDomain,
        port: &PortCache,
    ) -> Result<Self> {
        let cq = CompletionQueue::new(&port.handle().context, 2 * QUEUE_DEPTH)?;
        // Each buffer holds a whole MTU, because the group also carries other nodes' IP broadcasts.
        let mut pool = pd.buffer_pool(QUEUE_DEPTH as usize, Mtu::Bytes2048.bytes() as usize)?;
        let (tx, mut rx) = pd
            .ud_queue_pair(port.handle(), &cq)
            .qkey(record.qkey.get())
            .pkey_index(pkey_index)
            .inline_len(size_of::<ArpFrame>() as u32)
            .send_depth(QUEUE_DEPTH)
            .receive_depth(QUEUE_DEPTH)
            .build()?
            .activate()?;
        for _ in 0..QUEUE_DEPTH {
            rx.post(pool.take()?, 0)?;
        }
        rx.attach(record.mgid.into())?;
        let broadcast_ah = pd.address_handle(port.handle(), &multicast::path_of(&record))?;
        Ok(Self { tx, rx, cq, _pool: pool, broadcast_ah, record, pkey_index })
    }

    /// `None` unless the card has a capture.
    fn tap<'a>(&self, port: &'a PortCache) -> Option<ArpTap<'a>> {
        let (group, qpn, pkey_index) = (self.record, self.tx.queue_pair(), self.pkey_index);
        Some(ArpTap { tap: port.handle().tap()?, port, group, qpn, pkey_index })
    }

    /// The sender's fields of our frames: the IPoIB hardware address (QPN and GID), and `ip`.
    fn sender_address(&self, ip: Ipv4Addr, port: &PortCache) -> ArpAddress {
        let qpn = Number::of(self.tx.queue_pair());
        ArpAddress { qpn, gid: port.info().gid.octets(), ip: ip.octets() }
    }
}
