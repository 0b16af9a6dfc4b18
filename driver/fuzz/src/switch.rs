//! Arbitrary frames on the socket between a switch and a card, sent to each of the two.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use crc::{CRC_32_ISO_HDLC, Crc};
use mthca::sim::{Card, SwitchOptions, SwitchServer};
use mthca::{Device, Error};
use mthca_abi::wire::header::{PERMISSIVE_LID, VCRC_SIZE};
use mthca_abi::wire::mad::{Method, MgmtClass, Smp, SmpAttr};
use mthca_test_support::{TIMEOUT, port};
use zerocopy::IntoBytes;

use crate::input::Input;

const WELCOME: u8 = 1;
const TRAINING: u8 = 3;
const PACKET: u8 = 4;
const VIOLATION: u8 = 5;

/// The LRH, BTH and DETH of a directed-route SMP.
const SMP_HEADERS: [u8; 28] =
    *b"\xf0\x02\xff\xff\x00\x48\xff\xff\x64\x00\xff\xff\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
const ICRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u16).to_be_bytes(), body].concat()
}

/// An SMP for the node at the other end of the cable, which may be damaged but has the right ICRC.
fn smp_packet(input: &mut Input) -> Vec<u8> {
    let method = input.choose(&[Method::Get, Method::Set]);
    let (attribute, modifier) = (SmpAttr(0x10 + input.below(12) as u16), input.number(&[0, 1, 2]));
    let mut smp = Smp::request(MgmtClass::SubnDirectedRoute, method, attribute, modifier as u32);
    (smp.header.hop_ptr, smp.header.hop_cnt, smp.initial_path[1]) = (1, 1, 1);
    (smp.dr_slid, smp.dr_dlid) = (PERMISSIVE_LID.into(), PERMISSIVE_LID.into());
    let mut packet = [&SMP_HEADERS, smp.as_bytes()].concat();
    input.damage(&mut packet[..160]);
    let mut invariant = packet.clone();
    (invariant[0], invariant[12]) = (invariant[0] | 0xf0, 0xff);
    packet.extend(ICRC.checksum(&invariant).to_le_bytes());
    packet.extend([0; VCRC_SIZE]);
    packet
}

/// Frames that bring the link up, and then are mostly well-formed.
fn frames(input: &mut Input) -> Vec<u8> {
    let mut bytes = frame(TRAINING, &[1]);
    for _ in 0..input.below(64) {
        bytes.extend(match input.below(64) {
            0 => input.bytes::<5>().to_vec(),
            1 => frame(input.below(7) as u8, &input.bytes::<2>()[..input.below(3)]),
            2 => frame(VIOLATION, &input.bytes::<9>().map(|byte| byte % 128)),
            3..6 => [0, 1].map(|state| frame(TRAINING, &[state])).concat(),
            6..12 => frame(PACKET, &vec![input.byte(); input.below(4700)]),
            _ => frame(PACKET, &smp_packet(input)),
        });
    }
    bytes
}

/// Sends `bytes`, and reads until the other end closes the socket, which it must do. Returns how
/// many SMPs would fit in the answer.
fn exchange(mut stream: UnixStream, bytes: &[u8]) -> usize {
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    // The other end may close the socket at the first bad frame.
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let mut answer = Vec::new();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    answer.len() / size_of::<Smp>()
}

/// Checks that a switch frees each sender's place, and still gives out cards.
fn to_a_switch(path: &Path, input: &mut Input) -> usize {
    let options = SwitchOptions { lose: input.choose(&[0.0, 0.5]), ..SwitchOptions::default() };
    let mut server = SwitchServer::start(path, &options).unwrap();
    let mut answers = 0;
    while !input.is_over() {
        answers += exchange(UnixStream::connect(path).unwrap(), &frames(input));
    }
    let _card = Card::on_switch(path).unwrap();
    assert!(server.cards() <= 1);
    let is_printable = |text: String| !text.contains(char::is_control);
    assert!(server.take_violations().iter().map(ToString::to_string).all(is_printable));
    answers
}

/// Checks that a card is either refused with a typed error, or goes on working.
fn to_a_card(path: &Path, input: &mut Input) {
    let listener = UnixListener::bind(path).unwrap();
    let mut welcome =
        [&b"mthca switch 1"[..], &[input.below(5) as u8], &input.bytes::<24>()].concat();
    if input.below(4) == 0 {
        input.damage(&mut welcome);
    }
    let (stream, device) = thread::scope(|scope| {
        let device = scope.spawn(|| Device::open(&format!("switch:{}", path.display())));
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(&frame(WELCOME, &welcome)).unwrap();
        (stream, device.join().unwrap())
    });
    match device {
        Ok(device) => {
            exchange(stream, &frames(input));
            port(&device).info().unwrap();
        }
        Err(error) => assert!(matches!(error, Error::NoSwitch { .. }), "{error}"),
    }
}

/// Returns about how many packets the switch has answered.
pub fn switch(bytes: &[u8]) -> usize {
    let (input, directory) = (&mut Input(bytes), tempfile::tempdir().unwrap());
    to_a_card(&directory.path().join("card"), input);
    to_a_switch(&directory.path().join("switch"), input)
}
