//! The command register: taking commands, and ending them some time later.

use std::time::Duration;

use mthca_abi::card::command::{Hcr, Opcode, Status};
use mthca_abi::card::eq::{CommandEvent, Eqe, EventType};
use zerocopy::{IntoBytes, transmute};

use super::faults::{CardFault, CommandFault};
use super::firmware::Refusal;
use super::{Chip, Core, Health};
use crate::violation::{Checked, Rule};

const CONTROL: usize = std::mem::offset_of!(Hcr, control);
const COMMAND_MICROS: std::ops::Range<u64> = 5..120;

struct Pending {
    command: Hcr,
    due: Duration,
    forced_status: Option<Status>,
}

#[derive(Default)]
pub(super) struct Commands {
    pub register: Hcr,
    pending: Vec<Pending>,
}

impl Chip {
    pub(super) fn write_hcr(&mut self, offset: usize, dword: [u8; 4], clock: Duration) -> Checked {
        let register = &mut self.commands.register;
        let running = Opcode(register.control.opcode());
        require!(!register.control.go(), CommandWhileBusy, "{running:?} has not ended");
        register.as_mut_bytes()[offset..offset + 4].copy_from_slice(&dword);
        if offset == CONTROL && register.control.go() { self.post(clock) } else { Ok(()) }
    }

    fn post(&mut self, clock: Duration) -> Checked {
        let command = self.commands.register;
        let opcode = Opcode(command.control.opcode());
        if self.core.faults.strikes(CardFault::CrashesAtCommand) {
            self.raise_fatal_error();
        }
        if self.core.faults.strikes(CardFault::VanishesAtCommand) {
            self.set_present(false);
        }
        let forced_status = match self.core.faults.for_command(opcode) {
            Some(CommandFault::Stall) => return Ok(()),
            Some(CommandFault::Fail(status)) => Some(status),
            None => None,
        };
        if matches!(self.health, Health::Failed | Health::Gone) || self.spec().recovery_mode {
            return Ok(());
        }

        let others = self.commands.pending.len();
        if command.control.event() {
            self.commands.register.control.set_go(false);
            let routed = self.core.event_routes.contains_key(&EventType::Command.0);
            require!(routed, NoCommandEventQueue, "{opcode:?}");
            require!(
                others < self.spec().limits().commands,
                TooManyCommands,
                "{opcode:?} after {others} others"
            );
        } else if others > 0 {
            self.core.breaches.push(breach!(MixedCommandModes, "{opcode:?} is polled"));
        }
        let due = clock + Duration::from_micros(self.core.rng.u64(COMMAND_MICROS));
        self.commands.pending.push(Pending { command, due, forced_status });
        Ok(())
    }

    /// When, by the card's clock, the next command ends. Polled ones count only if `polled`.
    pub fn next_command_due(&self, polled: bool) -> Option<Duration> {
        let counted = self.commands.pending.iter().filter(|p| polled || p.command.control.event());
        counted.map(|pending| pending.due).min()
    }

    pub(super) fn abandon_commands(&mut self) {
        self.commands.pending.clear();
    }

    /// Runs the commands whose time has come.
    pub fn run_commands(&mut self, clock: Duration) {
        while let Some(at) = self.commands.pending.iter().position(|pending| pending.due <= clock) {
            let Pending { command, forced_status, .. } = self.commands.pending.remove(at);
            let result = match forced_status {
                Some(status) => Err(status),
                None if self.health != Health::Working => Err(Status::InternalError),
                None => self.execute(&command).map_err(|refusal| self.refuse(&command, refusal)),
            };
            self.finish(&command, result);
        }
    }

    fn refuse(&mut self, command: &Hcr, refusal: Refusal) -> Status {
        let breach = match refusal {
            Refusal::Status(status) => return status,
            Refusal::Breach(breach) => breach,
        };
        let status = match breach.rule() {
            Rule::BusMasterOff | Rule::DmaFault | Rule::ContextOverwritten => Status::InternalError,
            Rule::CommandOrder => Status::BadSystemState,
            Rule::NotModelled => Status::BadOpcode,
            Rule::ReservedResource | Rule::IcmNotMapped => Status::BadResource,
            Rule::ResourceState => Status::BadResourceState,
            Rule::ResourceInUse | Rule::IcmInUse => Status::ResourceBusy,
            Rule::QpTransition => Status::BadQpState,
            _ => Status::BadParameter,
        };
        let opcode = Opcode(command.control.opcode());
        self.core.breaches.push(breach.during(format_args!("{opcode:?}")));
        status
    }

    fn finish(&mut self, command: &Hcr, result: Result<Option<u64>, Status>) {
        let status = result.err().unwrap_or(Status::Ok);
        let mut out_param = command.out_param;
        if let Ok(Some(reply)) = result {
            out_param.set(reply);
            let Core { faults, rng, .. } = &mut self.core;
            faults.garble(CardFault::GarbledReply, out_param.as_mut_bytes(), rng);
        }
        if !command.control.event() {
            let register = &mut self.commands.register;
            register.out_param = out_param;
            register.control = command.control.with_status(status).with_go(false);
        } else if self.health == Health::Working {
            let event =
                CommandEvent { token: command.token, status, out_param, ..Default::default() };
            let data = transmute!(event);
            self.core.post_event(Eqe { kind: EventType::Command, data, ..Eqe::default() });
        }
    }
}
