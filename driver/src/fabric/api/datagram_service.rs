//! Service ID resolution (SIDR): advertising a UD queue pair under an address, and looking one up.
//!
//! Linux's rdma_cm sends the same SIDR_REQ from `cma_resolve_ib_udp` (`core/cma.c`).

use std::fmt;
use std::task::Poll;
use std::time::Duration;

use mthca_abi::card::qp;
use mthca_abi::wire::cm::{SidrRepMsg, SidrReqMsg, SidrStatus};
use zerocopy::transmute;

use crate::error::{Address, Error, RejectReason, Result, Service, ToAddress};
use crate::fabric::qp1::cm::{SidrEntry, pad_private_data, req_private_data};
use crate::fabric::qp1::gsi_handle::GsiHandle;
use crate::fabric::qp1::query::{MadQuery, TimedOut};
use crate::fabric::qp1::sa::RouteResolver;
use crate::platform::Deadline;
use crate::verbs::{Mtu, Path, Port, ReceiveQueue, Ud};

/// The [Q_Key](crate::QueuePairBuilder::qkey) of every datagram queue pair and multicast group that
/// Linux's rdma_cm makes in its UDP port space. rdma_cm refuses a peer or a group with any other
/// Q_Key.
#[doc(alias = "RDMA_UDP_QKEY")]
pub const RDMA_CM_QKEY: u32 = 0x0123_4567;

/// A datagram service that the port advertises. Peers can [look it up](Port::look_up) until this
/// value, or its queue pair, is dropped.
#[must_use = "dropping it withdraws the service"]
pub struct Advertisement {
    service: Service,
    port: Port,
}

/// Where to send a service's datagrams, as [`Port::look_up`] has found it.
#[doc(alias = "rdma_ud_param")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramService {
    /// The path to the service's port, for making an [`AddressHandle`](crate::AddressHandle).
    #[doc(alias = "ah_attr")]
    pub path: Path,
    /// The service's queue pair number (QPN), for
    /// [`AddressHandle::recipient`](crate::AddressHandle::recipient).
    #[doc(alias = "qp_num")]
    pub queue_pair: u32,
    /// The Q_Key of the service's queue pair.
    pub qkey: u32,
    /// The longest datagram that the path carries.
    pub mtu: Mtu,
    /// The private data that the service was advertised with, padded with zeros.
    pub private_data: Vec<u8>,
}

impl ReceiveQueue<Ud> {
    /// Advertises this queue pair as `service`. The port then answers each lookup (SIDR_REQ) with
    /// the queue pair's number and Q_Key, and with `private_data`. Port number 0 picks a free one.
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
    #[doc(alias = "rdma_listen", alias = "RDMA_PS_UDP", alias = "SIDR")]
    pub fn advertise(
        &self,
        service: impl Into<Service>,
        private_data: &[u8],
    ) -> Result<Advertisement> {
        let (_, port, listing) = self.ud_qp_ref();
        let (wanted, private_data) = (service.into(), pad_private_data(private_data)?);
        let service = GsiHandle::of(port).try_with(|gsi| {
            let service = gsi.cm.services.find_free(wanted, qp::ServiceType::Ud)?;
            let entry = SidrEntry { service, qp: listing, private_data };
            gsi.cm.services.add_sidr_service(service.id(qp::ServiceType::Ud), entry);
            Ok(service)
        })?;
        Ok(Advertisement { service, port: port.clone() })
    }
}

impl Port {
    /// Finds the datagram queue pair that is [advertised](ReceiveQueue::advertise) at `address`, in
    /// the port's [partition](Self::partition). This is service ID resolution (SIDR), which
    /// `rdma_connect` does in the UDP port space.
    ///
    /// # Errors
    /// [`Error::BadAddress`], [`Error::NoIpAddress`], and those of
    /// [`Connecting::wait`](crate::Connecting::wait). The call fails within `timeout`.
    #[doc(alias = "rdma_connect", alias = "RDMA_PS_UDP", alias = "SIDR")]
    pub fn look_up(&self, address: impl ToAddress, timeout: Duration) -> Result<DatagramService> {
        self.look_up_with(address.to_address()?, (None, &[]), timeout)
    }

