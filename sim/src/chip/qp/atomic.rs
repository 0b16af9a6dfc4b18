//! Executing compare-and-swap and fetch-and-add.

use mthca_abi::wire::header::{AtomicEth, NakCode, Operation};

use super::QueuePair;
use super::responder::{INVALID, Rejection};
use crate::chip::Core;
use crate::chip::memory::Access;

/// A word as it lies in the host's memory, in the byte order that INIT_HCA chose.
pub(super) fn word_bytes(core: &Core, word: u64) -> [u8; 8] {
    if core.memory.tables.big_endian_atomics { word.to_be_bytes() } else { word.to_le_bytes() }
}

impl QueuePair {
    pub(super) fn execute_atomic(
        &mut self,
        core: &mut Core,
        operation: Operation,
        request: AtomicEth,
    ) -> Result<(), Rejection> {
        let (address, key) = (request.address.get(), request.key.get());
        if !self.context.responder.atomics() || !self.has_read_entry() || !address.is_multiple_of(8)
        {
            return Err(INVALID);
        }
        let (access, mut bytes) = (Access::Atomic(self.pd()), [0; 8]);
        let result = core.memory.read(access, key, address, &mut bytes).and_then(|()| {
            let original = u64::from_le_bytes(word_bytes(core, u64::from_le_bytes(bytes)));
            let new = match operation {
                Operation::FetchAdd => original.wrapping_add(request.swap_or_add.get()),
                _ if request.compare == original => request.swap_or_add.get(),
                _ => return Ok(original),
            };
            core.memory.write(access, key, address, &word_bytes(core, new)).map(|()| original)
        });
        let original = result.map_err(|fault| {
            self.report_fault(core, fault);
            Rejection::Fatal(NakCode::RemoteAccess)
        })?;

        let responder = &mut self.responder;
        if responder.atomics.len() >= 1 << self.context.responder.log_read_depth() {
            responder.atomics.pop_front();
        }
        responder.atomics.push_back((responder.expected, original));
        responder.answer_atomic(responder.expected, original);
        Ok(())
    }

    /// Answers a duplicate with the result that the original had.
    pub(super) fn repeat_atomic(&mut self, psn: u32) -> Result<(), Rejection> {
        let saved = self.responder.atomics.iter().rfind(|(saved, _)| *saved == psn);
        let &(_, original) = saved.ok_or(INVALID)?;
        self.responder.answer_atomic(psn, original);
        Ok(())
    }
}
