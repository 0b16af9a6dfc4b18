//! The port's IPv4 address: ARP on the IPoIB broadcast group, and nothing else of IP.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::wire::arp::{self, ArpFrame, Interface};
use mthca_abi::wire::sa::MemberRecord;
use zerocopy::{FromBytes, IntoBytes};

use super::groups::{self, Groups};
use super::local::LocalPort;
use super::query::{Retry, Silence, Turn};
use crate::error::Result;
use crate::verbs::{
    AddressHandle, BufferPool, CompletionKind, CompletionQueue, Inline, Mtu, ProtectionDomain,
    ReceiveQueue, SendQueue, Sender, Ud, Wake,
};

const DEPTH: u32 = 32;
/// Long enough for a burst of connections to share one question, and short enough that an address
/// which moves is soon found again.
const MEMORY: Duration = Duration::from_secs(2);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Arp {
    pub address: Ipv4Addr,
    pub group: Ipv6Addr,
    /// `None` until the group is joined, and for a while after a failure.
    socket: Option<Socket>,
    next_opening: Duration,
    /// Only addresses that we have asked for, so that nobody else can fill it.
    neighbours: BTreeMap<Ipv4Addr, Neighbour>,
    domain: ProtectionDomain,
}

struct Neighbour {
    gid: Option<Ipv6Addr>,
    forget_at: Duration,
}

struct Socket {
    tx: SendQueue<Ud>,
    rx: ReceiveQueue<Ud>,
    cq: CompletionQueue,
    _pool: BufferPool,
    everyone: AddressHandle,
    /// What it was made for.
    record: MemberRecord,
    pkey_index: u16,
}

impl Arp {
    pub fn start(
        address: Ipv4Addr,
        domain: &ProtectionDomain,
        groups: &mut Groups,
        local: &mut LocalPort,
    ) -> Self {
        let group = arp::broadcast_gid(local.pkey(local.default_pkey_index())).into();
        groups.join(group, None, local);
        let (next_opening, neighbours) = Default::default();
        Self { address, group, socket: None, next_opening, neighbours, domain: domain.clone() }
    }

    /// Starts to answer, once the group is joined. Returns whether it does.
    pub fn open(&mut self, groups: &Groups, local: &mut LocalPort) -> Result<bool> {
        let Some(record) = groups.record(self.group).transpose()? else { return Ok(false) };
        let pkey_index = local.default_pkey_index();
        self.socket.take_if(|socket| (socket.record, socket.pkey_index) != (record, pkey_index));
        if self.socket.is_none() {
            self.socket = Some(Socket::open(record, pkey_index, &self.domain, local)?);
            // Neighbours may remember this address at an earlier port or queue pair.
            self.broadcast(self.address, local);
            self.receive(local)?;
        }
        Ok(true)
    }

    pub fn step(&mut self, groups: &Groups, local: &mut LocalPort) {
        self.neighbours.retain(|_, neighbour| neighbour.forget_at > local.now);
        if local.has_reached(self.next_opening)
            && let Err(error) = self.open(groups, local).and_then(|_| self.receive(local))
        {
            tracing::warn!(%error, %self.address, "address resolution has failed");
            (self.socket, self.next_opening) = (None, local.now + AFTER_FAILURE);
            local.has_reached(self.next_opening);
        }
    }

    /// Asks whenever `retry` says so, until the answer is there.
    pub fn resolve(
        &mut self,
        ip: Ipv4Addr,
        retry: &mut Retry,
        local: &mut LocalPort,
    ) -> Option<Result<Ipv6Addr, Silence>> {
        let known = self.neighbours.get(&ip).filter(|known| known.forget_at > local.now);
        let own = (ip == self.address).then_some(local.info.gid);
        if let Some(gid) = own.or(known.and_then(|known| known.gid)) {
            return Some(Ok(gid));
        }
        match local.is_active().then(|| retry.turn(local))? {
            Turn::Wait => {}
            Turn::Ask => {
                self.neighbours.insert(ip, Neighbour { gid: None, forget_at: local.now + MEMORY });
                self.broadcast(ip, local);
            }
            Turn::GiveUp => return Some(Err(Silence)),
        }
        None
    }

