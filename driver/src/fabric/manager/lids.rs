//! Which port gets which LID.

use std::collections::BTreeMap;

/// Beyond this many ports, those that are away are forgotten.
const REMEMBERED: usize = 1024;

/// The LID that each port GUID had last. No two have the same.
#[derive(Default)]
pub struct Lids(BTreeMap<u64, u16>);

/// A port that is in the subnet.
#[derive(Clone, Copy)]
pub struct Claim {
    pub guid: u64,
    pub held: u16,
    /// Connections may depend on the LID that it holds.
    pub active: bool,
}

type Wish<'a> = &'a dyn Fn(&Claim) -> Option<u16>;

impl Lids {
    /// A LID below `limit` for each claim, or 0 if there are too few. Of two equal claims to one
    /// LID, the earlier wins.
    pub fn assign(&mut self, claims: &[Claim], limit: u16) -> Vec<u16> {
        if self.0.len() + claims.len() >= REMEMBERED.min(limit.into()) {
            self.0.retain(|&guid, _| claims.iter().any(|claim| claim.guid == guid));
        }
        let last = |claim: &Claim| self.0.get(&claim.guid).copied();
        let is_unowned = |lid: &u16| !self.0.values().any(|owned| owned == lid);
        let strongest_first: [Wish<'_>; 4] = [
            &|claim| last(claim).filter(|&lid| claim.active && lid == claim.held),
            &|claim| claim.active.then_some(claim.held),
            &last,
            &|claim| Some(claim.held).filter(is_unowned),
        ];
        let mut lids = vec![0; claims.len()];
        for wish in strongest_first {
            for (index, claim) in claims.iter().enumerate() {
                let is_free = |lid: &u16| (1..limit).contains(lid) && !lids.contains(lid);
                if lids[index] == 0 {
                    lids[index] = wish(claim).filter(is_free).unwrap_or(0);
                }
            }
        }
        let kept = lids.clone();
        let mut free = (1..limit).filter(|lid| is_unowned(lid) && !kept.contains(lid));
        lids.iter_mut().filter(|lid| **lid == 0).for_each(|lid| *lid = free.next().unwrap_or(0));

        self.0.retain(|_, lid| !lids.contains(lid));
        self.0.extend(claims.iter().map(|claim| claim.guid).zip(lids.iter().copied()));
        lids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each port is its GUID, the LID that it holds and whether it is active.
    fn assign(lids: &mut Lids, ports: &[(u64, u16, bool)]) -> Vec<u16> {
        let claims = ports.iter().map(|&(guid, held, active)| Claim { guid, held, active });
        lids.assign(&claims.collect::<Vec<_>>(), 0xc000)
    }

    #[test]
    fn usable_lids_are_kept_and_no_two_are_the_same() {
        for (held, expected) in [
            ([0, 0], [1, 2]),
            ([0, 1], [2, 1]),
            ([7, 9], [7, 9]),
            ([7, 7], [7, 1]),
            ([0xffff, 0xc000], [1, 2]),
        ] {
            let ports = [(10, held[0], false), (11, held[1], false)];
            assert_eq!(assign(&mut Lids::default(), &ports), expected);
        }
        assert_eq!(assign(&mut Lids::default(), &[(10, 7, false), (11, 7, true)]), [1, 7]);
    }

    #[test]
    fn a_lid_waits_for_its_port_unless_an_active_one_holds_it() {
        let lids = &mut Lids::default();
        assert_eq!(assign(lids, &[(10, 0, false), (11, 0, false)]), [1, 2]);
        assert_eq!(assign(lids, &[(10, 1, true), (12, 2, false), (13, 0, false)]), [1, 3, 4]);
        assert_eq!(assign(lids, &[(14, 1, true), (10, 1, true), (11, 0, false)]), [5, 1, 2]);
        assert_eq!(assign(lids, &[(11, 0, false), (15, 2, true)]), [6, 2]);
    }

    #[test]
    fn ports_that_have_gone_are_not_remembered_for_ever() {
        let lids = &mut Lids::default();
        for guid in 1..50 {
            let claims = [0, guid].map(|guid| Claim { guid, held: 0, active: false });
            let assigned = lids.assign(&claims, 8);
            assert!(assigned[0] == 1 && (2..8).contains(&assigned[1]) && lids.0.len() < 8);
        }
    }
}
