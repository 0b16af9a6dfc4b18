//! The options of a connection, and their conversion to the codes that a QP context and the
//! connection manager's messages use.
//!
//! The codes are those of `struct ibv_qp_attr`. The PRM's `address_path` explains the ACK timeout
//! and the RNR retry count, and `enum ib_rnr_timeout` in Linux's `ib_verbs.h` lists the RNR delays.

use std::time::Duration;

use mthca_abi::card::qp::ServiceType;

use crate::error::{Result, within};
use crate::hca::Limits;
use crate::verbs::{GlobalRoute, Mtu, Path, StaticRate};

const RNR_RETRY_INFINITE: u8 = 7;
/// The code for 67 ms. It applies to a connection to an `Endpoint`, as the packet lifetime of that
/// connection's path is not known.
const DEFAULT_ACK_TIMEOUT: u8 = 14;

/// How a connection behaves. The defaults suit two ports of one subnet.
///
/// [`Uc`](crate::Uc) has no retries, reads or atomics, and ignores their options.
///
/// A connection that is made [by address](crate::QueuePair::connect_to) takes its service level,
/// rate and route from the subnet administrator instead, and its two ends negotiate:
///
/// | Option | Outcome |
/// |---|---|
/// | MTU | The lowest of the path's MTU and what the two ends ask for |
/// | Read and responder depths | For each direction, the lower of what the two ends ask for |
/// | Retries, ACK timeout | Both ends use those of the end that connects |
/// | RNR retries | Each end uses what the other asks for, as the receiver knows how it posts receives |
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias("ibv_qp_attr", "rdma_conn_param"))]
pub struct ConnectOptions {
    pub(super) mtu: Option<Mtu>,
    /// Holds the SL, static rate and path bits. The LID and GID come from the peer's endpoint.
    pub(super) path: Path,
    pub(super) global_route: Option<GlobalRoute>,
    ack_timeout: WantedAckTimeout,
    pub(super) retries: u8,
    pub(super) rnr_retries: Option<u8>,
    pub(super) rnr_delay: Duration,
    pub(crate) read_depth: Option<u32>,
    pub(super) responder_depth: Option<u32>,
    pub(crate) remote_reads: bool,
    pub(crate) remote_writes: bool,
    pub(super) remote_atomics: bool,
    pub(crate) private_data: Vec<u8>,
    pub(crate) timeout: Duration,
}

/// What the application has passed to [`ConnectOptions::ack_timeout`], if anything.
#[derive(Clone, Copy, Debug)]
enum WantedAckTimeout {
    Default,
    Infinite,
    AtLeast(Duration),
}

/// A connection's QP attributes: [`ConnectOptions`] that have been checked against the card's
/// limits, in the codes that QP contexts and CM messages share.
#[derive(Clone, Copy, Default)]
pub struct QpAttrs {
    /// `None` leaves the MTU to the path or the port.
    pub mtu: Option<Mtu>,
    pub ack_timeout: AckTimeout,
    pub retry_count: u8,
    /// The value 7 means to retry for ever.
    pub rnr_retry: u8,
    /// The code of the delay that an RNR NAK asks of the peer.
    pub min_rnr_timer: u8,
    /// Our RDMA reads and atomics that may be outstanding.
    pub max_rd_atomic: u8,
    /// The peer's RDMA reads and atomics that are served at once.
    pub max_dest_rd_atomic: u8,
    pub remote_reads: bool,
    pub remote_writes: bool,
    pub remote_atomics: bool,
}

/// The local ACK timeout: how long the card waits for an acknowledgement before it sends again.
#[derive(Clone, Copy, Default)]
pub enum AckTimeout {
    /// The application has set none, so the connection manager may derive one from the path.
    #[default]
    Unset,
    /// The timeout is 4.096 µs shifted left by this code. Code 0 waits for ever.
    Code(u8),
}

