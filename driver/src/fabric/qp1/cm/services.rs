//! The services that the port offers: listeners with their backlogs, and the UD queue pairs that
//! service ID resolution (SIDR) finds.
//!
//! Linux's counterparts in `core/cm.c` are `cm_insert_listen` and `cm_sidr_req_handler`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use mthca_abi::card::qp;
use mthca_abi::wire::cm::{NumberAndByte, SidrRepMsg, SidrReqMsg, SidrStatus, attribute};
use mthca_abi::wire::header::BthTransport;
use mthca_abi::wire::mad::Mad;
use zerocopy::transmute;

use super::messages;
use crate::error::{Error, Result, Service};
use crate::fabric::qp1::mad_agent::MadAgent;
use crate::fabric::qp1::port_cache::PortCache;
use crate::fabric::qp1::status::ListenerStatus;
use crate::fabric::qp1::two_way_map::TwoWayMap;
use crate::platform::Signal;
use crate::verbs::{MadAddress, UdQpRef, is_same_partition};
use crate::wake::Waiter;

/// The port numbers that we choose from, for a service that asks for port 0 and as a REQ's source
/// port.
pub const EPHEMERAL_PORTS: RangeInclusive<u16> = 0xc000..=0xffff;

/// The port's services, by service ID.
#[derive(Default)]
pub struct ServiceTable {
    listeners: BTreeMap<u64, ListenEntry>,
    sidr_services: BTreeMap<u64, SidrEntry>,
    #[cfg(feature = "raw")]
    pub sidr_listeners: BTreeMap<u64, super::SidrListener>,
    /// The ephemeral port that was chosen last. The next search begins after it, and so does not
    /// pass over the same taken ports each time.
    last_ephemeral: u16,
}

/// The local IDs of REQs, each with its place in the order of arrival.
pub type Backlog = TwoWayMap<u32, u64>;

/// The connection manager's side of a `Listener`.
pub struct ListenEntry {
    pub service: Service,
    pub transport: BthTransport,
    pub max_backlog: usize,
    /// The REQs that the application has not taken yet.
    pub backlog: Backlog,
    /// The listener's file descriptor. It is raised for as long as the backlog is not empty.
    pub signal: Arc<Signal>,
    pub waiter: Arc<Waiter>,
}

/// The connection manager's side of an `Advertisement`: what a SIDR_REP says about the service.
pub struct SidrEntry {
    pub service: Service,
    pub qp: UdQpRef,
    pub private_data: [u8; 136],
}

impl ListenEntry {
    pub(super) fn is_full(&self) -> bool {
        self.backlog.len() >= self.max_backlog
    }

    fn wake(&self) {
        self.signal.raise();
        self.waiter.wake();
    }
}

impl ServiceTable {
    pub fn count(&self) -> usize {
        self.listeners.len() + self.sidr_services.len()
    }

    pub fn status(&self) -> Vec<ListenerStatus> {
        let status = |service, transport: &str, (waiting, backlog)| ListenerStatus {
            service,
            transport: transport.into(),
            waiting,
            backlog,
        };
        let listeners = self.listeners.values().map(|entry| {
            let transport = if entry.transport == BthTransport::Rc { "rc" } else { "uc" };
            status(entry.service, transport, (entry.backlog.len(), entry.max_backlog))
        });
        let all = listeners
            .chain(self.sidr_services.values().map(|entry| status(entry.service, "ud", (0, 0))));
        #[cfg(feature = "raw")]
        let all = all.chain(self.sidr_listeners.iter().map(|(&id, listener)| {
            status(Service::from_id(id), "ud", listener.waiting_of_backlog())
        }));
        all.collect()
    }

    /// Returns `wanted` if it is not in use, or for port number 0 a free ephemeral port.
    pub fn find_free(&mut self, wanted: Service, transport: qp::ServiceType) -> Result<Service> {
        let is_free = |service: &Service| match transport {
            qp::ServiceType::Ud => !self.sidr_services.contains_key(&service.id(transport)),
            _ => !self.listeners.contains_key(&service.id(transport)),
        };
        if wanted != Service::Port(0) {
            return Some(wanted).filter(is_free).ok_or(Error::ServiceInUse(wanted));
        }
        let after_last = |step| self.last_ephemeral.wrapping_add(step) | EPHEMERAL_PORTS.start();
        let mut numbers = (1..=EPHEMERAL_PORTS.len() as u16).map(after_last);
        let found = numbers.find(|&number| is_free(&Service::Port(number)));
        self.last_ephemeral = found.ok_or(Error::ServiceInUse(wanted))?;
        Ok(Service::Port(self.last_ephemeral))
    }

