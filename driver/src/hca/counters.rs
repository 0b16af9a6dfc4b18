//! 64-bit totals of the ports' counters, and what other nodes see of those counters.
//!
//! The card's counters have 4 to 32 bits and stop at their maximum. So the service loop reads them
//! regularly, adds what they have gained to the totals, and clears them before they fill. Another
//! node's request is answered from the totals, so neither side sees the other's clears.

use std::array;
use std::sync::Mutex;

use mthca_abi::card::command::MadIfcIn;
use mthca_abi::card::cq::CqeSource;
use mthca_abi::wire::mad::{BASE_VERSION, Mad, MadHeader, Method, MgmtClass, status};
use mthca_abi::wire::performance::{
    ALL_PORTS, CLASS_VERSION, COUNTER_MAXIMA, COUNTERS, PORT_COUNTERS, PmaMad, PmaPortCounters,
};
use mthca_firmware_cmds::commands::MadIfc;
use zerocopy::transmute;

use super::Hca;
use super::ports::check_status;
use crate::error::{Error, Result};
use crate::platform::sync::lock;

const HALF_OF_32_BITS: u32 = u32::MAX / 2;

/// The counters of each port. The lock is held from a read of the card until that read has been
/// added, because an older read that was added after a newer one would look like a clear.
pub(super) struct Counters(Mutex<Vec<PortTotals>>);

/// One port's counters, each at the index of its CounterSelect bit. Opening a card resets it, so
/// they all start at zero.
#[derive(Clone, Default)]
struct PortTotals {
    totals: [u64; COUNTERS],
    /// What the card showed at the last read.
    on_card: [u32; COUNTERS],
    /// The total at the time when another node last cleared the counter.
    at_remote_clear: [u64; COUNTERS],
    /// Whether the last attempt to read and clear the card's counters failed.
    is_failing: bool,
    has_warned: bool,
}

impl Counters {
    pub fn new(ports: u8) -> Self {
        Self(Mutex::new(vec![PortTotals::default(); ports.into()]))
    }
}

impl PortTotals {
    /// Adds what each counter has gained since the last read. A counter never wraps, so one that
    /// has fallen has been cleared. OpenSM's `perfmgr_check_oob_clear` reasons in the same way.
    fn add(&mut self, read: [u32; COUNTERS]) {
        for ((total, before), now) in self.totals.iter_mut().zip(self.on_card).zip(read) {
            *total = total.saturating_add(now.checked_sub(before).unwrap_or(now).into());
        }
        self.on_card = read;
    }

    /// The CounterSelect mask of the card's counters that should be cleared now.
    ///
    /// What is counted between a read and a clear is lost, so a 32-bit traffic counter is left
    /// until it is half full. The other half lasts 4 s on the fastest link, 4X DDR at 2 GB/s. An
    /// error counter may hold as few as 15, so it is kept empty.
    fn due_for_clearing(&self) -> u16 {
        let is_due = |&bit: &usize| match COUNTER_MAXIMA[bit] {
            u32::MAX => self.on_card[bit] > HALF_OF_32_BITS,
            _ => self.on_card[bit] > 0,
        };
        (0..COUNTERS).filter(is_due).fold(0, |select, bit| select | 1 << bit)
    }

    fn clear_for_remote(&mut self, select: u16) {
        for bit in (0..COUNTERS).filter(|bit| select >> bit & 1 != 0) {
            self.at_remote_clear[bit] = self.totals[bit];
        }
    }
}

impl Hca {
    /// Reads the port's counters, and returns their totals since the open, in the order of
    /// CounterSelect's bits.
    pub fn counter_totals(&self, port: u8) -> Result<[u64; COUNTERS]> {
        let mut ports = lock(&self.counters.0);
        let no_such_port = Error::NoSuchPort { port, ports: self.limits.ports };
        let counters = ports.get_mut(usize::from(port).wrapping_sub(1)).ok_or(no_such_port)?;
        self.read_counters(port, counters).map(|()| counters.totals)
    }

    /// Adds every port's counters to its totals, and clears those that could fill. This must be
    /// called about once a second. Only a port's first failure is logged.
    pub fn harvest_counters(&self) {
        let mut warnings = Vec::new();
        for (port, counters) in (1..).zip(lock(&self.counters.0).iter_mut()) {
            let result =
                self.read_counters(port, counters).and_then(|()| self.make_room(port, counters));
            counters.is_failing = result.is_err();
            if let Err(error) = result
                && self.stopped().is_none()
                && !std::mem::replace(&mut counters.has_warned, true)
            {
                warnings.push((port, error));
            }
        }
        // A log subscriber may ask for the counters, so it is called without their lock.
        for (port, error) in warnings {
            log!(WARN, port, %error, "cannot read or clear the counters, so their totals may stick");
        }
    }

