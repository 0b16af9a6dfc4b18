//! A subnet manager for a cable or one switch.
//!
//! Each sweep reads the whole subnet and holds an election. The winner then sets whatever is not yet
//! as it should be, so a sweep that is cut short is simply finished by the next. Only this file
//! touches the card.

mod administrator;
mod exchange;
mod lids;
mod plan;
mod settings;
mod status;
mod subnet;
mod survey;
mod sweeper;
mod tables;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::cq::Source;
use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::status::OK;
use mthca_abi::wire::mad::{Class, Mad, Method, PortCapabilities, Smp};
use zerocopy::transmute;

pub use self::status::{SubnetManagerInfo, SubnetManagerState};
use self::sweeper::Sweeper;
use super::agent;
use crate::error::{Error, Result};
use crate::hca::Hca;
use crate::verbs::{Arrival, SubnetQp};

/// Beyond this the oldest is dropped, and its sender asks again.
const MAX_QUERIES: usize = 8;

pub struct Manager {
    port: u8,
    sweeper: Sweeper,
    /// Strangers' SMInfo queries, each with the number of the sweep that it waits for.
    queries: Vec<(u64, Arrival)>,
    hca: Arc<Hca>,
}

impl Manager {
    pub fn start(hca: &Arc<Hca>, port: u8) -> Result<Self> {
        hca.advertise(port, PortCapabilities::IS_SM)?;
        let sweeper = Sweeper::new(hca.node_info(port)?);
        Ok(Self { port, sweeper, queries: Vec::new(), hca: Arc::clone(hca) })
    }

    /// Returns when to be called again.
    pub fn step(&mut self, qp: &mut SubnetQp, now: Duration) -> Result<Duration> {
        while let Some(request) = self.sweeper.next_request(now) {
            if request.header.hop_count == 0 {
                let response = self.ask_own_port(&request)?;
                self.sweeper.response(&response, now);
            } else {
                qp.send(&request, Source::new().with_lid(PERMISSIVE_LID))?;
            }
        }
        for (_, query) in self.queries.extract_if(.., |query| self.sweeper.has_judged(query.0)) {
            agent::respond(qp, &query, OK, self.sweeper.sm_info())?;
        }
        Ok(self.sweeper.due())
    }

    /// Takes an SMInfo request. We take no orders, so a Set is answered like a Get.
    pub fn query(&mut self, qp: &mut SubnetQp, request: Arrival, now: Duration) -> Result<()> {
        let Some(sweep) = self.sweeper.queried(&transmute!(request.smp.data), now) else {
            return agent::respond(qp, &request, OK, self.sweeper.sm_info());
        };
        if self.queries.len() == MAX_QUERIES {
            self.queries.remove(0);
        }
        self.queries.push((sweep, request));
        Ok(())
    }

    /// Returns whether anybody waited for it.
    pub fn response(&mut self, smp: &Smp, now: Duration) -> bool {
        self.sweeper.response(smp, now)
    }

    /// Whatever a trap says, a sweep finds it out.
    pub fn trap(&mut self, now: Duration) {
        self.sweeper.sweep_soon(now);
    }

    /// Answers a request of the subnet administration class, if we are the master.
    pub fn administer(&mut self, request: &Mad, from_lid: u16) -> Option<Mad> {
        self.sweeper.administer(request, from_lid)
    }

    pub fn status(&self) -> SubnetManagerInfo {
        self.sweeper.status()
    }

    fn ask_own_port(&self, request: &Smp) -> Result<Smp> {
        let header = request.header;
        let local = Smp::request(
            Class::LidRouted,
            header.method,
            header.attribute(),
            header.modifier.get(),
        );
        let mut response = *request;
        response.header.method = Method::GetResponse;
        match self.hca.ask(self.port, Smp { data: request.data, ..local }) {
            Ok(data) => response.data = data,
            Err(Error::Management { status, .. }) => response.header.status = status.into(),
            Err(error) => return Err(error),
        }
        Ok(response)
    }
}
