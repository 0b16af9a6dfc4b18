//! The card as a member of the subnet: the agent that answers managers, and a manager of our own.

mod agent;
mod directed;
mod manager;

use std::sync::Arc;
use std::time::Duration;

use self::agent::PortAgent;
use crate::error::Result;
use crate::hca::Hca;
use crate::verbs::{Context, Port, ProtectionDomain};

/// The agents of all a card's ports.
pub struct Agents {
    ports: Vec<PortAgent>,
    hca: Arc<Hca>,
}

impl Agents {
    /// Takes QP0 over from firmware and starts every link.
    pub fn start(hca: &Arc<Hca>, with_manager: bool) -> Result<Self> {
        let context = Context::new(hca, None);
        let domain = ProtectionDomain::new(&context)?;
        hca.claim_qp0()?;
        let mut agents = Self { ports: Vec::new(), hca: Arc::clone(hca) };
        for number in 1..=hca.limits.ports {
            let port = Port::new(&context, number)?;
            agents.ports.push(PortAgent::start(hca, &domain, &port, with_manager)?);
        }
        Ok(agents)
    }

    /// Does what is due, and returns when to be called again if no interrupt comes first.
    pub fn step(&mut self, now: Duration) -> Duration {
        self.ports.iter_mut().map(|agent| agent.step(now)).min().unwrap_or(Duration::MAX)
    }
}

impl Drop for Agents {
    fn drop(&mut self) {
        self.ports.clear();
        self.hca.release_qp0();
    }
}
