//! The subnet administrator: what a master tells its clients about paths and multicast groups.
//!
//! Every answer fits one packet, so it serves no tables.

mod groups;
mod member_query;
mod paths;
mod selector;
#[cfg(test)]
mod tests;

use mthca_abi::wire::header::{DEFAULT_GID_PREFIX, DEFAULT_PKEY, PKEY_FULL_MEMBER};
use mthca_abi::wire::mad::{BASE_VERSION, Mad, Method, PortInfo, status};
use mthca_abi::wire::sa::{
    self, ClassCapabilities, ClassSummary, MemberComponents, MemberRecord, PathComponents,
    PathRecord, SaMad,
};
use zerocopy::{FromBytes, IntoBytes, transmute};

pub use self::groups::Groups;

/// The code of about a second: for a packet in the subnet, and for our answers.
pub const LIFETIME: u8 = 18;

/// A record, or the status that refuses the request.
type Answer<T> = Result<T, u16>;

/// A port of the subnet, as the administrator needs to know it.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub guid: u64,
    pub gid_prefix: u64,
    pub lid: u16,
    /// The code of its link's MTU.
    pub mtu: u8,
    pub mbps: u32,
}

impl Client {
    pub fn new(guid: u64, info: &PortInfo) -> Self {
        let lanes = match info.width_active {
            2 => 4,
            4 => 8,
            8 => 12,
            _ => 1,
        };
        Self {
            guid,
            gid_prefix: info.gid_prefix.get(),
            lid: info.lid.get(),
            mtu: info.lanes.neighbor_mtu().max(1),
            mbps: 2500 * lanes * u32::from(info.link.speed_active().max(1)),
        }
    }

    fn gid(&self) -> [u8; 16] {
        gid(self.gid_prefix, self.guid)
    }

    /// A port answers to the default prefix besides its own.
    fn has_gid(&self, wanted: [u8; 16]) -> bool {
        wanted == self.gid() || wanted == gid(DEFAULT_GID_PREFIX, self.guid)
    }
}

/// The response to a request from the port with `from_lid`. `None` if it is no request.
pub fn answer(request: &Mad, from_lid: u16, ports: &[Client], groups: &mut Groups) -> Option<Mad> {
    let request: SaMad = transmute!(*request);
    if request.header.method.is_response() {
        return None;
    }
    let mut response =
        SaMad { header: request.header, components: request.components, ..SaMad::default() };
    response.header.method = request.header.method.response();
    response.header.status = match record(&request, from_lid, ports, groups) {
        Ok(record) => {
            response.data[..record.len()].copy_from_slice(&record);
            response.record_stride = (record.len().div_ceil(8) as u16).into();
            status::OK.into()
        }
        Err(status) => status.into(),
    };
    Some(transmute!(response))
}

fn record(
    request: &SaMad,
    from_lid: u16,
    ports: &[Client],
    groups: &mut Groups,
) -> Answer<Vec<u8>> {
    let header = &request.header;
    if (header.base_version, header.class_version) != (BASE_VERSION, sa::CLASS_VERSION) {
        return Err(status::BAD_VERSION);
    }
    if ![Method::Get, Method::Set, Method::Delete].contains(&header.method) {
        return Err(status::UNSUPPORTED_METHOD);
    }
    match (header.attribute_id.get(), header.method) {
        (sa::CLASS_PORT_INFO, Method::Get) => Ok(class_summary().as_bytes().to_vec()),
        (sa::PATH_RECORD, Method::Get) => {
            let given = PathComponents::from_bits_retain(request.components.get());
            let query: PathRecord = read(request)?;
            Ok(paths::find(&query, given, ports)?.as_bytes().to_vec())
        }
        (sa::MEMBER_RECORD, method) => {
            let given = MemberComponents::from_bits_retain(request.components.get());
            let asked: MemberRecord = read(request)?;
            let query = member_query::Query { asked, given };
            let requester = || query.requester(from_lid, ports);
            let record = match method {
                Method::Set => groups.join(&query, requester()?, header.transaction.get(), ports),
                Method::Delete => groups.leave(&query, requester()?),
                _ => groups.find(&query, ports),
            };
            Ok(record?.as_bytes().to_vec())
        }
        _ => Err(status::UNSUPPORTED_ATTRIBUTE),
    }
}

fn read<T: FromBytes>(request: &SaMad) -> Answer<T> {
    T::read_from_prefix(&request.data).map(|read| read.0).map_err(|_| sa::status::INVALID_REQUEST)
}

fn class_summary() -> ClassSummary {
    ClassSummary {
        base_version: BASE_VERSION,
        class_version: sa::CLASS_VERSION,
        capabilities: sa::SUPPORTS_MULTICAST.into(),
        more: ClassCapabilities::new()
            .with_send_only_full_members(true)
            .with_response_time(LIFETIME),
        ..ClassSummary::default()
    }
}

fn gid(prefix: u64, guid: u64) -> [u8; 16] {
    (u128::from(prefix) << 64 | u128::from(guid)).to_be_bytes()
}

/// The default partition is the only one.
fn is_default_partition(pkey: u16) -> bool {
    pkey | PKEY_FULL_MEMBER == DEFAULT_PKEY
}
