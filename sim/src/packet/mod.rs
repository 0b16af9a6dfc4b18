//! InfiniBand packets as bytes: parsing, building and both CRCs.

#[cfg(test)]
mod tests;
mod variant_crc;

use mthca_abi::wire::header::{
    Aeth, AtomicAckEth, AtomicEth, Bth, Deth, Grh, INVARIANT_CRC_SIZE, Lrh, NextHeader, Operation,
    Reth, Transport, VARIANT_CRC_SIZE,
};
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::variant_crc::variant_crc;

const CRCS_SIZE: usize = INVARIANT_CRC_SIZE + VARIANT_CRC_SIZE;
const HEAD_SIZE: usize = size_of::<Lrh>() + size_of::<Grh>() + size_of::<Bth>();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Headers {
    pub lrh: Lrh,
    pub grh: Option<Grh>,
    pub bth: Bth,
    pub deth: Option<Deth>,
    pub reth: Option<Reth>,
    pub atomic: Option<AtomicEth>,
    pub aeth: Option<Aeth>,
    pub atomic_ack: Option<AtomicAckEth>,
    pub immediate: Option<U32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packet<'a> {
    pub headers: Headers,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Malformed {
    Length,
    NotTransport,
    InvariantCrc,
    VariantCrc,
}

fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, Malformed> {
    let (header, tail) = T::read_from_prefix(rest).map_err(|_| Malformed::Length)?;
    *rest = tail;
    Ok(header)
}

fn take_if<T: FromBytes>(present: bool, rest: &mut &[u8]) -> Result<Option<T>, Malformed> {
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
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (body, crcs) = bytes.split_last_chunk::<CRCS_SIZE>().ok_or(Malformed::Length)?;
        let (invariant, variant) = crcs.split_at(INVARIANT_CRC_SIZE);
        if variant != variant_crc(&bytes[..bytes.len() - VARIANT_CRC_SIZE]) {
            return Err(Malformed::VariantCrc);
        }
        let packet = Self::parse_body(body)?;
        if invariant != packet.headers.invariant_crc(body) {
            return Err(Malformed::InvariantCrc);
        }
        Ok(packet)
    }

    /// Parses what comes before the CRCs.
    #[inline(always)]
    pub fn parse_body(body: &'a [u8]) -> Result<Self, Malformed> {
        use Operation as Op;
        let rest = &mut &*body;
        let lrh: Lrh = take(rest)?;
        if usize::from(lrh.source.dwords()) * 4 != body.len() + INVARIANT_CRC_SIZE {
            return Err(Malformed::Length);
        }
        let grh: Option<Grh> = match lrh.route.next_header() {
            NextHeader::Bth => None,
            NextHeader::Grh => Some(take(rest)?),
            _ => return Err(Malformed::NotTransport),
        };
        let after_grh = rest.len() + INVARIANT_CRC_SIZE;
        if grh.is_some_and(|grh| usize::from(grh.payload_length.get()) != after_grh) {
            return Err(Malformed::Length);
        }
        let bth: Bth = take(rest)?;
        let opcode = bth.operation.opcode();
        let operation = opcode.operation();
        let names_memory = matches!(
            operation,
            Op::WriteFirst | Op::WriteOnly | Op::WriteOnlyWithImmediate | Op::ReadRequest
        );
        let headers = Headers {
            lrh,
            grh,
            bth,
            deth: take_if(opcode.transport() == Transport::Ud, rest)?,
            reth: take_if(names_memory, rest)?,
            atomic: take_if(matches!(operation, Op::CompareSwap | Op::FetchAdd), rest)?,
            aeth: take_if(operation.is_response() && operation != Op::ReadResponseMiddle, rest)?,
            atomic_ack: take_if(operation == Op::AtomicAcknowledge, rest)?,
            immediate: take_if(operation.has_immediate(), rest)?,
        };
        let len = rest.len().checked_sub(bth.operation.pad().into()).ok_or(Malformed::Length)?;
        Ok(Self { headers, payload: &rest[..len] })
    }

    /// Appends the packet to `out`, working out its lengths, padding and CRCs.
    pub fn emit(&self, out: &mut Vec<u8>) {
        let Headers { mut lrh, mut grh, mut bth, .. } = self.headers;
        let pad = self.payload.len().wrapping_neg() % 4;
        let start = out.len();
        let head_len = size_of::<Lrh>() + bytes_of(&grh).len() + size_of::<Bth>();
        // The first three headers hold lengths, so they are filled in last.
        out.extend_from_slice(&[0; HEAD_SIZE]);
        out.truncate(start + head_len);
        append(out, &self.headers.deth);
        append(out, &self.headers.reth);
        append(out, &self.headers.atomic);
        append(out, &self.headers.aeth);
        append(out, &self.headers.atomic_ack);
        append(out, &self.headers.immediate);
        out.extend_from_slice(self.payload);
        out.resize(out.len() + pad, 0);

        let len = out.len() - start + INVARIANT_CRC_SIZE;
        let head = &mut out[start..start + head_len];
        bth.operation.set_pad(pad as u8);
        lrh.source.set_dwords((len / 4) as u16);
        lrh.route.set_next_header(if grh.is_some() { NextHeader::Grh } else { NextHeader::Bth });
        head[..size_of::<Lrh>()].copy_from_slice(lrh.as_bytes());
        if let Some(grh) = &mut grh {
            grh.payload_length.set((len - size_of::<Lrh>() - size_of::<Grh>()) as u16);
            head[size_of::<Lrh>()..][..size_of::<Grh>()].copy_from_slice(grh.as_bytes());
        }
        head[head_len - size_of::<Bth>()..].copy_from_slice(bth.as_bytes());
        out.extend(self.headers.invariant_crc(&out[start..]));
        out.extend(variant_crc(&out[start..]));
    }
}

