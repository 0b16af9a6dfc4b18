//! A completion queue on the card, and how events reach the thread that polls it.

use std::collections::HashMap;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use mthca_abi::card::Number;
use mthca_abi::card::cq::{CqContext, CqFlags, RingSize};
use mthca_abi::card::doorbell::{
    self, ArmCommand, ArmDoorbell, ArmRequest, RecordKind, RecordOwner,
};
use mthca_firmware_cmds::commands::{DisableCq, EnableCq};

use super::doorbell_records::RecordLease;
use super::{Hca, Id, KeyAccess, MemoryKey};
use crate::error::Result;
use crate::platform::sync::lock;
use crate::platform::{DmaMemory, Entries, Record, Signal};
use crate::ring::alerts::{Alert, Alerts};
use crate::ring::owned::{ENTRY_SIZE, OwnedRing};

pub struct HardwareCq {
    pub watch: Arc<CqWatch>,
    arm_record: RecordLease,
    consumer_record: RecordLease,
    _ring: KeyedRing,
    id: Id,
    hca: Arc<Hca>,
}

/// The memory of a completion or event ring, and the key through which the card writes it.
pub(super) struct KeyedRing {
    pub key: MemoryKey,
    _memory: Arc<DmaMemory>,
}

/// What the service loop knows of a completion queue. It keeps nothing on the card alive.
pub struct CqWatch {
    pub alerts: Arc<Alerts>,
    /// The card ignores an arm request unless it has this, which each event advances.
    sequence: AtomicU8,
    /// Made at the first sleep, so that a queue which is only polled takes no descriptor.
    wake: Mutex<Option<Arc<Signal>>>,
}

#[derive(Default)]
pub(super) struct Watches(Mutex<HashMap<u32, Arc<CqWatch>>>);

impl Hca {
    /// If the card has failed, tells every completion queue and returns `true`.
    pub fn announce_failure(&self) -> bool {
        let Some(stopped) = self.firmware.stopped() else { return false };
        let alert = if stopped.cut_off { Alert::CutOff } else { Alert::Failed };
        lock(&self.watches.0).values().for_each(|watch| watch.alert(alert));
        true
    }
}

impl KeyedRing {
    pub fn new(hca: &Arc<Hca>, entries: u32) -> Result<(Self, OwnedRing)> {
        let memory = Arc::new(hca.firmware.allocate(entries as usize * ENTRY_SIZE)?);
        let ring = OwnedRing::new(Entries::new(&memory, 0, entries, ENTRY_SIZE as u32));
        let key = MemoryKey::for_ring(hca, hca.own_pd.number(), &memory, KeyAccess::LOCAL_WRITE)?;
        Ok((Self { key, _memory: memory }, ring))
    }
}

impl HardwareCq {
    /// `entries` is a power of two, of which one always stays empty.
    pub fn create(hca: &Arc<Hca>, entries: u32) -> Result<(Self, OwnedRing)> {
        let id = hca.cqs.allocate()?;
        let number = id.number();
        hca.icm.back(&hca.profile.cqs, number..number + 1)?;
        let consumer_record = RecordLease::new(hca, RecordKind::CqConsumer, number)?;
        let arm_record = RecordLease::new(hca, RecordKind::CqArm, number)?;
        let (keyed, ring) = KeyedRing::new(hca, entries)?;
        let context = CqContext {
            flags: CqFlags::new().with_translate(true),
            size: RingSize::new().with_log_entries(entries.ilog2() as u8).with_uar(hca.profile.uar),
            error_eq: hca.eq_number().into(),
            completion_eq: hca.eq_number().into(),
            pd: Number::of(hca.own_pd.number()),
            key: keyed.key.value().into(),
            number: Number::of(number),
            consumer_record: consumer_record.index().into(),
            arm_record: arm_record.index().into(),
            ..CqContext::default()
        };
        // Watched before it exists, so that no failure of the card can fall in between.
        let watch = hca.watches.add(number);
        let enabled = hca.firmware.run(&EnableCq { number, context: &context });
        enabled.inspect_err(|_| hca.watches.remove(number))?;
        let hca = Arc::clone(hca);
        Ok((Self { watch, arm_record, consumer_record, _ring: keyed, id, hca }, ring))
    }

    pub fn number(&self) -> u32 {
        self.id.number()
    }

    pub fn consumer_record(&self) -> Record {
        self.consumer_record.record().clone()
    }

    /// Asks for one event, as soon as there is a completion at or after `consumer_index`.
    ///
    /// A request made while the last one's event is on its way is lost, so arm again after every
    /// wake-up.
    pub fn arm(&self, consumer_index: u32, command: ArmCommand) {
        let (cq, sequence) = (self.number(), self.watch.sequence.load(Acquire) % 4);
        self.arm_record.record().replace(doorbell::Record {
            counter: consumer_index.into(),
            owner: RecordOwner::new()
                .with_number(cq)
                .with_kind(RecordKind::CqArm)
                .with_sequence(sequence)
                .with_command(command),
        });
        self.hca.doorbells.ring::<{ doorbell::CQ }>(ArmDoorbell {
            request: ArmRequest::new().with_cq(cq).with_sequence(sequence).with_command(command),
            consumer_index: consumer_index.into(),
        });
    }
}

impl Drop for HardwareCq {
    fn drop(&mut self) {
        self.hca.firmware.reclaim(&DisableCq { number: self.number() });
        // Its last event must not reach the next queue to have this number.
        self.hca.dispatch_events();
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
        if let Some(signal) = &*lock(&self.wake) {
            signal.raise();
        }
    }

    pub(super) fn completion_event(&self) {
        self.sequence.fetch_add(1, Release);
        self.wake();
    }

    pub(super) fn alert(&self, alert: Alert) {
        self.alerts.raise(alert);
        self.wake();
    }
}

impl Watches {
    fn add(&self, number: u32) -> Arc<CqWatch> {
        let (alerts, wake) = Default::default();
        let watch = Arc::new(CqWatch { alerts, sequence: AtomicU8::new(1), wake });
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
