//! The special queue pairs, QP0 and QP1, which carry management datagrams (MADs), and the
//! capture of those.

mod capture;
mod headers;
mod mad_qp;
mod qp0;

pub use self::capture::{Capture, Tap};
pub use self::headers::UdHeaders;
pub use self::mad_qp::{MadAddress, MadQp};
pub use self::qp0::{Qp0, ReceivedSmp};