    /// Answers a Get or Set of the performance class that has arrived at the port `arrival`.
    /// Firmware decides whether the request is valid. The counters in the answer are those that the
    /// card would have if only other nodes ever cleared it.
    pub fn process_pma_mad(&self, arrival: u8, input: &MadIfcIn) -> Result<Option<Mad>> {
        let request: PmaMad = transmute!(input.mad);
        if request.header.attr_id != PORT_COUNTERS {
            return Ok(self.process_mad(arrival, input)?.map(|reply| transmute!(reply)));
        }
        let asked: PmaPortCounters = transmute!(request.data);
        let is_clear = request.header.method == Method::Set;
        let mut ports = lock(&self.counters.0);

        let mut input = *input;
        if is_clear && ports.iter().any(|counters| counters.is_failing) {
            // Our own clears do not work, so this one is the only way to make room on the card.
            (1..).zip(&mut *ports).try_for_each(|(port, it)| self.read_counters(port, it))?;
        } else if is_clear {
            input.mad = transmute!(without_clearing(request));
        }
        let Some(reply) = self.process_mad(arrival, &input)? else { return Ok(None) };
        let mut reply: PmaMad = transmute!(reply);
        if reply.header.status_code() != status::OK {
            return Ok(Some(transmute!(reply)));
        }

        let selected = match asked.port_select {
            ALL_PORTS => 1..=self.limits.ports,
            port if (1..=self.limits.ports).contains(&port) => port..=port,
            // Firmware has accepted a number that names no port, so it must have ignored it.
            _ => arrival..=arrival,
        };
        let mut shown = [0_u64; COUNTERS];
        for (port, counters) in (1..).zip(&mut *ports).filter(|(port, _)| selected.contains(port)) {
            self.read_counters(port, counters)?;
            if is_clear {
                counters.clear_for_remote(asked.counter_select.get());
            }
            shown = array::from_fn(|bit| {
                shown[bit].saturating_add(counters.totals[bit] - counters.at_remote_clear[bit])
            });
        }
        let mut answer: PmaPortCounters = transmute!(reply.data);
        answer.counter_select = asked.counter_select;
        answer.set_values(shown);
        reply.data = transmute!(answer);
        Ok(Some(transmute!(reply)))
    }

    /// Gets PortCounters from firmware, with the request of `get_perf_mad` in Linux's
    /// `core/sysfs.c`, and adds them to the totals.
    fn read_counters(&self, port: u8, counters: &mut PortTotals) -> Result<()> {
        let mad = transmute!(request(Method::Get, port, 0));
        let reply: PmaMad = transmute!(self.firmware.run(&MadIfc { port, mad: &mad })?);
        check_status(&reply.header)?;
        let read: PmaPortCounters = transmute!(reply.data);
        counters.add(read.values());
        Ok(())
    }

    /// Clears those of the card's counters that are due.
    ///
    /// The Set is that of `perfquery -R LID PORT MASK` (libibmad's `performance_reset_via`).
    /// OpenSM's `perfmgr_check_overflow` sends the same to keep counters from filling. Firmware
    /// only ever gets such a Set with a sender's address, from Linux's `mthca_process_mad`, so ours
    /// has the address of the port's own QP1.
    fn make_room(&self, port: u8, counters: &mut PortTotals) -> Result<()> {
        let select = counters.due_for_clearing();
        if select == 0 {
            return Ok(());
        }
        let input = MadIfcIn {
            mad: transmute!(request(Method::Set, port, select)),
            my_qpn: 1.into(),
            rqpn: 1.into(),
            source: CqeSource::new().with_rlid(self.port_info(port)?.lid.get()),
            ..MadIfcIn::default()
        };
        // Reading again just before the clear keeps the uncounted time as short as it can be.
        self.read_counters(port, counters)?;
        let unsupported = || Error::Unsupported("clearing the port counters");
        check_status(&self.process_mad(port, &input)?.ok_or_else(unsupported)?.header)?;
        // No source says whether the Set's reply has the old values or the new, so we read again.
        self.read_counters(port, counters)?;
        let was_ignored = (0..COUNTERS)
            .any(|bit| select >> bit & 1 != 0 && counters.on_card[bit] > HALF_OF_32_BITS);
        if was_ignored { Err(unsupported()) } else { Ok(()) }
    }
}

fn request(method: Method, port: u8, select: u16) -> PmaMad {
    let header = MadHeader {
        base_version: BASE_VERSION,
        mgmt_class: MgmtClass::PerfMgmt,
        class_version: CLASS_VERSION,
        method,
        attr_id: PORT_COUNTERS.into(),
        ..MadHeader::default()
    };
    let counters =
        PmaPortCounters { port_select: port, counter_select: select.into(), ..Default::default() };
    PmaMad { header, data: transmute!(counters), ..Default::default() }
}

/// Turns another node's Set into a request that leaves our counters on the card as they are, so
/// that the totals lose nothing. That is a Get, unless the Set also selects PortXmitWait, which has
/// no total. What remains then is the Set that `performance_reset_via` makes of the mask 0x10000.
fn without_clearing(mut set: PmaMad) -> PmaMad {
    let asked: PmaPortCounters = transmute!(set.data);
    if asked.counter_select2 == 0 {
        set.header.method = Method::Get;
    }
    set.data = transmute!(PmaPortCounters { counter_select: 0.into(), ..asked });
    set
}
