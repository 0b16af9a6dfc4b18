//! Discovery: what each response tells of the subnet, and what to ask next.

use mthca_abi::wire::mad::{
    Attribute, NODE_CHANNEL_ADAPTER, NODE_SWITCH, NodeInfo, PortCapabilities, PortInfo, PortState,
    SmInfo,
};
use mthca_abi::wire::switch::SwitchInfo;
use zerocopy::transmute;

use super::exchange::{Place, Request, Subject};
use super::subnet::{End, Make, Subnet, Switch, is_past_init};

/// In the unused end of our SMInfo, which others ignore. It tells our managers from foreign ones.
pub const SIGNATURE: &[u8] = b"mthca";
/// After this many lost Gets in a row, a node's manager counts as gone.
const SILENCES_OF_THE_DEAD: u8 = 3;

/// Our own port or the neighbour is out of reach, so this sweep can decide nothing.
pub struct CutShort;

/// The requests to make next.
type Next = Result<Vec<Request>, CutShort>;

impl Subnet {
    /// The first request of a sweep.
    pub fn begin_survey(&mut self) -> Request {
        self.ends.values_mut().for_each(|end| end.fresh = false);
        self.mapped.clear();
        self.own_port_request()
    }

    pub fn own_port_request(&self) -> Request {
        Place::Own.subject(Attribute::PortInfo, self.own.origin.local_port()).get()
    }

    pub fn answered(&mut self, request: &Request, data: [u8; 64]) -> Next {
        let Subject { place, modifier, .. } = request.subject;
        if request.change.is_some() {
            self.deaf.remove(&place);
        }
        match request.subject.attribute() {
            Attribute::NodeInfo => self.found_node(place, transmute!(data)),
            Attribute::SwitchInfo => self.found_switch(request, transmute!(data)),
            Attribute::PortInfo if self.is_external_port(request.subject) => {
                Ok(self.found_link(request, modifier as u8, port_info(request, data)))
            }
            Attribute::PortInfo => self.found_end(request, port_info(request, data)),
            Attribute::SmInfo => {
                let make = if is_ours(&transmute!(data)) { Make::Ours } else { Make::Foreign };
                self.ends.entry(place).and_modify(|end| end.manager = Some(make));
                Ok(Vec::new())
            }
            Attribute::SlToVlTable => {
                self.mapped.insert(request.subject);
                Ok(Vec::new())
            }
            _ => {
                if let Some(switch) = &mut self.switch {
                    switch.blocks.insert(request.subject, data);
                }
                Ok(Vec::new())
            }
        }
    }

    pub fn refused(&mut self, request: &Request) -> Next {
        match request.subject.attribute() {
            // A port without the table needs none, and a manager that refuses is not ours.
            Attribute::SlToVlTable | Attribute::SmInfo => self.answered(request, [0; 64]),
            // The port may be in that state already, by an earlier try.
            Attribute::PortInfo if request.change.is_some() => Ok(vec![request.subject.get()]),
            Attribute::PortInfo if self.is_external_port(request.subject) => Ok(Vec::new()),
            Attribute::LinearForwardingTable | Attribute::MulticastForwardingTable => {
                self.switch
                    .iter_mut()
                    .for_each(|switch| _ = switch.blocks.remove(&request.subject));
                Ok(Vec::new())
            }
            _ => self.lost(request),
        }
    }

    pub fn lost(&mut self, request: &Request) -> Next {
        let place = request.subject.place;
        let end = self.ends.get_mut(&place);
        if request.subject.attribute() == Attribute::SmInfo {
            end.into_iter().for_each(|end| _ = end.manager.get_or_insert(Make::Foreign));
            return Ok(Vec::new());
        }
        let Place::Beyond(_) = place else { return Err(CutShort) };
        let mut is_dead = false;
        if request.change.is_some() {
            self.deaf.insert(place);
        } else {
            let silences = self.silences.entry(place).or_default();
            *silences = silences.saturating_add(1);
            is_dead = *silences >= SILENCES_OF_THE_DEAD;
        }
        if let Some(end) = end {
            end.fresh = false;
            end.manager.take_if(|_| is_dead);
        }
        Ok(Vec::new())
    }

    fn is_external_port(&self, port_info: Subject) -> bool {
        port_info.place == Place::Neighbour && self.switch.is_some() && port_info.modifier != 0
    }

