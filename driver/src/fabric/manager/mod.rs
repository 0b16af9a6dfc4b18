//! A subnet manager for two ports joined by a cable.
//!
//! Each sweep asks the neighbour who it is and whether it has a manager. Any foreign manager wins;
//! between two of ours, the lower port GUID does. The winner then sets whatever is not yet as it
//! should be, so a sweep that is cut short is simply finished by the next.

#[allow(dead_code)]
mod administrator;
mod settings;
#[allow(dead_code)]
mod status;

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::cq::Source;
use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::{
    Attribute, Class, Mad, Method, NODE_CHANNEL_ADAPTER, NodeInfo, PortCapabilities, PortInfo,
    PortState, SmInfo, SmStanding, SmState, Smp, status as mad_status,
};
use zerocopy::transmute;

use self::administrator::{Client, Groups};
use self::settings::Change;
pub use self::status::{ManagerState, ManagerStatus};
use super::{agent, directed};
use crate::error::Result;
use crate::hca::Hca;
use crate::verbs::{Arrival, SubnetQp};

/// No event says that a link has come up, so a port that is not active is looked at often.
const SWEEP_WHILE_INACTIVE: Duration = Duration::from_millis(50);
const SWEEP_WHILE_ACTIVE: Duration = Duration::from_secs(1);
const RESPONSE_DEADLINE: Duration = Duration::from_millis(200);
/// More than any sweep needs, for a neighbour that agrees to changes and makes none.
const MAX_REQUESTS: u32 = 16;
/// In the unused end of our SMInfo, which others ignore. It tells our managers from foreign ones.
const SIGNATURE: &[u8] = b"mthca";

pub struct Manager {
    port: u8,
    guid: u64,
    state: SmState,
    activity: u32,
    sweep: Option<Sweep>,
    /// When the sweep's request expires, or else when the next sweep starts.
    due: Duration,
    /// A stranger's SMInfo query, which waits for the sweep that it started.
    query: Option<Arrival>,
    restart: Restart,
    /// Our own port and the neighbour, once both are active under us.
    clients: Vec<Client>,
    groups: Groups,
    /// Whether our own port and the neighbour have been told to register again.
    reregistered: [bool; 2],
    hca: Arc<Hca>,
}

#[derive(Default)]
struct Sweep {
    /// The transaction and attribute of the request under way.
    awaited: (u64, u16),
    requests: u32,
    neighbour: PortInfo,
    neighbour_guid: u64,
    /// Once it is settled that we are the master.
    configuring: bool,
}

/// A link takes up a new MTU or set of lanes only when it starts, so OpenSM restarts it after
/// changing them. We do that once, in case firmware should forget them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Restart {
    Unneeded,
    Due,
    Done,
}

impl Manager {
    pub fn start(hca: &Arc<Hca>, port: u8) -> Result<Self> {
        hca.advertise(port, PortCapabilities::IS_SM)?;
        Ok(Self {
            port,
            guid: hca.node_info(port)?.port_guid.get(),
            state: SmState::Discovering,
            activity: 0,
            sweep: None,
            due: Duration::ZERO,
            query: None,
            restart: Restart::Unneeded,
            clients: Vec::new(),
            groups: Groups::new(),
            reregistered: [false; 2],
            hca: Arc::clone(hca),
        })
    }

    /// Returns when to be called again.
    pub fn step(&mut self, qp: &mut SubnetQp, now: Duration) -> Result<Duration> {
        if now < self.due {
            return Ok(self.due);
        }
        if let Some(unanswered) = &self.sweep {
            if unanswered.awaited.1 == Attribute::SmInfo.0 {
                self.enter(SmState::NotActive, "the neighbour has a manager that does not answer");
            }
            self.end_sweep(qp, now)?;
        } else if self.hca.port_info(self.port)?.link.state() == PortState::Down {
            self.enter(SmState::Discovering, "the link is down");
            self.end_sweep(qp, now)?;
        } else {
            self.activity = self.activity.wrapping_add(1);
            self.ask(qp, Sweep::default(), self.get(Attribute::NodeInfo), now)?;
        }
        Ok(self.due)
    }

    /// Takes an SMInfo request. We take no orders, so a Set is answered like a Get.
    pub fn query(&mut self, qp: &mut SubnetQp, request: Arrival, now: Duration) -> Result<()> {
        if is_ours(&transmute!(request.smp.data)) {
            return agent::respond(qp, &request, mad_status::OK, self.sm_info());
        }
        // A manager that has just started would stand by if it heard that we are the master, so
        // look for it before answering.
        self.query = Some(request);
        if self.sweep.is_none() {
            self.due = now;
        }
        Ok(())
    }

