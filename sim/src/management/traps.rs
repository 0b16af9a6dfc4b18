//! Traps. A port repeats each trap until the subnet manager sends a TrapRepress, and limits the
//! rate at which traps leave.
//!
//! The notices are those of `ib_mad_notice_attr_t` in OpenSM's `ib_types.h`.

use std::collections::VecDeque;
use std::time::Duration;

use mthca_abi::wire::mad::{Method, MgmtClass, PortState, Smp, SmpAttr};
use mthca_abi::wire::notice::{
    Notice, NoticeOrigin, NoticeType, Trap256Details, Trap257Details, TrapNumber, ViolationSource,
};
use zerocopy::transmute;

use super::ManagedPort;
use crate::packet::Headers;

/// The least time between two traps. PortInfo's SubnetTimeout spaces them too, but a subnet manager
/// may leave that at 4 µs.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// In the hop count byte of trap 256: the SMP was directed-route.
const DIRECTED: u8 = 1 << 7;
/// In the hop count byte of trap 256: the return path was truncated to fit.
const PATH_CUT_SHORT: u8 = 1 << 6;

#[derive(Clone, Copy)]
struct PendingTrap {
    tid: u64,
    notice: Notice,
}

#[derive(Default)]
pub(super) struct Traps {
    /// The latest unrepressed trap of each number. They are sent in turn.
    unrepressed: VecDeque<PendingTrap>,
    /// How many traps have been raised, which gives each its transaction ID.
    raised: u64,
    /// No trap leaves before this network time.
    quiet_until: Duration,
}

impl Traps {
    pub fn clear(&mut self) {
        self.unrepressed.clear();
    }
}

impl ManagedPort {
    /// Queues a trap in place of any earlier trap of that number. Does nothing if the port is down
    /// or has no subnet manager's LID.
    pub fn raise_trap(&mut self, trap: TrapNumber, details: [u8; 54]) {
        if self.info.sm_lid == 0 || self.state() == PortState::Down {
            return;
        }
        let kind = match trap {
            TrapNumber::LinkStateChange => NoticeType::Urgent,
            TrapNumber::LocalChange => NoticeType::Informational,
            _ => NoticeType::Security,
        };
        let origin = NoticeOrigin::new().with_is_generic(true).with_notice_type(kind);
        let notice = Notice {
            origin: origin.with_producer_type(self.node_type.into()),
            trap_number: trap.0.into(),
            issuer_lid: self.info.lid,
            data_details: details,
            ..Notice::default()
        };
        let traps = &mut self.traps;
        traps.raised += 1;
        let pending = PendingTrap { tid: traps.raised, notice };
        match traps.unrepressed.iter_mut().find(|earlier| earlier.notice.trap() == trap) {
            Some(earlier) => *earlier = pending,
            None => traps.unrepressed.push_back(pending),
        }
    }

    pub(super) fn raise_bad_m_key(&mut self, smp: &Smp, slid: u16) {
        let mut details = Trap256Details {
            slid: slid.into(),
            method: smp.header.method,
            attr_id: smp.header.attr_id,
            attr_mod: smp.header.attr_mod,
            m_key: smp.m_key,
            ..Trap256Details::default()
        };
        if smp.header.mgmt_class == MgmtClass::SubnDirectedRoute {
            // As in an SMP, the first hop is at index 1.
            let room = details.dr_return_path.len();
            let hops = smp.header.hop_cnt.min(room as u8 - 1);
            let cut_short = if hops < smp.header.hop_cnt { PATH_CUT_SHORT } else { 0 };
            details.dr_slid = smp.dr_slid;
            details.dr_trunc_hop = DIRECTED | cut_short | hops;
            details.dr_return_path.copy_from_slice(&smp.return_path[..room]);
        }
        self.raise_trap(TrapNumber::BadMKey, transmute!(details));
    }

    /// Raises trap 257 or 258, for a packet with a wrong P_Key or Q_Key.
    pub(super) fn raise_bad_key(&mut self, trap: TrapNumber, key: u32, headers: &Headers) {
        let (lrh, grh) = (headers.lrh, headers.grh.unwrap_or_default());
        let details = Trap257Details {
            slid: lrh.source.slid().into(),
            dlid: lrh.route.dlid().into(),
            key: key.into(),
            source: ViolationSource::new()
                .with_qpn(headers.deth.map_or(0, |deth| deth.src_qpn.value()))
                .with_sl(lrh.route.sl()),
            dest_qpn: headers.bth.dest_qpn,
            sgid: grh.sgid,
            dgid: grh.dgid,
            ..Trap257Details::default()
        };
        self.raise_trap(trap, transmute!(details));
    }

    /// Stops repeating the trap whose transaction ID a TrapRepress gives.
    pub fn repress(&mut self, repress: &Smp) {
        self.traps.unrepressed.retain(|trap| repress.header.tid != trap.tid);
    }

    /// Lets the next trap leave at once, whenever the last one left.
    pub fn end_trap_pause(&mut self) {
        self.traps.quiet_until = Duration::ZERO;
    }

    /// When the next trap is due, in the network's time.
    pub fn next_trap_due(&self) -> Option<Duration> {
        (!self.traps.unrepressed.is_empty()).then_some(self.traps.quiet_until)
    }

    #[inline(always)]
    pub fn take_due_trap(&mut self, now: Duration) -> Option<Smp> {
        self.next_trap_due().filter(|due| *due <= now)?;
        let PendingTrap { tid, notice } = *self.traps.unrepressed.front()?;
        self.traps.unrepressed.rotate_left(1);
        let subnet_timeout = Duration::from_nanos(4096 << self.info.subnet.subnet_timeout());
        self.traps.quiet_until = now + subnet_timeout.max(SHORTEST_INTERVAL);

        let mut trap = Smp::request(MgmtClass::SubnLidRouted, Method::Trap, SmpAttr::Notice, 0);
        trap.header.tid.set(tid);
        Some(Smp { data: transmute!(notice), ..trap })
    }
}
