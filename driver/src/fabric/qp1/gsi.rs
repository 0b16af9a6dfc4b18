//! One port's QP1 and the state of every protocol on it. This file dispatches the MADs that arrive.
//!
//! The checks and the dispatch correspond to `ib_mad_recv_done` in Linux's `core/mad.c`, and to
//! `mthca_process_mad` in `hw/mthca/mthca_mad.c` for the classes that firmware serves.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::command::MadIfcIn;
use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_abi::wire::mad::{BASE_VERSION, Mad, MadHeader, Method, MgmtClass, status};
use zerocopy::transmute;

use super::arp::Arp;
use super::cm::ConnectionManager;
use super::mad_agent::MadAgent;
use super::management_info::ManagementInfo;
use super::multicast::Memberships;
use super::port_cache::PortCache;
use super::timers::Timers;
use crate::error::{Error, Result};
use crate::fabric::qp0::sm::SubnetManager;
use crate::hca::{Event, QueuePairEvent, Subscription};
use crate::platform::Deadline;
use crate::verbs::{MadAddress, MadQp, Port, ProtectionDomain};
use crate::wake::Waiter;

/// How long closing the card waits for its last MADs, such as multicast leaves, to be sent.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// A port's general services interface. It lives under the lock of a `GsiHandle`.
pub struct Gsi {
    pub port: PortCache,
    pub timers: Timers,
    pub mads: MadAgent,
    pub cm: ConnectionManager,
    pub multicast: Memberships,
    /// `None` while the port has no IP address.
    pub arp: Option<Arp>,
    /// After the SA has failed to respond, calls that can do without it skip it until this time.
    pub skip_sa_until: Duration,
    /// The application threads that are blocked in `GsiHandle::poll_until`.
    pollers: Vec<Arc<Waiter>>,
    /// `None` after QP1 has failed, until the service loop has created it again.
    qp: Option<MadQp>,
    events: Arc<Subscription>,
    /// Whether a subnet manager may have changed the port since `port` was last refreshed.
    is_cache_stale: bool,
    pd: ProtectionDomain,
}

impl Gsi {
    /// Creates the port's QP1. `sm` is the port's built-in subnet manager, if it has one.
    pub fn start(pd: &ProtectionDomain, port: &Port, sm: Option<&SubnetManager>) -> Result<Self> {
        let hca = &port.context.hca;
        let events = hca.subscribers.subscribe()?;
        Ok(Self {
            port: PortCache::new(port, sm.map(SubnetManager::status))?,
            timers: Timers::default(),
            mads: MadAgent::new(hca),
            cm: ConnectionManager::new(hca),
            multicast: Memberships::default(),
            arp: None,
            skip_sa_until: Duration::ZERO,
            pollers: Vec::new(),
            qp: Some(MadQp::start_qp1(pd, port)?),
            events,
            is_cache_stale: false,
            pd: pd.clone(),
        })
    }

    /// Handles the events and MADs that have arrived, and runs each protocol's timers. Afterwards
    /// [`Timers::next_step`] says when to call this again.
    pub fn step(&mut self, mut sm: Option<&mut SubnetManager>) -> Result<()> {
        self.timers.begin_step();
        // An error is returned only at the end, as deadlines must expire even while QP1 is
        // unusable.
        let result = self.handle_events().and_then(|()| self.receive(sm.as_deref_mut()));
        self.port.set_sm_status(sm.map(|sm| sm.status()));
        let Self { port, timers, mads, cm, multicast, arp, .. } = self;
        multicast.step(port, timers, mads);
        if let Some(arp) = arp {
            arp.step(multicast, port, timers, mads);
        }
        cm.step(arp, port, timers, mads);
        timers.end_step();
        if timers.poll_pollers_deadline().is_ready() {
            self.wake_pollers();
        }
        result
    }

    /// Registers a thread whose poll has just returned `Pending`, to be woken when it should poll
    /// again.
    pub fn add_poller(&mut self, waiter: &Arc<Waiter>) {
        self.timers.schedule_pollers();
        if !self.pollers.iter().any(|known| Arc::ptr_eq(known, waiter)) {
            self.pollers.push(Arc::clone(waiter));
        }
    }

    /// Makes the blocked threads and the service loop look at the port again, after a change that
    /// no event or MAD will announce.
    pub fn wake_pollers_and_step(&mut self) {
        self.wake_pollers();
        self.timers.schedule_step_now();
    }

