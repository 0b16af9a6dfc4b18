//! A port's subnet management agent. Firmware holds the attributes; software carries the packets.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::command::Status;
use mthca_abi::card::cq::Source;
use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::{Attribute, BASE_VERSION, Class, Method, PortInfo, Smp, status};
use mthca_firmware_cmds::Failure;
use zerocopy::transmute;

use super::directed;
use super::manager::Manager;
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::verbs::{Arrival, SubnetQp};

pub struct PortAgent {
    port: u8,
    manager: Option<Manager>,
    hca: Arc<Hca>,
}

impl PortAgent {
    pub fn new(hca: &Arc<Hca>, port: u8, with_manager: bool) -> Result<Self> {
        let manager = with_manager.then(|| Manager::start(hca, port)).transpose()?;
        Ok(Self { port, manager, hca: Arc::clone(hca) })
    }

    /// Returns when to be called again if no interrupt comes first.
    pub fn step(&mut self, qp: &mut SubnetQp, now: Duration) -> Result<Duration> {
        let more_waiting = qp.receive(|qp, arrival| self.handle(qp, arrival, now))?;
        let manager_due = self.manager.as_mut().map(|manager| manager.step(qp, now)).transpose()?;
        Ok(if more_waiting { now } else { manager_due.unwrap_or(Duration::MAX) })
    }

    fn handle(&mut self, qp: &mut SubnetQp, mut arrival: Arrival, now: Duration) -> Result<()> {
        let header = arrival.smp.header;
        let routed_here = match header.class {
            Class::LidRouted => true,
            Class::DirectedRoute => directed::arrive(&mut arrival.smp, self.port),
            _ => false,
        };
        if header.base_version != BASE_VERSION || !routed_here {
            tracing::debug!(self.port, ?header, "dropping a malformed management packet");
            return Ok(());
        }
        let attribute = header.attribute();
        match (header.method, &mut self.manager) {
            (Method::GetResponse, Some(manager)) => {
                manager.response(qp, &arrival.smp, now).map(drop)
            }
            (Method::Get | Method::Set, Some(manager)) if attribute == Attribute::SmInfo => {
                manager.query(qp, arrival, now)
            }
            (Method::Get | Method::Set, _) => {
                let for_firmware =
                    attribute != Attribute::SmInfo && !attribute.is_vendor_specific();
                if !for_firmware {
                    return respond(qp, &arrival, status::UNSUPPORTED_ATTRIBUTE, [0; 64]);
                }
                self.ask_firmware(&arrival)?.map_or(Ok(()), |reply| {
                    let data = with_true_reregister_bit(&arrival.smp, reply.data);
                    respond(qp, &arrival, reply.header.status_code(), data)
                })
            }
            (Method::TrapRepress, _) => self.ask_firmware(&arrival).map(drop),
            // Our own firmware's.
            (Method::Trap, _) if arrival.source.lid() == 0 => self.forward_trap(qp, &arrival.smp),
            (Method::Trap, Some(manager)) => {
                manager.trap(&arrival.smp, now);
                let mut repress = arrival.smp;
                repress.header.method = Method::TrapRepress;
                qp.send(&repress, arrival.source)
            }
            _ => Ok(()),
        }
    }

    /// `None` if firmware discards the packet, as it does for a wrong M_Key.
    fn ask_firmware(&self, arrival: &Arrival) -> Result<Option<Smp>> {
        match self.hca.answer(self.port, &arrival.smp, arrival.source) {
            Ok(reply) => Ok(Some(reply)),
            Err(Error::Command(e)) if e.failure == Failure::Status(Status::BadPacket) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn forward_trap(&self, qp: &mut SubnetQp, trap: &Smp) -> Result<()> {
        let info = self.hca.port_info(self.port)?;
        match info.sm_lid.get() {
            0 => Ok(()),
            lid => qp.send(
                trap,
                Source::new().with_lid(lid).with_service_level(info.lanes.sm_service_level()),
            ),
        }
    }
}

/// Answers a request by the way that it came.
pub fn respond(qp: &mut SubnetQp, request: &Arrival, status: u16, data: [u8; 64]) -> Result<()> {
    let mut response = Smp { data, ..request.smp };
    let directed = response.header.class == Class::DirectedRoute;
    response.header.method = Method::GetResponse;
    response.header.status = (status | if directed { status::RETURNING } else { 0 }).into();
    let lid = match request.source.lid() {
        0 => PERMISSIVE_LID,
        lid => lid,
    };
    qp.send(&response, request.source.with_lid(lid))
}

/// Firmware can get this bit of PortInfo wrong. It is clear for a Get, and a Set's is echoed.
fn with_true_reregister_bit(request: &Smp, data: [u8; 64]) -> [u8; 64] {
    if request.header.attribute() != Attribute::PortInfo {
        return data;
    }
    let (asked, mut info): (PortInfo, PortInfo) = (transmute!(request.data), transmute!(data));
    let is_set = request.header.method == Method::Set;
    info.subnet.set_client_reregister(is_set && asked.subnet.client_reregister());
    transmute!(info)
}
