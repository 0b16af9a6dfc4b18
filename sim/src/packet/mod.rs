//! InfiniBand packets as bytes: parsing, building, the ICRC and the VCRC.
//!
//! The headers that each opcode has are those of the table in Linux's `rxe_opcode.c`. With a GRH,
//! the ICRC masks the LRH, IPv6 and BTH fields that `rxe_icrc_hdr` in `rxe_icrc.c` does. A test
//! parses and rebuilds Wireshark's sample capture of a real fabric, with both CRCs.

#[cfg(test)]
mod tests;
mod vcrc;

use mthca_abi::wire::header::{
    Aeth, AtomicAckEth, AtomicEth, Bth, BthTransport, Deth, Grh, ICRC_SIZE, Lnh, Lrh,
    PacketOperation, Reth, VCRC_SIZE,
};
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::vcrc::vcrc;

const CRCS_SIZE: usize = ICRC_SIZE + VCRC_SIZE;
/// The most bytes from the start of the LRH to the end of the BTH.
const HEAD_SIZE: usize = size_of::<Lrh>() + size_of::<Grh>() + size_of::<Bth>();

/// A packet's headers, in their order on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Headers {
    pub lrh: Lrh,
    pub grh: Option<Grh>,
    pub bth: Bth,
    pub deth: Option<Deth>,
    pub reth: Option<Reth>,
    pub atomic_eth: Option<AtomicEth>,
    pub aeth: Option<Aeth>,
    pub atomic_ack_eth: Option<AtomicAckEth>,
    pub immediate: Option<U32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packet<'a> {
    pub headers: Headers,
    pub payload: &'a [u8],
}

/// The part of a packet that is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PacketError {
    Length,
    /// The LRH announces a raw packet, which has no BTH.
    NotTransport,
    InvariantCrc,
    VariantCrc,
}

/// What a fabric's packets have in their last two bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Vcrc {
    #[default]
    Computed,
    /// Zeros, on a fabric whose cables are sockets. The VCRC protects only a cable, a socket damages
    /// nothing, and no step of simulating a packet costs more.
    Blank,
}

fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, PacketError> {
    let (header, tail) = T::read_from_prefix(rest).map_err(|_| PacketError::Length)?;
    *rest = tail;
    Ok(header)
}

fn take_if<T: FromBytes>(present: bool, rest: &mut &[u8]) -> Result<Option<T>, PacketError> {
    present.then(|| take(rest)).transpose()
}

fn bytes_of<T: IntoBytes + Immutable>(header: &Option<T>) -> &[u8] {
    header.as_ref().map_or(&[], T::as_bytes)
}

#[inline(always)]
fn append<T: IntoBytes + Immutable>(out: &mut Vec<u8>, header: &Option<T>) {
    if let Some(header) = header {
        out.extend_from_slice(header.as_bytes());
    }
}

impl<'a> Packet<'a> {
    /// Parses a whole packet and checks its CRCs.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, PacketError> {
        Self::parse_with(bytes, Vcrc::Computed)
    }

    /// Parses a whole packet, and checks its ICRC and any VCRC.
    #[inline(always)]
    pub fn parse_with(bytes: &'a [u8], kind: Vcrc) -> Result<Self, PacketError> {
        let (body, crcs) = bytes.split_last_chunk::<CRCS_SIZE>().ok_or(PacketError::Length)?;
        let (invariant, variant) = crcs.split_at(ICRC_SIZE);
        if kind == Vcrc::Computed && variant != vcrc(&bytes[..bytes.len() - VCRC_SIZE]) {
            return Err(PacketError::VariantCrc);
        }
        let packet = Self::parse_body(body)?;
        if invariant != packet.headers.icrc(body) {
            return Err(PacketError::InvariantCrc);
        }
        Ok(packet)
    }

    /// Parses a whole packet, and ignores its CRCs.
    pub fn parse_unchecked(bytes: &'a [u8]) -> Result<Self, PacketError> {
        Self::parse_body(bytes.split_last_chunk::<CRCS_SIZE>().ok_or(PacketError::Length)?.0)
    }

    /// Parses a packet without its CRCs: from the LRH to the end of the padded payload.
    #[inline(always)]
    pub fn parse_body(body: &'a [u8]) -> Result<Self, PacketError> {
        use PacketOperation as Op;
        let rest = &mut &*body;
        let lrh: Lrh = take(rest)?;
        if usize::from(lrh.source.packet_length()) * 4 != body.len() + ICRC_SIZE {
            return Err(PacketError::Length);
        }
        let grh: Option<Grh> = match lrh.route.lnh() {
            Lnh::IbaLocal => None,
            Lnh::IbaGlobal => Some(take(rest)?),
            _ => return Err(PacketError::NotTransport),
        };
        let after_grh = rest.len() + ICRC_SIZE;
        if grh.is_some_and(|grh| usize::from(grh.payload_length.get()) != after_grh) {
            return Err(PacketError::Length);
        }
        let bth: Bth = take(rest)?;
        let opcode = bth.operation.opcode();
        let operation = opcode.operation();
        let names_memory = matches!(
            operation,
            Op::RdmaWriteFirst
                | Op::RdmaWriteOnly
                | Op::RdmaWriteOnlyWithImmediate
                | Op::RdmaReadRequest
        );
        let headers = Headers {
            lrh,
            grh,
            bth,
            deth: take_if(opcode.transport() == BthTransport::Ud, rest)?,
            reth: take_if(names_memory, rest)?,
            atomic_eth: take_if(matches!(operation, Op::CompareSwap | Op::FetchAdd), rest)?,
            aeth: take_if(
                operation.is_response() && operation != Op::RdmaReadResponseMiddle,
                rest,
            )?,
            atomic_ack_eth: take_if(operation == Op::AtomicAcknowledge, rest)?,
            immediate: take_if(operation.has_immediate(), rest)?,
        };
        let len =
            rest.len().checked_sub(bth.operation.pad_count().into()).ok_or(PacketError::Length)?;
        Ok(Self { headers, payload: &rest[..len] })
    }

    /// Appends the packet to `out`, working out its lengths, padding and CRCs.
    pub fn emit(&self, out: &mut Vec<u8>) {
        self.emit_with(out, Vcrc::Computed);
    }

    fn emit_with(&self, out: &mut Vec<u8>, kind: Vcrc) {
        let Headers { mut lrh, mut grh, mut bth, .. } = self.headers;
        let pad = self.payload.len().wrapping_neg() % 4;
        let start = out.len();
        let head_len = size_of::<Lrh>() + bytes_of(&grh).len() + size_of::<Bth>();
        // The LRH, GRH and BTH hold lengths, so they are filled in last.
        out.extend_from_slice(&[0; HEAD_SIZE]);
        out.truncate(start + head_len);
        append(out, &self.headers.deth);
        append(out, &self.headers.reth);
        append(out, &self.headers.atomic_eth);
        append(out, &self.headers.aeth);
        append(out, &self.headers.atomic_ack_eth);
        append(out, &self.headers.immediate);
        out.extend_from_slice(self.payload);
        out.resize(out.len() + pad, 0);

        let len = out.len() - start + ICRC_SIZE;
        let head = &mut out[start..start + head_len];
        bth.operation.set_pad_count(pad as u8);
        lrh.source.set_packet_length((len / 4) as u16);
        lrh.route.set_lnh(if grh.is_some() { Lnh::IbaGlobal } else { Lnh::IbaLocal });
        head[..size_of::<Lrh>()].copy_from_slice(lrh.as_bytes());
        if let Some(grh) = &mut grh {
            grh.payload_length.set((len - size_of::<Lrh>() - size_of::<Grh>()) as u16);
            head[size_of::<Lrh>()..][..size_of::<Grh>()].copy_from_slice(grh.as_bytes());
        }
        head[head_len - size_of::<Bth>()..].copy_from_slice(bth.as_bytes());
        out.extend(self.headers.icrc(&out[start..]));
        out.extend(if kind == Vcrc::Computed { vcrc(&out[start..]) } else { [0; VCRC_SIZE] });
    }
}

