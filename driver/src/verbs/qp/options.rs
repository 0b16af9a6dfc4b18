//! The attributes of a connection.

use std::time::Duration;

use crate::verbs::{GlobalRoute, Mtu, Path, StaticRate};

/// How a connection behaves. The defaults suit two ports of one subnet.
///
/// [`Uc`](crate::Uc) has no retries, reads or atomics, and ignores their options.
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

    /// Our reads and atomics that may be under way at once, rounded down to a power of two. It must not exceed
    /// the peer's responder depth. The default is our own responder depth.
    pub fn read_depth(self, reads: u32) -> Self {
        Self { read_depth: Some(reads), ..self }
    }

    /// The peer's reads and atomics that we serve at once, rounded up to a power of two. The default is the
    /// [limit](crate::Limits::responder_depth).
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
}