impl AckTimeout {
    pub fn code(self) -> u8 {
        match self {
            Self::Unset => DEFAULT_ACK_TIMEOUT,
            Self::Code(code) => code,
        }
    }
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            mtu: None,
            path: Path::to(0),
            global_route: None,
            ack_timeout: WantedAckTimeout::Default,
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
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the largest MTU that the connection may have. The default is the MTU of the path.
    ///
    /// Both ends of a connection to an [`Endpoint`](crate::Endpoint) must ask for the same MTU. In
    /// a connection by address, the end that [accepts](crate::ConnectionRequest::start_accepting)
    /// makes the other end lower its MTU if need be.
    #[doc(alias = "path_mtu")]
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// Sets the service level (SL), as [`Path::service_level`] does.
    #[doc(alias = "sl")]
    pub fn service_level(self, service_level: u8) -> Self {
        Self { path: self.path.service_level(service_level), ..self }
    }

    /// Limits the rate of sending, as [`Path::static_rate`] does.
    pub fn static_rate(self, static_rate: StaticRate) -> Self {
        Self { path: self.path.static_rate(static_rate), ..self }
    }

    /// Chooses which of the port's LIDs to send from, as [`Path::source_path_bits`] does.
    #[doc(alias = "src_path_bits")]
    pub fn source_path_bits(self, source_path_bits: u8) -> Self {
        Self { path: self.path.source_path_bits(source_path_bits), ..self }
    }

    /// Says that the peer is on the same port, and is to be reached as by [`Path::loopback`].
    pub fn loopback(mut self, loopback: bool) -> Self {
        self.path.is_loopback = loopback;
        self
    }

    /// Sends with a global route header (GRH), to the peer's [`gid`](crate::Endpoint::gid).
    #[doc(alias("grh", "is_global"))]
    pub fn global_route(self, route: GlobalRoute) -> Self {
        Self { global_route: Some(route), ..self }
    }

    /// Sets the local ACK timeout: how long to wait for an acknowledgement before sending again. It
    /// is rounded up to 4.096 µs times a power of two. `None` waits for ever.
    ///
    /// By default a connection by address derives the timeout from the path's packet lifetime, as
    /// Linux does: 2.1 s under OpenSM's defaults, and 134 ms under the built-in subnet manager. A
    /// connection to an [`Endpoint`](crate::Endpoint) has 67 ms.
    ///
    /// A connection request cannot say "for ever", so with `None` the accepting end gets 2.4 hours.
    #[doc(alias = "IBV_QP_TIMEOUT")]
    pub fn ack_timeout(self, ack_timeout: Option<Duration>) -> Self {
        let ack_timeout = ack_timeout.map_or(WantedAckTimeout::Infinite, WantedAckTimeout::AtLeast);
        Self { ack_timeout, ..self }
    }

    /// Sets the retry count: how many times to send a packet again before giving up. The default is
    /// 7, which is also the most.
    #[doc(alias("retry_cnt", "retry_count"))]
    pub fn retries(self, retries: u8) -> Self {
        Self { retries, ..self }
    }

    /// Sets how many times to send again while the peer has no receive posted, and answers
    /// "receiver not ready" (RNR). The most is 6. `None`, the default, retries for ever.
    #[doc(alias("rnr_retry", "rnr_retry_count"))]
    pub fn rnr_retries(self, rnr_retries: Option<u8>) -> Self {
        Self { rnr_retries, ..self }
    }

    /// Sets the RNR NAK timer: how long the peer is to wait before it sends again when this end has
    /// no receive posted. The default is 640 µs. The delay is rounded up to one of InfiniBand's
    /// steps, which go from 10 µs to 655.36 ms.
    #[doc(alias = "min_rnr_timer")]
    pub fn rnr_delay(self, rnr_delay: Duration) -> Self {
        Self { rnr_delay, ..self }
    }

    /// Sets the initiator depth: how many of this end's RDMA reads and atomics may be outstanding
    /// at once. It is rounded down to a power of two, and must not exceed the peer's responder
    /// depth. The default is the lower of this card's
    /// [`responder_depth`](crate::Limits::responder_depth) and
    /// [`read_depth`](crate::Limits::read_depth).
    #[doc(alias("max_rd_atomic", "initiator_depth"))]
    pub fn read_depth(self, reads: u32) -> Self {
        Self { read_depth: Some(reads), ..self }
    }

    /// Sets the responder resources: how many of the peer's RDMA reads and atomics this end serves
    /// at once. It is rounded up to a power of two. The default is the card's
    /// [limit](crate::Limits::responder_depth).
    #[doc(alias("max_dest_rd_atomic", "responder_resources"))]
    pub fn responder_depth(self, reads: u32) -> Self {
        Self { responder_depth: Some(reads), ..self }
    }

