//! The attributes of a connection.

use std::time::Duration;

use crate::error::{Result, within};
use crate::hca::Limits;
use crate::verbs::{GlobalRoute, Mtu, Path, StaticRate};

const RNR_RETRY_FOR_EVER: u8 = 7;

/// How a connection behaves. The defaults suit two ports of one subnet.
///
/// [`Uc`](crate::Uc) has no retries, reads or atomics, and ignores their options.
///
/// A connection that is made [by address](crate::QueuePair::connect_to) takes its service level,
/// rate and route from the subnet administrator instead, and its two ends negotiate:
///
/// | Option | Outcome |
/// |---|---|
/// | MTU | The lower of the connecting end's and the path's |
/// | Read and responder depths | For each direction, the lower of what the two ends ask |
/// | Retries, ACK timeout | The connecting end's, for both |
/// | RNR retries | Each end gets what the other asks, as that one knows how it posts receives |
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectOptions {
    pub(super) mtu: Option<Mtu>,
    /// Its LID and GID come from the peer's endpoint.
    pub(super) path: Path,
    pub(super) global_route: Option<GlobalRoute>,
    pub(super) ack_timeout: Option<Duration>,
    pub(super) retries: u8,
    pub(super) rnr_retries: Option<u8>,
    pub(super) rnr_delay: Duration,
    pub(super) read_depth: Option<u32>,
    pub(super) responder_depth: Option<u32>,
    pub(super) remote_reads: bool,
    pub(super) remote_writes: bool,
    pub(super) remote_atomics: bool,
    pub(crate) private_data: Vec<u8>,
    pub(crate) timeout: Duration,
}

/// Options that have been checked, in the codes of the card and of the connection manager.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub mtu: Option<Mtu>,
    pub ack_timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rnr_timer: u8,
    pub read_depth: u8,
    pub responder_depth: u8,
    pub remote_reads: bool,
    pub remote_writes: bool,
    pub remote_atomics: bool,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            mtu: None,
            path: Path::to(0),
            global_route: None,
            ack_timeout: Some(Duration::from_millis(67)),
            retries: 7,
            rnr_retries: None,
            rnr_delay: Duration::from_micros(640),
            read_depth: None,
            responder_depth: None,
            remote_reads: true,
            remote_writes: true,
            remote_atomics: true,
            private_data: Vec::new(),
            timeout: Duration::from_secs(20),
        }
    }
}

