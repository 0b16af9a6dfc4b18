//! What the switch must be set to. Blocks that hold none of our LIDs are left alone.

use std::collections::BTreeMap;

use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_abi::wire::mad::Attribute;
use mthca_abi::wire::switch::{
    LIDS_PER_LINEAR_BLOCK, LIDS_PER_MULTICAST_BLOCK, MulticastBlock, MulticastModifier, NO_PORT,
    PORTS_PER_MASK, SwitchInfo,
};
use zerocopy::{transmute, transmute_mut};

use super::administrator::LIFETIME;
use super::exchange::{Place, Request, Subject};
use super::subnet::{Subnet, Switch};

type Blocks = BTreeMap<Subject, [u8; 64]>;

/// The changes that make the switch forward to `lids`, of which `top` is the highest.
pub fn unicast(switch: &Switch, lids: &BTreeMap<Place, u16>, top: u16) -> Vec<Request> {
    let (attribute, blank) = (Attribute::LinearForwardingTable, [NO_PORT; 64]);
    let mut wanted = blanked(switch, attribute, blank);
    for (&place, &lid) in lids {
        let block = Place::Neighbour.subject(attribute, lid / LIDS_PER_LINEAR_BLOCK as u16);
        wanted.entry(block).or_insert(blank)[usize::from(lid) % LIDS_PER_LINEAR_BLOCK] =
            switch.port_towards(place);
    }
    // What a switch shows above the top means nothing.
    differences(switch, wanted, |block| {
        let first = block.modifier as usize * LIDS_PER_LINEAR_BLOCK;
        (usize::from(top) + 1).saturating_sub(first)
    })
}

/// The changes that make the switch copy each group's packets to its members.
pub fn multicast(subnet: &Subnet) -> Vec<Request> {
    let Some(switch) = subnet.switch.as_ref().filter(|switch| switch.info.multicast_cap != 0)
    else {
        return Vec::new();
    };
    let ports: BTreeMap<u64, u8> =
        subnet.adapters().map(|(place, end)| (end.guid, switch.port_towards(place))).collect();
    let attribute = Attribute::MulticastForwardingTable;
    let mut wanted = blanked(switch, attribute, [0; 64]);
    for (lid, guid) in subnet.groups.receivers() {
        let Some(port) = ports.get(&guid).map(|&port| usize::from(port)) else { continue };
        let index = usize::from(lid - FIRST_MULTICAST_LID);
        for position in 0..=usize::from(switch.ports) / PORTS_PER_MASK {
            let modifier = MulticastModifier::new()
                .with_block((index / LIDS_PER_MULTICAST_BLOCK) as u16)
                .with_position(position as u8);
            let subject = Place::Neighbour.subject(attribute, modifier.into_bits());
            let block: &mut MulticastBlock =
                transmute_mut!(wanted.entry(subject).or_insert([0; 64]));
            if position == port / PORTS_PER_MASK {
                block.masks[index % LIDS_PER_MULTICAST_BLOCK] |= 1 << (port % PORTS_PER_MASK);
            }
        }
    }
    differences(switch, wanted, |_| size_of::<MulticastBlock>())
}

/// Makes `top` the highest LID. This also acknowledges a change of a link, by writing its bit back.
pub fn limits(info: SwitchInfo, top: u16) -> Option<Request> {
    let mut wanted = SwitchInfo { linear_top: top.into(), ..info };
    wanted.forwarding.set_life_time(LIFETIME);
    if info.features.multicast_top() != 0 {
        let entries = info.multicast_cap.get().min(u16::MAX - FIRST_MULTICAST_LID);
        wanted.features.set_multicast_top(FIRST_MULTICAST_LID - 1 + entries);
    }
    (wanted != info || info.forwarding.port_state_change())
        .then(|| Place::Neighbour.subject(Attribute::SwitchInfo, 0_u8).set(transmute!(wanted)))
}

/// Every block of one table that we have set before, emptied.
fn blanked(switch: &Switch, table: Attribute, blank: [u8; 64]) -> Blocks {
    let known = switch.blocks.keys().filter(|block| block.attribute() == table);
    known.map(|&block| (block, blank)).collect()
}

/// Sets the blocks that differ in the bytes that are `in_use`.
fn differences(switch: &Switch, wanted: Blocks, in_use: impl Fn(Subject) -> usize) -> Vec<Request> {
    let differs = |(block, data): &(Subject, [u8; 64])| {
        let len = in_use(*block).min(data.len());
        len > 0 && switch.blocks.get(block).is_none_or(|shown| shown[..len] != data[..len])
    };
    wanted.into_iter().filter(differs).map(|(block, data)| block.set(data)).collect()
}