    /// Whether the peer may read the regions that allow it. By default it may.
    #[doc(alias = "qp_access_flags")]
    pub fn remote_reads(self, remote_reads: bool) -> Self {
        Self { remote_reads, ..self }
    }

    /// Whether the peer may write the regions that allow it. By default it may.
    #[doc(alias = "qp_access_flags")]
    pub fn remote_writes(self, remote_writes: bool) -> Self {
        Self { remote_writes, ..self }
    }

    /// Whether the peer may use atomics on the regions that allow it. By default it may.
    #[doc(alias = "qp_access_flags")]
    pub fn remote_atomics(self, remote_atomics: bool) -> Self {
        Self { remote_atomics, ..self }
    }

    /// Sets the private data for the peer of a connection by address, which gets it padded with
    /// zeros. A request carries up to 56 bytes to an IP address and 92 to a GID, and an acceptance
    /// up to 196.
    pub fn private_data(self, data: &[u8]) -> Self {
        Self { private_data: data.to_vec(), ..self }
    }

    /// Sets how long connecting by address, or accepting, may take. The default is 20 s. The
    /// attempt fails sooner if one of its management requests goes unanswered for 8.6 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.path.is_loopback
    }

    /// Checks the options against `limits`, and encodes them. Those that only RC has are ignored
    /// for UC.
    pub(super) fn qp_attrs(&self, limits: &Limits, service: ServiceType) -> Result<QpAttrs> {
        let attrs =
            QpAttrs { mtu: self.mtu, remote_writes: self.remote_writes, ..QpAttrs::default() };
        if service != ServiceType::Rc {
            return Ok(attrs);
        }
        let responder_depth = self.responder_depth.unwrap_or(limits.responder_depth);
        let read_depth = self.read_depth.unwrap_or(limits.responder_depth.min(limits.read_depth));
        Ok(QpAttrs {
            ack_timeout: match self.ack_timeout {
                WantedAckTimeout::Default => AckTimeout::Unset,
                WantedAckTimeout::Infinite => AckTimeout::Code(0),
                WantedAckTimeout::AtLeast(timeout) => AckTimeout::Code(ack_timeout_code(timeout)?),
            },
            retry_count: within("a retry count", self.retries, 7)?,
            rnr_retry: match self.rnr_retries {
                Some(count) => within("an RNR retry count", count, RNR_RETRY_INFINITE - 1)?,
                None => RNR_RETRY_INFINITE,
            },
            min_rnr_timer: rnr_timer_code(self.rnr_delay)?,
            // Neither limit is above 128, so the casts lose nothing.
            max_rd_atomic: within("a read depth", read_depth, limits.read_depth)? as u8,
            max_dest_rd_atomic: within(
                "a responder depth",
                responder_depth,
                limits.responder_depth,
            )? as u8,
            remote_reads: self.remote_reads,
            remote_atomics: self.remote_atomics,
            ..attrs
        })
    }
}

fn ack_timeout_code(timeout: Duration) -> Result<u8> {
    let nanos = within("an ACK timeout, in nanoseconds,", timeout.as_nanos(), 4096 << 31)?;
    // The least code is 1, because 0 would mean no timeout.
    Ok(nanos.div_ceil(4096).next_power_of_two().ilog2().max(1) as u8)
}

fn rnr_timer_code(delay: Duration) -> Result<u8> {
    // Steps 1 to 32 are 10, 20, 30, 40, 60, 80, 120 µs and so on. A step's code is its number,
    // except that step 32, the longest, has code 0.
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
        let code = |micros| rnr_timer_code(Duration::from_micros(micros)).unwrap();
        let steps = [0, 10, 11, 30, 60, 640, 641, 1280, 491_520, 491_521, 655_360].map(code);
        assert_eq!(steps, [1, 1, 2, 3, 5, 12, 13, 14, 31, 0, 0]);
        assert!(rnr_timer_code(Duration::MAX).is_err());

        let code = |nanos| ack_timeout_code(Duration::from_nanos(nanos)).unwrap();
        assert_eq!([0, 8192, 8193, 67_000_000, 4096 << 31].map(code), [1, 1, 2, 14, 31]);
        assert!(ack_timeout_code(Duration::MAX).is_err());
    }
}
