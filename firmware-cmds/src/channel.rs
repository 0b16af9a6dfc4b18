//! The command-register protocol.

use std::mem::offset_of;
use std::time::Duration;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::command::{Hcr, HcrControl, Opcode, POLLED_TOKEN, Status};
use mthca_abi::card::eq::CommandEvent;
use zerocopy::big_endian::U32;

use crate::error::{CommandError, Failure};
use crate::request::{Command, Input, Reply, Request};

/// How long a command may take. Traffic can starve firmware, so every command gets this long.
pub const COMMAND_DEADLINE: Duration = Duration::from_secs(60);
/// How long to wait for the register to be free.
pub const REGISTER_DEADLINE: Duration = Duration::from_secs(10);

const CONTROL: usize = offset_of!(Hcr, control);
const OUT_PARAM: usize = offset_of!(Hcr, out_param);

const SHORTEST_PAUSE: Duration = Duration::from_micros(2);
/// Beyond this a command is slow: firmware may have crashed, and a late look costs little.
const SLOW: Duration = Duration::from_millis(5);

/// A card's command register, two mailboxes that the card can reach, and a clock.
pub trait Bus {
    /// Reads the dword at `offset` in the command register.
    fn read_register(&self, offset: usize) -> u32;
    /// Writes that dword, after every earlier write to the register and to the input mailbox.
    fn write_register(&mut self, offset: usize, value: u32);
    /// Fills the start of the input mailbox with at most a page, and returns its bus address.
    fn write_input(&mut self, bytes: &[u8]) -> u64;
    /// The bus address of the output mailbox.
    fn output_address(&self) -> u64;
    /// Copies the start of the output mailbox.
    fn read_output(&self, bytes: &mut [u8]);
    /// Whether firmware has reported a fatal error. It is asked only about a slow command.
    fn has_crashed(&self) -> bool;
    /// The time since any fixed moment.
    fn now(&self) -> Duration;
    /// Lets about that much time pass.
    fn pause(&self, duration: Duration);
}

/// Runs one command at a time on a card.
#[derive(Debug)]
pub struct Channel<B> {
    bus: B,
    last_token: u16,
}

/// Identifies a command whose result will come in an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    command: Opcode,
    value: u16,
}

impl<B: Bus> Channel<B> {
    /// Takes charge of a command register.
    pub fn new(bus: B) -> Self {
        Self { bus, last_token: 0 }
    }

    /// The bus that it was given.
    pub fn bus_mut(&mut self) -> &mut B {
        &mut self.bus
    }

    /// Runs `command` and polls for its end, which needs no interrupt and no other thread.
    pub fn execute<C: Command>(
        &mut self,
        command: &C,
    ) -> Result<<C::Reply as Reply>::Value, CommandError> {
        let request = command.request();
        let fail = |failure: Failure| CommandError { command: request.opcode, failure };
        let out_param = if C::Reply::IN_MAILBOX { self.bus.output_address() } else { 0 };
        self.post(request, out_param, POLLED_TOKEN).map_err(fail)?;
        let control = self.wait_until_free(COMMAND_DEADLINE, Failure::TimedOut).map_err(fail)?;
        check(request.opcode, control.status())?;

        let dword = |offset: usize| u64::from(self.bus.read_register(offset));
        Ok(C::Reply::decode(
            || dword(OUT_PARAM) << 32 | dword(OUT_PARAM + 4),
            |bytes| self.bus.read_output(bytes),
        ))
    }

    /// Starts `command` and has firmware report its end in an event.
    ///
    /// Run nothing else until that event has come, as the command may still be reading its
    /// mailbox.
    pub fn start<C: Command<Reply = ()>>(&mut self, command: &C) -> Result<Token, CommandError> {
        let request = command.request();
        // A fresh value each time, so that the late event of an abandoned command matches nothing.
        self.last_token = (self.last_token + 1) % POLLED_TOKEN;
        self.post(request, 0, self.last_token)
            .map_err(|failure| CommandError { command: request.opcode, failure })?;
        Ok(Token { command: request.opcode, value: self.last_token })
    }

    fn post(&mut self, request: Request<'_>, out_param: u64, token: u16) -> Result<(), Failure> {
        // Before the mailbox is touched: a command that timed out may still be using it.
        self.wait_until_free(REGISTER_DEADLINE, Failure::RegisterBusy)?;
        let in_param = match request.input {
            Input::Immediate(value) => value,
            Input::Mailbox(bytes) if bytes.len() <= PAGE_SIZE => self.bus.write_input(bytes),
            Input::Mailbox(bytes) => return Err(Failure::InputTooLong(bytes.len())),
        };
        let register = Hcr {
            in_param: in_param.into(),
            in_modifier: request.in_modifier.into(),
            out_param: out_param.into(),
            token: token.into(),
            control: HcrControl::new()
                .with_opcode(request.opcode.0)
                .with_op_modifier(request.op_modifier)
                .with_event(token != POLLED_TOKEN)
                .with_go(true),
            ..Hcr::default()
        };
        let dwords: [U32; 7] = zerocopy::transmute!(register);
        for (index, dword) in dwords.into_iter().enumerate() {
            self.bus.write_register(index * size_of::<U32>(), dword.get());
        }
        Ok(())
    }

    fn wait_until_free(
        &self,
        limit: Duration,
        expired: fn(Duration) -> Failure,
    ) -> Result<HcrControl, Failure> {
        let start = self.bus.now();
        loop {
            // The clock is read first, so that a descheduled thread still gets a last look.
            let waited = self.bus.now().saturating_sub(start);
            let control = match self.bus.read_register(CONTROL) {
                u32::MAX => return Err(Failure::CardGone),
                raw => HcrControl::from_bits(raw.into()),
            };
            if !control.go() {
                return Ok(control);
            }
            if waited >= limit {
                return Err(expired(limit));
            }
            if waited >= SLOW && self.bus.has_crashed() {
                return Err(Failure::Crashed);
            }
            self.bus.pause((waited / 4).clamp(SHORTEST_PAUSE, SLOW).max(waited / 128));
        }
    }
}

impl Token {
    /// The command's result, or `None` if `event` is about another command.
    pub fn result(self, event: &CommandEvent) -> Option<Result<(), CommandError>> {
        (event.token.get() == self.value).then(|| check(self.command, event.status))
    }
}

fn check(command: Opcode, status: Status) -> Result<(), CommandError> {
    match status {
        Status::Ok => Ok(()),
        _ => Err(CommandError { command, failure: Failure::Status(status.0) }),
    }
}
