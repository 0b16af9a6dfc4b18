//! A port's general services: QP1, and who gets what arrives on it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use mthca_abi::card::command::MadInput;
use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_abi::wire::mad::{BASE_VERSION, Class, Mad, MadHeader, Method, status};
use zerocopy::transmute;

use super::arp::Arp;
use super::cm::ConnectionManager;
use super::groups::Groups;
use super::local::{LocalPort, ManagementInfo};
use super::manager::Manager;
use super::query;
use crate::error::{Error, Result};
use crate::hca::{Event, QueuePairEvent, Subscription};
use crate::platform::Deadline;
use crate::verbs::{MadAddress, ManagementQp, Port, ProtectionDomain};

/// How long closing the card waits for its last goodbyes to leave.
const FAREWELL: Duration = Duration::from_millis(100);
const FAREWELL_INTERVAL: Duration = Duration::from_micros(100);

pub struct Node {
    pub local: LocalPort,
    pub cm: ConnectionManager,
    pub groups: Groups,
    pub arp: Option<Arp>,
    /// Calls that poll a query themselves. They are woken by news, or at `pollers_due`.
    pollers: Vec<Waker>,
    pollers_due: Duration,
    /// `None` from a failure until it has been made anew.
    qp: Option<ManagementQp>,
    events: Arc<Subscription>,
    /// Whether a manager may have changed the port since it was last read.
    is_stale: bool,
    domain: ProtectionDomain,
}

impl Node {
    pub fn start(
        domain: &ProtectionDomain,
        port: &Port,
        manager: Option<&Manager>,
    ) -> Result<Self> {
        let events = port.context.hca.subscribers.subscribe()?;
        let local = LocalPort::new(port, manager.map(Manager::status))?;
        Ok(Self {
            cm: ConnectionManager::new(&local),
            local,
            groups: Groups::default(),
            arp: None,
            pollers: Vec::new(),
            pollers_due: Duration::MAX,
            qp: Some(ManagementQp::general(domain, port)?),
            events,
            is_stale: false,
            domain: domain.clone(),
        })
    }

    /// Does what is due, and leaves in `local.due` when to be called again.
    pub fn step(&mut self, mut manager: Option<&mut Manager>) -> Result<()> {
        self.local.due = Duration::MAX;
        // Deadlines run out even while the card refuses to serve QP1.
        let served = self.follow_events().and_then(|()| self.receive(manager.as_deref_mut()));
        self.local.manager_status = manager.map(|manager| manager.status());
        self.groups.step(&mut self.local);
        if let Some(arp) = &mut self.arp {
            arp.step(&self.groups, &mut self.local);
        }
        self.cm.step(&mut self.arp, &mut self.local);
        self.local.queries.retain(|_, answer| answer.strong_count() > 0);
        if std::mem::take(&mut self.local.has_news) || self.local.has_reached(self.pollers_due) {
            self.local.wakers.append(&mut self.pollers);
            self.pollers_due = Duration::MAX;
        }
        served
    }

    /// For a call that has just polled a query in vain.
    pub fn wake_to_poll(&mut self, waker: &Waker) {
        self.pollers_due = self.pollers_due.min(self.local.due);
        if !self.pollers.iter().any(|known| known.will_wake(waker)) {
            self.pollers.push(waker.clone());
        }
    }

    /// For one that gives up. Without a link, no news would come to clear its waker and query away.
    pub fn tidy_up(&mut self) {
        self.local.wakers.append(&mut self.pollers);
        self.local.due = self.local.now;
    }

    /// Gives the card as much of the outbox as it has room for. Each completion is a step.
    pub fn flush(&mut self) {
        while let (Some(qp), Some((mad, to))) = (&mut self.qp, self.local.outbox.front()) {
            match qp.send(mad, to, self.local.pkey(to.pkey_index)) {
                Ok(false) => return,
                Ok(true) => self.local.counts.sent += 1,
                Err(_) => self.local.counts.discarded += 1,
            }
            self.local.outbox.pop_front();
        }
    }

    pub fn ip_address(&self) -> Option<Ipv4Addr> {
        self.arp.as_ref().map(|arp| arp.address)
    }

    pub fn set_ip_address(&mut self, address: Option<Ipv4Addr>) {
        let (groups, local) = (&mut self.groups, &mut self.local);
        // In this order the port stays in the group.
        let new = address.map(|address| Arp::start(address, &self.domain, groups, local));
        if let Some(old) = std::mem::replace(&mut self.arp, new) {
            groups.leave(old.group, local);
            // Another thread may still be waiting for that address.
            self.tidy_up();
        }
    }

    pub fn info(&self) -> ManagementInfo {
        ManagementInfo {
            connections: self.cm.connections(),
            services: self.cm.services.count(),
            groups: self.groups.count(),
            queries: self.local.queries.values().filter(|query| query.strong_count() > 0).count(),
            ..self.local.counts
        }
    }

