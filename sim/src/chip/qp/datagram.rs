//! Datagrams: UD queue pairs, and QP0 and QP1, for which software builds the headers.

use mthca_abi::card::Number;
use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::qp::Path;
use mthca_abi::card::wqe::{
    AddressVector, DatagramSegment, MlxControl, TavorDatagramSegment, WqeOpcode,
};
use mthca_abi::wire::header::{
    Deth, Grh, INVARIANT_CRC_SIZE, MANAGEMENT_LANE, Operation, PERMISSIVE_LID,
};
use zerocopy::{IntoBytes, transmute};

use super::QueuePair;
use super::send_wqe::{Operand, SendWork};
use crate::chip::Core;
use crate::chip::limits::{GIDS, PKEYS};
use crate::chip::memory::{Access, Fault};
use crate::chip::wqe::Piece;
use crate::packet::{Outbox, Packet};
use crate::violation::Checked;

const GRH_SIZE: u64 = size_of::<Grh>() as u64;
/// Room for the longest datagram headers and the invariant CRC.
const OVERHEAD: u64 = 76;
/// In a send's Q_Key: use the queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

fn check_vector(vector: &AddressVector) -> Checked {
    let (route, has_grh) = (vector.route, vector.destination.has_grh());
    require!(
        route.message_size() == 3,
        AddressVector,
        "message size code {}",
        route.message_size()
    );
    let marked = has_grh || vector.remote_gid[12..] == 2u32.to_be_bytes();
    require!(marked, AddressVector, "with no GRH the GID must end in 2");
    let of_port = usize::from(route.gid_index()) / GIDS + 1 == usize::from(vector.owner.port());
    require!(of_port || !has_grh, AddressVector, "GID {} on {:?}", route.gid_index(), vector.owner);
    Ok(())
}

impl QueuePair {
    /// Sends the oldest WQE. Returns false if there is none.
    pub(super) fn send_datagram(&mut self, core: &mut Core, out: &mut Outbox) -> bool {
        let Some(work) = self.sends.works.front() else { return false };
        let end = work.psns.end;
        let result = match (work.fault, &work.operand) {
            (Some(syndrome), _) => Err(syndrome),
            (None, Operand::Datagram(segment)) => self.send_addressed(core, work, *segment, out),
            (None, _) if self.is_special() => self.send_prebuilt(core, work, out),
            (None, _) => Ok(()),
        };
        match result {
            Ok(()) => {
                self.advance(core, end);
                self.fetch_ahead(core);
            }
            Err(syndrome) => self.fail_send(core, syndrome),
        }
        true
    }

    /// Fills the core's payload with all of a send's data.
    fn gather(&self, core: &mut Core, work: &SendWork, limit: u64) -> Result<(), Syndrome> {
        if work.data.len() > limit {
            return Err(Syndrome::LocalLength);
        }
        core.payload.resize(work.data.len() as usize, 0);
        work.data.read(&core.memory, self.pd(), 0, &mut core.payload).map_err(|fault| {
            self.report_fault(core, fault);
            Syndrome::LocalProtection
        })
    }

    /// Tavor reads the vector only now, so it must outlive the send.
    fn address_vector(
        &self,
        core: &Core,
        segment: DatagramSegment,
    ) -> Result<AddressVector, Fault> {
        let mut vector = segment.address;
        if core.memory.spec.is_tavor() {
            let TavorDatagramSegment { address_key, address, .. } = transmute!(segment);
            let aligned = address.get().is_multiple_of(size_of::<AddressVector>() as u64);
            require!(aligned, AddressVector, "at {:#x}", address.get());
            let access = Access::LocalRead(self.pd());
            core.memory.read(access, address_key.get(), address.get(), vector.as_mut_bytes())?;
        }
        check_vector(&vector)?;
        if vector.owner.pd() != self.pd() {
            return Err(Fault::Denied("the address vector is in another protection domain"));
        }
        Ok(vector)
    }