impl ConnectOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The path's MTU, which both ends must agree on. The default is the port's.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// As [`Path::service_level`].
    pub fn service_level(self, service_level: u8) -> Self {
        Self { path: self.path.service_level(service_level), ..self }
    }

    /// As [`Path::static_rate`].
    pub fn static_rate(self, static_rate: StaticRate) -> Self {
        Self { path: self.path.static_rate(static_rate), ..self }
    }

    /// As [`Path::source_path_bits`].
    pub fn source_path_bits(self, source_path_bits: u8) -> Self {
        Self { path: self.path.source_path_bits(source_path_bits), ..self }
    }

    /// The peer is on the same port, and is reached as by [`Path::loopback`].
    pub fn loopback(mut self, loopback: bool) -> Self {
        self.path.is_loopback = loopback;
        self
    }

    /// Sends with a global route header, to the peer's [`gid`](crate::Endpoint::gid).
    pub fn global_route(self, route: GlobalRoute) -> Self {
        Self { global_route: Some(route), ..self }
    }

    /// How long to wait for an acknowledgement before sending again, rounded up to 4.096 µs times
    /// a power of two. `None` waits for ever. The default is 67 ms.
    pub fn ack_timeout(self, ack_timeout: Option<Duration>) -> Self {
        Self { ack_timeout, ..self }
    }

    /// How often to send again before giving up: at most 7, the default.
    pub fn retries(self, retries: u8) -> Self {
        Self { retries, ..self }
    }

    /// How often to send again while the peer has no receive posted: at most 6, or with `None`, the
    /// default, for ever.
    pub fn rnr_retries(self, rnr_retries: Option<u8>) -> Self {
        Self { rnr_retries, ..self }
    }

    /// How long the peer is to wait when we have no receive posted, rounded up to a step between
    /// 10 µs and 655.36 ms. The default is 640 µs.
    pub fn rnr_delay(self, rnr_delay: Duration) -> Self {
        Self { rnr_delay, ..self }
    }

    /// Our reads and atomics that may be under way at once, rounded down to a power of two. It must
    /// not exceed the peer's responder depth. The default is our own
    /// [limit](crate::Limits::responder_depth) as a responder, unless that is more than the card can ask.
    pub fn read_depth(self, reads: u32) -> Self {
        Self { read_depth: Some(reads), ..self }
    }

    /// The peer's reads and atomics that we serve at once, rounded up to a power of two. The default
    /// is the [limit](crate::Limits::responder_depth).
    pub fn responder_depth(self, reads: u32) -> Self {
        Self { responder_depth: Some(reads), ..self }
    }

    /// Whether the peer may read the regions that allow it. By default it may.
    pub fn remote_reads(self, remote_reads: bool) -> Self {
        Self { remote_reads, ..self }
    }

    /// Whether the peer may write the regions that allow it. By default it may.
    pub fn remote_writes(self, remote_writes: bool) -> Self {
        Self { remote_writes, ..self }
    }

    /// Whether the peer may use atomics on the regions that allow it. By default it may.
    pub fn remote_atomics(self, remote_atomics: bool) -> Self {
        Self { remote_atomics, ..self }
    }

    /// Bytes for the peer of a connection by address, which gets them padded with zeros. A request
    /// carries up to 56 to an IP address and 92 to a GID, and an acceptance up to 196.
    pub fn private_data(self, data: &[u8]) -> Self {
        Self { private_data: data.to_vec(), ..self }
    }

    /// The longest that connecting by address, or accepting, may take. The default is 20 s. It ends
    /// sooner if a question goes unanswered for 8.6 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(super) fn terms(&self, limits: &Limits, is_reliable: bool) -> Result<Terms> {
        let terms = Terms { mtu: self.mtu, remote_writes: self.remote_writes, ..Terms::default() };
        if !is_reliable {
            return Ok(terms);
        }
        let responder_depth = self.responder_depth.unwrap_or(limits.responder_depth);
        let read_depth = self.read_depth.unwrap_or(limits.responder_depth.min(limits.read_depth));
        Ok(Terms {
            ack_timeout: self.ack_timeout.map_or(Ok(0), timeout_code)?,
            retries: within("a retry count", self.retries, 7)?,
            rnr_retries: match self.rnr_retries {
                Some(count) => within("an RNR retry count", count, RNR_RETRY_FOR_EVER - 1)?,
                None => RNR_RETRY_FOR_EVER,
            },
            rnr_timer: rnr_code(self.rnr_delay)?,
            // Neither limit is above 128.
            read_depth: within("a read depth", read_depth, limits.read_depth)? as u8,
            responder_depth: within("a responder depth", responder_depth, limits.responder_depth)?
                as u8,
            remote_reads: self.remote_reads,
            remote_atomics: self.remote_atomics,
            ..terms
        })
    }
}

fn timeout_code(timeout: Duration) -> Result<u8> {
    let nanos = within("an ACK timeout, in nanoseconds,", timeout.as_nanos(), 4096 << 31)?;
    // 0 would mean no timeout.
    Ok(nanos.div_ceil(4096).next_power_of_two().ilog2().max(1) as u8)
}

fn rnr_code(delay: Duration) -> Result<u8> {
    // 10, 20, 30, 40, 60, 80, 120 µs and so on. The longest has code 0.
    let micros = |step: u32| match step {
        1 => 10,
        _ if step.is_multiple_of(2) => 10 << (step / 2),
        _ => 15 << (step / 2),
    };
    let wanted =
        within("an RNR delay, in microseconds,", delay.as_nanos().div_ceil(1000), micros(32))?;
    Ok((1..32).find(|&step| micros(step) >= wanted).unwrap_or(0) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_round_up_to_the_specifications_steps() {
        let code = |micros| rnr_code(Duration::from_micros(micros)).unwrap();
        let steps = [0, 10, 11, 30, 60, 640, 641, 1280, 491_520, 491_521, 655_360].map(code);
        assert_eq!(steps, [1, 1, 2, 3, 5, 12, 13, 14, 31, 0, 0]);
        assert!(rnr_code(Duration::MAX).is_err());

        let code = |nanos| timeout_code(Duration::from_nanos(nanos)).unwrap();
        assert_eq!([0, 8192, 8193, 67_000_000, 4096 << 31].map(code), [1, 1, 2, 14, 31]);
        assert!(timeout_code(Duration::MAX).is_err());
    }
}