impl Headers {
    pub fn operation(&self) -> Operation {
        self.bth.operation.opcode().operation()
    }

    /// The CRC of `body`, which starts with these headers, with ones in place of the fields that
    /// a switch or a router may change.
    fn invariant_crc(&self, body: &[u8]) -> [u8; INVARIANT_CRC_SIZE] {
        const LRH: usize = size_of::<Lrh>();
        // A short packet is all in here, as each piece has a fixed cost.
        let mut head = [0; 128];
        let bth = LRH + bytes_of(&self.grh).len();
        let (first, rest) = body.split_at(body.len().min(head.len()));
        let head = &mut head[..first.len()];
        head.copy_from_slice(first);
        if self.grh.is_some() {
            head[..LRH].fill(0xff);
            // Traffic class, flow label and hop limit.
            head[LRH] |= 0x0f;
            head[LRH + 1..LRH + 4].fill(0xff);
            head[LRH + 7] = 0xff;
        } else {
            // The virtual lane.
            head[0] |= 0xf0;
        }
        head[bth + 4] = 0xff;

        let mut crc = crc32fast::Hasher::new();
        crc.update(head);
        if !rest.is_empty() {
            crc.update(rest);
        }
        crc.finalize().to_le_bytes()
    }
}

/// Bytes in a packet's payload at most, given the code in a context or in PortInfo.
pub(crate) const fn mtu_bytes(code: u8) -> usize {
    128 << code
}

/// The way by which a packet leaves or reaches a node. Ports are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub port: u8,
    /// It is addressed to the sending port, and never reaches the cable.
    pub loopback: bool,
}

/// The packets that a node sent in one turn, in one reused buffer.
#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    packets: Vec<(Route, std::ops::Range<usize>)>,
}

impl Outbox {
    /// Returns the packet's bytes.
    pub fn push(&mut self, route: Route, packet: &Packet) -> &[u8] {
        let start = self.bytes.len();
        packet.emit(&mut self.bytes);
        self.packets.push((route, start..self.bytes.len()));
        &self.bytes[start..]
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Route, &[u8])> {
        self.packets.iter().map(|(route, range)| (*route, &self.bytes[range.clone()]))
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.packets.clear();
    }
}