    fn send_addressed(
        &self,
        core: &mut Core,
        work: &SendWork,
        segment: DatagramSegment,
        out: &mut Outbox,
    ) -> Result<(), Syndrome> {
        let vector = self.address_vector(core, segment).map_err(|fault| {
            self.report_fault(core, fault);
            Syndrome::LocalProtection
        })?;
        if core.memory.tables.check_ud_port
            && vector.owner.port() != self.context.path.port.number()
        {
            return Err(Syndrome::LocalQpOperation);
        }
        self.gather(core, work, self.mtu())?;

        let AddressVector { destination, route, class, remote_gid, .. } = vector;
        let mut path = Path { port: self.context.path.port, class, remote_gid, ..Path::default() };
        path.destination.set_lid(destination.lid());
        path.destination.set_source_path_bits(destination.source_path_bits());
        path.destination.set_has_grh(destination.has_grh());
        path.timing.set_hop_limit(route.hop_limit());
        path.timing.set_gid_index(route.gid_index() % GIDS as u8);

        let immediate =
            (work.opcode == WqeOpcode::SendWithImmediate).then_some(work.control.immediate);
        let operation = if immediate.is_some() {
            Operation::SendOnlyWithImmediate
        } else {
            Operation::SendOnly
        };
        let mut headers =
            self.headers_for(core, &path, segment.remote_qp, operation, work.psns.start as u32);
        let qkey =
            if segment.qkey.get() & OWN_QKEY == 0 { segment.qkey } else { self.context.qkey };
        headers.deth = Some(Deth { qkey, source_qp: Number::of(self.number()) });
        headers.immediate = immediate;
        headers.bth.operation.set_solicited(work.control.flags.solicited());
        self.transmit(core, out, headers);
        Ok(())
    }

    fn send_prebuilt(
        &self,
        core: &mut Core,
        work: &SendWork,
        out: &mut Outbox,
    ) -> Result<(), Syndrome> {
        self.gather(core, work, self.mtu() + OVERHEAD)?;
        let mut packet = match self.check_management(work, &core.payload) {
            Ok(packet) => packet,
            Err(breach) => {
                self.report(core, breach);
                return Err(Syndrome::LocalQpOperation);
            }
        };
        let (port, lrh) = (&core.ports[self.port()], &mut packet.headers.lrh);
        if lrh.route.destination_lid() != PERMISSIVE_LID {
            lrh.source.set_lid(port.source_lid(lrh.source.lid() as u8));
        }
        for route in port.routes(&packet.headers) {
            out.push(route, &packet);
        }
        Ok(())
    }

    fn check_management<'a>(&self, work: &SendWork, bytes: &'a [u8]) -> Checked<Packet<'a>> {
        let has_crc_room = matches!(
            work.data.pieces().last(),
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

    /// Checks a datagram's keys, and returns the index of its P_Key.
    fn admit_datagram(&self, core: &mut Core, packet: &Packet) -> Result<u8, &'static str> {
        let (headers, own) = (&packet.headers, self.context.path.port.pkey_index());
        let is_send =
            matches!(headers.operation(), Operation::SendOnly | Operation::SendOnlyWithImmediate);
        if !is_send {
            return Err("it is not a send");
        }
        let indices = match self.wire_number {
            Some(0) => return Ok(0),
            Some(_) => 0..PKEYS as u8,
            None => own..own + 1,
        };
        let port = &mut core.ports[self.port()];
        let index = port.admit(headers, indices).ok_or("bad P_Key")?;
        port.admit_qkey(headers, self.context.qkey.get()).then_some(index).ok_or("bad Q_Key")
    }

    pub(super) fn receive_datagram(
        &mut self,
        core: &mut Core,
        port: usize,
        packet: &Packet,
    ) -> Result<(), &'static str> {
        if port != self.port() {
            return Err("the QP is on the other port");
        }
        let pkey_index = self.admit_datagram(core, packet)?;
        let work = self.claim_receive(core).ok_or("no receive is posted")?;
        let len = GRH_SIZE + packet.payload.len() as u64;
        let scatter = |memory| {
            if let Some(grh) = &packet.headers.grh {
                work.data.write(memory, work.pd, 0, grh.as_bytes())?;
            }
            work.data.write(memory, work.pd, GRH_SIZE, packet.payload)
        };
        if len > work.data.len() {
            self.fail_receive(core, Syndrome::LocalLength);
        } else if let Err(fault) = scatter(&core.memory) {
            self.report_fault(core, fault);
            self.fail_receive(core, Syndrome::LocalProtection);
        } else {
            self.complete_receive(core, &packet.headers, len, pkey_index);
        }
        Ok(())
    }
}
