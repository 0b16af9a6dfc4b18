//! Finding a datagram queue pair by address (SIDR), and being found.

use std::fmt;
use std::time::Duration;

use mthca_abi::card::qp;
use mthca_abi::wire::cm::{Lookup, LookupReply, LookupStatus};
use zerocopy::transmute;

use crate::error::{Error, Result};
use crate::fabric::cm::{Advertised, padded, request_data};
use crate::fabric::member::Member;
use crate::fabric::query::{Query, Silence};
use crate::fabric::{Address, RejectReason, Service, ToAddress};
use crate::platform::Deadline;
use crate::verbs::{Mtu, Path, Port, ReceiveQueue, Ud};

/// The [Q_Key](crate::QueuePairBuilder::qkey) of every datagram queue pair and multicast group that
/// Linux's rdma_cm makes in its UDP port space. It will talk to no other.
pub const RDMA_CM_QKEY: u32 = 0x0123_4567;

/// Peers can [look a queue pair up](Port::look_up) until this, or the queue pair, is dropped.
#[must_use = "dropping it withdraws the service"]
pub struct Advertisement {
    service: Service,
    port: Port,
}

/// Where to send a service's datagrams.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramService {
    /// For an [`AddressHandle`](crate::AddressHandle).
    pub path: Path,
    /// For [`AddressHandle::recipient`](crate::AddressHandle::recipient), with its Q_Key.
    pub queue_pair: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// The longest datagram that the path carries.
    pub mtu: Mtu,
    /// What the service was advertised with, padded with zeros.
    pub private_data: Vec<u8>,
}

impl ReceiveQueue<Ud> {
    /// Has the port tell whoever asks for `service` of this queue pair, and of `private_data`.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// port.set_ip_address([192, 0, 2, 1].into(), TIMEOUT)?;
    /// let qp = pd.ud_queue_pair(&port, &cq).qkey(mthca::RDMA_CM_QKEY).build()?;
    /// let (mut tx, rx) = qp.activate()?;
    /// let _advertisement = rx.advertise(7174, b"")?;
    ///
    /// // On any port of the fabric:
    /// let found = port.look_up("192.0.2.1:7174", TIMEOUT)?;
    /// let handle = pd.address_handle(&port, &found.path)?;
    /// tx.send_to(mthca::Inline(b"hello"), handle.recipient(found.queue_pair, found.qkey), 1)?;
    /// # assert_eq!(found.queue_pair, rx.queue_pair());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::ServiceInUse`], and [`Error::OverLimit`] for more than 136 bytes of private data.
    pub fn advertise(
        &self,
        service: impl Into<Service>,
        private_data: &[u8],
    ) -> Result<Advertisement> {
        let (_, port, queue_pair) = self.listing();
        let (wanted, private_data) = (service.into(), padded(private_data)?);
        let service = Member::of(port).with(|node| {
            let service = node.cm.services.claim(wanted, qp::Service::Ud)?;
            let advertised = Advertised { service, queue_pair, private_data };
            node.cm.services.advertise(service.id(qp::Service::Ud), advertised);
            Ok(service)
        })?;
        Ok(Advertisement { service, port: port.clone() })
    }
}

impl Port {
    /// Asks for the datagram queue pair that is [advertised](ReceiveQueue::advertise) at `address`,
    /// in the default partition.
    ///
    /// # Errors
    /// Those of [`Connecting::wait`](crate::Connecting::wait), by `timeout`, and
    /// [`Error::BadAddress`] and [`Error::NoIpAddress`].
    pub fn look_up(&self, address: impl ToAddress, timeout: Duration) -> Result<DatagramService> {
        let (address, member) = (address.to_address()?, Member::of(self));
        let service_id = address.service().id(qp::Service::Ud);
        let deadline = Deadline::after(member.hca.platform(), timeout);
        let route = self.route(address, service_id, timeout)?;

        let (mut query, asked_at) = member.with(|node| {
            let lookup = Lookup {
                id: member.hca.random().into(),
                pkey: node.local.pkey(route.agent.pkey_index).into(),
                service_id: service_id.into(),
                private_data: request_data(address, &[], node.ip_address(), &node.local)?,
                ..Lookup::default()
            };
            Ok((Query::look_up(lookup, route.agent, &mut node.local), node.local.now))
        })?;
        let lost = |now: Duration| Error::PeerLost { waited: now - asked_at };
        let answer = member.wait_for(
            deadline.remaining().unwrap_or_default(),
            &mut query,
            |query, node| {
                Some(query.poll(&mut node.local)?.map_err(|Silence| lost(node.local.now)))
            },
            |_, node| lost(node.local.now),
        )?;
        let reply: LookupReply = transmute!(answer.data);
        check(&reply, address).map(|()| DatagramService {
            path: route.path,
            queue_pair: reply.queue_pair.number(),
            qkey: reply.qkey.get(),
            mtu: route.mtu,
            private_data: reply.private_data.to_vec(),
        })
    }
}

fn check(reply: &LookupReply, address: Address) -> Result<()> {
    let reason = match reply.status {
        LookupStatus::Found => return Ok(()),
        LookupStatus::NoSuchService => return Err(Error::NobodyListening(address)),
        LookupStatus::Rejected => RejectReason::Application,
        LookupStatus::NoQueuePair => RejectReason::NoResources,
        LookupStatus(code) => RejectReason::Other(code.into()),
    };
    Err(Error::Rejected { reason, private_data: reply.private_data.to_vec() })
}

impl Advertisement {
    /// What it answers to, with the port number that 0 has become.
    pub fn service(&self) -> Service {
        self.service
    }
}

impl Drop for Advertisement {
    fn drop(&mut self) {
        let service_id = self.service.id(qp::Service::Ud);
        Member::of(&self.port).visit(|node| node.cm.services.stop_advertising(service_id));
    }
}

impl fmt::Debug for Advertisement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Advertisement").field(&self.service).finish()
    }
}
