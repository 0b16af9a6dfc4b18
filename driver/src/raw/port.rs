//! What the card says of itself and its ports, in the card's own layouts.

use mthca_abi::card::query::{DevLimFlags, PortLimits};
use mthca_abi::card::wqe::AddressVector;
use mthca_abi::wire::mad::{NodeInfo, SmpPortInfo};

use crate::error::Result;
use crate::hca::{AhAttrs, Limits};
use crate::verbs::{Port, ProtectionDomain};

/// The NodeInfo attribute, as it is read through `port`.
pub fn node_info(port: &Port) -> Result<NodeInfo> {
    port.context.hca.node_info(port.number())
}

/// The PortInfo attribute.
pub fn port_info(port: &Port) -> Result<SmpPortInfo> {
    port.context.hca.port_info(port.number())
}

/// The parts of QUERY_DEV_LIM's reply that [`Limits`] does not show.
pub fn capabilities(limits: &Limits) -> (DevLimFlags, PortLimits) {
    (limits.capabilities, limits.port_abilities)
}

/// The address vector with which the queue pairs of `domain` send datagrams from `port`.
pub fn address_vector(domain: &ProtectionDomain, port: &Port, path: &AhAttrs) -> AddressVector {
    path.address_vector(domain.hca(), domain.number(), port.number())
}