    pub fn response(&mut self, qp: &mut SubnetQp, smp: &Smp, now: Duration) -> Result<bool> {
        let answers = (smp.header.transaction.get(), smp.header.attribute().0);
        let Some(sweep) = self.sweep.take_if(|sweep| sweep.awaited == answers) else {
            return Ok(false);
        };
        self.advance(qp, sweep, smp, now).map(|()| true)
    }

    /// Something has changed, so the next sweep starts at once.
    pub fn trap(&mut self, _: &Smp, now: Duration) {
        if self.sweep.is_none() {
            self.due = self.due.min(now + SWEEP_WHILE_INACTIVE);
        }
    }

    /// Answers a request of the subnet administration class, if we are the master.
    #[allow(dead_code)]
    pub fn administer(&mut self, request: &Mad, from_lid: u16, _now: Duration) -> Option<Mad> {
        let groups = (self.state == SmState::Master).then_some(&mut self.groups)?;
        administrator::answer(request, from_lid, &self.clients, groups)
    }

    #[allow(dead_code)]
    pub fn status(&self) -> ManagerStatus {
        let state = match self.state {
            SmState::Master => ManagerState::Master,
            SmState::Standby => ManagerState::Standby,
            SmState::Discovering => ManagerState::Discovering,
            _ => ManagerState::GivenWay,
        };
        let ports = self.clients.len();
        let groups = if state == ManagerState::Master { self.groups.count() } else { 0 };
        ManagerStatus { state, ports, active_ports: ports, switches: 0, groups }
    }

    fn advance(
        &mut self,
        qp: &mut SubnetQp,
        mut sweep: Sweep,
        smp: &Smp,
        now: Duration,
    ) -> Result<()> {
        let succeeded = smp.header.status_code() == mad_status::OK;
        match smp.header.attribute() {
            Attribute::NodeInfo if succeeded => {
                let node: NodeInfo = transmute!(smp.data);
                sweep.neighbour_guid = node.port_guid.get();
                if node.node_type == NODE_CHANNEL_ADAPTER {
                    return self.ask(qp, sweep, self.get(Attribute::PortInfo), now);
                }
                self.enter(SmState::NotActive, "the neighbour is a switch, which needs OpenSM");
            }
            Attribute::PortInfo if succeeded => {
                sweep.neighbour = transmute!(smp.data);
                let capabilities =
                    PortCapabilities::from_bits_retain(sweep.neighbour.capability_mask.get());
                if sweep.configuring {
                    return self.configure(qp, sweep, now);
                } else if capabilities.contains(PortCapabilities::IS_SM) {
                    let signed = Smp { data: self.sm_info(), ..self.get(Attribute::SmInfo) };
                    return self.ask(qp, sweep, signed, now);
                }
                return self.take_charge(qp, sweep, now);
            }
            Attribute::SmInfo => {
                let other: SmInfo = transmute!(smp.data);
                if !succeeded || !is_ours(&other) {
                    // Not on standby, or it might hand the subnet over to us.
                    self.enter(SmState::NotActive, "the neighbour has a manager of another make");
                } else if other.guid.get() < self.guid {
                    self.enter(SmState::Standby, "the neighbour's manager has the lower GUID");
                } else {
                    return self.take_charge(qp, sweep, now);
                }
            }
            // A port without the table refuses it, and needs none.
            Attribute::SlToVlTable => return self.configure(qp, sweep, now),
            _ => tracing::warn!(self.port, ?smp.header, "the neighbour refused a request"),
        }
        self.end_sweep(qp, now)
    }

    fn take_charge(&mut self, qp: &mut SubnetQp, mut sweep: Sweep, now: Duration) -> Result<()> {
        self.enter(SmState::Master, "no other manager comes first");
        sweep.configuring = true;
        if sweep.neighbour.link.state() == PortState::Active {
            return self.configure(qp, sweep, now);
        }
        // Every service level goes on lane 0, which every link has.
        self.set_own(Attribute::SlToVlTable, [0; 64])?;
        self.ask(qp, sweep, self.set(Attribute::SlToVlTable, [0; 64]), now)
    }

