//! Service lookups (SIDR) and multicast joins, apart from any queue pair.

use std::net::{Ipv6Addr, SocketAddrV4};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::qp::ServiceType;
use mthca_abi::wire::cm::{NumberAndByte, SidrRepMsg, SidrStatus};

use crate::error::{Address, Error, Result, Service};
use crate::fabric::DatagramService;
use crate::fabric::api::group::JoinGuard;
use crate::fabric::qp1::cm::{ReceivedSidrReq, SidrListener, pad_private_data};
use crate::fabric::qp1::gsi_handle::GsiHandle;
use crate::fabric::qp1::multicast::{CreateParams, path_of};
use crate::verbs::{Path, Port};
use crate::wake::Waiter;

/// Like [`Port::look_up`], with a source port and private data.
pub fn look_up(
    port: &Port,
    source_port: u16,
    to: SocketAddrV4,
    private_data: &[u8],
    timeout: Duration,
) -> Result<DatagramService> {
    port.look_up_with(Address::Ip(to), (Some(source_port), private_data), timeout)
}

/// Receives the lookups of one port number.
pub struct LookupListener {
    service_id: u64,
    waiter: Arc<Waiter>,
    port: Port,
}

/// A peer's lookup. Dropping it unanswered rejects it.
pub struct Lookup {
    req: ReceivedSidrReq,
    is_answered: bool,
    service_id: u64,
    port: Port,
}

impl LookupListener {
    /// Starts to listen at a port number of the UDP port space.
    pub fn new(port: &Port, number: u16) -> Result<Self> {
        let service_id = Service::Port(number).id(ServiceType::Ud);
        let waiter = GsiHandle::of(port).try_with(|gsi| {
            let listeners = &mut gsi.cm.services.sidr_listeners;
            if listeners.contains_key(&service_id) {
                return Err(Error::ServiceInUse(Service::Port(number)));
            }
            Ok(Arc::clone(&listeners.entry(service_id).or_default().waiter))
        })?;
        Ok(Self { service_id, waiter, port: port.clone() })
    }

    /// Takes the oldest lookup, or has `waker` woken on the service thread when there is one.
    pub fn poll(&self, waker: &Waker) -> Poll<Lookup> {
        let Self { service_id, ref port, .. } = *self;
        let take = || {
            GsiHandle::of(port).with(|gsi| {
                gsi.cm.services.sidr_listeners.get_mut(&service_id).and_then(SidrListener::take)
            })
        };
        let polled = self.waiter.poll(waker, &port.context.hca.wake_queue, take);
        polled.map(|req| Lookup { req, is_answered: false, service_id, port: port.clone() })
    }
}

impl Drop for LookupListener {
    fn drop(&mut self) {
        GsiHandle::of(&self.port)
            .with(|gsi| gsi.cm.services.sidr_listeners.remove(&self.service_id));
    }
}

impl Lookup {
    /// The address that the peer claims to have.
    pub fn peer_address(&self) -> SocketAddrV4 {
        self.req.peer_ip
    }

    /// The peer's private data, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.req.private_data
    }

    /// Answers with the service's QPN and Q_Key, or with `None` rejects the lookup.
    pub fn answer(&mut self, found: Option<(u32, u32)>, private_data: &[u8]) -> Result<()> {
        if self.is_answered {
            return Err(Error::Invalid("a second answer to a lookup"));
        }
        let (qpn, qkey) = found.unwrap_or_default();
        let rep = SidrRepMsg {
            status: if found.is_some() { SidrStatus::Success } else { SidrStatus::Reject },
            qpn: NumberAndByte::new().with_number(qpn & Number::MASK),
            qkey: qkey.into(),
            private_data: pad_private_data(private_data)?,
            ..SidrRepMsg::default()
        };
        self.is_answered = true;
        GsiHandle::of(&self.port).with(|gsi| {
            self.req.answer(
                rep,
                gsi.cm.services.sidr_listeners.get_mut(&self.service_id),
                &mut gsi.mads,
            );
        });
        Ok(())
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        let _is_answered_already = self.answer(None, &[]);
    }
}

/// The port's membership of a multicast group. Dropping it leaves the group.
pub struct Membership(JoinGuard);

impl Membership {
    /// Starts to join a group in the port's partition. If the group is new, it gets `qkey`.
    pub fn join(port: &Port, mgid: Ipv6Addr, qkey: u32) -> Result<Self> {
        let create = CreateParams { qkey, pkey_index: super::pkey_index(port)? };
        Ok(Self(JoinGuard::join(port, mgid, create, Weak::new())))
    }

    /// Waits until the join has been granted, and returns the path to the group and its Q_Key.
    pub fn wait(&self, timeout: Duration) -> Result<(Path, u32)> {
        let (record, _) = self.0.wait_for_record(timeout)?;
        Ok((path_of(&record), record.qkey.get()))
    }
}
