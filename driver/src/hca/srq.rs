//! A shared receive queue (SRQ) on the card: its number, WQE memory, doorbell record and context.
//!
//! The context is `srq_context` in the PRMs, and differs between the two generations. Linux fills
//! it in `mthca_tavor_init_srq_context` and `mthca_arbel_init_srq_context`.

use std::sync::Arc;

use mthca_abi::card::Number;
use mthca_abi::card::doorbell::DbType;
use mthca_abi::card::srq::{SrqContext, SrqStateSize, SrqStrideUsrPage, TavorSrqContext};
use mthca_abi::card::wqe::DS_UNIT;
use mthca_firmware_cmds::commands::{ArmSrq, Hw2SwSrq, Sw2HwSrq};
use zerocopy::IntoBytes;

use super::doorbell_records::OwnedDbRecord;
use super::queue_memory::QueueMemory;
use super::{Hca, Id, MptAccess, QueueShape};
use crate::error::{Error, Result};
use crate::ring::receive::ReceiveWqes;
use crate::ring::shared_receive::SrqRing;
use crate::ring::shared_slots::SrqProducer;
use crate::ring::wqe::UdSideTable;

/// An SRQ on the card. Its owner must take it back from the card with HW2SW_SRQ before dropping it,
/// because a drop frees the memory without telling the card.
pub struct HardwareSrq {
    /// The capacity in this shape includes one WQE that always stays unposted.
    pub shape: QueueShape,
    is_owned_by_card: bool,
    _record: OwnedDbRecord,
    _wqes: QueueMemory,
    /// For UD: room for the GRH of each WQE.
    grhs: Option<QueueMemory>,
    id: Id,
    hca: Arc<Hca>,
}

impl HardwareSrq {
    /// Creates an SRQ with SW2HW_SRQ, and returns it with the ring that receives are posted to.
    pub fn create<T>(
        hca: &Arc<Hca>,
        pd: u32,
        shape: QueueShape,
        is_ud: bool,
        slots: SrqProducer<T>,
    ) -> Result<(Self, SrqRing<T>)> {
        let id = hca.srqns.allocate()?;
        let number = id.number();
        hca.map_icm(&hca.profile.srqs, number..number + 1)?;
        let record = OwnedDbRecord::new(hca, DbType::Srq, number)?;
        let wqes = QueueMemory::new(hca, pd, shape.len(), MptAccess::default())?;
        let grhs = is_ud.then(|| QueueMemory::for_grhs(hca, pd, shape)).transpose()?;
        let side_table = grhs.as_ref().map(|grhs| grhs.side_table(0, shape));
        let receive_wqes =
            ReceiveWqes::new(wqes.wqes(0, shape), shape.segments, side_table, record.doorbell());
        let ring = SrqRing::new(slots, shape.capacity, receive_wqes);

        let (key, pd, uar) = (wqes.mr.key().into(), Number::of(pd), hca.profile.uar);
        let sw2hw_srq = |context: &[u8]| hca.firmware.run(&Sw2HwSrq { srqn: number, context });
        if hca.model.is_tavor() {
            let units = (shape.stride / DS_UNIT as u32).into();
            sw2hw_srq(
                TavorSrqContext {
                    ds: units,
                    pd,
                    lkey: key,
                    uar: Number::of(uar),
                    ..Default::default()
                }
                .as_bytes(),
            )?;
        } else {
            let context = SrqContext {
                state_logsize_srqn: SrqStateSize::new()
                    .with_srqn(number)
                    .with_log_srq_size(shape.wqes().ilog2() as u8),
                lkey: key,
                db_index: record.index().into(),
                logstride_usrpage: SrqStrideUsrPage::new()
                    .with_usr_page(uar)
                    .with_log_rq_stride(shape.stride_code()),
                // The PRM reserves the top byte of this word. Linux's
                // `mthca_arbel_init_srq_context` writes the constant 1 there, and so do we.
                pd: Number::from_bits((1 << 24 | pd.value()).into()),
                ..SrqContext::default()
            };
            sw2hw_srq(context.as_bytes())?;
        }
        let hca = Arc::clone(hca);
        Ok((
            Self { shape, is_owned_by_card: true, _record: record, _wqes: wqes, grhs, id, hca },
            ring,
        ))
    }

    pub fn number(&self) -> u32 {
        self.id.number()
    }

    /// Where the card writes the GRHs, if the SRQ is for UD.
    pub fn side_table(&self) -> Option<UdSideTable> {
        self.grhs.as_ref().map(|grhs| grhs.side_table(0, self.shape))
    }

    /// Asks for one SRQ Limit Reached event, for when fewer than `limit` receives are left.
    pub fn arm(&self, limit: u16) -> Result<()> {
        self.hca.firmware.run(&ArmSrq { srqn: self.number(), limit })
    }

    /// The limit that the SRQ is armed with, from QUERY_SRQ.
    #[cfg(feature = "raw")]
    pub fn query_limit(&self) -> Result<u16> {
        use std::mem::offset_of;
        let query = mthca_firmware_cmds::commands::QuerySrq { srqn: self.number() };
        let context = self.hca.firmware.run(&query)?;
        let offset = match self.hca.model.is_tavor() {
            true => offset_of!(TavorSrqContext, limit_watermark),
            false => offset_of!(SrqContext, limit_watermark),
        };
        Ok(u16::from_be_bytes([context[offset], context[offset + 1]]))
    }

    /// Takes the SRQ back from the card with HW2SW_SRQ. Succeeds if the card has provably let go of
    /// the SRQ's requests. Calling it again does no harm.
    pub fn hw2sw(&mut self) -> Result<()> {
        if self.is_owned_by_card {
            self.is_owned_by_card = !self.hca.firmware.reclaim(&Hw2SwSrq { srqn: self.number() });
            // An event of this SRQ that is still in the EQ must not be taken for an event of the
            // next SRQ that gets this number.
            self.hca.flush_events();
        }
        match self.hca.firmware.stopped() {
            Some(stopped) if self.is_owned_by_card => Err(Error::DeviceFailed(stopped.fault)),
            _ => Ok(()),
        }
    }
}
