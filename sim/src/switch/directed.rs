//! Directed routing. A route may have a part that goes by LID before its directed part, and another
//! after it.

use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::Smp;

use super::PORTS;

/// Where an SMP goes from the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hop {
    /// Out of this port, between permissive LIDs.
    Port(u8),
    /// By the linear table, from the switch's own LID.
    Lid(u16),
    /// It is a request for the switch.
    Here,
}

/// Moves an SMP that came in by `entry` one hop on. `None` if its route leads nowhere.
pub(super) fn advance(smp: &mut Smp, entry: u8, own_lid: u16) -> Option<Hop> {
    let (pointer, count) = (usize::from(smp.header.hop_pointer), usize::from(smp.header.hop_count));
    if count >= smp.return_path.len() || pointer > count + 1 {
        return None;
    }
    let port = |number| (1..=PORTS).contains(&number).then_some(Hop::Port(number));
    if smp.header.is_returning() {
        smp.header.hop_pointer = smp.header.hop_pointer.checked_sub(1)?;
        return match smp.directed_source_lid.get() {
            _ if pointer > 1 => port(smp.return_path[pointer - 1]),
            // No manager runs here.
            PERMISSIVE_LID => None,
            lid => Some(Hop::Lid(lid)),
        };
    }
    if pointer > count {
        return Some(Hop::Here);
    }
    if pointer > 0 {
        smp.return_path[pointer] = entry;
    }
    smp.header.hop_pointer += 1;
    match smp.directed_destination_lid.get() {
        _ if pointer < count => port(smp.initial_path[pointer + 1]),
        lid if lid == PERMISSIVE_LID || lid == own_lid => Some(Hop::Here),
        lid => Some(Hop::Lid(lid)),
    }
}

#[cfg(test)]
mod tests {
    use mthca_abi::wire::mad::status;

    use super::*;

    const OWN_LID: u16 = 9;

    /// With its hop pointer as it arrives. The directed part leaves by ports 1, 2 and so on.
    fn request(source_lid: u16, pointer: u8, count: u8, destination_lid: u16) -> Smp {
        let mut smp = Smp {
            directed_source_lid: source_lid.into(),
            directed_destination_lid: destination_lid.into(),
            initial_path: std::array::from_fn(|hop| hop as u8),
            ..Smp::default()
        };
        (smp.header.hop_pointer, smp.header.hop_count) = (pointer, count);
        smp
    }

    /// Where a request from port 7 goes and with what pointer, and the same of its response.
    fn there_and_back(mut smp: Smp) -> [(Option<Hop>, u8); 2] {
        let there = (advance(&mut smp, 7, OWN_LID), smp.header.hop_pointer);
        smp.header.status = status::RETURNING.into();
        [there, (advance(&mut smp, 2, OWN_LID), smp.header.hop_pointer)]
    }

    #[test]
    fn a_response_retraces_each_kind_of_route() {
        use Hop::{Here, Lid, Port};
        const ANY: u16 = PERMISSIVE_LID;
        for (smp, there, back) in [
            (request(ANY, 1, 1, ANY), (Here, 2), (Port(7), 1)),
            (request(ANY, 1, 2, ANY), (Port(2), 2), (Port(7), 1)),
            (request(ANY, 1, 1, 5), (Lid(5), 2), (Port(7), 1)),
            (request(ANY, 1, 1, OWN_LID), (Here, 2), (Port(7), 1)),
            (request(4, 0, 0, ANY), (Here, 1), (Lid(4), 0)),
            (request(4, 0, 1, ANY), (Port(1), 1), (Lid(4), 0)),
        ] {
            assert_eq!(there_and_back(smp), [there, back].map(|(hop, at)| (Some(hop), at)));
        }
    }

    #[test]
    fn no_hop_fields_lead_past_the_paths_or_the_ports() {
        for (pointer, count) in (0..=255).flat_map(|p| (0..=255).map(move |c| (p, c))) {
            let [(there, _), _] = there_and_back(request(4, pointer, count, 5));
            let within_paths = count < 64 && pointer <= count + 1;
            assert_eq!(there.is_some(), within_paths && (pointer >= count || pointer < PORTS));
        }
    }
}
