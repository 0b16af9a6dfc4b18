//! From an address to a path: ARP gives the GID, and the subnet administrator the rest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use mthca_abi::card::cq::Source;
use mthca_abi::wire::header::{FIRST_MULTICAST_LID, GRH_NEXT_IS_BTH, GRH_VERSION, Grh, GrhClass};
use mthca_abi::wire::mad::{Method, status};
use mthca_abi::wire::sa::{self, PathClass, PathComponents, PathRecord, SaMad};
use zerocopy::{FromBytes, transmute};

use super::address::Address;
use super::arp::Arp;
use super::local::LocalPort;
use super::query::{Query, Retry, Silence};
use crate::error::{Error, Result};
use crate::verbs::{GlobalRoute, MadAddress, Mtu, Path, StaticRate};

const COMPONENTS: PathComponents = PathComponents::DESTINATION_GID
    .union(PathComponents::SOURCE_GID)
    .union(PathComponents::PKEY)
    .union(PathComponents::PATHS)
    .union(PathComponents::REVERSIBLE);

pub struct Search {
    address: Address,
    service_id: u64,
    pkey_index: u16,
    started: Duration,
    stage: Stage,
}

enum Stage {
    Neighbour(Ipv4Addr, Retry),
    /// The question has our own GID, which only an active port is sure of.
    Port(Ipv6Addr),
    Path(Box<Query>),
}

/// A usable path from our port.
#[derive(Clone, Copy)]
pub struct Route {
    pub record: PathRecord,
    pub path: Path,
    pub mtu: Mtu,
    /// The other port's QP1.
    pub agent: MadAddress,
}

impl Search {
    /// A service ID of 0 is none.
    pub fn new(address: Address, service_id: u64, pkey_index: u16, local: &LocalPort) -> Self {
        let stage = match address {
            Address::Ip(address) => Stage::Neighbour(*address.ip(), Retry::default()),
            Address::Gid { gid, .. } => Stage::Port(gid),
        };
        Self { address, service_id, pkey_index, started: local.now, stage }
    }

    pub fn poll(&mut self, arp: &mut Option<Arp>, local: &mut LocalPort) -> Option<Result<Route>> {
        if let Stage::Neighbour(ip, retry) = &mut self.stage {
            let Some(arp) = arp else {
                return Some(Err(Error::NoIpAddress { port: local.port.number() }));
            };
            match arp.resolve(*ip, retry, local)? {
                Ok(gid) => self.stage = Stage::Port(gid),
                Err(Silence) => return Some(Err(self.failure(local))),
            }
        }
        if let (&Stage::Port(gid), true) = (&self.stage, local.is_active()) {
            self.stage = Stage::Path(Box::new(self.ask(gid, local)));
        }
        let Stage::Path(query) = &mut self.stage else { return None };
        Some(match query.poll(local)? {
            Ok(answer) => self.read(transmute!(answer), local),
            Err(Silence) => Err(self.failure(local)),
        })
    }

    /// Why it has not ended by now.
    pub fn failure(&self, local: &LocalPort) -> Error {
        match self.stage {
            Stage::Neighbour(..) if local.is_active() => self.unknown(),
            _ => local.no_administrator(local.now - self.started),
        }
    }

    fn unknown(&self) -> Error {
        match self.address {
            Address::Ip(address) => Error::UnknownAddress { address: IpAddr::V4(*address.ip()) },
            Address::Gid { gid, .. } => Error::UnknownGid { gid },
        }
    }

    fn ask(&self, gid: Ipv6Addr, local: &mut LocalPort) -> Query {
        let pkey = local.pkey(self.pkey_index);
        let record = PathRecord {
            service_id: self.service_id.into(),
            destination_gid: gid.octets(),
            source_gid: local.info.gid.octets(),
            class: PathClass::new().with_pkey(pkey).with_paths(1).with_reversible(true),
            ..PathRecord::default()
        };
        let mut components = COMPONENTS;
        components.set(PathComponents::SERVICE_ID, self.service_id != 0);
        Query::about(&record, (Method::Get, sa::PATH_RECORD), components.bits(), local)
    }

    fn read(&self, answer: SaMad, local: &mut LocalPort) -> Result<Route> {
        match answer.header.status.get() {
            status::OK => {}
            sa::status::NO_RECORDS | sa::status::INVALID_GID => return Err(self.unknown()),
            status => return Err(Error::Administrator { request: "a path", status }),
        }
        let record = PathRecord::read_from_prefix(&answer.data).ok();
        let route = record.and_then(|(record, _)| Route::new(record, self.pkey_index, local));
        route.ok_or_else(|| {
            local.counts.malformed += 1;
            Error::BadPeer("path record")
        })
    }
}

impl Route {
    /// `None` if the record does not lead from our port to another.
    pub fn new(record: PathRecord, pkey_index: u16, local: &LocalPort) -> Option<Self> {
        let lid = record.destination_lid.get();
        if !(1..FIRST_MULTICAST_LID).contains(&lid) || record.mtu.value() == 0 {
            return None;
        }
        let path_bits = local.path_bits(record.source_lid.get())?;
        let route = GlobalRoute {
            gid_index: local.gid_index(record.source_gid.into())?,
            traffic_class: record.class.traffic_class(),
            flow_label: record.route.flow_label(),
            hop_limit: record.route.hop_limit(),
        };
        let path = Path::to(lid)
            .service_level(record.service_level())
            .static_rate(StaticRate::from_record(record.rate.value()))
            .source_path_bits(path_bits);
        // Only a path through a router needs a GRH.
        let grh = (route.hop_limit > 1).then(|| Grh {
            class: GrhClass::new()
                .with_version(GRH_VERSION)
                .with_traffic_class(route.traffic_class)
                .with_flow_label(route.flow_label),
            next_header: GRH_NEXT_IS_BTH,
            source_gid: record.destination_gid,
            destination_gid: record.source_gid,
            ..Grh::default()
        });
        let source = Source::new().with_lid(lid).with_path_bits(path_bits);
        Some(Self {
            record,
            path: grh.map_or(path, |_| path.global_route(record.destination_gid.into(), route)),
            mtu: Mtu::from_code(record.mtu.value()).min(local.info.max_mtu),
            agent: MadAddress {
                route: source.with_service_level(record.service_level()),
                queue_pair: 1,
                pkey_index,
                grh,
            },
        })
    }
}
