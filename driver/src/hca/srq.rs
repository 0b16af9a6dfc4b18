//! A shared receive queue on the card.

use std::sync::Arc;

use mthca_abi::card::Number;
use mthca_abi::card::doorbell::RecordKind;
use mthca_abi::card::srq::{SrqContext, SrqIdentity, SrqShape, TavorSrqContext};
use mthca_abi::card::wqe::UNIT;
use mthca_firmware_cmds::commands::{ArmSrq, DisableSrq, EnableSrq};
use zerocopy::IntoBytes;

use super::doorbell_records::RecordLease;
use super::queue_memory::QueueMemory;
use super::{Hca, Id, KeyAccess, QueueShape};
use crate::error::{Error, Result};
use crate::ring::receive::ReceiveWqes;
use crate::ring::shared_receive::SharedReceiveRing;
use crate::ring::shared_slots::SharedProducer;
use crate::ring::wqe::Annex;

/// Its owner calls [`disable`](Self::disable) before dropping it.
pub struct HardwareSrq {
    /// Its capacity counts the WQE that always stays unposted.
    pub shape: QueueShape,
    is_enabled: bool,
    _record: RecordLease,
    _wqes: QueueMemory,
    grhs: Option<QueueMemory>,
    id: Id,
    hca: Arc<Hca>,
}

impl HardwareSrq {
    pub fn create<T>(
        hca: &Arc<Hca>,
        pd: u32,
        shape: QueueShape,
        datagram: bool,
        slots: SharedProducer<T>,
    ) -> Result<(Self, SharedReceiveRing<T>)> {
        let id = hca.srqs.allocate()?;
        let number = id.number();
        hca.back(&hca.profile.srqs, number..number + 1)?;
        let record = RecordLease::new(hca, RecordKind::SharedReceive, number)?;
        let wqes = QueueMemory::new(hca, pd, shape.len(), KeyAccess::default())?;
        let grhs = datagram.then(|| QueueMemory::for_grhs(hca, pd, shape)).transpose()?;
        let annex = grhs.as_ref().map(|grhs| grhs.annex(0, shape));
        let list = ReceiveWqes::new(wqes.wqes(0, shape), shape.segments, annex, record.bell());
        let ring = SharedReceiveRing::new(slots, shape.capacity, list);

        let (key, pd, uar) = (wqes.key.value().into(), Number::of(pd), hca.profile.uar);
        let enable = |context: &[u8]| hca.firmware.run(&EnableSrq { number, context });
        if hca.model.is_tavor() {
            let units = (shape.stride / UNIT as u32).into();
            enable(
                TavorSrqContext { units, pd, key, uar: Number::of(uar), ..Default::default() }
                    .as_bytes(),
            )?;
        } else {
            let context = SrqContext {
                identity: SrqIdentity::new()
                    .with_number(number)
                    .with_log_depth(shape.wqes().ilog2() as u8),
                key,
                record: record.index().into(),
                shape: SrqShape::new().with_uar(uar).with_stride(shape.stride_code()),
                // Reserved by the manual, but Linux puts its event queue's number in the top byte.
                pd: Number::from_bits((hca.eq_number() << 24 | pd.value()).into()),
                ..SrqContext::default()
            };
            enable(context.as_bytes())?;
        }
        let hca = Arc::clone(hca);
        Ok((Self { shape, is_enabled: true, _record: record, _wqes: wqes, grhs, id, hca }, ring))
    }

    pub fn number(&self) -> u32 {
        self.id.number()
    }

    pub fn annex(&self) -> Option<Annex> {
        self.grhs.as_ref().map(|grhs| grhs.annex(0, self.shape))
    }

    pub fn arm(&self, limit: u16) -> Result<()> {
        self.hca.firmware.run(&ArmSrq { number: self.number(), limit })
    }

    /// Succeeds if the card has provably let go of the queue's requests. It can be repeated.
    pub fn disable(&mut self) -> Result<()> {
        if self.is_enabled {
            self.is_enabled = !self.hca.firmware.reclaim(&DisableSrq { number: self.number() });
            // Its last event must not be taken for one of the next queue to have this number.
            self.hca.flush_events();
        }
        match self.hca.firmware.stopped() {
            Some(stopped) if self.is_enabled => Err(Error::DeviceFailed(stopped.fault)),
            _ => Ok(()),
        }
    }
}
