//! Putting the peer's messages together from their parts.

use std::collections::VecDeque;
use std::mem;

use crate::verbs::Buffer;

/// It holds one whole message. Later parts stay in their receive buffers, which holds the peer up.
pub struct Incoming {
    /// Each with whether it ends its message.
    parts: VecDeque<(Buffer, bool)>,
    message: Vec<u8>,
    is_whole: bool,
    /// The bytes so far of the message that is arriving, and their limit.
    arrived: u64,
    longest: u32,
}

impl Incoming {
    pub fn new(window: u16, longest: u32) -> Self {
        let parts = VecDeque::with_capacity(window.into());
        Self { parts, message: Vec::new(), is_whole: false, arrived: 0, longest }
    }

    /// Takes a part, or says what is wrong with it.
    pub fn add(&mut self, part: Buffer, is_last: bool) -> Result<(), &'static str> {
        // Nothing else would bound a message's parts.
        if part.is_empty() && !is_last {
            return Err("an empty part");
        }
        self.arrived += part.len() as u64;
        if self.arrived > self.longest.into() {
            return Err("a message beyond our limit");
        }
        if is_last {
            self.arrived = 0;
        }
        self.parts.push_back((part, is_last));
        Ok(())
    }

    /// Moves one part into the message, and gives its buffer back.
    pub fn assemble(&mut self) -> Option<Buffer> {
        let (part, is_last) = self.parts.pop_front_if(|_| !self.is_whole)?;
        self.message.extend_from_slice(&part);
        self.is_whole = is_last;
        Some(part)
    }

    pub fn has_message(&self) -> bool {
        self.is_whole
    }

    pub fn take(&mut self) -> Option<Vec<u8>> {
        mem::take(&mut self.is_whole).then(|| mem::take(&mut self.message))
    }

    pub fn is_between_messages(&self) -> bool {
        self.arrived == 0
    }
}
