//! Directed routing at a channel adapter, where a route can only begin or end. Firmware does none
//! of it.

use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::{Attribute, Class, Method, Smp};

/// A request that leaves each node, ours first, by the next port of a short `route`.
pub fn request(route: &[u8], method: Method, attribute: Attribute, modifier: u32) -> Smp {
    let mut smp = Smp::request(Class::DirectedRoute, method, attribute, modifier);
    smp.header.hop_count = route.len() as u8;
    smp.header.hop_pointer = 1;
    smp.initial_path[1..=route.len()].copy_from_slice(route);
    smp.directed_source_lid = PERMISSIVE_LID.into();
    smp.directed_destination_lid = PERMISSIVE_LID.into();
    smp
}

/// Whether the route of a packet that came in on `port` ends here. If so, a request now holds the
/// way back, and its hop pointer is what the response leaves with.
pub fn arrive(smp: &mut Smp, port: u8) -> bool {
    let (pointer, count) = (smp.header.hop_pointer, smp.header.hop_count);
    let Some(last_hop) = smp.return_path.get_mut(usize::from(count)) else { return false };
    if smp.header.is_returning() {
        // At 0 a switch has ended the directed part, and a LID has done the rest.
        return pointer == 0 || (pointer == 1 && smp.directed_source_lid == PERMISSIVE_LID);
    }
    if pointer == count && smp.directed_destination_lid == PERMISSIVE_LID {
        if count > 0 {
            *last_hop = port;
        }
        return true;
    }
    pointer == count + 1
}

#[cfg(test)]
mod tests {
    use mthca_abi::wire::mad::status;

    use super::*;

    fn request(hop_pointer: u8, hop_count: u8) -> Smp {
        let mut smp = super::request(&[1], Method::Get, Attribute::NodeInfo, 0);
        (smp.header.hop_pointer, smp.header.hop_count) = (hop_pointer, hop_count);
        smp
    }

    #[test]
    fn a_request_records_its_last_hop() {
        let mut smp = request(3, 3);
        assert!(arrive(&mut smp, 2));
        assert_eq!((smp.header.hop_pointer, &smp.return_path[..5]), (3, &[0, 0, 0, 2, 0][..]));
    }

    #[test]
    fn nothing_is_forwarded_and_no_hop_fields_panic() {
        for (pointer, count) in (0..=255).flat_map(|p| (0..=255).map(move |c| (p, c))) {
            let ends_here = count < 64 && (pointer == count || pointer == count + 1);
            assert_eq!(arrive(&mut request(pointer, count), 1), ends_here);

            let mut response = request(pointer, count);
            response.header.status = status::RETURNING.into();
            assert_eq!(arrive(&mut response, 1), count < 64 && pointer <= 1);
        }
    }
}
