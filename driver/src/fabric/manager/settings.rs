//! What two cabled ports must be set to, and in which order.

use mthca_abi::wire::header::{DEFAULT_GID_PREFIX, FIRST_MULTICAST_LID};
use mthca_abi::wire::mad::{PhysicalState, PortInfo, PortState};

/// About a second, as OpenSM sets it.
const SUBNET_TIMEOUT: u8 = 18;

/// A PortInfo to set.
pub enum Change {
    Own(PortInfo),
    Neighbour(PortInfo),
    /// Our own, which takes the link down for a moment.
    Restart(PortInfo),
}

/// The most that both ports can do: the codes of an MTU and of a number of lanes.
fn link_settings(own: &PortInfo, neighbour: &PortInfo) -> (u8, u8) {
    let mtu = own.operation.mtu_cap().min(neighbour.operation.mtu_cap());
    (mtu, own.lanes.vl_cap().min(neighbour.lanes.vl_cap()))
}

/// Whether [`next_change`] is going to change the MTU or the lanes of either port.
pub fn link_will_change(own: &PortInfo, neighbour: &PortInfo) -> bool {
    [own, neighbour].into_iter().any(|port| {
        let present = (port.lanes.neighbor_mtu(), port.operation.operational_vls());
        port.link.state() == PortState::Init && present != link_settings(own, neighbour)
    })
}

/// The next step towards two active ports, if any is left.
pub fn next_change(own: &PortInfo, neighbour: &PortInfo, restart: bool) -> Option<Change> {
    let (own_lid, neighbour_lid) = choose_lids(own.lid.get(), neighbour.lid.get());
    let (mtu, lanes) = link_settings(own, neighbour);
    let addressed = |port: &PortInfo, lid: u16| {
        let mut wanted = unchanged(port);
        wanted.lid = lid.into();
        wanted.sm_lid = own_lid.into();
        wanted.lanes.set_sm_service_level(0);
        // The link of a port that is in use is left as it is.
        if port.link.state() == PortState::Init {
            wanted.gid_prefix = DEFAULT_GID_PREFIX.into();
            wanted.link.set_lmc(0);
            wanted.lanes.set_neighbor_mtu(mtu);
            wanted.operation.set_operational_vls(lanes);
            wanted.subnet.set_timeout(SUBNET_TIMEOUT);
        }
        (wanted != unchanged(port)).then_some(wanted)
    };
    let advanced = |port: &PortInfo, from: PortState, to: PortState| {
        let mut wanted = unchanged(port);
        wanted.link.set_state(to);
        (port.link.state() == from).then_some(wanted)
    };
    let (init, armed, active) = (PortState::Init, PortState::Armed, PortState::Active);
    // Ours is the last to be active, so that whoever waits for that can use the link at once.
    (addressed(own, own_lid).map(Change::Own))
        .or(addressed(neighbour, neighbour_lid).map(Change::Neighbour))
        .or(advanced(own, init, PortState::Down).filter(|_| restart).map(Change::Restart))
        .or(advanced(own, init, armed).map(Change::Own))
        .or(advanced(neighbour, init, armed).map(Change::Neighbour))
        .or(advanced(neighbour, armed, active).map(Change::Neighbour))
        .or(advanced(own, armed, active).map(Change::Own))
}

/// Keeps the LIDs that the ports have, as connections may depend on them.
fn choose_lids(own: u16, neighbour: u16) -> (u16, u16) {
    let usable = |lid: u16| (1..FIRST_MULTICAST_LID).contains(&lid);
    let other_than = |taken: u16| if taken == 1 { 2 } else { 1 };
    let own = if usable(own) { own } else { other_than(neighbour) };
    (own, if usable(neighbour) && neighbour != own { neighbour } else { other_than(own) })
}

/// A Set that has the port's clients register again.
pub fn reregister(port: &PortInfo) -> PortInfo {
    PortInfo { subnet: port.subnet.with_client_reregister(true), ..unchanged(port) }
}

/// A Set that changes nothing.
fn unchanged(port: &PortInfo) -> PortInfo {
    PortInfo {
        width_enabled: 0,
        link: port
            .link
            .with_state(PortState::NoChange)
            .with_physical_state(PhysicalState::NoChange)
            .with_down_default(PhysicalState::NoChange)
            .with_speed_enabled(0),
        subnet: port.subnet.with_client_reregister(false),
        ..*port
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usable_lids_are_kept_and_the_two_always_differ() {
        assert_eq!(choose_lids(0, 0), (1, 2));
        assert_eq!(choose_lids(0, 1), (2, 1));
        assert_eq!(choose_lids(7, 9), (7, 9));
        assert_eq!(choose_lids(7, 7), (7, 1));
        assert_eq!(choose_lids(0xffff, 0xc000), (1, 2));
    }
}
