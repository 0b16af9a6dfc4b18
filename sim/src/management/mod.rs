//! What the management agents of a card and of the switch have in common.

pub(crate) mod performance;
mod port;
mod traps;

use mthca_abi::card::Number;
use mthca_abi::wire::header::{BthOpcode, DEFAULT_PKEY, Deth, MANAGEMENT_LANE};
use mthca_abi::wire::mad::{BASE_VERSION, Method, SMP_CLASS_VERSION, Smp, status};

pub(crate) use self::port::{MTU_CAP, ManagedPort, WIDTH_CAP};
use crate::packet::Headers;

pub(crate) const VENDOR_ID: u32 = 0x02c9;
const DATA_SIZE: usize = 64;

/// An attribute's bytes, or a MAD status.
pub(crate) type Answer = Result<[u8; DATA_SIZE], u16>;

/// The response to a Get or a Set. Hop fields, paths and the direction bit stay as they are.
pub(crate) fn respond(request: &Smp, attribute: impl FnOnce() -> Answer) -> Smp {
    let versions = (request.header.base_version, request.header.class_version);
    let known = versions == (BASE_VERSION, SMP_CLASS_VERSION);
    let mut response = *request;
    response.header.method = Method::GetResponse;
    match if known { attribute() } else { Err(status::BAD_VERSION) } {
        Ok(data) => response.data = data,
        Err(code) => response.header.status |= code,
    }
    response
}

pub(crate) fn padded(bytes: &[u8]) -> [u8; DATA_SIZE] {
    let mut data = [0; DATA_SIZE];
    data[..bytes.len()].copy_from_slice(bytes);
    data
}

/// Gets or sets one block of a table.
pub(crate) fn block(table: &mut [u8], number: usize, new: Option<&[u8; DATA_SIZE]>) -> Answer {
    let block = table.chunks_mut(DATA_SIZE).nth(number).ok_or(status::INVALID_VALUE)?;
    if let Some(new) = new {
        block.copy_from_slice(&new[..block.len()]);
    }
    Ok(padded(block))
}

/// A service level's lane, in a table with a nibble for each.
pub(crate) fn lane(table: &[u8; 8], service_level: u8) -> u8 {
    let pair = table[usize::from(service_level / 2)];
    if service_level.is_multiple_of(2) { pair >> 4 } else { pair & 0xf }
}

/// The headers of a packet from QP0 to QP0.
pub(crate) fn smp_headers(source_lid: u16, destination_lid: u16, service_level: u8) -> Headers {
    let deth = Deth { qkey: 0.into(), source_qp: Number::of(0) };
    let mut headers = Headers { deth: Some(deth), ..Headers::default() };
    headers.lrh.route.set_lane(MANAGEMENT_LANE);
    headers.lrh.route.set_service_level(service_level);
    headers.lrh.route.set_destination_lid(destination_lid);
    headers.lrh.source.set_lid(source_lid);
    headers.bth.operation.set_opcode(BthOpcode::UdSendOnly);
    headers.bth.operation.set_pkey(DEFAULT_PKEY);
    headers
}
