//! A datagram service whose application answers each SIDR_REQ itself, as those of Linux's rdma_cm do.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use mthca_abi::wire::cm::{SidrRepMsg, SidrReqMsg, attribute};
use mthca_abi::wire::mad::Mad;
use zerocopy::transmute;

use super::{messages, rdma_cm};
use crate::fabric::qp1::mad_agent::MadAgent;
use crate::verbs::MadAddress;
use crate::wake::Waiter;

/// How many requests are remembered, so that their duplicates are recognised. As many may wait for
/// the application. A further request is dropped, and its sender repeats it.
const REMEMBERED: usize = 1024;

/// The sender's LID and its ID for the request.
type RequestKey = (u16, u32);

#[derive(Default)]
pub struct SidrListener {
    backlog: VecDeque<ReceivedSidrReq>,
    /// The latest requests, each with its SIDR_REP once the application has answered.
    answers: BTreeMap<RequestKey, Option<Mad>>,
    /// The keys of `answers`, oldest first.
    order: VecDeque<RequestKey>,
    pub waiter: Arc<Waiter>,
}

pub struct ReceivedSidrReq {
    mad: Mad,
    from: MadAddress,
    pub peer_ip: SocketAddrV4,
    /// The private data, without rdma_cm's header.
    pub private_data: Vec<u8>,
}

fn key_of(mad: &Mad, from: &MadAddress) -> RequestKey {
    let req: SidrReqMsg = transmute!(mad.data);
    (from.route.rlid(), req.request_id.get())
}

impl SidrListener {
    pub fn waiting_of_backlog(&self) -> (usize, usize) {
        (self.backlog.len(), REMEMBERED)
    }

    /// Takes a SIDR_REQ. Returns `false` if it is not for `own_ip`.
    pub fn receive(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        own_ip: Ipv4Addr,
        mads: &mut MadAgent,
    ) -> bool {
        let (req, key): (SidrReqMsg, _) = (transmute!(mad.data), key_of(mad, from));
        let Some((peer_ip, data)) = rdma_cm::strip_cma_header(&req.private_data, own_ip) else {
            return false;
        };
        match self.answers.get(&key) {
            Some(Some(answer)) => mads.send(*answer, *from),
            Some(None) => {}
            None if self.backlog.len() == REMEMBERED => mads.counters_mut().over_backlog += 1,
            None => {
                if self.order.len() == REMEMBERED {
                    self.order.pop_front().map(|oldest| self.answers.remove(&oldest));
                }
                self.order.push_back(key);
                self.answers.insert(key, None);
                let private_data = data.to_vec();
                self.backlog.push_back(ReceivedSidrReq {
                    mad: *mad,
                    from: *from,
                    peer_ip,
                    private_data,
                });
                self.waiter.wake();
            }
        }
        true
    }

    pub fn take(&mut self) -> Option<ReceivedSidrReq> {
        self.backlog.pop_front()
    }
}

impl ReceivedSidrReq {
    /// Sends `rep` with the request's IDs, and has the `listener` keep it for duplicates.
    pub fn answer(
        &self,
        rep: SidrRepMsg,
        listener: Option<&mut SidrListener>,
        mads: &mut MadAgent,
    ) {
        let SidrReqMsg { request_id, service_id, .. } = transmute!(self.mad.data);
        let rep = SidrRepMsg { request_id, service_id, ..rep };
        let mad = messages::in_transaction(&self.mad, attribute::SIDR_REP, transmute!(rep));
        mads.send(mad, self.from);
        if let Some(kept) =
            listener.and_then(|all| all.answers.get_mut(&key_of(&self.mad, &self.from)))
        {
            *kept = Some(mad);
        }
    }
}