    pub fn add_listener(&mut self, service_id: u64, listener: ListenEntry) {
        self.listeners.insert(service_id, listener);
    }

    pub(super) fn listener(&self, service_id: u64) -> Option<&ListenEntry> {
        self.listeners.get(&service_id)
    }

    /// Removes a listener, and returns its backlog.
    pub(super) fn remove_listener(&mut self, service_id: u64) -> Vec<u32> {
        let Some(listener) = self.listeners.remove(&service_id) else { return Vec::new() };
        listener.waiter.wake();
        listener.backlog.keys_with(..).collect()
    }

    /// Adds a REQ to a listener's backlog, and wakes the application.
    pub(super) fn push_req(&mut self, service_id: u64, local_id: u32) {
        if let Some(listener) = self.listeners.get_mut(&service_id) {
            let place = listener.backlog.greatest_value().map_or(0, |last| last + 1);
            listener.backlog.insert(local_id, place);
            listener.wake();
        }
    }

    /// Takes the oldest REQ from a listener's backlog, and returns its local ID.
    pub(super) fn pop_req(&mut self, service_id: u64) -> Option<u32> {
        let oldest = self.listener(service_id)?.backlog.keys_with(..).next()?;
        self.remove_req(service_id, oldest);
        Some(oldest)
    }

    /// Removes a REQ from a listener's backlog, if it is there.
    pub(super) fn remove_req(&mut self, service_id: u64, local_id: u32) {
        let Some(listener) = self.listeners.get_mut(&service_id) else { return };
        if listener.backlog.remove(local_id).is_some() && listener.backlog.len() == 0 {
            listener.signal.clear();
        }
    }

    pub(super) fn wake_all(&self) {
        self.listeners.values().for_each(ListenEntry::wake);
    }

    pub fn add_sidr_service(&mut self, service_id: u64, entry: SidrEntry) {
        self.sidr_services.insert(service_id, entry);
    }

    pub fn remove_sidr_service(&mut self, service_id: u64) {
        self.sidr_services.remove(&service_id);
    }

    /// Answers a SIDR_REQ with a SIDR_REP. No state is kept, so a duplicate is simply answered
    /// again.
    pub(super) fn handle_sidr_req(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        own_ip: Option<Ipv4Addr>,
        port: &PortCache,
        mads: &mut MadAgent,
    ) {
        let SidrReqMsg { request_id: id, pkey, service_id, private_data, .. } =
            transmute!(mad.data);
        #[cfg(feature = "raw")]
        if let (Some(listener), Some(own_ip)) =
            (self.sidr_listeners.get_mut(&service_id.get()), own_ip)
            && port.partitions().allows(pkey.get())
            && listener.receive(mad, from, own_ip, mads)
        {
            return;
        }
        let found = self.sidr_services.get(&service_id.get()).filter(|entry| {
            let qp_exists = entry.qp.attachments.strong_count() > 0;
            qp_exists
                && is_same_partition(pkey.get(), port.partitions().pkey(entry.qp.pkey_index))
                && messages::parse_req_private_data(entry.service, &private_data, own_ip).is_some()
        });
        let rep = SidrRepMsg { request_id: id, service_id, ..SidrRepMsg::default() };
        let rep = match found {
            Some(SidrEntry { qp, private_data, .. }) => SidrRepMsg {
                status: SidrStatus::Success,
                qpn: NumberAndByte::new().with_number(qp.qpn),
                qkey: qp.qkey.into(),
                private_data: *private_data,
                ..rep
            },
            None => SidrRepMsg { status: SidrStatus::Unsupported, ..rep },
        };
        mads.send(messages::in_transaction(mad, attribute::SIDR_REP, transmute!(rep)), *from);
    }
}