    fn found_node(&mut self, place: Place, node: NodeInfo) -> Next {
        let identity = |node: &NodeInfo| (node.port_guid, node.node_type, node.origin, node.ports);
        if self.nodes.get(&place).is_some_and(|known| identity(known) != identity(&node)) {
            self.remove(place);
        }
        // A cable that loops back, or a card with another's GUID. Its link is left unused.
        if self.nodes.iter().any(|(&at, known)| at != place && known.port_guid == node.port_guid) {
            tracing::debug!(?place, guid = node.port_guid.get(), "a GUID has been found twice");
            return if place == Place::Neighbour { Err(CutShort) } else { Ok(Vec::new()) };
        }
        self.nodes.insert(place, node);
        Ok(match (node.node_type, place) {
            (NODE_CHANNEL_ADAPTER, _) => {
                vec![place.subject(Attribute::PortInfo, node.origin.local_port()).get()]
            }
            (NODE_SWITCH, Place::Neighbour) => {
                vec![place.subject(Attribute::SwitchInfo, 0_u8).get()]
            }
            _ => Vec::new(),
        })
    }

    fn found_switch(&mut self, request: &Request, info: SwitchInfo) -> Next {
        let node = self.nodes.get(&Place::Neighbour).ok_or(CutShort)?;
        let (ports, entry) = (node.ports, node.origin.local_port());
        let (links, blocks) = Default::default();
        let switch = self.switch.get_or_insert(Switch { info, ports, entry, links, blocks });
        switch.info = info;
        if request.change.is_some() {
            return Ok(Vec::new());
        }
        let ports = (0..=ports).map(|port| Place::Neighbour.subject(Attribute::PortInfo, port));
        // The tables are read back in case somebody else has written to them.
        Ok(ports.chain(switch.blocks.keys().copied()).map(Subject::get).collect())
    }

    fn found_link(&mut self, request: &Request, port: u8, info: PortInfo) -> Vec<Request> {
        let Some(switch) = &mut self.switch else { return Vec::new() };
        let is_up = info.link.state().0 > PortState::Down.0;
        let before =
            if is_up { switch.links.insert(port, info) } else { switch.links.remove(&port) };
        let probe = is_up && port != switch.entry && request.change.is_none();
        if !is_up || before.is_some_and(|before| has_restarted(&before, &info)) {
            self.remove(Place::Beyond(port));
        }
        Vec::from_iter(probe.then(|| Place::Beyond(port).subject(Attribute::NodeInfo, 0_u8).get()))
    }

    fn found_end(&mut self, request: &Request, info: PortInfo) -> Next {
        let Subject { place, modifier, .. } = request.subject;
        if place == Place::Own && info.link.state() == PortState::Down {
            *self = Self::new(self.own);
            return Err(CutShort);
        }
        let Some(node) = self.nodes.get(&place) else { return Ok(Vec::new()) };
        let (guid, number) = (node.port_guid.get(), modifier as u8);
        let new = End { guid, number, info, fresh: false, manager: None, reregistered: false };
        let end = self.ends.entry(place).or_insert(new);
        if has_restarted(&end.info, &info) {
            self.groups.remove_port(guid);
            (end.manager, end.reregistered) = (None, false);
        }
        end.reregistered &= (end.info.lid, end.info.sm_lid) == (info.lid, info.sm_lid);
        end.info = info;
        self.silences.remove(&place);
        if let Some(change) = request.change {
            let change: PortInfo = transmute!(change);
            end.reregistered |= change.subnet.client_reregister();
            return Ok(Vec::new());
        }
        if std::mem::replace(&mut end.fresh, true) {
            return Ok(Vec::new());
        }
        let capabilities = PortCapabilities::from_bits_retain(info.capability_mask.get());
        Ok(if place == Place::Own {
            vec![Place::Neighbour.subject(Attribute::NodeInfo, 0_u8).get()]
        } else if capabilities.contains(PortCapabilities::IS_SM) {
            vec![place.subject(Attribute::SmInfo, 0_u8).get()]
        } else {
            end.manager = None;
            Vec::new()
        })
    }
}

pub fn is_ours(info: &SmInfo) -> bool {
    info.reserved.starts_with(SIGNATURE)
}

/// A port may answer the order to restart before its link has gone down.
fn port_info(request: &Request, response: [u8; 64]) -> PortInfo {
    let [asked, mut info]: [PortInfo; 2] =
        transmute!([request.change.unwrap_or([0; 64]), response]);
    if asked.link.state() == PortState::Down {
        info.link.set_state(PortState::Down);
    }
    info
}

/// Whether the link has been down between two readings of a port.
fn has_restarted(before: &PortInfo, after: &PortInfo) -> bool {
    is_past_init(before) && !is_past_init(after)
}
