//! A completion queue on the card, and how events reach the thread that polls it.

use std::collections::HashMap;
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
use super::tasks::Waiter;
use super::{Event, Hca, Id, KeyAccess};
use crate::error::Result;
use crate::platform::Signal;
use crate::platform::sync::lock;
use crate::ring::Bell;
use crate::ring::alerts::{Alert, Alerts};
use crate::ring::arming::{self, Sequence};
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

/// What the service loop knows of a completion queue. It keeps nothing on the card alive.
#[derive(Default)]
pub struct CqWatch {
    pub alerts: Arc<Alerts>,
    pub waiter: Waiter,
    sequence: Sequence,
    /// Made at the first sleep, so that a queue which is only polled takes no descriptor.
    wake: Mutex<Option<Arc<Signal>>>,
}

#[derive(Default)]
pub(super) struct Watches(Mutex<HashMap<u32, Arc<CqWatch>>>);

impl Hca {
    /// If the card has failed, tells every completion queue and event stream, and returns `true`.
    pub fn announce_failure(&self) -> bool {
        let Some(stopped) = self.firmware.stopped() else { return false };
        let alert = if stopped.cut_off { Alert::CutOff } else { Alert::Failed };
        lock(&self.watches.0).values().for_each(|watch| watch.alert(alert));
        self.subscribers.publish(Event::DeviceFatal(stopped.fault));
        true
    }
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

impl CqWatch {
    /// Raised by every event and alert from now on.
    pub fn signal(&self) -> Result<Arc<Signal>> {
        let mut wake = lock(&self.wake);
        match &*wake {
            Some(signal) => Ok(Arc::clone(signal)),
            None => Ok(Arc::clone(wake.insert(Arc::new(Signal::new()?)))),
        }
    }

    pub fn wake(&self) {
        self.waiter.wake();
        if let Some(signal) = &*lock(&self.wake) {
            signal.raise();
        }
    }

    pub(super) fn completion_event(&self) {
        self.sequence.advance(|| self.wake());
    }

    pub(super) fn alert(&self, alert: Alert) {
        self.alerts.raise(alert);
        self.wake();
    }
}

impl Watches {
    fn add(&self, number: u32) -> Arc<CqWatch> {
        let watch = Arc::new(CqWatch::default());
        lock(&self.0).insert(number, Arc::clone(&watch));
        watch
    }

    fn remove(&self, number: u32) {
        lock(&self.0).remove(&number);
    }

    /// A queue may be gone by the time its event is read.
    pub fn with(&self, number: u32, action: impl FnOnce(&CqWatch)) {
        if let Some(watch) = lock(&self.0).get(&number) {
            action(watch);
        }
    }
}
