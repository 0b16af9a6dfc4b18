//! The sending side of a stream.
//!
//! Bytes are copied into parts and posted at once, for as long as the peer has credits. Short writes
//! that find none wait in a backlog. A large registered buffer is not copied: it is exposed, and an
//! *offer* with its descriptor takes its place among the parts.

use std::collections::VecDeque;
use std::mem;

use mthca_abi::wire::channel::PartHeader;

use crate::error::{PollError, TransferError};
use crate::transfer::engine::ProgressEngine;
use crate::transfer::outcome::{Done, Failure, TransferResult};
use crate::verbs::{Buffer, BufferList, Exposure, access};

/// The most bytes that wait in a stream for the peer's credits.
const BACKLOG_LEN: usize = 64 << 10;
/// A shorter buffer is copied, as exposing and revoking it would take two firmware commands.
const SHORTEST_OFFER: usize = 64 << 10;
const CARD_FAILED: TransferError = TransferError::Poll(PollError::DeviceFailed);

#[derive(Default)]
pub struct Writer {
    backlog: VecDeque<u8>,
    /// The buffer that is being written. Until it is posted, it comes after the backlog in the stream.
    buffer: BufferWrite,
    /// Whether a `BufferTransfer` will collect the result of `buffer`.
    is_awaited: bool,
    pub is_shut_down: bool,
    /// Whether the connection has ended with bytes that were accepted and not sent.
    has_lost_bytes: bool,
}

#[derive(Default)]
enum BufferWrite {
    #[default]
    None,
    Copying {
        buffer: Buffer,
        copied: usize,
    },
    /// The offer waits for its turn and for a credit.
    Exposed(Exposure<access::Read>),
    Offered(Exposure<access::Read>),
    Ended(TransferResult),
}

/// Posts as much of `bytes` as can be posted at once, and returns how much that was.
fn post_bytes(engine: &mut ProgressEngine, bytes: &[u8]) -> usize {
    let part_len = engine.terms.direct_part_len;
    bytes
        .len()
        .min(part_len * engine.post_direct_parts(PartHeader::WHOLE_MESSAGE, bytes.chunks(part_len)))
}

impl Writer {
    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Accepts some of `bytes`, or returns `None` if the caller must wait.
    pub fn write(
        &mut self,
        engine: &mut ProgressEngine,
        bytes: &[u8],
    ) -> Option<Result<usize, TransferError>> {
        if let Err(error) = self.check_open(engine) {
            return Some(Err(error));
        }
        (!self.has_unposted_buffer()).then_some(())?;
        let posted = if self.backlog.is_empty() { post_bytes(engine, bytes) } else { 0 };
        let rest = &bytes[posted..];
        // A long write has to wait anyway, so it is spared a second copy.
        if rest.len() > BACKLOG_LEN - self.backlog.len() {
            return (posted > 0).then_some(Ok(posted));
        }
        if !rest.is_empty() {
            self.backlog.reserve_exact(BACKLOG_LEN - self.backlog.len());
            self.backlog.extend(rest);
        }
        Some(Ok(bytes.len()))
    }

    /// Whether a write of any length would return at once.
    pub fn is_writable(&self, engine: &mut ProgressEngine) -> bool {
        self.check_open(engine).is_err()
            || !self.has_unposted_bytes()
                && engine.credits.can_send()
                && engine.outgoing.slots.has_room()
                && engine.outgoing.segmenter.bounce.take().is_ok()
    }

    /// Takes `buffer` to be written whole, or hands it back while another is being written. The
    /// stream must be [open](Self::check_open).
    pub fn accept(&mut self, engine: &ProgressEngine, buffer: Buffer) -> Result<(), Buffer> {
        if !matches!(self.buffer, BufferWrite::None) {
            return Err(buffer);
        }
        self.is_awaited = true;
        let len = buffer.len();
        self.buffer = if engine.terms.can_offer && len >= SHORTEST_OFFER {
            // A buffer of another domain cannot be exposed, nor any once the keys have run out.
            match engine.terms.domain.expose(buffer, access::Read) {
                Ok(exposure) => BufferWrite::Exposed(exposure),
                Err(refused) if refused.returned.len() == len => {
                    BufferWrite::Copying { buffer: refused.returned, copied: 0 }
                }
                Err(_) => BufferWrite::Ended(Err(Failure::new(CARD_FAILED, BufferList::new()))),
            }
        } else {
            BufferWrite::Copying { buffer, copied: 0 }
        };
        Ok(())
    }

