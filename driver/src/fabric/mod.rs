//! The management protocols that make the card's ports part of an InfiniBand subnet.
//!
//! `qp0` has subnet management: the agent (SMA) and the built-in subnet manager. `qp1` has the
//! general services: the connection manager (CM), the client of the subnet administrator (SA),
//! multicast joins and ARP. The service loop drives both through [`Agents`]. `api` has the public
//! calls, which reach a port's QP1 state through its `GsiHandle`.

mod api;
mod qp0;
mod qp1;

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "raw")]
pub use self::api::raw;
pub use self::api::{
    Advertisement, Connecting, Connection, ConnectionRequest, DatagramService, Listener,
    MulticastGroup, PathRecord, RDMA_CM_QKEY,
};
pub use self::qp0::sm::{SubnetManagerInfo, SubnetManagerState};
pub use self::qp0::sma::NodeDescription;
use self::qp0::sma::Sma;
pub(crate) use self::qp1::cm::{DreqData, PeerClose};
use self::qp1::gsi::Gsi;
pub use self::qp1::gsi_handle::GsiHandle;
pub use self::qp1::management_info::ManagementInfo;
pub use self::qp1::status::{
    ConnectionState, ConnectionStatus, GroupStatus, GsiStatus, ListenerStatus,
};
use crate::error::{Error, Result};
use crate::hca::{Hca, MttPages};
use crate::verbs::{Capture, Context, Port, ProtectionDomain, Qp0};

const RETRY_AFTER_ERROR: Duration = Duration::from_millis(100);
/// How long a closing card waits for the next answer to a DREQ. In this time each DREQ is sent at
/// least twice more.
const LINGER: Duration = Duration::from_millis(1200);

/// The management agents on QP0 and QP1 of all of a card's ports.
pub struct Agents {
    ports: Vec<ServedPort>,
    /// `None` until the card starts to close.
    linger: Option<Linger>,
    hca: Arc<Hca>,
}

/// A closing card's wait for its peers.
struct Linger {
    unanswered_dreqs: usize,
    deadline: Duration,
}

#[derive(Clone, Copy)]
pub struct SmaSettings {
    pub with_manager: bool,
    pub description: NodeDescription,
}

struct ServedPort {
    gsi: Arc<GsiHandle>,
    /// QP0 and its agent. After QP0 has failed, this is `None` until the service loop has made both
    /// anew.
    qp0: Option<(Qp0, Sma)>,
    port: Port,
    domain: ProtectionDomain,
    settings: SmaSettings,
}

impl Agents {
    /// Takes QP0 and QP1 over from firmware with CONF_SPECIAL_QP, and brings up each port's link.
    pub fn start(hca: &Arc<Hca>, settings: SmaSettings, capture: Option<Capture>) -> Result<Self> {
        let context = Context::new(hca, None, Arc::default());
        if let Some(capture) = capture {
            context.capture.get_or_init(|| capture);
        }
        let domain = ProtectionDomain::new(&context, MttPages::Smallest)?;
        let mut agents = Self { ports: Vec::new(), linger: None, hca: Arc::clone(hca) };
        hca.claim_special_qps()?;
        for number in 1..=hca.limits.ports {
            let port = Port::new(&context, number)?;
            let (qp, sma) = start_qp0(&domain, &port, settings)?;
            let gsi = GsiHandle::new(Gsi::start(&domain, &port, sma.manager.as_ref())?);
            let (qp0, domain) = (Some((qp, sma)), domain.clone());
            agents.ports.push(ServedPort { gsi, qp0, port, domain, settings });
        }
        Ok(agents)
    }

    pub fn gsi_handles(&self) -> Vec<Arc<GsiHandle>> {
        self.ports.iter().map(|served| Arc::clone(&served.gsi)).collect()
    }

    /// Does the work that is due on every port. Returns the time at which to call this again, if no
    /// interrupt comes first.
    pub fn step(&mut self, now: Duration) -> Duration {
        let step = |served: &mut ServedPort| served.step_qp0(now).min(served.step_qp1(now));
        self.ports.iter_mut().map(step).min().unwrap_or(Duration::MAX)
    }

    /// How much longer a closing card must be stepped so that its peers hear that their connections
    /// have ended, or `None` if it can close now. Each answer prolongs the wait, but a DREQ that
    /// has used up its retries is no longer waited for.
    pub fn linger(&mut self, now: Duration) -> Option<Duration> {
        if self.hca.stopped().is_some() {
            return None;
        }
        let of_port = |served: &ServedPort| served.gsi.serve(|gsi| gsi.dreqs_to_wait_for())?;
        let unanswered_dreqs =
            self.ports.iter().filter_map(of_port).reduce(usize::saturating_add)?;
        self.linger.take_if(|earlier| unanswered_dreqs < earlier.unanswered_dreqs);
        let linger = self.linger.get_or_insert(Linger { unanswered_dreqs, deadline: now + LINGER });
        linger.deadline.checked_sub(now).filter(|left| !left.is_zero())
    }

    /// Ends every wait for a connection, a path or a join, after the card has failed. It also ends
    /// the capture, whose file the card's next open may want.
    pub fn handle_device_failure(&self) {
        self.ports.iter().for_each(|served| _ = served.gsi.serve(Gsi::handle_device_failure));
        if let Some(capture) = self.ports.first().and_then(|it| it.port.context.capture.get()) {
            capture.finish();
        }
    }
}

impl ServedPort {
    fn step_qp0(&mut self, now: Duration) -> Duration {
        let qp0 = match &mut self.qp0 {
            Some(running) => Ok(running),
            stopped => start_qp0(&self.domain, &self.port, self.settings)
                .map(|started| stopped.insert(started)),
        };
        qp0.and_then(|(qp, agent)| agent.step(qp, now)).unwrap_or_else(|error| {
            log!(WARN, port = self.port.number(), %error, "subnet management has failed");
            if matches!(error, Error::Work(_) | Error::Poll(_)) {
                self.qp0 = None;
            }
            now + RETRY_AFTER_ERROR
        })
    }

    fn step_qp1(&mut self, now: Duration) -> Duration {
        let mut agent = self.qp0.as_mut().map(|(_, agent)| agent);
        let stepped = self.gsi.serve(|gsi| {
            if let Some(agent) = &mut agent {
                agent.report_drops(gsi.mads.counters_mut());
            }
            (gsi.step(agent.and_then(|agent| agent.manager.as_mut())), gsi.timers.next_step())
        });
        match stepped {
            Some((Ok(()), due)) => due,
            Some((Err(error), due)) => {
                log!(WARN, port = self.port.number(), %error, "general management has failed");
                due.min(now + RETRY_AFTER_ERROR)
            }
            None => Duration::MAX,
        }
    }
}

/// Creates the port's QP0, which brings its link up, and the agent that serves it.
fn start_qp0(domain: &ProtectionDomain, port: &Port, settings: SmaSettings) -> Result<(Qp0, Sma)> {
    let qp = Qp0::start(domain, port)?;
    Ok((qp, Sma::new(&port.context.hca, port.number(), settings)?))
}

impl Drop for Agents {
    fn drop(&mut self) {
        self.ports.iter().for_each(|served| served.gsi.close());
        self.ports.clear();
        self.hca.release_special_qps();
    }
}