    fn wake_pollers(&mut self) {
        self.pollers.drain(..).for_each(|waiter| waiter.wake());
    }

    /// Posts as many of the queued MADs as QP1 has room for.
    pub fn flush(&mut self) {
        if let Some(qp) = &mut self.qp {
            self.mads.flush(qp, &self.port);
        }
    }

    pub fn ip_address(&self) -> Option<Ipv4Addr> {
        self.arp.as_ref().map(Arp::address)
    }

    pub fn set_ip_address(&mut self, address: Option<Ipv4Addr>) {
        let Self { port, timers, mads, multicast, arp, pd, .. } = self;
        // The new address joins the broadcast group before the old one leaves, so that the port
        // remains a member.
        let new = address.map(|address| Arp::start(address, pd, multicast, port, timers, mads));
        if let Some(old) = std::mem::replace(arp, new) {
            old.stop(multicast, port, timers, mads);
            self.timers.wake_all_tasks();
            // Another thread may still be waiting in `Port::set_ip_address` for the old address.
            self.wake_pollers_and_step();
        }
    }

    pub fn set_partition(&mut self, pkey: u16) {
        self.port.choose_partition(pkey);
        self.timers.wake_all_tasks();
        if let Some(arp) = &mut self.arp {
            arp.follow_partition(&mut self.multicast, &self.port, &mut self.timers, &mut self.mads);
        }
        self.wake_pollers_and_step();
    }

    pub fn management_info(&self) -> ManagementInfo {
        ManagementInfo {
            connections: self.cm.connection_count(),
            services: self.cm.services.count(),
            groups: self.multicast.count(),
            queries: self.mads.transaction_count(),
            capture_drops: self.port.handle().tap().map_or(0, |tap| tap.drops()),
            ..self.mads.counters()
        }
    }

    /// Wakes every thread and task that waits on this port, because the card has failed.
    pub fn handle_device_failure(&mut self) {
        self.wake_pollers();
        self.cm.handle_device_failure(self.port.hca());
    }

    /// How many DREQs have had no answer, or `None` if the port has nothing more to tell its peers
    /// or no link to tell it on. A MAD that has yet to be posted, such as a REJ, is something to
    /// tell.
    pub fn dreqs_to_wait_for(&self) -> Option<usize> {
        let dreqs = self.cm.unanswered_dreqs();
        (self.port.is_active() && (dreqs > 0 || self.mads.has_queued_mads())).then_some(dreqs)
    }

    /// Gives up the IP address, and waits briefly for the queued MADs to be sent. They are not
    /// retried.
    pub fn close(mut self) {
        self.set_ip_address(None);
        let hca = Arc::clone(self.port.hca());
        let deadline = Deadline::after(hca.platform(), DRAIN_TIMEOUT);
        while hca.stopped().is_none() && deadline.remaining().is_some() {
            self.flush();
            let Some(qp) = self.qp.as_mut().filter(|qp| !qp.is_idle()) else { return };
            hca.platform().pause(DRAIN_POLL_INTERVAL);
            if qp.receive(&mut Vec::new()).is_err() {
                return;
            }
        }
    }

    /// Handles the card's asynchronous events, and refreshes the port cache if they call for it.
    fn handle_events(&mut self) -> Result<()> {
        while let Some(event) = self.events.pop() {
            match event {
                Event::PortActive { port }
                | Event::PortDown { port }
                | Event::LidChanged { port }
                | Event::PkeysChanged { port }
                | Event::SubnetManagerChanged { port }
                | Event::ClientReregister { port } => {
                    self.is_cache_stale |= port == self.port.number();
                }
                Event::Lost { .. } => self.is_cache_stale = true,
                Event::QueuePair { number, event: QueuePairEvent::CommunicationEstablished } => {
                    self.cm.handle_comm_est(number, &self.port, &mut self.timers, &mut self.mads);
                }
                _ => {}
            }
        }
        if self.is_cache_stale {
            self.port.refresh()?;
            self.skip_sa_until = Duration::ZERO;
            self.timers.notify_pollers();
            self.timers.wake_all_tasks();
            self.multicast.rejoin_all();
            self.is_cache_stale = false;
        }
        Ok(())
    }