    /// Wakes everyone who waits, as the card has failed.
    pub fn abandon(&mut self) {
        self.local.wakers.append(&mut self.pollers);
        self.cm.abandon(&mut self.local);
    }

    /// Lets the last messages leave. Nobody stays to repeat them.
    pub fn close(mut self) {
        self.set_ip_address(None);
        let hca = Arc::clone(&self.local.hca);
        let deadline = Deadline::after(hca.platform(), FAREWELL);
        while hca.firmware.stopped().is_none() && deadline.remaining().is_some() {
            self.flush();
            let Some(qp) = self.qp.as_mut().filter(|qp| !qp.is_idle()) else { return };
            hca.platform().pause(FAREWELL_INTERVAL);
            if qp.receive(&mut Vec::new()).is_err() {
                return;
            }
        }
    }

    fn follow_events(&mut self) -> Result<()> {
        while let Some(event) = self.events.pop() {
            self.is_stale |= match event {
                Event::PortActive { port }
                | Event::PortDown { port }
                | Event::LidChanged { port }
                | Event::PkeysChanged { port }
                | Event::SubnetManagerChanged { port }
                | Event::ClientReregister { port } => port == self.local.port.number(),
                Event::QueuePair { number, event: QueuePairEvent::CommunicationEstablished } => {
                    self.cm.first_packet(number, &mut self.local);
                    false
                }
                other => matches!(other, Event::Lost { .. }),
            };
        }
        if self.is_stale {
            self.local.refresh()?;
            self.groups.rejoin_all();
            self.is_stale = false;
        }
        Ok(())
    }

    fn receive(&mut self, mut manager: Option<&mut Manager>) -> Result<()> {
        let qp = match &mut self.qp {
            Some(qp) => qp,
            stopped => stopped.insert(ManagementQp::general(&self.domain, &self.local.port)?),
        };
        let mut received = Vec::new();
        let outcome = qp.receive(&mut received);
        if matches!(outcome, Err(Error::Work(_) | Error::Poll(_))) {
            self.qp = None;
        }
        if outcome? {
            self.local.due = self.local.now;
        }
        let mut served = Ok(());
        for arrival in received {
            self.local.counts.received += 1;
            match arrival.filter(|(mad, from)| is_well_formed(&mad.header, from)) {
                Some((mad, from)) => {
                    served = served.and(self.dispatch(&mad, &from, manager.as_deref_mut()));
                }
                None => self.local.counts.malformed += 1,
            }
        }
        served
    }

    fn dispatch(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        manager: Option<&mut Manager>,
    ) -> Result<()> {
        let (own_ip, local) = (self.ip_address(), &mut self.local);
        let answer = match (mad.header.class, mad.header.method) {
            (Class::Communication, Method::Send) => {
                self.cm.receive(mad, from, own_ip, local);
                return Ok(());
            }
            // None of these is ever answered.
            (_, method)
                if method.is_response()
                    || [Method::Send, Method::Trap, Method::Report].contains(&method) =>
            {
                query::deliver(mad, from, local);
                return Ok(());
            }
            (Class::Performance | Class::Vendor9 | Class::Vendor10, Method::Get | Method::Set) => {
                let input = MadInput {
                    mad: transmute!(*mad),
                    local_qp: 1.into(),
                    remote_qp: from.queue_pair.into(),
                    source: from.route,
                    pkey_index: from.pkey_index.into(),
                    grh: transmute!(from.grh.unwrap_or_default()),
                    ..MadInput::default()
                };
                local.hca.answer(local.port.number(), &input)?.map(|answer| transmute!(answer))
            }
            (Class::SubnetAdministration, _) => manager.and_then(|manager| {
                // It may have a switch to program.
                local.due = local.now;
                manager.administer(mad, from.route.lid())
            }),
            _ => None,
        };
        local.counts.unsupported += u64::from(answer.is_none());
        local.send(answer.unwrap_or_else(|| unsupported(mad)), *from);
        Ok(())
    }
}

fn is_well_formed(header: &MadHeader, from: &MadAddress) -> bool {
    let has_a_way_back =
        (1..FIRST_MULTICAST_LID).contains(&from.route.lid()) && from.queue_pair != 0;
    header.base_version == BASE_VERSION && !header.class.is_subnet_management() && has_a_way_back
}

fn unsupported(request: &Mad) -> Mad {
    let status = match request.header.method {
        Method::Get | Method::Set => status::UNSUPPORTED_ATTRIBUTE,
        _ => status::UNSUPPORTED_METHOD,
    };
    let method = request.header.method.response();
    Mad { header: MadHeader { method, status: status.into(), ..request.header }, ..*request }
}
