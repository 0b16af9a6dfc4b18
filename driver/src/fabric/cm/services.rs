//! What the port offers: listeners with their backlogs, and datagram services.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::Waker;

use mthca_abi::card::qp;
use mthca_abi::wire::cm::{Lookup, LookupReply, LookupStatus, NumberAndByte, attribute};
use mthca_abi::wire::header::Transport;
use mthca_abi::wire::mad::Mad;
use zerocopy::transmute;

use super::messages;
use crate::error::{Error, Result};
use crate::fabric::address::Service;
use crate::fabric::local::LocalPort;
use crate::platform::Signal;
use crate::verbs::{Listing, MadAddress};

/// The numbers that port number 0 may stand for.
pub const FREE_PORTS: RangeInclusive<u16> = 0xc000..=0xffff;

/// By service ID.
#[derive(Default)]
pub struct Services {
    listeners: BTreeMap<u64, Listening>,
    advertised: BTreeMap<u64, Advertised>,
}

pub struct Listening {
    pub service: Service,
    pub transport: Transport,
    pub backlog: usize,
    /// The sessions that the application has not taken yet.
    pub offers: VecDeque<u32>,
    /// Raised for as long as there are any.
    pub signal: Arc<Signal>,
    pub waker: Option<Waker>,
}

pub struct Advertised {
    pub service: Service,
    pub queue_pair: Listing,
    pub private_data: [u8; 136],
}

impl Listening {
    pub(super) fn is_full(&self) -> bool {
        self.offers.len() >= self.backlog
    }

    fn wake(&mut self, local: &mut LocalPort) {
        self.signal.raise();
        local.wakers.extend(self.waker.take());
    }
}

impl Services {
    pub fn count(&self) -> usize {
        self.listeners.len() + self.advertised.len()
    }

    /// Checks that `wanted` is free, and gives port number 0 a real one.
    pub fn claim(&self, wanted: Service, transport: qp::Service) -> Result<Service> {
        let is_free = |service: &Service| match transport {
            qp::Service::Ud => !self.advertised.contains_key(&service.id(transport)),
            _ => !self.listeners.contains_key(&service.id(transport)),
        };
        let found = match wanted {
            Service::Port(0) => FREE_PORTS.map(Service::Port).find(is_free),
            _ => Some(wanted).filter(is_free),
        };
        found.ok_or(Error::ServiceInUse(wanted))
    }

    pub fn listen(&mut self, service_id: u64, listening: Listening) {
        self.listeners.insert(service_id, listening);
    }

    pub fn listener(&mut self, service_id: u64) -> Option<&mut Listening> {
        self.listeners.get_mut(&service_id)
    }

    /// Returns its backlog.
    pub(super) fn stop_listening(
        &mut self,
        service_id: u64,
        local: &mut LocalPort,
    ) -> VecDeque<u32> {
        let Some(listening) = self.listeners.remove(&service_id) else { return VecDeque::new() };
        local.wakers.extend(listening.waker);
        listening.offers
    }

    pub(super) fn offer(&mut self, service_id: u64, session: u32, local: &mut LocalPort) {
        if let Some(listening) = self.listener(service_id) {
            listening.offers.push_back(session);
            listening.wake(local);
        }
    }

    pub(super) fn take(&mut self, service_id: u64) -> Option<u32> {
        let oldest = *self.listener(service_id)?.offers.front()?;
        self.withdraw(service_id, oldest);
        Some(oldest)
    }

    pub(super) fn withdraw(&mut self, service_id: u64, session: u32) {
        let Some(listening) = self.listener(service_id) else { return };
        let place = listening.offers.iter().position(|&offer| offer == session);
        if place.and_then(|place| listening.offers.remove(place)).is_some()
            && listening.offers.is_empty()
        {
            listening.signal.clear();
        }
    }

    pub(super) fn wake_all(&mut self, local: &mut LocalPort) {
        self.listeners.values_mut().for_each(|listening| listening.wake(local));
    }

    pub fn advertise(&mut self, service_id: u64, advertised: Advertised) {
        self.advertised.insert(service_id, advertised);
    }

    pub fn stop_advertising(&mut self, service_id: u64) {
        self.advertised.remove(&service_id);
    }

    /// Answers a SIDR_REQ. That keeps no state, so a repeated one needs no care.
    pub(super) fn look_up(
        &self,
        mad: &Mad,
        from: &MadAddress,
        own_ip: Option<Ipv4Addr>,
        local: &mut LocalPort,
    ) {
        let Lookup { id, pkey, service_id, private_data, .. } = transmute!(mad.data);
        let found = self.advertised.get(&service_id.get()).filter(|advertised| {
            let Listing { pkey_index, attachments, .. } = &advertised.queue_pair;
            attachments.strong_count() > 0
                && local.pkey_index(pkey.get()) == local.pkey_index(local.pkey(*pkey_index))
                && messages::open_data(advertised.service, &private_data, own_ip).is_some()
        });
        let reply = LookupReply { id, service_id, ..LookupReply::default() };
        let reply = match found {
            Some(Advertised { queue_pair, private_data, .. }) => LookupReply {
                status: LookupStatus::Found,
                queue_pair: NumberAndByte::new().with_number(queue_pair.number),
                qkey: queue_pair.qkey.into(),
                private_data: *private_data,
                ..reply
            },
            None => LookupReply { status: LookupStatus::NoSuchService, ..reply },
        };
        local.send(messages::answer(mad, attribute::LOOKUP_REPLY, transmute!(reply)), *from);
    }
}