    /// Takes a batch of MADs from QP1 and dispatches the valid ones.
    fn receive(&mut self, mut sm: Option<&mut SubnetManager>) -> Result<()> {
        let qp = match &mut self.qp {
            Some(qp) => qp,
            failed => failed.insert(MadQp::start_qp1(&self.pd, self.port.handle())?),
        };
        let mut batch = Vec::new();
        let more_waiting = qp.receive(&mut batch);
        if matches!(more_waiting, Err(Error::Work(_) | Error::Poll(_))) {
            self.qp = None;
        }
        if more_waiting? {
            self.timers.schedule_step_now();
        }
        let (mut result, own_lid) = (Ok(()), self.port.info().lid);
        for received in batch {
            self.mads.counters_mut().received += 1;
            match received.filter(|(mad, _)| is_valid_on_qp1(&mad.header)) {
                // A trap from LID 0 is our own firmware's. It is forwarded to the subnet manager's
                // port, as in Linux's `mthca_process_mad`.
                Some((mad, from))
                    if mad.header.method == Method::Trap && from.route.rlid() == 0 =>
                {
                    if self.port.info().sm_lid != 0 {
                        self.mads.send(mad, self.port.sa_address());
                    }
                }
                Some((mad, from)) if is_valid_source(&from, own_lid) => {
                    result = result.and(self.dispatch(&mad, &from, sm.as_deref_mut()));
                }
                _ => self.mads.counters_mut().malformed += 1,
            }
        }
        result
    }

    /// Hands `mad` to the agent of its class. A request that no agent takes is answered as
    /// unsupported.
    fn dispatch(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        sm: Option<&mut SubnetManager>,
    ) -> Result<()> {
        let own_ip = self.ip_address();
        let Self { port, timers, mads, cm, .. } = self;
        let response = match (mad.header.mgmt_class, mad.header.method) {
            (MgmtClass::Cm, Method::Send) => {
                cm.receive(mad, from, own_ip, port, timers, mads);
                return Ok(());
            }
            // Responses, Sends, Traps and Reports are never answered, even if nothing expects them.
            (_, method)
                if method.is_response()
                    || [Method::Send, Method::Trap, Method::Report].contains(&method) =>
            {
                mads.handle_response(mad, from, port, timers);
                return Ok(());
            }
            // Firmware has the agents for the port counters and for Mellanox's vendor classes.
            (
                MgmtClass::PerfMgmt | MgmtClass::Vendor9 | MgmtClass::Vendor10,
                Method::Get | Method::Set,
            ) => {
                let input = MadIfcIn {
                    mad: transmute!(*mad),
                    my_qpn: 1.into(),
                    rqpn: from.qpn.into(),
                    source: from.route,
                    pkey_index: from.pkey_index.into(),
                    grh: transmute!(from.grh.unwrap_or_default()),
                    ..MadIfcIn::default()
                };
                let (hca, number) = (port.hca(), port.number());
                match mad.header.mgmt_class {
                    MgmtClass::PerfMgmt => hca.process_pma_mad(number, &input)?,
                    _ => hca.process_mad(number, &input)?.map(|response| transmute!(response)),
                }
            }
            (MgmtClass::SubnAdm, _) => sm.and_then(|sm| {
                // After a join or a leave, the subnet manager has a switch's tables to program.
                timers.schedule_step_now();
                sm.answer_sa_request(mad, from.route.rlid())
            }),
            _ => None,
        };
        mads.counters_mut().unsupported += u64::from(response.is_none());
        mads.send(response.unwrap_or_else(|| unsupported_response(mad)), *from);
        Ok(())
    }
}

/// Makes the checks of Linux's `validate_mad`: the base version, and no SMPs outside QP0.
fn is_valid_on_qp1(header: &MadHeader) -> bool {
    header.base_version == BASE_VERSION && !header.mgmt_class.is_subnet_management()
}

/// Whether a response may be sent to `from`. A forged source must not make us send to a multicast
/// group or to a QP0. A port that has no LID yet loops its own packets back from LID 0, so
/// `own_lid` is always valid.
fn is_valid_source(from: &MadAddress, own_lid: u16) -> bool {
    let slid = from.route.rlid();
    ((1..FIRST_MULTICAST_LID).contains(&slid) || slid == own_lid) && from.qpn != 0
}

fn unsupported_response(request: &Mad) -> Mad {
    let status = match request.header.method {
        Method::Get | Method::Set => status::UNSUPPORTED_ATTRIBUTE,
        _ => status::UNSUPPORTED_METHOD,
    };
    let method = request.header.method.response();
    Mad { header: MadHeader { method, status: status.into(), ..request.header }, ..*request }
}
