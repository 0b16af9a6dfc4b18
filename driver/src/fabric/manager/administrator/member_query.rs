//! What a request about a multicast group asks for.

use mthca_abi::wire::sa::{MemberComponents as C, MemberRecord, status};

use super::selector::Wanted;
use super::{Answer, Client, is_default_partition};

/// A request's record, and which of its fields count.
pub struct Query {
    pub asked: MemberRecord,
    pub given: C,
}

impl Query {
    /// The port that joins or leaves, which must be the one that asks.
    pub fn requester<'a>(&self, from_lid: u16, ports: &'a [Client]) -> Answer<&'a Client> {
        if !self.has(C::PORT_GID | C::JOIN_STATE) {
            return Err(status::INSUFFICIENT_COMPONENTS);
        }
        let port = ports.iter().find(|port| port.has_gid(self.asked.port_gid));
        let port = port.ok_or(status::INVALID_GID)?;
        if port.lid == from_lid { Ok(port) } else { Err(status::DENIED) }
    }

    pub fn has(&self, components: C) -> bool {
        self.given.contains(components)
    }

    pub fn group_gid(&self) -> Option<[u8; 16]> {
        Some(self.asked.group_gid).filter(|gid| self.has(C::GROUP_GID) && *gid != [0; 16])
    }

    pub fn join_state(&self) -> Answer<u8> {
        let state = self.asked.route.join_state();
        if self.has(C::JOIN_STATE) && state != 0 { Ok(state) } else { Err(status::INVALID_REQUEST) }
    }

    pub fn mtu(&self) -> Wanted {
        Wanted::new(self.asked.mtu, self.has(C::MTU_SELECTOR), self.has(C::MTU))
    }

    pub fn rate(&self) -> Wanted {
        Wanted::new(self.asked.rate, self.has(C::RATE_SELECTOR), self.has(C::RATE))
    }

    pub fn lifetime(&self) -> Wanted {
        let has_selector = self.has(C::PACKET_LIFE_SELECTOR);
        Wanted::new(self.asked.packet_life, has_selector, self.has(C::PACKET_LIFE))
    }

    /// Whether the group has every parameter that is given.
    pub fn fits(&self, group: &MemberRecord) -> bool {
        let asked = &self.asked;
        let agreements = [
            (C::QKEY, asked.qkey == group.qkey),
            (C::LID, asked.lid == group.lid),
            (C::TRAFFIC_CLASS, asked.traffic_class == group.traffic_class),
            (C::PKEY, is_default_partition(asked.pkey.get())),
            (C::SERVICE_LEVEL, asked.class.service_level() == group.class.service_level()),
            (C::FLOW_LABEL, asked.class.flow_label() == group.class.flow_label()),
            (C::HOP_LIMIT, asked.class.hop_limit() == group.class.hop_limit()),
            (C::SCOPE, asked.route.scope() == group.route.scope()),
        ];
        agreements.into_iter().all(|(component, agrees)| agrees || !self.has(component))
            && self.mtu().allows(group.mtu.value())
            && self.rate().allows_rate(group.rate.value())
            && self.lifetime().allows(group.packet_life.value())
    }
}
