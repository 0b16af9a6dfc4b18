//! A copy of the port's attributes and P_Key table, so that handling a MAD need not ask firmware.
//!
//! Linux keeps such a copy in `core/cache.c`, and the subnet administrator's address in
//! `update_sm_ah` (`core/sa_query.c`).

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::cq::CqeSource;
use mthca_abi::wire::header::DEFAULT_PKEY;

use crate::error::{Error, Result};
use crate::fabric::qp0::sm::{SubnetManagerInfo, SubnetManagerState};
use crate::hca::Hca;
use crate::verbs::{MadAddress, PkeyTable, Port, PortInfo, PortState};

/// The local port, as it was at the last [`refresh`](Self::refresh).
pub struct PortCache {
    handle: Port,
    node_guid: u64,
    info: PortInfo,
    partitions: PkeyTable,
    /// The service level for reaching the subnet manager (PortInfo's MasterSMSL).
    sm_sl: u8,
    /// The status of the port's built-in subnet manager, if it has one.
    sm_status: Option<SubnetManagerInfo>,
}

impl PortCache {
    pub fn new(port: &Port, sm_status: Option<SubnetManagerInfo>) -> Result<Self> {
        let mut cache = Self {
            handle: port.clone(),
            node_guid: port.context.hca.node_info(port.number())?.node_guid.get(),
            info: port.info()?,
            partitions: port.partitions()?,
            sm_sl: 0,
            sm_status,
        };
        cache.refresh().map(|()| cache)
    }

    /// Reads again from firmware what the subnet manager has set.
    pub fn refresh(&mut self) -> Result<()> {
        self.sm_sl = self.hca().port_info(self.number())?.vls.master_sm_sl();
        let (info, mut partitions) = (self.handle.info()?, self.handle.partitions()?);
        // `Port::set_partition` records its choice in the application's context. `handle` belongs
        // to the driver's own context, so the choice has to be carried over.
        partitions.chosen = self.partitions.chosen;
        if let Some(tap) = self.handle.tap() {
            tap.set_addresses(&info, &partitions);
        }
        (self.info, self.partitions) = (info, partitions);
        Ok(())
    }

    /// Records the partition that the application has chosen with `Port::set_partition`.
    pub fn choose_partition(&mut self, pkey: u16) {
        self.partitions.chosen = Some(pkey);
    }

    pub fn set_sm_status(&mut self, status: Option<SubnetManagerInfo>) {
        self.sm_status = status;
    }

    pub fn sm_status(&self) -> Option<SubnetManagerInfo> {
        self.sm_status
    }

    /// The port itself, for creating objects on it and for queries that bypass the cache.
    pub fn handle(&self) -> &Port {
        &self.handle
    }

    pub fn hca(&self) -> &Arc<Hca> {
        &self.handle.context.hca
    }

    pub fn number(&self) -> u8 {
        self.handle.number()
    }

    pub fn node_guid(&self) -> u64 {
        self.node_guid
    }

    pub fn info(&self) -> &PortInfo {
        &self.info
    }

    pub fn partitions(&self) -> &PkeyTable {
        &self.partitions
    }

    pub fn is_active(&self) -> bool {
        self.info.state == PortState::Active
    }

    /// The path bits (the low LMC bits) of `lid`, or `None` if it is not one of this port's LIDs.
    pub fn path_bits(&self, lid: u16) -> Option<u8> {
        (lid >> self.info.lmc == self.info.lid >> self.info.lmc)
            .then_some((lid % (1 << self.info.lmc)) as u8)
    }

    /// The index of `gid` in the port's GID table, if it is there.
    pub fn gid_index(&self, gid: Ipv6Addr) -> Option<u8> {
        if gid == self.info.gid {
            return Some(0);
        }
        // No event reports a change to the other entries, so they cannot be cached.
        self.handle.gids().ok()?.iter().position(|&own| own == Some(gid)).map(|index| index as u8)
    }

    /// The address of the subnet administrator (SA), which is QP1 of the subnet manager's port.
    pub fn sa_address(&self) -> MadAddress {
        let route = CqeSource::new().with_rlid(self.info.sm_lid);
        MadAddress {
            route: route.with_sl(self.sm_sl),
            qpn: 1,
            // Queries travel in the default partition, whichever partition they are about, as in
            // Linux's `update_sm_ah`.
            pkey_index: self.partitions.index_of(DEFAULT_PKEY).unwrap_or(0),
            grh: None,
        }
    }

    /// The error for a wait in which the port did not become active or the SA did not respond. The
    /// port's state, read afresh, tells the causes apart.
    pub fn timeout_error(&self, waited: Duration) -> Error {
        let port = self.number();
        let sm_state = self.sm_status.map(|status| status.state);
        match self.handle.info() {
            Ok(info) if info.state == PortState::Down => Error::LinkDown { port, waited },
            Ok(info)
                if info.state != PortState::Active
                    && sm_state == Some(SubnetManagerState::NeedsOpenSm) =>
            {
                Error::NeedsOpenSm { port, waited }
            }
            Ok(_) => Error::NoSubnetManager { port, waited },
            Err(error) => error,
        }
    }
}
