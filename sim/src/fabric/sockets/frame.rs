//! What a card and its switch say to each other on the socket. The format is our own.
//!
//! A frame is a byte for its kind, the length of its body in two big-endian bytes, and the body.
//! The switch speaks first, with `Welcome` or `Full`.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const HEADER_SIZE: usize = 3;
/// The longest body. It is more than a packet with InfiniBand's largest MTU needs.
pub(super) const MAX_BODY: usize = 4608;
/// The most bytes that one read takes, and so the most that one peer's turn handles.
const READ_SIZE: usize = 128 << 10;

const WELCOME: u8 = 1;
const FULL: u8 = 2;
const TRAINING: u8 = 3;
const PACKET: u8 = 4;
const VIOLATION: u8 = 5;

/// Starts the switch's first frame. The number changes whenever the format does.
const MAGIC: &[u8] = b"mthca switch 1";

/// The card that the switch has chosen for a process.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Welcome {
    /// The model's position in `Model::ALL`.
    pub model: u8,
    /// The bits of a `Readings`.
    pub readings: U64,
    pub node_guid: U64,
    pub seed: U64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame<'a> {
    Welcome(Welcome),
    /// The switch has no free port, and closes the socket.
    Full,
    /// Whether the sender's port would bring up a link. The link is up while both ports would.
    Training(bool),
    /// A packet, from its LRH to its VCRC, which is blank.
    Packet(&'a [u8]),
    /// A rule that the card's driver has broken: its name, a space and the detail.
    Violation(&'a str),
}

/// The peer has sent bytes that are no frame, or a frame that is not its to send.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the other end does not speak the protocol of this release's switch")]
pub(super) struct Garbled;

impl From<Garbled> for io::Error {
    fn from(error: Garbled) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

impl<'a> Frame<'a> {
    /// Appends the frame to `out`. Its body must be no longer than [`MAX_BODY`].
    pub fn emit(&self, out: &mut Vec<u8>) {
        let (kind, prefix, body): (u8, &[u8], &[u8]) = match self {
            Self::Welcome(welcome) => (WELCOME, MAGIC, welcome.as_bytes()),
            Self::Full => (FULL, MAGIC, &[]),
            Self::Training(is_training) => (TRAINING, &[], is_training.as_bytes()),
            Self::Packet(packet) => (PACKET, &[], packet),
            Self::Violation(text) => (VIOLATION, &[], text.as_bytes()),
        };
        let [high, low] = ((prefix.len() + body.len()) as u16).to_be_bytes();
        out.extend_from_slice(&[kind, high, low]);
        out.extend_from_slice(prefix);
        out.extend_from_slice(body);
    }

    /// Parses the frame at the start of `bytes`, and returns it with its size. `None` if only a
    /// part of it has come.
    fn parse(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Garbled> {
        let Some((&[kind, high, low], rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = usize::from(u16::from_be_bytes([high, low]));
        if !(WELCOME..=VIOLATION).contains(&kind) || len > MAX_BODY {
            return Err(Garbled);
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let frame = match (kind, body) {
            (PACKET, _) => Some(Self::Packet(body)),
            (TRAINING, &[state @ (0 | 1)]) => Some(Self::Training(state == 1)),
            (VIOLATION, _) => str::from_utf8(body).ok().map(Self::Violation),
            (FULL, MAGIC) => Some(Self::Full),
            (WELCOME, _) => (body.strip_prefix(MAGIC))
                .and_then(|welcome| Welcome::read_from_bytes(welcome).ok())
                .map(Self::Welcome),
            _ => None,
        };
        Ok(Some((frame.ok_or(Garbled)?, HEADER_SIZE + len)))
    }
}

/// Cuts the bytes from a socket into frames.
pub(super) struct Inbox {
    bytes: Box<[u8]>,
    /// The part of `bytes` that has been read, but not yet taken as frames.
    unparsed: std::ops::Range<usize>,
}

impl Inbox {
    pub fn new() -> Self {
        Self { bytes: vec![0; READ_SIZE].into(), unparsed: 0..0 }
    }

    /// Reads once from a socket that does not block, and returns whether the peer is still there.
    /// Every whole frame must have been taken since the last call.
    pub fn fill(&mut self, mut socket: &UnixStream) -> bool {
        self.bytes.copy_within(self.unparsed.clone(), 0);
        self.unparsed = 0..self.unparsed.len();
        match socket.read(&mut self.bytes[self.unparsed.end..]) {
            Ok(len) => {
                self.unparsed.end += len;
                len > 0
            }
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, Garbled> {
        let Some((frame, size)) = Frame::parse(&self.bytes[self.unparsed.clone()])? else {
            return Ok(None);
        };
        self.unparsed.start += size;
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn frames_are_read_back_however_the_socket_cuts_them() {
        let welcome = Welcome { model: 2, readings: 5.into(), node_guid: 6.into(), seed: 7.into() };
        let frames = [
            Frame::Welcome(welcome),
            Frame::Full,
            Frame::Training(true),
            Frame::Packet(&[9; MAX_BODY]),
            Frame::Packet(&[]),
            Frame::Violation("DmaFault here"),
        ];
        let mut bytes = Vec::new();
        frames.iter().for_each(|frame| frame.emit(&mut bytes));
        for piece in [1, 2, 7, bytes.len()] {
            let (mut near, far) = UnixStream::pair().unwrap();
            let (mut inbox, mut expected) = (Inbox::new(), frames.iter().copied());
            for part in bytes.chunks(piece) {
                near.write_all(part).unwrap();
                assert!(inbox.fill(&far));
                while let Some(frame) = inbox.next_frame().unwrap() {
                    assert_eq!(Some(frame), expected.next());
                }
            }
            drop(near);
            assert_eq!((expected.next(), inbox.fill(&far)), (None, false));
        }
    }

    #[test]
    fn a_wrong_kind_length_or_body_is_garbled() {
        let other_release = [&[FULL, 0, 14][..], b"mthca switch 2"].concat();
        for bytes in [
            &[0, 0, 9][..],
            &[PACKET, 0xff, 0],
            &[TRAINING, 0, 1, 2],
            &[VIOLATION, 0, 1, 0xff],
            &[WELCOME, 0, 0],
            &other_release,
        ] {
            assert_eq!(Frame::parse(bytes), Err(Garbled), "{bytes:?}");
        }
    }
}
