//! A port's subnet management agent. Firmware holds the attributes; software carries the packets.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::command::MadInput;
use mthca_abi::card::cq::Source;
use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::{
    Attribute, BASE_VERSION, Class, Method, PortCapabilities, PortInfo, Smp, status,
};
use zerocopy::transmute;

use super::manager::Manager;
use super::{ManagementInfo, Settings, directed};
use crate::error::{Result, within};
use crate::hca::Hca;
use crate::verbs::{Arrival, SubnetQp};

pub struct PortAgent {
    pub manager: Option<Manager>,
    port: u8,
    description: NodeDescription,
    /// Packets dropped since they were last reported.
    malformed: u64,
    unsolicited: u64,
    hca: Arc<Hca>,
}

/// The name that tools show for the card, in place of firmware's.
#[derive(Clone, Copy)]
pub struct NodeDescription([u8; 64]);

impl NodeDescription {
    pub fn new(text: Option<&str>) -> Result<Self> {
        let host = rustix::system::uname();
        let host = host.nodename().to_string_lossy();
        let host = host.split('.').next().unwrap_or_default();
        let default = format!("{} mthca", &host[..host.floor_char_boundary(56)]);
        let (text, mut bytes) = (text.unwrap_or(&default), [0; 64]);
        let len = within("a node description's length", text.len(), bytes.len())?;
        bytes[..len].copy_from_slice(text.as_bytes());
        Ok(Self(bytes))
    }
}

impl PortAgent {
    pub fn new(hca: &Arc<Hca>, port: u8, settings: Settings) -> Result<Self> {
        hca.advertise(port, PortCapabilities::COMMUNICATION_MANAGEMENT)?;
        let manager = settings.with_manager.then(|| Manager::start(hca, port)).transpose()?;
        let (description, hca) = (settings.description, Arc::clone(hca));
        Ok(Self { manager, port, description, malformed: 0, unsolicited: 0, hca })
    }

    /// Returns when to be called again if no interrupt comes first.
    pub fn step(&mut self, qp: &mut SubnetQp, now: Duration) -> Result<Duration> {
        let more_waiting = qp.receive(|qp, arrival| self.handle(qp, arrival, now))?;
        let manager_due = self.manager.as_mut().map(|manager| manager.step(qp, now)).transpose()?;
        Ok(if more_waiting { now } else { manager_due.unwrap_or(Duration::MAX) })
    }

    pub fn report_drops(&mut self, counts: &mut ManagementInfo) {
        counts.malformed += std::mem::take(&mut self.malformed);
        counts.unsolicited += std::mem::take(&mut self.unsolicited);
    }

    fn handle(&mut self, qp: &mut SubnetQp, arrival: Option<Arrival>, now: Duration) -> Result<()> {
        let Some(mut arrival) = arrival else {
            self.malformed += 1;
            return Ok(());
        };
        let header = arrival.smp.header;
        let routed_here = match header.class {
            Class::LidRouted => true,
            Class::DirectedRoute => directed::arrive(&mut arrival.smp, self.port),
            _ => false,
        };
        if header.base_version != BASE_VERSION || !routed_here {
            tracing::debug!(self.port, ?header, "dropping a malformed management packet");
            self.malformed += 1;
            return Ok(());
        }
        let attribute = header.attribute();
        match (header.method, &mut self.manager) {
            (Method::GetResponse, Some(manager)) => {
                self.unsolicited += u64::from(!manager.response(&arrival.smp, now));
                Ok(())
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
                    let data = match attribute {
                        Attribute::NodeDescription => self.description.0,
                        Attribute::PortInfo => with_true_reregister_bit(&arrival.smp, reply.data),
                        _ => reply.data,
                    };
                    respond(qp, &arrival, reply.header.status_code(), data)
                })
            }
            (Method::TrapRepress, _) => self.ask_firmware(&arrival).map(drop),
            // Our own firmware's.
            (Method::Trap, _) if arrival.source.lid() == 0 => self.forward_trap(qp, &arrival.smp),
            (Method::Trap, Some(manager)) => {
                manager.trap(now);
                let mut repress = arrival.smp;
                repress.header.method = Method::TrapRepress;
                qp.send(&repress, arrival.source)
            }
            _ => {
                self.unsolicited += 1;
                Ok(())
            }
        }
    }

    fn ask_firmware(&self, arrival: &Arrival) -> Result<Option<Smp>> {
        let (mad, source) = (transmute!(arrival.smp), arrival.source);
        self.hca.answer(self.port, &MadInput { mad, source, ..MadInput::default() })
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
    let (asked, mut info): (PortInfo, PortInfo) = (transmute!(request.data), transmute!(data));
    let is_set = request.header.method == Method::Set;
    info.subnet.set_client_reregister(is_set && asked.subnet.client_reregister());
    transmute!(info)
}
