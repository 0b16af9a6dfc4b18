//! The card as a member of the subnet: the agent that answers managers, and a manager of our own.

mod agent;
mod directed;
mod manager;

use std::sync::Arc;
use std::time::Duration;

use self::agent::PortAgent;
pub use self::manager::{ManagerState, ManagerStatus};
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::verbs::{Context, Port, ProtectionDomain, SubnetQp};

const RETRY_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The agents of all a card's ports.
pub struct Agents {
    ports: Vec<ServedPort>,
    hca: Arc<Hca>,
}

struct ServedPort {
    /// `None` from a failure of QP0 until it has been made anew.
    running: Option<(SubnetQp, PortAgent)>,
    port: Port,
    domain: ProtectionDomain,
    with_manager: bool,
}

impl Agents {
    /// Takes QP0 over from firmware and starts every link.
    pub fn start(hca: &Arc<Hca>, with_manager: bool) -> Result<Self> {
        let context = Context::new(hca, None);
        let domain = ProtectionDomain::new(&context)?;
        let mut agents = Self { ports: Vec::new(), hca: Arc::clone(hca) };
        hca.claim_special_qps()?;
        for number in 1..=hca.limits.ports {
            let port = Port::new(&context, number)?;
            let mut served =
                ServedPort { running: None, port, domain: domain.clone(), with_manager };
            served.start(hca)?;
            agents.ports.push(served);
        }
        Ok(agents)
    }

    /// Does what is due, and returns when to be called again if no interrupt comes first.
    pub fn step(&mut self, now: Duration) -> Duration {
        let step = |served: &mut ServedPort| {
            let next = served.start(&self.hca).and_then(|(qp, agent)| agent.step(qp, now));
            next.unwrap_or_else(|error| {
                tracing::warn!(port = served.port.number(), %error, "subnet management has failed");
                if matches!(error, Error::Work(_) | Error::Poll(_)) {
                    served.running = None;
                }
                now + RETRY_AFTER_ERROR
            })
        };
        self.ports.iter_mut().map(step).min().unwrap_or(Duration::MAX)
    }
}

impl ServedPort {
    /// Starts the port's link and agent, unless they are running.
    fn start(&mut self, hca: &Arc<Hca>) -> Result<&mut (SubnetQp, PortAgent)> {
        match &mut self.running {
            Some(running) => Ok(running),
            stopped => {
                let qp = SubnetQp::start(&self.domain, &self.port)?;
                Ok(stopped
                    .insert((qp, PortAgent::new(hca, self.port.number(), self.with_manager)?)))
            }
        }
    }
}

impl Drop for Agents {
    fn drop(&mut self) {
        self.ports.clear();
        self.hca.release_special_qps();
    }
}
