//! What each command does.

use mthca_abi::card::command::{Hcr, Opcode, Status, modifier};
use mthca_abi::card::init::InitPort;
use mthca_abi::card::qp::{QpParameters, QpState};
use mthca_abi::card::{Number, PAGE_SIZE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::boot::Stage;
use super::faults::CardFault;
use super::{Chip, limits};
use crate::violation::{Breach, Checked};

/// Why a command failed.
pub(super) enum Refusal {
    /// A correct driver can get this status.
    Status(Status),
    Breach(Breach),
}

impl From<Breach> for Refusal {
    fn from(breach: Breach) -> Self {
        Self::Breach(breach)
    }
}

fn mailbox(address: u64) -> Checked<u64> {
    require!(address.is_multiple_of(PAGE_SIZE as u64), MailboxAlignment, "{address:#x}");
    Ok(address)
}

impl Chip {
    pub(super) fn input<T: FromBytes + IntoBytes>(&self, command: &Hcr) -> Checked<T> {
        self.core.memory.bus.load(mailbox(command.in_param.get())?)
    }

    fn output<T: IntoBytes + Immutable + ?Sized>(&mut self, command: &Hcr, value: &T) -> Checked {
        let (core, mut reply) = (&mut self.core, value.as_bytes().to_vec());
        core.faults.garble(CardFault::GarbledReply, &mut reply, &mut core.rng);
        core.memory.bus.write(mailbox(command.out_param.get())?, &reply)
    }

    /// Returns the immediate result, of a command that has one.
    pub(super) fn execute(&mut self, command: &Hcr) -> Result<Option<u64>, Refusal> {
        let opcode = Opcode(command.control.opcode());
        let spec = self.spec();
        self.boot.require_stage_for(opcode, spec)?;
        match opcode {
            Opcode::NOP => {}
            Opcode::QUERY_FW => {
                self.output(command, &limits::firmware_info(spec, self.card_memory().start))?
            }
            Opcode::QUERY_DEV_LIM => self.output(command, &limits::device_limits(spec))?,
            Opcode::QUERY_ADAPTER => self.output(command, &limits::adapter_info(spec))?,
            Opcode::ENABLE_LAM | Opcode::DISABLE_LAM => {
                return Err(Refusal::Status(Status::NoCardMemory));
            }
            Opcode::SYS_EN => self.enable_system()?,
            Opcode::SYS_DIS => self.boot.stage = Stage::Booted,
            Opcode::QUERY_DDR => self.output(command, &self.describe_card_memory())?,
            Opcode::MGID_HASH => {
                return Ok(Some(self.core.memory.group_hash(self.input(command)?).into()));
            }
            Opcode::MAP_FA => self.map_firmware_area(command)?,
            Opcode::UNMAP_FA => self.unmap_firmware_area()?,
            Opcode::RUN_FW => self.run_firmware()?,
            Opcode::SET_ICM_SIZE => return Ok(Some(self.set_icm_size(command.in_param.get())?)),
            Opcode::MAP_ICM_AUX => self.map_auxiliary(command)?,
            Opcode::UNMAP_ICM_AUX => self.unmap_auxiliary()?,
            Opcode::MAP_ICM => self.map_icm(command)?,
            Opcode::UNMAP_ICM => self.unmap_icm(command)?,
            Opcode::INIT_HCA => self.open(&self.input(command)?)?,
            Opcode::CLOSE_HCA => self.close()?,
            _ => self.execute_when_open(opcode, command)?,
        }
        Ok(None)
    }

    fn execute_when_open(&mut self, opcode: Opcode, command: &Hcr) -> Result<(), Refusal> {
        debug_assert_eq!(self.boot.stage, Stage::Open);
        let (number, op_modifier) = (command.in_modifier.get(), command.control.op_modifier());
        match opcode {
            Opcode::SW2HW_MPT => {
                let entry = self.input(command)?;
                self.core.memory.add_region(number, entry)?;
            }
            Opcode::HW2SW_MPT if self.core.memory.has_windows(number) => {
                return Err(Refusal::Status(Status::RegionHasWindows));
            }
            Opcode::HW2SW_MPT => {
                let entry = self.core.memory.remove_region(number)?;
                if op_modifier & modifier::MPT_NO_MAILBOX == 0 {
                    self.output(command, &entry)?;
                }
            }
            Opcode::WRITE_MTT => {
                self.core.memory.write_mtts(&self.input(command)?, number as usize)?
            }
            Opcode::SYNC_TPT => self.core.memory.forget_translations(),

            Opcode::SW2HW_EQ => self.core.add_eq(number, self.input(command)?)?,
            Opcode::HW2SW_EQ => {
                let context = self.core.remove_eq(number)?;
                self.output(command, &context)?;
            }
            Opcode::MAP_EQ => {
                let (eq, unmap) = (number & !modifier::EQ_UNMAP, number & modifier::EQ_UNMAP != 0);
                self.core.route_events(eq, command.in_param.get(), unmap)?;
            }
            Opcode::SW2HW_CQ => self.core.add_cq(number, self.input(command)?)?,
            Opcode::HW2SW_CQ => {
                let context = self.core.remove_cq(number)?;
                self.output(command, &context)?;
            }

            Opcode::RESIZE_CQ if op_modifier == modifier::RESIZE_BY_SOFTWARE => {
                self.core.resize_cq(number, &self.input(command)?)?;
            }

            Opcode::SW2HW_SRQ => self.core.add_srq(number, self.input(command)?)?,
            Opcode::ARM_SRQ => self.core.arm_srq(number, command.in_param.get())?,
            Opcode::QUERY_SRQ => self.output(command, &self.core.query_srq(number)?)?,
            Opcode::HW2SW_SRQ => {
                let context = self.core.remove_srq(number)?;
                self.output(command, &context)?;
            }
            Opcode::READ_MGM => self.output(command, &self.core.memory.read_group(number)?[..])?,
            Opcode::WRITE_MGM => self.core.memory.write_group(number, &self.input(command)?)?,

            Opcode::RST2INIT_QP => self.create_qp(number, &self.input(command)?)?,
            Opcode::INIT2INIT_QP
            | Opcode::INIT2RTR_QP
            | Opcode::RTR2RTS_QP
            | Opcode::RTS2RTS_QP
            | Opcode::SQD2SQD_QP
            | Opcode::SQD2RTS_QP
            | Opcode::SQERR2RTS_QP => self.modify_qp(number, opcode, &self.input(command)?)?,
            Opcode::RTS2SQD_QP => {
                self.drain_qp(
                    number & !modifier::DRAINED_EVENT,
                    number & modifier::DRAINED_EVENT != 0,
                )?;
            }
            Opcode::TO_ERR_QP => self.fail_qp(number)?,
            Opcode::ERR2RST_QP => {
                let context =
                    self.reset_qp(number, op_modifier & modifier::RESET_ANY_STATE != 0)?;
                if op_modifier & modifier::RESET_NO_MAILBOX == 0 {
                    self.output(command, &QpParameters { context, ..Default::default() })?;
                }
            }
            Opcode::QUERY_QP => {
                let context = self.query_qp(number)?;
                self.output(command, &QpParameters { context, ..Default::default() })?;
            }
            Opcode::CONF_SPECIAL_QP => self.assign_special_qps(op_modifier, number)?,

            Opcode::INIT_IB => self.open_port(number, &self.input(command)?)?,
            Opcode::CLOSE_IB => {
                let port = self.port_index(number)?;
                self.core.ports[port].close();
            }
            Opcode::SET_IB => {
                let (port, request) = (self.port_index(number)?, self.input(command)?);
                self.core.ports[port].configure(&request);
            }
            Opcode::MAD_IFC => {
                let port = self.port_index(number & 0xff)?;
                let check_key = op_modifier & modifier::MAD_SKIP_M_KEY == 0;
                let sender = check_key.then_some((number >> 16) as u16);
                let reply = self.answer_mad(port, self.input(command)?, sender);
                self.output(command, &reply.ok_or(Refusal::Status(Status::BadPacket))?)?;
                self.core.post_port_events();
            }
            _ => return Err(breach!(NotModelled, "this command").into()),
        }
        Ok(())
    }

    fn port_index(&self, number: u32) -> Checked<usize> {
        let index = (number as usize).wrapping_sub(1);
        require!(index < self.core.ports.len(), BadParameter, "port {number}");
        Ok(index)
    }

    fn open_port(&mut self, number: u32, request: &InitPort) -> Checked {
        let port = self.port_index(number)?;
        let qp0 = self.special_qps[0].and_then(|first| self.qp_context(first + port as u32));
        let listening = qp0.is_some_and(|context| {
            matches!(context.flags.state(), QpState::ReadyToReceive | QpState::ReadyToSend)
        });
        require!(listening, CommandOrder, "QP0 of port {number} is not ready to receive");
        self.core.ports[port].open(self.core.memory.spec.model, request)
    }

    fn assign_special_qps(&mut self, kind: u8, first: u32) -> Checked {
        require!(kind <= modifier::SPECIAL_QP1, NotModelled, "raw queue pairs");
        let kind = usize::from(kind);
        let in_use = self.special_qps[kind]
            .is_some_and(|old| (old..old + 2).any(|number| self.qp_context(number).is_some()));
        require!(!in_use, ResourceInUse, "QP{kind} is not in the reset state");
        if first != 0 {
            let free = self.special_qps[1 - kind] != Some(first);
            let valid = first.is_multiple_of(2) && first < Number::MASK;
            require!(valid && free, BadParameter, "QP{kind} at {first:#x}");
            let table = &self.core.memory.tables.qps;
            table.require_usable(table.index(first))?;
        }
        self.special_qps[kind] = (first != 0).then_some(first);
        Ok(())
    }
}