    /// `sender` is the source port, if one is chosen, and the private data.
    pub(super) fn look_up_with(
        &self,
        address: Address,
        sender: (Option<u16>, &[u8]),
        timeout: Duration,
    ) -> Result<DatagramService> {
        let service_id = address.service().id(qp::ServiceType::Ud);
        let deadline = Deadline::after(self.context.hca.platform(), timeout);
        let mut resolver = self.resolver(address, service_id);
        loop {
            let found = self.look_up_once(address, sender, &mut resolver, &deadline);
            match (found.transpose(), resolver.neighbour()) {
                // A port gives the same answer for an IP address that it no longer has as for a
                // service that it lacks. Only a new ARP request tells the two apart.
                (Some(Err(error @ Error::NobodyListening(_))), Some(asked)) if asked.is_cached => {
                    resolver.doubt(asked, error, self.context.hca.platform().now());
                }
                (Some(result), _) => return result,
                (None, _) => resolver = self.resolver(address, service_id),
            }
        }
    }

    /// Asks the port that `resolver` finds. Returns `None` if that port is silent and another has
    /// taken over its IP address.
    fn look_up_once(
        &self,
        address: Address,
        (source_port, data): (Option<u16>, &[u8]),
        resolver: &mut RouteResolver,
        deadline: &Deadline<'_>,
    ) -> Result<Option<DatagramService>> {
        let (service_id, handle) = (address.service().id(qp::ServiceType::Ud), GsiHandle::of(self));
        let route = self.resolve_route(resolver, deadline.remaining().unwrap_or_default())?;

        let (mut query, sent_at) = handle.try_with(|gsi| {
            let req = SidrReqMsg {
                request_id: gsi.port.hca().random().into(),
                pkey: gsi.port.partitions().pkey(route.remote_gsi.pkey_index).into(),
                service_id: service_id.into(),
                private_data: req_private_data(
                    address,
                    data,
                    (gsi.ip_address(), source_port),
                    &gsi.port,
                )?,
                ..SidrReqMsg::default()
            };
            Ok((MadQuery::sidr(req, route.remote_gsi, &mut gsi.mads), gsi.timers.now()))
        })?;
        let peer_lost = |now: Duration| Error::PeerLost { waited: now - sent_at };
        let response = handle.poll_until(deadline.remaining().unwrap_or_default(), |gsi| {
            let polled = query.poll(&gsi.port, &mut gsi.timers, &mut gsi.mads);
            if polled.is_pending()
                && query.has_been_repeated()
                && let (Some(neighbour), Some(arp)) = (resolver.neighbour(), &mut gsi.arp)
                && arp.has_moved(neighbour, &gsi.port, &mut gsi.timers)
            {
                return Poll::Ready(Ok(None));
            }
            polled.map_ok(Some).map_err(|TimedOut| peer_lost(gsi.timers.now()))
        })?;
        let response = response.ok_or_else(|| handle.with(|gsi| peer_lost(gsi.timers.now())))?;
        let Some(response) = response else { return Ok(None) };
        let reply: SidrRepMsg = transmute!(response.data);
        check_sidr_status(&reply, address)?;
        Ok(Some(DatagramService {
            path: route.path,
            queue_pair: reply.qpn.number(),
            qkey: reply.qkey.get(),
            mtu: route.mtu,
            private_data: reply.private_data.to_vec(),
        }))
    }
}

fn check_sidr_status(reply: &SidrRepMsg, address: Address) -> Result<()> {
    let reason = match reply.status {
        SidrStatus::Success => return Ok(()),
        SidrStatus::Unsupported => return Err(Error::NobodyListening(address)),
        SidrStatus::Reject => RejectReason::Application,
        SidrStatus::NoQp => RejectReason::NoResources,
        SidrStatus(code) => RejectReason::Other(code.into()),
    };
    Err(Error::Rejected { reason, private_data: reply.private_data.to_vec() })
}

impl Advertisement {
    /// The service that is advertised. If port number 0 was asked for, this has the number picked.
    pub fn service(&self) -> Service {
        self.service
    }
}

impl Drop for Advertisement {
    fn drop(&mut self) {
        let service_id = self.service.id(qp::ServiceType::Ud);
        GsiHandle::of(&self.port).with(|gsi| gsi.cm.services.remove_sidr_service(service_id));
    }
}

impl fmt::Debug for Advertisement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Advertisement").field(&self.service).finish()
    }
}
