//! QP0 and QP1 (the MLX transport): software builds the headers of what they send.

use mthca_abi::card::cq::{OPCODE_RECEIVE_ERROR, Syndrome};
use mthca_abi::card::wqe::MlxControl;
use mthca_abi::wire::header::{
    BthOpcode, Grh, INVARIANT_CRC_SIZE, MANAGEMENT_LANE, PERMISSIVE_LID,
};
use zerocopy::{IntoBytes, transmute};

use super::QueuePair;
use super::scatter::Piece;
use super::send_queue::SendWork;
use crate::chip::Core;
use crate::chip::limits::PKEYS;
use crate::chip::memory::Fault;
use crate::packet::{Outbox, Packet};
use crate::violation::Checked;

const GRH_SIZE: u64 = size_of::<Grh>() as u64;
/// Room for the longest datagram headers and the invariant CRC.
const OVERHEAD: u64 = 76;

impl QueuePair {
    /// Sends the oldest WQE. Returns false if there is none.
    pub(super) fn send_management(&mut self, core: &mut Core, out: &mut Outbox) -> bool {
        let Some(work) = self.sends.works.front() else { return false };
        match self.gather_and_send(core, work, out) {
            Ok(()) => {
                if let Some(work) = self.sends.works.pop_front() {
                    self.complete_send(core, &work);
                }
                self.fetch_ahead(core);
            }
            Err(syndrome) => self.fail_send(core, syndrome),
        }
        true
    }

    fn gather_and_send(
        &self,
        core: &mut Core,
        work: &SendWork,
        out: &mut Outbox,
    ) -> Result<(), Syndrome> {
        work.fault.map_or(Ok(()), Err)?;
        if work.data.len() > self.mtu() + OVERHEAD {
            return Err(Syndrome::LocalLength);
        }
        let mut bytes = vec![0; work.data.len() as usize];
        work.data.read(&core.memory, self.pd(), 0, &mut bytes).map_err(|fault| {
            self.report_fault(core, fault);
            Syndrome::LocalProtection
        })?;
        let mut packet = self.check_management(work, &bytes).map_err(|breach| {
            self.report(core, breach);
            Syndrome::LocalQpOperation
        })?;

        let (port, lrh) = (&core.ports[self.port()], &mut packet.headers.lrh);
        if lrh.route.destination_lid() != PERMISSIVE_LID {
            lrh.source.set_lid(port.source_lid(lrh.source.lid() as u8));
        }
        if let Some(route) = port.route(&packet.headers) {
            out.push(route, &packet);
        }
        Ok(())
    }

    fn check_management<'a>(&self, work: &SendWork, bytes: &'a [u8]) -> Checked<Packet<'a>> {
        let has_crc_room = matches!(
            work.data.0.last(),
            Some(Piece::Inline(room)) if *room == [0; INVARIANT_CRC_SIZE]
        );
        require!(has_crc_room, MlxFormat, "the last segment is not four inline zeros");
        let packet = Packet::parse_body(&bytes[..bytes.len() - INVARIANT_CRC_SIZE])
            .map_err(|reason| breach!(MlxFormat, "{} bytes: {reason:?} is wrong", bytes.len()))?;
        let Some(deth) = packet.headers.deth else {
            return Err(breach!(MlxFormat, "not a datagram: {:?}", packet.headers.bth));
        };

        let control: MlxControl = transmute!(work.control);
        let (flags, route) = (control.flags, packet.headers.lrh.route);
        let management = route.lane() == MANAGEMENT_LANE;
        let agree = flags.must_be_zero() == 0
            && flags.vl15() == management
            && flags.keep_source_lid() == (route.destination_lid() == PERMISSIVE_LID)
            && flags.service_level() == route.service_level()
            && control.destination_lid == route.destination_lid();
        require!(agree, MlxFormat, "{control:?} against {route:?}");
        let source = deth.source_qp.value();
        let own = Some(source) == self.wire_number && management == (source == 0);
        require!(own, MlxFormat, "source QP {source} on lane {}", route.lane());
        Ok(packet)
    }

    pub(super) fn receive_management(
        &mut self,
        core: &mut Core,
        packet: &Packet,
    ) -> Result<(), &'static str> {
        let headers = &packet.headers;
        let opcode = headers.bth.operation.opcode();
        let is_send = matches!(opcode, BthOpcode::UdSendOnly | BthOpcode::UdSendOnlyWithImmediate);
        let deth = headers.deth.filter(|_| is_send).ok_or("it is not a datagram")?;
        let mut pkey_index = 0;
        if self.wire_number != Some(0) {
            let port = &mut core.ports[self.port()];
            pkey_index =
                port.admit(headers.bth.operation.pkey(), 0..PKEYS as u8).ok_or("bad P_Key")?;
            if deth.qkey != self.context.qkey {
                let subnet = &mut port.info.subnet;
                subnet.set_qkey_violations(subnet.qkey_violations().saturating_add(1));
                return Err("bad Q_Key");
            }
        }

        let work = self.take_receive(core).ok_or("no receive is posted")?;
        let len = GRH_SIZE + packet.payload.len() as u64;
        let scatter = |memory| -> Result<(), Fault> {
            if let Some(grh) = &headers.grh {
                work.data.write(memory, self.pd(), 0, grh.as_bytes())?;
            }
            work.data.write(memory, self.pd(), GRH_SIZE, packet.payload)
        };
        let syndrome = if len > work.data.len() {
            Syndrome::LocalLength
        } else if let Err(fault) = scatter(&core.memory) {
            self.report_fault(core, fault);
            Syndrome::LocalProtection
        } else {
            let mut cqe = self.receive_cqe(core, headers, work.address, len);
            cqe.immediate = headers.immediate.unwrap_or((u32::from(pkey_index) << 16).into());
            self.complete(core, cqe, headers.bth.operation.solicited());
            return Ok(());
        };
        self.complete_in_error(core, OPCODE_RECEIVE_ERROR, work.address, syndrome);
        self.fail(core);
        Ok(())
    }
}