/// A copy of a whole packet, with the right VCRC.
pub(crate) fn with_vcrc(packet: &[u8]) -> Vec<u8> {
    let covered = &packet[..packet.len().saturating_sub(VCRC_SIZE)];
    [covered, &vcrc(covered)].concat()
}

impl Headers {
    pub fn operation(&self) -> PacketOperation {
        self.bth.operation.opcode().operation()
    }

    /// The invariant CRC of `body`, which starts with these headers. Ones stand in for the fields
    /// that a switch or a router may change.
    fn icrc(&self, body: &[u8]) -> [u8; ICRC_SIZE] {
        const LRH: usize = size_of::<Lrh>();
        // The buffer is large enough for all of a short packet, as each update of the CRC has a
        // fixed cost.
        let mut head = [0; 128];
        let bth = LRH + bytes_of(&self.grh).len();
        let (first, rest) = body.split_at(body.len().min(head.len()));
        let head = &mut head[..first.len()];
        head.copy_from_slice(first);
        if self.grh.is_some() {
            head[..LRH].fill(0xff);
            // A router may change the GRH's traffic class, flow label and hop limit.
            head[LRH] |= 0x0f;
            head[LRH + 1..LRH + 4].fill(0xff);
            head[LRH + 7] = 0xff;
        } else {
            // A switch may change the LRH's VL.
            head[0] |= 0xf0;
        }
        // The BTH's reserved byte, before the destination QPN, is variant too.
        head[bth + 4] = 0xff;

        let mut crc = crc32fast::Hasher::new();
        crc.update(head);
        if !rest.is_empty() {
            crc.update(rest);
        }
        crc.finalize().to_le_bytes()
    }
}

/// The largest payload in bytes, given the MTU code of a QP context or of PortInfo.
pub(crate) const fn mtu_bytes(code: u8) -> usize {
    128 << code
}

/// The port by which a packet leaves or reaches a node. Ports are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortRoute {
    pub port: u8,
    /// The packet is looped back to the sending port, and never reaches the cable.
    pub loopback: bool,
}

/// The packets that a node sent in one turn, in one reused buffer.
#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    packets: Vec<(PortRoute, std::ops::Range<usize>)>,
    pub vcrc: Vcrc,
}

impl Outbox {
    /// Builds and queues a packet, and returns its bytes.
    pub fn push(&mut self, route: PortRoute, packet: &Packet) -> &[u8] {
        let start = self.bytes.len();
        packet.emit_with(&mut self.bytes, self.vcrc);
        self.packets.push((route, start..self.bytes.len()));
        &self.bytes[start..]
    }

    /// Queues a packet that is built already, and returns its bytes.
    pub fn push_bytes<'a>(&mut self, route: PortRoute, packet: &'a [u8]) -> &'a [u8] {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(packet);
        self.packets.push((route, start..self.bytes.len()));
        packet
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PortRoute, &[u8])> {
        self.packets.iter().map(|(route, range)| (*route, &self.bytes[range.clone()]))
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.packets.clear();
    }
}
