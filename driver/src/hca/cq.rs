//! A completion queue on the card.

use std::mem::offset_of;
use std::sync::{Arc, Mutex};

use mthca_abi::card::Number;
use mthca_abi::card::command::Hcr;
use mthca_abi::card::cq::{self, CqContext, CqFlags, RingSize};
use mthca_abi::card::doorbell::{ArmCommand, RecordKind};
use mthca_abi::card::registers::HCR;
use mthca_firmware_cmds::commands::{DisableCq, EnableCq, ResizeCq};

use super::doorbell_records::RecordLease;
use super::queue_memory::QueueMemory;
use super::watches::CqWatch;
use super::{Hca, Id, KeyAccess};
use crate::error::Result;
use crate::platform::sync::lock;
use crate::ring::Bell;
use crate::ring::arming;
use crate::ring::owned::{ENTRY_SIZE, OwnedRing};

pub struct HardwareCq {
    pub watch: Arc<CqWatch>,
    arm_bell: Bell,
    _arm_record: RecordLease,
    consumer_record: RecordLease,
    memory: Mutex<QueueMemory>,
    id: Id,
    hca: Arc<Hca>,
}

/// A completion or event ring, and the memory and key that it needs.
pub(super) fn owned_ring(hca: &Arc<Hca>, entries: u32) -> Result<(QueueMemory, OwnedRing)> {
    let size = ENTRY_SIZE as u32;
    let memory =
        QueueMemory::new(hca, hca.own_pd.number(), entries * size, KeyAccess::LOCAL_WRITE)?;
    let ring = OwnedRing::new(memory.entries(0, entries, size));
    Ok((memory, ring))
}

impl HardwareCq {
    /// `entries` is a power of two, of which one always stays empty.
    pub fn create(hca: &Arc<Hca>, entries: u32) -> Result<(Self, OwnedRing)> {
        let id = hca.cqs.allocate()?;
        let number = id.number();
        hca.back(&hca.profile.cqs, number..number + 1)?;
        let consumer_record = RecordLease::new(hca, RecordKind::CqConsumer, number)?;
        let arm_record = RecordLease::new(hca, RecordKind::CqArm, number)?;
        let (memory, ring) = owned_ring(hca, entries)?;
        let context = CqContext {
            flags: CqFlags::new().with_translate(true),
            size: RingSize::new().with_log_entries(entries.ilog2() as u8).with_uar(hca.profile.uar),
            error_eq: hca.eq_number().into(),
            completion_eq: hca.eq_number().into(),
            pd: Number::of(hca.own_pd.number()),
            key: memory.key.value().into(),
            number: Number::of(number),
            consumer_record: consumer_record.index().into(),
            arm_record: arm_record.index().into(),
            ..CqContext::default()
        };
        // Watched before it exists, so that no failure of the card can fall in between.
        let watch = hca.watches.add(number);
        let enabled = hca.firmware.run(&EnableCq { number, context: &context });
        enabled.inspect_err(|_| hca.watches.remove(number))?;
        let (arm_bell, memory, hca) = (arm_record.bell(), Mutex::new(memory), Arc::clone(hca));
        let _arm_record = arm_record;
        Ok((Self { watch, arm_bell, _arm_record, consumer_record, memory, id, hca }, ring))
    }

    pub fn number(&self) -> u32 {
        self.id.number()
    }

    pub fn bell(&self) -> Bell {
        self.consumer_record.bell()
    }

    /// Moves the card to a ring of `entries`, and has `follow` move what the old one still holds.
    pub fn resize(&self, entries: u32, follow: impl FnOnce(OwnedRing)) -> Result<()> {
        let (memory, ring) = owned_ring(&self.hca, entries)?;
        let size = RingSize::new().with_log_entries(entries.ilog2() as u8);
        let mailbox = cq::ResizeCq { size, key: memory.key.value().into(), ..Default::default() };
        self.hca.firmware.run(&ResizeCq { number: self.number(), ring: &mailbox })?;
        follow(ring);
        *lock(&self.memory) = memory;
        Ok(())
    }

    /// Asks for one event at the next completion. Poll afterwards for those that came before.
    pub fn arm(&self, consumer_index: u32, command: ArmCommand) {
        arming::arm(&self.arm_bell, &self.watch.sequence, consumer_index, command, || {
            self.hca.platform().read_register(HCR + offset_of!(Hcr, control));
        });
    }
}

impl Drop for HardwareCq {
    fn drop(&mut self) {
        self.watch.waiter.forget();
        self.hca.firmware.reclaim(&DisableCq { number: self.number() });
        // Its last event must not reach the next queue to have this number.
        self.hca.flush_events();
        self.hca.watches.remove(self.number());
    }
}