    /// The result of the accepted buffer, once it has ended.
    pub fn collect(&mut self) -> Option<TransferResult> {
        match mem::take(&mut self.buffer) {
            BufferWrite::Ended(result) => Some(result),
            unfinished => {
                self.buffer = unfinished;
                None
            }
        }
    }

    /// Lets the accepted buffer be written to its end, and then dropped.
    pub fn abandon(&mut self) {
        self.is_awaited = false;
    }

    /// Whether something that was accepted has not been posted. Someone must then call
    /// [`advance`](Self::advance) at every completion.
    pub fn has_unposted(&self, engine: &ProgressEngine) -> bool {
        engine.queues.is_ok() && (self.has_unposted_bytes() || engine.outgoing.has_unposted())
    }

    /// Whether some of what was accepted has been neither posted nor pulled.
    fn holds_bytes(&self) -> bool {
        self.has_unposted_bytes() || matches!(self.buffer, BufferWrite::Offered(_))
    }

    /// Once the peer has every byte that was accepted, or never will, says which.
    pub fn drained(&self, engine: &mut ProgressEngine) -> Option<Result<(), TransferError>> {
        let flushed = engine.flushed().filter(|_| !self.holds_bytes())?;
        Some(match engine.queues {
            Err(cause) if self.has_lost_bytes => Err(cause),
            _ => flushed,
        })
    }

    /// Posts what waits, in the stream's order.
    pub fn advance(&mut self, engine: &mut ProgressEngine) {
        while !self.backlog.is_empty() {
            let posted = post_bytes(engine, self.backlog.as_slices().0);
            if posted == 0 {
                break;
            }
            self.backlog.drain(..posted);
        }
        if engine.queues.is_err() && !self.backlog.is_empty() {
            (self.backlog, self.has_lost_bytes) = (VecDeque::new(), true);
        }
        if self.backlog.is_empty() || !self.has_unposted_buffer() {
            self.advance_buffer(engine);
        }
        if self.is_shut_down && !self.has_unposted_bytes() {
            engine.outgoing.shut_down_writing();
            engine.post();
        }
    }

    fn advance_buffer(&mut self, engine: &mut ProgressEngine) {
        let next = match mem::take(&mut self.buffer) {
            BufferWrite::Copying { buffer, copied } => {
                let copied = copied + post_bytes(engine, &buffer[copied..]);
                match engine.queues {
                    _ if copied == buffer.len() => self.end(Some(buffer), Ok(())),
                    Ok(_) => BufferWrite::Copying { buffer, copied },
                    Err(cause) => self.end(Some(buffer), Err(cause)),
                }
            }
            BufferWrite::Exposed(exposure) => {
                let header = PartHeader::WHOLE_MESSAGE.with_is_offer(true);
                let is_posted =
                    engine.post_direct_parts(header, [&exposure.descriptor().to_bytes()[..]]) == 1;
                engine.offers.is_outstanding = is_posted;
                match engine.queues {
                    Ok(_) if is_posted => BufferWrite::Offered(exposure),
                    Ok(_) => BufferWrite::Exposed(exposure),
                    Err(cause) => self.end(exposure.revoke().ok(), Err(cause)),
                }
            }
            BufferWrite::Offered(exposure) => match engine.queues {
                _ if !engine.offers.is_outstanding => self.end(exposure.revoke().ok(), Ok(())),
                Ok(_) => BufferWrite::Offered(exposure),
                Err(cause) => self.end(exposure.revoke().ok(), Err(cause)),
            },
            other => other,
        };
        if self.is_awaited || !matches!(next, BufferWrite::Ended(_)) {
            self.buffer = next;
        }
    }

    /// `buffer` is `None` if the card has failed and may still read it.
    fn end(&mut self, buffer: Option<Buffer>, result: Result<(), TransferError>) -> BufferWrite {
        self.has_lost_bytes |= result.is_err();
        BufferWrite::Ended(match (buffer, result) {
            (Some(buffer), Ok(())) => Ok(Done::moved(buffer)),
            (buffer, result) => {
                Err(Failure::new(result.err().unwrap_or(CARD_FAILED), buffer.into_iter().collect()))
            }
        })
    }

    fn has_unposted_bytes(&self) -> bool {
        !self.backlog.is_empty() || self.has_unposted_buffer()
    }

    fn has_unposted_buffer(&self) -> bool {
        matches!(self.buffer, BufferWrite::Copying { .. } | BufferWrite::Exposed(_))
    }

    pub fn check_open(&self, engine: &ProgressEngine) -> Result<(), TransferError> {
        match engine.queues {
            _ if self.is_shut_down => Err(TransferError::ShutDown),
            Ok(_) => Ok(()),
            Err(cause) => Err(cause),
        }
    }
}
