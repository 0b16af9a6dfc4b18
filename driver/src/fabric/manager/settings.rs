//! What one port must be set to.

use mthca_abi::wire::header::DEFAULT_GID_PREFIX;
use mthca_abi::wire::mad::{Attribute, PhysicalState, PortInfo, PortState};
use zerocopy::transmute;

use super::administrator::LIFETIME;
use super::exchange::{Place, Request};
use super::subnet::is_past_init;

/// A switch drops a packet that has waited about 0.3 s to leave, and after 7 of those drains the
/// lane, so that a stuck card does not block the others. All three are OpenSM's defaults.
const HEAD_OF_QUEUE_LIFE: u8 = 16;
const STALL_COUNT: u8 = 7;
/// How many physical errors, or overruns, make a link train again.
const ERROR_THRESHOLD: u8 = 8;

#[derive(Clone, Copy)]
pub struct Side {
    pub place: Place,
    pub number: u8,
    pub info: PortInfo,
    /// `None` for a port of the switch that has a cable.
    pub address: Option<Address>,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub lid: u16,
    pub sm_lid: u16,
}

/// The codes of an MTU and of a number of lanes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LinkSettings {
    mtu: u8,
    lanes: u8,
}

impl LinkSettings {
    /// The most that both ports can do.
    pub fn between(one: &PortInfo, other: &PortInfo) -> Self {
        let mtu = one.operation.mtu_cap().min(other.operation.mtu_cap());
        Self { mtu, lanes: one.lanes.vl_cap().min(other.lanes.vl_cap()) }
    }
}

impl Side {
    pub fn state(&self) -> PortState {
        self.info.link.state()
    }

    /// The link of a port that is in use is left as it is.
    pub fn must_change_to(&self, link: LinkSettings) -> bool {
        let (mtu, lanes) = (self.info.lanes.neighbor_mtu(), self.info.operation.operational_vls());
        !is_past_init(&self.info) && LinkSettings { mtu, lanes } != link
    }

    /// Sets its address, and the `link` if it has one, unless it has them.
    pub fn configure(&self, link: Option<LinkSettings>) -> Option<Request> {
        let mut wanted = self.unchanged();
        if let Some(Address { lid, sm_lid }) = self.address {
            (wanted.lid, wanted.sm_lid) = (lid.into(), sm_lid.into());
            wanted.lanes.set_sm_service_level(0);
            wanted.link.set_lmc(0);
            wanted.subnet.set_timeout(LIFETIME);
            if !is_past_init(&self.info) || wanted.gid_prefix == 0 {
                wanted.gid_prefix = DEFAULT_GID_PREFIX.into();
            }
        }
        if let Some(link) = link.filter(|&link| self.must_change_to(link)) {
            wanted.lanes.set_neighbor_mtu(link.mtu);
            wanted.operation.set_operational_vls(link.lanes);
        }
        (wanted != self.unchanged()).then(|| self.set(wanted))
    }

    /// Arming also has its clients register again, and carries the settings that a port need not
    /// keep. That saves requests.
    pub fn enter(&self, state: PortState) -> Request {
        let mut wanted = self.unchanged();
        wanted.link.set_state(state);
        if state != PortState::Armed || self.number == 0 {
            return self.set(wanted);
        }
        wanted.thresholds.set_physical_errors(ERROR_THRESHOLD);
        wanted.thresholds.set_overrun_errors(ERROR_THRESHOLD);
        if self.address.is_some() {
            wanted.subnet.set_client_reregister(true);
        } else {
            wanted.operation.set_head_of_queue_life(HEAD_OF_QUEUE_LIFE);
            wanted.operation.set_vl_stall_count(STALL_COUNT);
        }
        self.set(wanted)
    }

    /// The next step towards the active state, if any is left.
    pub fn advance(&self) -> Option<Request> {
        match self.state() {
            PortState::Init => Some(self.enter(PortState::Armed)),
            PortState::Armed => Some(self.enter(PortState::Active)),
            _ => None,
        }
    }

    pub fn reregister(&self) -> Request {
        let mut wanted = self.unchanged();
        wanted.subnet.set_client_reregister(true);
        self.set(wanted)
    }

    fn set(&self, mut info: PortInfo) -> Request {
        // A switch's port 0 may show an MTU that it would not accept.
        if !(1..=info.operation.mtu_cap()).contains(&info.lanes.neighbor_mtu()) {
            info.lanes.set_neighbor_mtu(info.operation.mtu_cap());
        }
        // Two ports that sleep when their link goes down would never bring it up again.
        info.link.set_down_default(PhysicalState::Polling);
        self.place.subject(Attribute::PortInfo, self.number).set(transmute!(info))
    }

    /// A Set that changes nothing.
    fn unchanged(&self) -> PortInfo {
        PortInfo {
            width_enabled: 0,
            link: (self.info.link)
                .with_state(PortState::NoChange)
                .with_physical_state(PhysicalState::NoChange)
                .with_down_default(PhysicalState::NoChange)
                .with_speed_enabled(0),
            subnet: self.info.subnet.with_client_reregister(false),
            ..self.info
        }
    }
}
