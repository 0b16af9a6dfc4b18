//! Tests of the packet code against literal bytes and a capture of a real fabric.

use mthca_abi::wire::header::{AethKind, BthOpcode};
use pcap_file::pcap::PcapReader;

use super::*;

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<u8> = text.chars().filter_map(|c| Some(c.to_digit(16)? as u8)).collect();
    digits.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

fn emitted(packet: &Packet) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.emit(&mut bytes);
    bytes
}

// The CRCs of these two packets were worked out apart from this code, with zlib and a bitwise loop.
const WRITE: &str = "00320002 000d0001  0bf0ffff 00000405 80fffffe
    0000000100000008 00001100 00000005  deadbeef  68656c6c6f000000  5195a52a 4388";
const GLOBAL_NAK: &str = "00030001 00110002
    61200003 00141b40 fe800000000000000000000000000002 fe800000000000000000000000000001
    1140ffff 00000404 00000007  62000003  fdb2e33f 2764";

#[test]
fn write_with_immediate_is_built_and_parsed() {
    let mut headers = Headers::default();
    headers.lrh.route.set_sl(3);
    headers.lrh.route.set_dlid(2);
    headers.lrh.source.set_slid(1);
    let operation = &mut headers.bth.operation;
    operation
        .set_opcode(BthOpcode::of(BthTransport::Rc, PacketOperation::RdmaWriteOnlyWithImmediate));
    operation.set_solicited(true);
    operation.set_mig_req(true);
    operation.set_pkey(0xffff);
    headers.bth.dest_qpn.set_value(0x405);
    headers.bth.sequence.set_ack_req(true);
    headers.bth.sequence.set_psn(0xff_fffe);
    headers.reth =
        Some(Reth { va: 0x1_0000_0008.into(), rkey: 0x1100.into(), dma_length: 5.into() });
    headers.immediate = Some(0xdead_beef.into());

    let bytes = hex(WRITE);
    assert_eq!(emitted(&Packet { headers, payload: b"hello" }), bytes);
    let parsed = Packet::parse(&bytes).unwrap();
    assert_eq!((parsed.headers.reth, parsed.headers.immediate), (headers.reth, headers.immediate));
    assert_eq!(parsed.payload, b"hello");
}

#[test]
fn nak_with_a_global_route_is_parsed_and_built() {
    let bytes = hex(GLOBAL_NAK);
    let packet = Packet::parse(&bytes).unwrap();
    let (grh, aeth) = (packet.headers.grh.unwrap(), packet.headers.aeth.unwrap());
    assert_eq!((grh.class.tclass(), grh.class.flow_label(), grh.hop_limit), (0x12, 3, 64));
    assert_eq!((aeth.kind(), aeth.value(), aeth.msn()), (AethKind::Nak, 2, 3));
    assert_eq!(emitted(&packet), bytes);
}

#[test]
fn any_flipped_bit_or_truncation_is_noticed() {
    for good in [hex(WRITE), hex(GLOBAL_NAK)] {
        for bit in 0..good.len() * 8 {
            let mut bytes = good.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Packet::parse(&bytes), Err(PacketError::VariantCrc));
        }
        assert!((0..good.len()).all(|len| Packet::parse(&good[..len]).is_err()));
    }
}

#[test]
fn a_switch_may_change_the_lane_but_not_the_payload() {
    let forward = |at: usize| {
        let mut bytes = hex(WRITE);
        bytes.truncate(bytes.len() - VCRC_SIZE);
        bytes[at] ^= 0x10;
        bytes.extend(vcrc(&bytes));
        Packet::parse(&bytes).map(drop)
    };
    assert_eq!(forward(0), Ok(()));
    assert_eq!(forward(40), Err(PacketError::InvariantCrc));
}

#[test]
#[ignore = "needs Wireshark's sample infiniband.pcap, named by MTHCA_CAPTURE"]
fn a_real_capture_is_parsed_and_built_again() {
    let path = std::env::var_os("MTHCA_CAPTURE").expect("MTHCA_CAPTURE is not set");
    let mut reader = PcapReader::new(std::fs::File::open(path).unwrap()).unwrap();
    let mut opcodes = std::collections::BTreeMap::new();
    while let Some(record) = reader.next_packet() {
        let record = record.unwrap();
        let (erf, rest) = record.data().split_at(16);
        let bytes = &rest[..u16::from_be_bytes([erf[14], erf[15]]).into()];
        let packet = Packet::parse(bytes).unwrap();
        assert_eq!(emitted(&packet), bytes);
        *opcodes.entry(packet.headers.bth.operation.opcode().0).or_insert(0) += 1;
    }
    assert_eq!(Vec::from_iter(opcodes), [(0x04, 10), (0x11, 9), (0x64, 24)]);
}

#[test]
fn a_blank_vcrc_is_refused_on_a_cable_and_can_be_filled_in() {
    let packet = Packet { headers: Headers::default(), payload: &[7; 1000] };
    let (mut whole, mut blank) = (Vec::new(), Vec::new());
    packet.emit(&mut whole);
    packet.emit_with(&mut blank, Vcrc::Blank);
    assert_eq!(Packet::parse(&blank), Err(PacketError::VariantCrc));
    assert_eq!(Packet::parse_with(&blank, Vcrc::Blank), Packet::parse(&whole));
    assert_eq!(with_vcrc(&blank), whole);
    blank[100] ^= 1;
    assert_eq!(Packet::parse_with(&blank, Vcrc::Blank), Err(PacketError::InvariantCrc));
}
