//! SwitchInfo, and the tables that say where a packet goes.

use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_abi::wire::mad::status;
use mthca_abi::wire::switch::{
    LIDS_PER_MULTICAST_BLOCK, MulticastBlock, MulticastModifier, NO_PORT, PORTS_PER_MASK,
    SwitchFeatures, SwitchInfo,
};
use zerocopy::transmute;

use super::{ENFORCED_PKEYS, PORTS};
use crate::management::Answer;

const LINEAR_CAP: u16 = FIRST_MULTICAST_LID;
const MULTICAST_CAP: u16 = 1024;
const WITH_PORT_0: usize = PORTS as usize + 1;

/// A bit for each port.
pub(super) type PortSet = u32;
const ALL_PORTS: PortSet = (1 << WITH_PORT_0) - 1;

pub(super) struct Tables {
    pub info: SwitchInfo,
    pub linear: Vec<u8>,
    multicast: Vec<PortSet>,
    /// For each way in and each way out, a nibble for each service level.
    pub lanes: Vec<[[u8; 8]; WITH_PORT_0]>,
}

/// Empty if there is no such port.
fn only(port: u8) -> PortSet {
    if port <= PORTS { 1 << port } else { 0 }
}

impl Tables {
    pub fn new() -> Self {
        let info = SwitchInfo {
            linear_cap: LINEAR_CAP.into(),
            multicast_cap: MULTICAST_CAP.into(),
            partition_cap: u16::from(ENFORCED_PKEYS).into(),
            features: SwitchFeatures::new()
                .with_enforces_partitions_inbound(true)
                .with_enforces_partitions_outbound(true),
            ..SwitchInfo::default()
        };
        Self {
            info,
            linear: vec![NO_PORT; LINEAR_CAP.into()],
            multicast: vec![0; MULTICAST_CAP.into()],
            lanes: vec![[[0; 8]; _]; WITH_PORT_0],
        }
    }

    pub fn set_info(&mut self, new: &SwitchInfo) -> Result<(), u16> {
        if new.linear_top.get() >= LINEAR_CAP {
            return Err(status::INVALID_VALUE);
        }
        let changed =
            self.info.forwarding.port_state_change() && !new.forwarding.port_state_change();
        self.info.linear_top = new.linear_top;
        self.info.forwarding =
            new.forwarding.with_port_state_change(changed).with_optimized_sl_mapping(0);
        Ok(())
    }

    /// Gets or sets one block of the multicast table.
    pub fn multicast_block(&mut self, at: MulticastModifier, new: Option<&[u8; 64]>) -> Answer {
        let shift = usize::from(at.position()) * PORTS_PER_MASK;
        let sets = self.multicast.chunks_mut(LIDS_PER_MULTICAST_BLOCK).nth(at.block().into());
        let sets = sets.filter(|_| shift < WITH_PORT_0).ok_or(status::INVALID_VALUE)?;
        if let Some(new) = new {
            let MulticastBlock { masks } = transmute!(*new);
            for (set, mask) in sets.iter_mut().zip(masks) {
                let others = *set & !(PortSet::from(u16::MAX) << shift);
                *set = (others | PortSet::from(mask.get()) << shift) & ALL_PORTS;
            }
        }
        let masks = std::array::from_fn(|index| ((sets[index] >> shift) as u16).into());
        Ok(transmute!(MulticastBlock { masks }))
    }

    /// The ports by which a packet for `lid` leaves. The one by which it came is never among them.
    pub fn exits(&self, entry: u8, lid: u16) -> PortSet {
        let defaults = self.info.forwarding;
        let exits = match lid.checked_sub(FIRST_MULTICAST_LID) {
            None if lid > self.info.linear_top.get() => 0,
            None => only(self.linear[usize::from(lid)]),
            Some(group) if group < MULTICAST_CAP => self.multicast[usize::from(group)],
            Some(_) if entry == defaults.default_multicast_primary_port() => {
                only(defaults.default_multicast_other_port())
            }
            Some(_) => only(defaults.default_multicast_primary_port()),
        };
        exits & !only(entry)
    }
}
