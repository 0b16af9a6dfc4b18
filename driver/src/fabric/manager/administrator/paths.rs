//! Path records. With one switch at most, a path is the links of its two ends.

use mthca_abi::wire::header::DEFAULT_PKEY;
use mthca_abi::wire::sa::{PathClass, PathComponents as C, PathRecord, PathRoute, status};

use super::selector::Wanted;
use super::{Answer, Client, LIFETIME, is_default_partition};

/// The one path that fits `query`.
pub fn find(query: &PathRecord, given: C, ports: &[Client]) -> Answer<PathRecord> {
    let has = |component| given.contains(component);
    let source = (C::SOURCE_GID, query.source_gid, C::SOURCE_LID, query.source_lid);
    let destination =
        (C::DESTINATION_GID, query.destination_gid, C::DESTINATION_LID, query.destination_lid);
    let [source, destination] = [source, destination].map(|(by_gid, gid, by_lid, lid)| {
        if !has(by_gid) && !has(by_lid) {
            return Err(status::INSUFFICIENT_COMPONENTS);
        }
        let fits = |port: &&Client| {
            (!has(by_gid) || port.has_gid(gid)) && (!has(by_lid) || lid == port.lid)
        };
        ports.iter().find(fits).ok_or(status::NO_RECORDS)
    });
    between(source?, destination?, query, given).ok_or(status::NO_RECORDS)
}

fn between(
    source: &Client,
    destination: &Client,
    query: &PathRecord,
    given: C,
) -> Option<PathRecord> {
    let has = |component| given.contains(component);
    if has(C::PKEY) && !is_default_partition(query.class.pkey())
        || has(C::RAW_TRAFFIC) && query.route.raw_traffic()
    {
        return None;
    }
    let wanted = |field, selector, value| Wanted::new(field, has(selector), has(value));
    // What is not given is 0. Every service level is on the same lane, so any can be had.
    let echoed = |component| if has(component) { *query } else { PathRecord::default() };
    Some(PathRecord {
        service_id: if given.intersects(C::SERVICE_ID) { query.service_id } else { 0.into() },
        destination_gid: destination.gid(),
        source_gid: source.gid(),
        destination_lid: destination.lid.into(),
        source_lid: source.lid.into(),
        route: PathRoute::new().with_flow_label(echoed(C::FLOW_LABEL).route.flow_label()),
        class: PathClass::new()
            .with_pkey(DEFAULT_PKEY)
            .with_reversible(true)
            .with_traffic_class(echoed(C::TRAFFIC_CLASS).class.traffic_class()),
        quality: u16::from(echoed(C::SERVICE_LEVEL).service_level()).into(),
        mtu: wanted(query.mtu, C::MTU_SELECTOR, C::MTU).mtu(source.mtu.min(destination.mtu))?,
        rate: wanted(query.rate, C::RATE_SELECTOR, C::RATE)
            .rate(source.mbps.min(destination.mbps))?,
        packet_life: wanted(query.packet_life, C::PACKET_LIFE_SELECTOR, C::PACKET_LIFE)
            .lifetime(LIFETIME)?,
        ..PathRecord::default()
    })
}