    /// Makes changes until one needs the neighbour's answer, or none is left.
    fn configure(&mut self, qp: &mut SubnetQp, mut sweep: Sweep, now: Duration) -> Result<()> {
        while sweep.requests < MAX_REQUESTS {
            let own = self.hca.port_info(self.port)?;
            let unrestarted = self.restart == Restart::Unneeded;
            if unrestarted && settings::link_will_change(&own, &sweep.neighbour) {
                self.restart = Restart::Due;
            }
            match settings::next_change(&own, &sweep.neighbour, self.restart == Restart::Due) {
                Some(Change::Own(info)) => self.set_own(Attribute::PortInfo, transmute!(info))?,
                Some(Change::Neighbour(info)) => {
                    return self.ask(
                        qp,
                        sweep,
                        self.set(Attribute::PortInfo, transmute!(info)),
                        now,
                    );
                }
                Some(Change::Restart(info)) => {
                    self.restart = Restart::Done;
                    self.set_own(Attribute::PortInfo, transmute!(info))?;
                    break;
                }
                None => {
                    self.restart = Restart::Unneeded;
                    self.clients = vec![
                        Client::new(self.guid, &own),
                        Client::new(sweep.neighbour_guid, &sweep.neighbour),
                    ];
                    if !std::mem::replace(&mut self.reregistered[0], true) {
                        self.set_own(Attribute::PortInfo, transmute!(settings::reregister(&own)))?;
                    }
                    if !std::mem::replace(&mut self.reregistered[1], true) {
                        let info = settings::reregister(&sweep.neighbour);
                        return self.ask(
                            qp,
                            sweep,
                            self.set(Attribute::PortInfo, transmute!(info)),
                            now,
                        );
                    }
                    break;
                }
            }
            sweep.requests += 1;
        }
        self.end_sweep(qp, now)
    }

    fn set_own(&self, attribute: Attribute, data: [u8; 64]) -> Result<()> {
        let modifier = if attribute == Attribute::PortInfo { self.port.into() } else { 0 };
        let request = Smp::request(Class::LidRouted, Method::Set, attribute, modifier);
        self.hca.ask(self.port, Smp { data, ..request }).map(drop)
    }

    /// A modifier of 0 means the port by which the request arrives.
    fn get(&self, attribute: Attribute) -> Smp {
        directed::to_neighbour(self.port, Method::Get, attribute, 0)
    }

    fn set(&self, attribute: Attribute, data: [u8; 64]) -> Smp {
        Smp { data, ..directed::to_neighbour(self.port, Method::Set, attribute, 0) }
    }

    fn ask(
        &mut self,
        qp: &mut SubnetQp,
        sweep: Sweep,
        mut request: Smp,
        now: Duration,
    ) -> Result<()> {
        let transaction = u64::from(self.activity) << 32 | u64::from(sweep.requests);
        request.header.transaction = transaction.into();
        let awaited = (transaction, request.header.attribute().0);
        self.sweep = Some(Sweep { awaited, requests: sweep.requests + 1, ..sweep });
        self.due = now + RESPONSE_DEADLINE;
        qp.send(&request, Source::new().with_lid(PERMISSIVE_LID))
    }

    fn end_sweep(&mut self, qp: &mut SubnetQp, now: Duration) -> Result<()> {
        self.sweep = None;
        let active = self.hca.port_info(self.port)?.link.state() == PortState::Active;
        self.due = now + if active { SWEEP_WHILE_ACTIVE } else { SWEEP_WHILE_INACTIVE };
        let query = self.query.take();
        query.map_or(Ok(()), |query| agent::respond(qp, &query, mad_status::OK, self.sm_info()))
    }

    fn enter(&mut self, state: SmState, reason: &str) {
        if std::mem::replace(&mut self.state, state) != state {
            (self.clients, self.groups, self.reregistered) =
                (Vec::new(), Groups::new(), [false; 2]);
            tracing::info!(
                self.port,
                ?state,
                reason,
                "the built-in subnet manager has changed state"
            );
        }
    }

    fn sm_info(&self) -> [u8; 64] {
        let mut info = SmInfo {
            guid: self.guid.into(),
            activity_count: self.activity.into(),
            standing: SmStanding::new().with_state(self.state),
            ..SmInfo::default()
        };
        info.reserved[..SIGNATURE.len()].copy_from_slice(SIGNATURE);
        transmute!(info)
    }
}

fn is_ours(info: &SmInfo) -> bool {
    info.reserved.starts_with(SIGNATURE)
}
