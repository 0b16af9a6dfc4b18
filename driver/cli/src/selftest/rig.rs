//! What each trial of the self-test starts with: queue pairs that reach each other inside one port.
//!
//! As in illumos's loopback test for these cards, they address the port's own LID whatever the state
//! of its link, with an MTU of 1024.

use std::time::Duration;

use mthca::{
    Buffer, Completion, CompletionQueue, ConnectOptions, Connected, Device, Event, EventStream,
    Mtu, Port, ProtectionDomain, QueuePairBuilder, Rc, ReceiveQueue, SendQueue, WorkError,
};

use crate::{Result, interrupt};

/// Longer than a request's retries take, so a card that has seen one completes it, well or badly.
pub const PATIENCE: Duration = Duration::from_secs(5);

pub struct Rig {
    pub port: Port,
    pub pd: ProtectionDomain,
    /// For the queue pair that makes the requests.
    pub sent: CompletionQueue,
    /// For its peer.
    pub received: CompletionQueue,
    events: EventStream,
}

/// The requester's send queue, and its peer.
pub struct Link<T> {
    pub tx: SendQueue<T>,
    pub peer_tx: SendQueue<T>,
    pub rx: ReceiveQueue<T>,
}

impl Rig {
    pub fn new(device: &Device, port: &Port) -> Result<Self> {
        Ok(Self {
            port: port.clone(),
            pd: device.protection_domain()?,
            sent: device.completion_queue(256)?,
            received: device.completion_queue(256)?,
            events: device.events()?,
        })
    }

    pub fn reliable_link(&self) -> Result<Link<Rc>> {
        self.link(ProtectionDomain::rc_queue_pair, |peer| peer)
    }

    pub fn link<T: Connected>(
        &self,
        builder: fn(&ProtectionDomain, &Port, &CompletionQueue) -> QueuePairBuilder<T>,
        adjust_peer: impl FnOnce(QueuePairBuilder<T>) -> QueuePairBuilder<T>,
    ) -> Result<Link<T>> {
        let own =
            builder(&self.pd, &self.port, &self.sent).send_depth(8).send_segments(2).build()?;
        let peer = builder(&self.pd, &self.port, &self.received).receive_depth(8);
        let peer = adjust_peer(peer).build()?;
        let (own_end, peer_end) = (own.endpoint()?, peer.endpoint()?);
        let options = ConnectOptions::new().loopback(true).mtu(Mtu::Bytes1024);
        let (tx, _) = own.connect_with(peer_end, &options)?;
        let (peer_tx, rx) = peer.connect_with(own_end, &options)?;
        Ok(Link { tx, peer_tx, rx })
    }

    pub fn buffer(&self, contents: &[u8]) -> Result<Buffer> {
        let mut buffer = self.pd.buffer(contents.len())?;
        buffer.copy_from_slice(contents);
        Ok(buffer)
    }

    /// The requester's next completion, which must be a success.
    pub fn finish(&mut self) -> Result<Completion> {
        succeed(&mut self.sent, "request")
    }

    /// Or one that must be this failure.
    pub fn expect_failure(&mut self, what: &str, expected: WorkError) -> Result<()> {
        expect(what, completion(&mut self.sent)?.map(|done| done.result), Some(Err(expected)))
    }

    /// Its peer's next completion, which must be a success.
    pub fn receive(&mut self) -> Result<Completion> {
        succeed(&mut self.received, "peer's request")
    }

    /// Sees a message out, which must arrive as `expected`.
    pub fn deliver(&mut self, expected: &[u8]) -> Result<()> {
        self.finish()?;
        compare(&contents(self.receive()?), expected)
    }

    /// Passes over a few others, as the port may change meanwhile.
    pub fn expect_event(&mut self, expected: Event) -> Result<()> {
        for _ in 0..16 {
            match patiently(|nap| Ok(self.events.wait(nap)))? {
                Some(event) if event == expected => return Ok(()),
                Some(_) => {}
                None => break,
            }
        }
        Err(format!("this event did not come: {expected}").into())
    }
}

/// Counts its naps and reads no clock, so that it goes by the card's own time.
fn patiently<T>(mut wait: impl FnMut(Duration) -> Result<Option<T>>) -> Result<Option<T>> {
    let mut left = PATIENCE;
    let ended = interrupt::wait(Duration::MAX, |nap| {
        left = left.saturating_sub(nap);
        wait(nap).map(|found| (found.is_some() || left.is_zero()).then_some(found))
    });
    Ok(ended?.flatten())
}

/// The next completion, good or bad, if one comes.
pub fn completion(cq: &mut CompletionQueue) -> Result<Option<Completion>> {
    patiently(|nap| Ok(cq.wait(nap)?))
}

fn succeed(cq: &mut CompletionQueue, what: &str) -> Result<Completion> {
    let done = completion(cq)?.ok_or(format!("a {what} did not complete in {PATIENCE:?}"))?;
    done.result.map_err(|error| format!("a {:?} failed: {error}", done.kind))?;
    Ok(done)
}

pub fn contents(done: Completion) -> Vec<u8> {
    done.into_buffer().map_or_else(Vec::new, |buffer| buffer.to_vec())
}

/// Its period is prime, so a misplaced packet or page shows.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (seed..seed + len).map(|index| (index % 251 + 1) as u8).collect()
}

pub fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    expect("the length", found.len(), expected.len())?;
    let wrong = found.iter().zip(expected).position(|(found, expected)| found != expected);
    wrong.map_or(Ok(()), |at| expect(&format!("byte {at}"), found[at], expected[at]))
}

pub fn expect<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(format!("{what} is {found:?}, not {expected:?}").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_or_length_is_named() {
        let complaint = |found: &[u8]| compare(found, &[1, 2, 3]).err().map(|e| e.to_string());
        assert_eq!(complaint(&pattern(3, 0)), None);
        assert_eq!(complaint(&[1, 2, 9]).unwrap(), "byte 2 is 9, not 3");
        assert_eq!(complaint(&[1, 2]).unwrap(), "the length is 2, not 3");
    }
}