    fn broadcast(&mut self, wanted: Ipv4Addr, local: &LocalPort) {
        let Some(socket) = &mut self.socket else { return };
        let target = Interface { ip: wanted.octets(), ..Interface::default() };
        let frame = ArpFrame::new(arp::REQUEST, socket.interface(self.address, local), target);
        let everyone = socket.everyone.group(socket.record.qkey.get());
        // A full queue is like a lost packet.
        let _ = socket.tx.send_to(Inline(frame.as_bytes()), everyone, 0);
    }

    fn receive(&mut self, local: &mut LocalPort) -> Result<()> {
        for _ in 0..2 * DEPTH {
            let Some(socket) = &mut self.socket else { return Ok(()) };
            let Some(done) = socket.cq.poll_or_arm(Wake::Any)? else { return Ok(()) };
            done.result?;
            let (CompletionKind::Receive, Some(sender)) = (done.kind, done.sender()) else {
                continue;
            };
            let Some(buffer) = done.into_buffer() else { continue };
            let is_arp = buffer.starts_with(&arp::ETHERTYPE_ARP.to_be_bytes());
            let frame = ArpFrame::read_from_prefix(&buffer).ok().map(|(frame, _)| frame);
            socket.rx.post(buffer, 0)?;
            match frame.filter(ArpFrame::is_well_formed) {
                Some(frame) => self.handle(&frame, &sender, local),
                None => local.counts.malformed += u64::from(is_arp),
            }
        }
        local.due = local.now;
        Ok(())
    }

    fn handle(&mut self, frame: &ArpFrame, sender: &Sender, local: &mut LocalPort) {
        let (ip, gid) = (Ipv4Addr::from(frame.sender.ip), Ipv6Addr::from(frame.sender.gid));
        if ip == self.address {
            if gid != local.info.gid {
                tracing::warn!(%ip, %gid, "another port uses our IP address");
            }
            return;
        }
        if let Some(neighbour) = self.neighbours.get_mut(&ip) {
            *neighbour = Neighbour { gid: Some(gid), forget_at: local.now + MEMORY };
            local.has_news = true;
        }
        let asks_us = frame.operation == arp::REQUEST && frame.target.ip == self.address.octets();
        let Some(socket) = self.socket.as_mut().filter(|_| asks_us) else { return };
        let Ok(back) = self.domain.reply_handle(&local.port, sender) else {
            return local.counts.malformed += 1;
        };
        let reply = ArpFrame::new(arp::REPLY, socket.interface(self.address, local), frame.sender);
        let asker = back.recipient(frame.sender.queue_pair.value(), socket.record.qkey.get());
        let _ = socket.tx.send_to(Inline(reply.as_bytes()), asker, 0);
    }
}

impl Socket {
    fn open(
        record: MemberRecord,
        pkey_index: u16,
        domain: &ProtectionDomain,
        local: &LocalPort,
    ) -> Result<Self> {
        let cq = CompletionQueue::new(&local.port.context, 2 * DEPTH)?;
        // The group carries other nodes' IP broadcasts too.
        let mut pool = domain.buffer_pool(DEPTH as usize, Mtu::Bytes2048.bytes() as usize)?;
        let builder = domain.ud_queue_pair(&local.port, &cq).qkey(record.qkey.get());
        let builder = builder.pkey_index(pkey_index).inline_len(size_of::<ArpFrame>() as u32);
        let (tx, mut rx) = builder.send_depth(DEPTH).receive_depth(DEPTH).build()?.activate()?;
        for _ in 0..DEPTH {
            rx.post(pool.take()?, 0)?;
        }
        rx.attach(record.group_gid.into())?;
        let everyone = domain.address_handle(&local.port, &groups::path_of(&record))?;
        Ok(Self { tx, rx, cq, _pool: pool, everyone, record, pkey_index })
    }

    fn interface(&self, address: Ipv4Addr, local: &LocalPort) -> Interface {
        let queue_pair = Number::of(self.tx.queue_pair());
        Interface { queue_pair, gid: local.info.gid.octets(), ip: address.octets() }
    }
}
