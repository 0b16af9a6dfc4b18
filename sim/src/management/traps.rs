//! Traps. Each is repeated until the manager represses it, and no two leave close together.

use std::collections::VecDeque;
use std::time::Duration;

use mthca_abi::wire::mad::{Attribute, Class, Method, PortState, Smp};
use mthca_abi::wire::notice::{
    KeyViolation, MKeyViolation, Notice, NoticeKind, NoticeOrigin, Trap, ViolationSource,
};
use zerocopy::transmute;

use super::ManagedPort;
use crate::packet::Headers;

/// The subnet timeout spaces traps, but a manager may leave that at 4 µs.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// In [`MKeyViolation::route`].
const DIRECTED: u8 = 1 << 7;
const PATH_CUT_SHORT: u8 = 1 << 6;

#[derive(Default)]
pub(super) struct Traps {
    /// The latest of each kind, with its transaction ID. They take turns.
    unrepressed: VecDeque<(u64, Notice)>,
    raised: u64,
    quiet_until: Duration,
}

impl Traps {
    pub fn clear(&mut self) {
        self.unrepressed.clear();
    }
}

impl ManagedPort {
    /// Does nothing if the port has no manager to tell.
    pub fn raise(&mut self, trap: Trap, details: [u8; 54]) {
        if self.info.sm_lid == 0 || self.state() == PortState::Down {
            return;
        }
        let kind = match trap {
            Trap::LinkChange => NoticeKind::Urgent,
            Trap::LocalChange => NoticeKind::Informational,
            _ => NoticeKind::Security,
        };
        let origin = NoticeOrigin::new().with_generic(true).with_kind(kind);
        let notice = Notice {
            origin: origin.with_producer(self.node_type.into()),
            trap_number: trap.0.into(),
            issuer_lid: self.info.lid,
            details,
            ..Notice::default()
        };
        let traps = &mut self.traps;
        traps.raised += 1;
        match traps.unrepressed.iter_mut().find(|(_, earlier)| earlier.trap() == trap) {
            Some(earlier) => *earlier = (traps.raised, notice),
            None => traps.unrepressed.push_back((traps.raised, notice)),
        }
    }

    pub(super) fn raise_bad_m_key(&mut self, smp: &Smp, source_lid: u16) {
        let mut details = MKeyViolation {
            source_lid: source_lid.into(),
            method: smp.header.method,
            attribute_id: smp.header.attribute_id,
            modifier: smp.header.modifier,
            m_key: smp.m_key,
            ..MKeyViolation::default()
        };
        if smp.header.class == Class::DirectedRoute {
            // As in an SMP, the first hop is at index 1.
            let room = details.return_path.len();
            let hops = smp.header.hop_count.min(room as u8 - 1);
            let cut_short = if hops < smp.header.hop_count { PATH_CUT_SHORT } else { 0 };
            details.directed_source_lid = smp.directed_source_lid;
            details.route = DIRECTED | cut_short | hops;
            details.return_path.copy_from_slice(&smp.return_path[..room]);
        }
        self.raise(Trap::BadMKey, transmute!(details));
    }

    /// For a packet with a wrong P_Key or Q_Key.
    pub(super) fn raise_bad_key(&mut self, trap: Trap, key: u32, headers: &Headers) {
        let (lrh, grh) = (headers.lrh, headers.grh.unwrap_or_default());
        let details = KeyViolation {
            source_lid: lrh.source.lid().into(),
            destination_lid: lrh.route.destination_lid().into(),
            key: key.into(),
            source: ViolationSource::new()
                .with_qp(headers.deth.map_or(0, |deth| deth.source_qp.value()))
                .with_service_level(lrh.route.service_level()),
            destination_qp: headers.bth.destination_qp,
            source_gid: grh.source_gid,
            destination_gid: grh.destination_gid,
            ..KeyViolation::default()
        };
        self.raise(trap, transmute!(details));
    }

    pub fn repress(&mut self, repress: &Smp) {
        self.traps.unrepressed.retain(|(id, _)| repress.header.transaction != *id);
    }

    /// When the next trap is due, in the network's time.
    pub fn next_trap(&self) -> Option<Duration> {
        (!self.traps.unrepressed.is_empty()).then_some(self.traps.quiet_until)
    }

    #[inline(always)]
    pub fn take_due_trap(&mut self, now: Duration) -> Option<Smp> {
        self.next_trap().filter(|due| *due <= now)?;
        let (id, notice) = *self.traps.unrepressed.front()?;
        self.traps.unrepressed.rotate_left(1);
        let subnet_timeout = Duration::from_nanos(4096 << self.info.subnet.timeout());
        self.traps.quiet_until = now + subnet_timeout.max(SHORTEST_INTERVAL);

        let mut trap = Smp::request(Class::LidRouted, Method::Trap, Attribute::Notice, 0);
        trap.header.transaction.set(id);
        Some(Smp { data: transmute!(notice), ..trap })
    }
}
