//! Our own port, as each protocol on QP1 sees it: its addresses, its clock and its outbox.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv6Addr;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use mthca_abi::card::cq::Source;
use mthca_abi::wire::header::{DEFAULT_PKEY, PKEY_FULL_MEMBER};
use mthca_abi::wire::mad::{BASE_VERSION, Class, Mad, MadHeader, Method};

use super::manager::{SubnetManagerInfo, SubnetManagerState};
use super::query::Answer;
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::verbs::{MadAddress, Port, PortInfo, PortState};

/// Beyond this, MADs are dropped like any that the fabric loses.
const OUTBOX_LIMIT: usize = 4096;

/// A port's management datagrams (MADs) so far, and what it keeps track of now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ManagementInfo {
    /// MADs sent on QP1.
    pub sent: u64,
    /// Questions, in MADs or by ARP, that were asked again for want of an answer.
    pub repeated: u64,
    /// MADs that found no room to be sent, and were dropped.
    pub discarded: u64,
    /// Datagrams received on QP1.
    pub received: u64,
    /// Datagrams on QP0 or QP1, and ARP frames, that were dropped for their size, version or contents.
    pub malformed: u64,
    /// MADs on QP0 or QP1 that were dropped as nothing was waiting for them.
    pub unsolicited: u64,
    /// Requests on QP1 that were answered as unsupported.
    pub unsupported: u64,
    /// Connection requests that were rejected for a full backlog.
    pub over_backlog: u64,
    /// Connections now, with those being made and those that have ended in the last 10 s.
    pub connections: usize,
    /// Listeners and advertised datagram services now.
    pub services: usize,
    /// Multicast groups now, with those being joined or left.
    pub groups: usize,
    /// Questions now that wait for an answer.
    pub queries: usize,
}

pub struct LocalPort {
    pub port: Port,
    pub hca: Arc<Hca>,
    pub node_guid: u64,
    pub info: PortInfo,
    pub manager_status: Option<SubnetManagerInfo>,
    pub now: Duration,
    /// When the service loop must next look at this port.
    pub due: Duration,
    /// Whether an answer has come, or the port has changed, in this step.
    pub has_news: bool,
    pub counts: ManagementInfo,
    pub outbox: VecDeque<(Mad, MadAddress)>,
    /// Woken once the port's lock is free, as that runs the application's code.
    pub wakers: Vec<Waker>,
    /// By transaction.
    pub queries: BTreeMap<u64, Weak<Answer>>,
    pkeys: Vec<u16>,
    sm_service_level: u8,
    last_transaction: u64,
}

impl LocalPort {
    pub fn new(port: &Port, manager_status: Option<SubnetManagerInfo>) -> Result<Self> {
        let hca = Arc::clone(&port.context.hca);
        let mut local = Self {
            port: port.clone(),
            node_guid: hca.node_info(port.number())?.node_guid.get(),
            info: port.info()?,
            manager_status,
            now: Duration::ZERO,
            due: Duration::ZERO,
            has_news: false,
            counts: ManagementInfo::default(),
            outbox: VecDeque::new(),
            wakers: Vec::new(),
            queries: BTreeMap::new(),
            pkeys: Vec::new(),
            sm_service_level: 0,
            // So that an answer to the card's last owner is not taken for ours.
            last_transaction: u64::from(hca.random()) << 32,
            hca,
        };
        local.refresh().map(|()| local)
    }

    /// Asks firmware again what the subnet manager has set.
    pub fn refresh(&mut self) -> Result<()> {
        self.sm_service_level = self.hca.port_info(self.port.number())?.lanes.sm_service_level();
        (self.info, self.pkeys) = (self.port.info()?, self.port.pkeys()?);
        self.has_news = true;
        Ok(())
    }

    pub fn is_active(&self) -> bool {
        self.info.state == PortState::Active
    }

    pub fn pkey(&self, index: u16) -> u16 {
        self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// Our entry for the partition of `pkey`: that of a full member, if we have one.
    pub fn pkey_index(&self, pkey: u16) -> Option<u16> {
        let find = |wanted: u16| self.pkeys.iter().position(|&own| own == wanted);
        let partition = Some(pkey & !PKEY_FULL_MEMBER).filter(|&partition| partition != 0)?;
        find(partition | PKEY_FULL_MEMBER).or(find(partition)).map(|index| index as u16)
    }

    pub fn default_pkey_index(&self) -> u16 {
        self.pkey_index(DEFAULT_PKEY).unwrap_or(0)
    }

    /// `None` unless it is one of our port's.
    pub fn path_bits(&self, lid: u16) -> Option<u8> {
        (lid >> self.info.lmc == self.info.lid >> self.info.lmc)
            .then_some((lid % (1 << self.info.lmc)) as u8)
    }

    pub fn gid_index(&self, gid: Ipv6Addr) -> Option<u8> {
        if gid == self.info.gid {
            return Some(0);
        }
        // No event tells of a change to the rest of the table.
        self.port.gids().ok()?.iter().position(|&own| own == Some(gid)).map(|index| index as u8)
    }

    pub fn administrator(&self) -> MadAddress {
        let route = Source::new().with_lid(self.info.sm_lid);
        MadAddress {
            route: route.with_service_level(self.sm_service_level),
            queue_pair: 1,
            pkey_index: self.default_pkey_index(),
            grh: None,
        }
    }

    /// Why the subnet administrator has not answered.
    pub fn no_administrator(&self, waited: Duration) -> Error {
        let port = self.port.number();
        let manager = self.manager_status.map(|status| status.state);
        match self.port.info() {
            Ok(info) if info.state == PortState::Down => Error::LinkDown { port, waited },
            Ok(info)
                if info.state != PortState::Active
                    && manager == Some(SubnetManagerState::NeedsOpenSm) =>
            {
                Error::NeedsOpenSm { port, waited }
            }
            Ok(_) => Error::NoSubnetManager { port, waited },
            Err(error) => error,
        }
    }

    /// The header of a MAD that starts a transaction.
    pub fn begin(
        &mut self,
        class: Class,
        version: u8,
        method: Method,
        attribute: u16,
    ) -> MadHeader {
        self.last_transaction = self.last_transaction.wrapping_add(1);
        MadHeader {
            base_version: BASE_VERSION,
            class,
            class_version: version,
            method,
            transaction: self.last_transaction.into(),
            attribute_id: attribute.into(),
            ..MadHeader::default()
        }
    }

    pub fn send(&mut self, mad: Mad, to: MadAddress) {
        if self.outbox.len() < OUTBOX_LIMIT {
            self.outbox.push_back((mad, to));
        } else {
            self.counts.discarded += 1;
        }
    }

    /// Whether `moment` has come. If not, the service loop will look again when it has.
    pub fn has_reached(&mut self, moment: Duration) -> bool {
        if self.now < moment {
            self.due = self.due.min(moment);
        }
        self.now >= moment
    }
}
