//! A port's subnet management agent (SMA).
//!
//! Firmware holds the port's attributes, but once the driver has claimed QP0 it no longer sees the
//! SMPs that arrive. This file receives each one, passes it to firmware with MAD_IFC and sends the
//! reply. The division of work follows `mthca_process_mad` in Linux's `mthca_mad.c`.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::command::MadIfcIn;
use mthca_abi::card::cq::CqeSource;
use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::{
    BASE_VERSION, Method, MgmtClass, PortCapMask, Smp, SmpAttr, SmpPortInfo, status,
};
use zerocopy::transmute;

use super::directed;
use super::sm::SubnetManager;
use crate::error::{Result, within};
use crate::fabric::{ManagementInfo, SmaSettings};
use crate::hca::Hca;
use crate::verbs::{Qp0, ReceivedSmp};

pub struct Sma {
    pub manager: Option<SubnetManager>,
    port: u8,
    description: NodeDescription,
    /// The counts of SMPs dropped since the last `report_drops`.
    malformed: u64,
    unsolicited: u64,
    hca: Arc<Hca>,
}

/// The NodeDescription attribute: the name that tools show for the card. It replaces the text in
/// firmware's replies, as in Linux's `node_desc_override`.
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

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).trim_end_matches('\0').into()
    }
}

impl Sma {
    pub fn new(hca: &Arc<Hca>, port: u8, settings: SmaSettings) -> Result<Self> {
        hca.add_port_capability(port, PortCapMask::CM_SUP)?;
        let manager = settings.with_manager.then(|| SubnetManager::start(hca, port)).transpose()?;
        let (description, hca) = (settings.description, Arc::clone(hca));
        Ok(Self { manager, port, description, malformed: 0, unsolicited: 0, hca })
    }

    /// Handles the SMPs that have arrived and runs the subnet manager. Returns the time at which to
    /// call this again, if no interrupt comes first.
    pub fn step(&mut self, qp: &mut Qp0, now: Duration) -> Result<Duration> {
        // If firmware fails on one SMP, the SMPs behind it are still handled, as in Linux's
        // `ib_mad_recv_done`.
        let mut failure = None;
        let more_waiting = qp.receive(|qp, arrival| {
            failure = self.handle(qp, arrival, now).err().or(failure.take());
            Ok(())
        })?;
        failure.map_or(Ok(()), Err)?;
        let manager_due = self.manager.as_mut().map(|manager| manager.step(qp, now)).transpose()?;
        Ok(if more_waiting { now } else { manager_due.unwrap_or(Duration::MAX) })
    }

    pub fn report_drops(&mut self, counts: &mut ManagementInfo) {
        counts.malformed += std::mem::take(&mut self.malformed);
        counts.unsolicited += std::mem::take(&mut self.unsolicited);
    }

    /// `arrival` is `None` for a datagram that was not an SMP.
    fn handle(&mut self, qp: &mut Qp0, arrival: Option<ReceivedSmp>, now: Duration) -> Result<()> {
        let Some(mut arrival) = arrival else {
            self.malformed += 1;
            return Ok(());
        };
        let header = arrival.smp.header;
        let routed_here = match header.mgmt_class {
            MgmtClass::SubnLidRouted => true,
            MgmtClass::SubnDirectedRoute => directed::receive(&mut arrival.smp, self.port),
            _ => false,
        };
        // Linux drops the same packets, in `validate_mad` and `handle_smi`.
        if header.base_version != BASE_VERSION || !routed_here {
            log!(DEBUG, self.port, ?header, "dropping a malformed management packet");
            self.malformed += 1;
            return Ok(());
        }
        let attribute = header.attribute();
        match (header.method, &mut self.manager) {
            (Method::GetResp, Some(manager)) => {
                self.unsolicited += u64::from(!manager.on_response(&arrival.smp, now));
                Ok(())
            }
            (Method::Get | Method::Set, Some(manager)) if attribute == SmpAttr::SmInfo => {
                manager.on_sm_info_request(qp, arrival, now)
            }
            (Method::Get | Method::Set, _) => {
                // SMInfo and vendor-specific attributes are not firmware's to answer. Linux's
                // `mthca_process_mad` withholds the same ones.
                let for_firmware = attribute != SmpAttr::SmInfo && !attribute.is_vendor_specific();
                if !for_firmware {
                    return respond(qp, &arrival, status::UNSUPPORTED_ATTRIBUTE, [0; 64]);
                }
                self.ask_firmware(&arrival)?.map_or(Ok(()), |reply| {
                    let data = match attribute {
                        SmpAttr::NodeDescription => self.description.0,
                        SmpAttr::PortInfo => with_true_reregister_bit(&arrival.smp, reply.data),
                        _ => reply.data,
                    };
                    respond(qp, &arrival, reply.header.status_code(), data)
                })
            }
            (Method::TrapRepress, _) => self.ask_firmware(&arrival).map(drop),
            // Our own firmware's traps come from LID 0 (Linux's `mthca_process_mad`).
            (Method::Trap, _) if arrival.source.rlid() == 0 => self.forward_trap(qp, &arrival.smp),
            (Method::Trap, Some(manager)) => {
                manager.on_trap(now);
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

    fn ask_firmware(&self, arrival: &ReceivedSmp) -> Result<Option<Smp>> {
        let (mad, source) = (transmute!(arrival.smp), arrival.source);
        self.hca.process_mad(self.port, &MadIfcIn { mad, source, ..MadIfcIn::default() })
    }

    /// Sends a trap that our firmware has raised to the master subnet manager, if there is one.
    fn forward_trap(&self, qp: &mut Qp0, trap: &Smp) -> Result<()> {
        let info = self.hca.port_info(self.port)?;
        match info.sm_lid.get() {
            0 => Ok(()),
            lid => qp.send(trap, CqeSource::new().with_rlid(lid).with_sl(info.vls.master_sm_sl())),
        }
    }
}

/// Sends a GetResp back along the route by which `request` came.
pub fn respond(qp: &mut Qp0, request: &ReceivedSmp, status: u16, data: [u8; 64]) -> Result<()> {
    let mut response = Smp { data, ..request.smp };
    let directed = response.header.mgmt_class == MgmtClass::SubnDirectedRoute;
    response.header.method = Method::GetResp;
    response.header.status = (status | if directed { status::DIRECTION } else { 0 }).into();
    let lid = match request.source.rlid() {
        0 => PERMISSIVE_LID,
        lid => lid,
    };
    qp.send(&response, request.source.with_rlid(lid))
}

/// Corrects the ClientReregister bit of a PortInfo reply, which firmware can get wrong. The bit
/// must be clear in the reply to a Get, and echoed in the reply to a Set.
fn with_true_reregister_bit(request: &Smp, data: [u8; 64]) -> [u8; 64] {
    let (asked, mut info): (SmpPortInfo, SmpPortInfo) =
        (transmute!(request.data), transmute!(data));
    let is_set = request.header.method == Method::Set;
    info.subnet.set_client_reregister(is_set && asked.subnet.client_reregister());
    transmute!(info)
}
