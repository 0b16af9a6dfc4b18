//! Watching, losing and forging the datagrams of QP1.

use std::sync::{Arc, Mutex};

use mthca::Device;
use mthca::sim::{Fabric, Fate};
use mthca_abi::card::Number;
use mthca_abi::wire::cm::{self, attribute};
use mthca_abi::wire::header::{
    Bth, BthOpcode, BthOperation, DEFAULT_PKEY, Deth, Grh, INVARIANT_CRC_SIZE, Lrh, LrhRoute,
    LrhSource, NextHeader,
};
use mthca_abi::wire::mad::{BASE_VERSION, Class, Mad, MadHeader, Method, QP1_QKEY};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::A_MOMENT;
use crate::support::dialing::{listen, rc};
use crate::support::{Cards, port};

/// The MADs that have been put on a cable, whatever became of them.
pub struct Tap(Arc<Mutex<Vec<Mad>>>);

/// Plays card 0's QP1 towards card 1, whose MADs never reach the real one.
pub struct Impostor {
    pub lid: u16,
    pub tap: Tap,
    target: u16,
    fabric: Fabric,
}

pub fn lid(device: &Device) -> u16 {
    port(device).info().unwrap().lid
}

/// The MAD in a packet for QP1.
pub fn mad_in(packet: &[u8]) -> Option<Mad> {
    let (lrh, rest) = Lrh::read_from_prefix(packet).ok()?;
    let grh_len = if lrh.route.next_header() == NextHeader::Grh { size_of::<Grh>() } else { 0 };
    let (bth, rest) = Bth::read_from_prefix(&rest[grh_len..]).ok()?;
    let (mad, _) = Mad::read_from_prefix(rest.get(size_of::<Deth>()..)?).ok()?;
    (bth.destination_qp.value() == 1).then_some(mad)
}

/// Which of the connection manager's messages it is.
pub fn message(mad: &Mad) -> Option<u16> {
    (mad.header.class == Class::Communication).then_some(mad.header.attribute_id.get())
}

pub fn header(class: Class, class_version: u8, method: Method, attribute: u16) -> MadHeader {
    MadHeader {
        base_version: BASE_VERSION,
        class,
        class_version,
        method,
        transaction: 0x0102_0304_0506_0708.into(),
        attribute_id: attribute.into(),
        ..MadHeader::default()
    }
}

pub fn cm_mad(attribute: u16, data: [u8; 232]) -> Mad {
    Mad { header: header(Class::Communication, cm::CLASS_VERSION, Method::Send, attribute), data }
}

/// A true request from `a` to `b`'s `SERVICE_ID`, of which neither has kept anything.
pub fn sample_request(fabric: &Fabric, cards: &Cards) -> cm::Request {
    let tap = Tap::losing(fabric, |_| true);
    let client = rc(&cards.a).dial(listen::<mthca::Rc>(&cards.b).1);
    fabric.advance(A_MOMENT);
    drop(client);
    fabric.advance(A_MOMENT);
    let request = tap.take().into_iter().find(|mad| message(mad) == Some(attribute::REQUEST));
    transmute!(request.unwrap().data)
}

/// A packet from QP1 to QP1, without its CRCs.
pub fn packet(from: u16, to: u16, payload: &[u8]) -> Vec<u8> {
    let pad = payload.len().wrapping_neg() % 4;
    let operation = BthOperation::new().with_opcode(BthOpcode::UdSendOnly).with_pkey(DEFAULT_PKEY);
    let operation = operation.with_pad(pad as u8);
    let bth = Bth { operation, destination_qp: Number::of(1), ..Bth::default() };
    let deth = Deth { qkey: QP1_QKEY.into(), source_qp: Number::of(1) };
    let rest = [bth.as_bytes(), deth.as_bytes(), payload, &[0; 3][..pad]].concat();
    let dwords = (size_of::<Lrh>() + rest.len() + INVARIANT_CRC_SIZE) / 4;
    let lrh = Lrh {
        route: LrhRoute::new().with_next_header(NextHeader::Bth).with_destination_lid(to),
        source: LrhSource::new().with_dwords(dwords as u16).with_lid(from),
    };
    [lrh.as_bytes(), &rest].concat()
}

impl Tap {
    /// Any other packet is delivered.
    pub fn new(fabric: &Fabric, mut decide: impl FnMut(&Mad) -> Fate + Send + 'static) -> Self {
        let tap = Self(Arc::default());
        let seen = Arc::clone(&tap.0);
        fabric.intercept_packets(move |packet| {
            let Some(mad) = mad_in(packet) else { return Fate::Deliver };
            seen.lock().unwrap().push(mad);
            decide(&mad)
        });
        tap
    }

    pub fn watching(fabric: &Fabric) -> Self {
        Self::new(fabric, |_| Fate::Deliver)
    }

    /// Loses some of the connection manager's messages.
    pub fn losing(fabric: &Fabric, is_lost: impl Fn(u16) -> bool + Send + 'static) -> Self {
        Self::new(fabric, move |mad| Fate::lose_if(message(mad).is_some_and(&is_lost)))
    }

    /// Gives the first message of one kind a fate of its own.
    pub fn once(fabric: &Fabric, kind: u16, fate: Fate) -> Self {
        let mut fate = Some(fate);
        Self::new(fabric, move |mad| {
            fate.take_if(|_| message(mad) == Some(kind)).unwrap_or(Fate::Deliver)
        })
    }

    /// Those since the last call, as for the next.
    pub fn take(&self) -> Vec<Mad> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn messages(&self) -> Vec<u16> {
        self.take().iter().filter_map(message).collect()
    }
}

impl Impostor {
    pub fn new(fabric: &Fabric, cards: &Cards) -> Self {
        let tap = Tap::new(fabric, |_| Fate::Lose);
        Self { lid: lid(&cards.a), tap, target: lid(&cards.b), fabric: fabric.clone() }
    }

    pub fn send(&self, payload: &[u8]) {
        self.fabric.inject_packet(1, 1, &packet(self.lid, self.target, payload)).unwrap();
    }

    /// Returns the answer, if there is one.
    #[track_caller]
    pub fn ask(&self, payload: &(impl IntoBytes + zerocopy::Immutable + ?Sized)) -> Option<Mad> {
        self.send(payload.as_bytes());
        self.hear()
    }

    #[track_caller]
    pub fn hear(&self) -> Option<Mad> {
        self.fabric.advance(A_MOMENT / 10);
        let mut heard = self.tap.take();
        assert!(heard.len() <= 1, "{heard:?}");
        heard.pop()
    }
}
