//! What a query asks of an MTU, a rate or a packet lifetime.

use std::cmp::Ordering;

use mthca_abi::wire::sa::{RATES, Selected, Selector, rate_mbps};

#[derive(Clone, Copy)]
pub struct Wanted {
    selector: Selector,
    value: u8,
}

impl Wanted {
    pub const ANY: Self = Self { selector: Selector::Best, value: 0 };

    /// A value without its selector is meant exactly.
    pub fn new(field: Selected, has_selector: bool, has_value: bool) -> Self {
        let selector = match (has_selector, has_value) {
            (_, false) => Selector::Best,
            (false, true) => Selector::Exactly,
            (true, true) => field.selector(),
        };
        Self { selector, value: field.value() }
    }

    /// For MTUs and lifetimes, whose codes are in order.
    pub fn allows(self, code: u8) -> bool {
        self.accepts(code.cmp(&self.value))
    }

    pub fn allows_rate(self, code: u8) -> bool {
        let mbps = |code| rate_mbps(code).unwrap_or(if code < RATES[0].0 { 0 } else { u32::MAX });
        self.accepts(mbps(code).cmp(&mbps(self.value)))
    }

    /// The largest MTU allowed, up to the code `limit`.
    pub fn mtu(self, limit: u8) -> Option<Selected> {
        (1..=limit).rfind(|&code| self.allows(code)).map(Selected::exactly)
    }

    /// The longest lifetime allowed, up to the code `limit`.
    pub fn lifetime(self, limit: u8) -> Option<Selected> {
        (0..=limit).rfind(|&code| self.allows(code)).map(Selected::exactly)
    }

    /// The fastest rate allowed, up to `limit` Mb/s.
    pub fn rate(self, limit: u32) -> Option<Selected> {
        let fastest = RATES.iter().rfind(|&&(code, mbps)| mbps <= limit && self.allows_rate(code));
        fastest.map(|&(code, _)| Selected::exactly(code))
    }

    fn accepts(self, offered: Ordering) -> bool {
        match self.selector {
            Selector::GreaterThan => offered.is_gt(),
            Selector::LessThan => offered.is_lt(),
            Selector::Exactly => offered.is_eq(),
            _ => true,
        }
    }
}
