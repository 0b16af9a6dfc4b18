//! The card as a member of the subnet.
//!
//! On QP0, `agent` answers subnet managers and `manager` is one. On QP1, `node` serves firmware's
//! agents, the client of the subnet administrator (`route`, `groups`) and the connection manager.
//! The service loop drives them all, and `api` reaches in through each port's `member`.

mod address;
mod agent;
mod api;
mod arp;
mod cm;
mod directed;
mod groups;
mod local;
mod manager;
mod member;
mod node;
mod promise;
mod query;
mod route;

use std::sync::Arc;
use std::time::Duration;

pub use self::address::{Address, Service, ToAddress};
pub use self::agent::NodeDescription;
use self::agent::PortAgent;
pub use self::api::{
    Advertisement, Connecting, Connection, ConnectionRequest, DatagramService, Listener,
    MulticastGroup, PathRecord, RDMA_CM_QKEY,
};
pub use self::cm::RejectReason;
pub use self::local::ManagementInfo;
pub use self::manager::{SubnetManagerInfo, SubnetManagerState};
use self::member::Member;
pub use self::member::Members;
use self::node::Node;
pub use self::promise::block_on;
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::verbs::{Context, Port, ProtectionDomain, SubnetQp};

const RETRY_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The agents of all a card's ports.
pub struct Agents {
    ports: Vec<ServedPort>,
    hca: Arc<Hca>,
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub with_manager: bool,
    pub description: NodeDescription,
}

struct ServedPort {
    member: Arc<Member>,
    /// `None` from a failure of QP0 until it has been made anew.
    subnet: Option<(SubnetQp, PortAgent)>,
    port: Port,
    domain: ProtectionDomain,
    settings: Settings,
}

impl Agents {
    /// Takes QP0 and QP1 over from firmware and starts every link.
    pub fn start(hca: &Arc<Hca>, settings: Settings) -> Result<Self> {
        let context = Context::new(hca, None);
        let domain = ProtectionDomain::new(&context)?;
        let mut agents = Self { ports: Vec::new(), hca: Arc::clone(hca) };
        hca.claim_special_qps()?;
        for number in 1..=hca.limits.ports {
            let port = Port::new(&context, number)?;
            let subnet = start_subnet(&domain, &port, settings)?;
            let member = Member::new(Node::start(&domain, &port, subnet.1.manager.as_ref())?);
            let (subnet, domain) = (Some(subnet), domain.clone());
            agents.ports.push(ServedPort { member, subnet, port, domain, settings });
        }
        Ok(agents)
    }

    pub fn members(&self) -> Members {
        Members(self.ports.iter().map(|served| Arc::clone(&served.member)).collect())
    }

    /// Does what is due, and returns when to be called again if no interrupt comes first.
    pub fn step(&mut self, now: Duration) -> Duration {
        let step = |served: &mut ServedPort| served.step_subnet(now).min(served.step_general(now));
        self.ports.iter_mut().map(step).min().unwrap_or(Duration::MAX)
    }

    /// Wakes everyone who waits, as the card has failed.
    pub fn abandon(&self) {
        self.ports.iter().for_each(|served| _ = served.member.serve(Node::abandon));
    }
}

impl ServedPort {
    fn step_subnet(&mut self, now: Duration) -> Duration {
        let subnet = match &mut self.subnet {
            Some(running) => Ok(running),
            stopped => start_subnet(&self.domain, &self.port, self.settings)
                .map(|started| stopped.insert(started)),
        };
        subnet.and_then(|(qp, agent)| agent.step(qp, now)).unwrap_or_else(|error| {
            tracing::warn!(port = self.port.number(), %error, "subnet management has failed");
            if matches!(error, Error::Work(_) | Error::Poll(_)) {
                self.subnet = None;
            }
            now + RETRY_AFTER_ERROR
        })
    }

    fn step_general(&mut self, now: Duration) -> Duration {
        let mut agent = self.subnet.as_mut().map(|(_, agent)| agent);
        let stepped = self.member.serve(|node| {
            if let Some(agent) = &mut agent {
                agent.report_drops(&mut node.local.counts);
            }
            (node.step(agent.and_then(|agent| agent.manager.as_mut())), node.local.due)
        });
        match stepped {
            Some((Ok(()), due)) => due,
            Some((Err(error), due)) => {
                tracing::warn!(port = self.port.number(), %error, "general management has failed");
                due.min(now + RETRY_AFTER_ERROR)
            }
            None => Duration::MAX,
        }
    }
}

/// Starts the port's link and its agent.
fn start_subnet(
    domain: &ProtectionDomain,
    port: &Port,
    settings: Settings,
) -> Result<(SubnetQp, PortAgent)> {
    let qp = SubnetQp::start(domain, port)?;
    Ok((qp, PortAgent::new(&port.context.hca, port.number(), settings)?))
}

impl Drop for Agents {
    fn drop(&mut self) {
        self.ports.iter().for_each(|served| served.member.close());
        self.ports.clear();
        self.hca.release_special_qps();
    }
}
