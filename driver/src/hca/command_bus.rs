//! The command register and mailboxes of a card behind the seam.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::registers::HCR;
use mthca_firmware_cmds::{Bus, Channel};

use super::error_buffer::ErrorBuffer;
use crate::error::Result;
use crate::platform::{Dma, DmaMemory, Platform};

pub struct CommandBus {
    /// The input mailbox, then the output mailbox.
    mailboxes: DmaMemory,
    pub error_buffer: ErrorBuffer,
    platform: Arc<dyn Platform>,
}

impl CommandBus {
    pub fn channel(platform: &Arc<dyn Platform>, dma: &Dma) -> Result<Channel<Self>> {
        let (mailboxes, platform) = (dma.allocate(2 * PAGE_SIZE)?, Arc::clone(platform));
        Ok(Channel::new(Self { mailboxes, error_buffer: ErrorBuffer::default(), platform }))
    }
}

impl Bus for CommandBus {
    fn read_register(&self, offset: usize) -> u32 {
        self.platform.read_register(HCR + offset)
    }

    fn write_register(&mut self, offset: usize, value: u32) {
        self.platform.write_register(HCR + offset, value);
    }

    fn write_input(&mut self, bytes: &[u8]) -> u64 {
        self.mailboxes.write(0, bytes).expect("the channel writes at most a page");
        self.mailboxes.iova()
    }

    fn output_address(&self) -> u64 {
        self.mailboxes.iova() + PAGE_SIZE as u64
    }

    fn read_output(&self, bytes: &mut [u8]) {
        self.mailboxes.read(PAGE_SIZE, bytes).expect("no reply is longer than a page");
    }

    fn has_crashed(&self) -> bool {
        self.error_buffer.fault(&*self.platform).is_some()
    }

    fn now(&self) -> Duration {
        self.platform.now()
    }

    fn pause(&self, duration: Duration) {
        self.platform.pause(duration);
    }
}
