//! Binding an identifier to a local address, and resolving a remote address and the route to it.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use libc::sockaddr;
use mthca_abi::wire::sa::PathRec;

use super::datagram::mgid_of;
use super::events::{Event, Notice};
use super::host::{Host, Interface};
use super::id::{Id, Phase, State, field};
use super::ports::Use;
use super::sockaddr::{ipv4, read, store};
use crate::abi::*;
use crate::errors::require;
use crate::export::{Errno, OrErrno, OrMinusOne, export};

pub(super) const WILDCARD: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0);
/// The least time that a resolution gets, as no answer could come within a timeout of 0.
const LEAST_TIMEOUT: Duration = Duration::from_millis(100);
/// The selector of a path record's value that is not a bound.
const SELECTOR_EXACTLY: u8 = 2;

impl Id {
    pub fn bind(&self, state: &mut State, address: SocketAddrV4) -> OrErrno {
        require(matches!(state.phase, Phase::Idle) && state.lease.is_none())?;
        let (host, ip) = (Host::get()?, *address.ip());
        let interface = host.interface((!ip.is_unspecified()).then_some(ip))?;
        let usage = Use { is_wildcard: ip.is_unspecified(), may_share: state.may_share_port };
        let lease = host.ports.lease(self.space, address.port(), usage)?;
        field!(self.route.addr.src_storage).set(store(SocketAddrV4::new(ip, lease.number)));
        field!(self.route.addr.dst_storage).set(store(WILDCARD));
        (state.lease, state.interface) = (Some(lease), Some((host, interface)));
        // As on Linux, an identifier that is bound to the wildcard has no device yet.
        if !ip.is_unspecified() {
            self.show_device(host, interface);
        }
        Ok(())
    }

    pub fn show_device(&self, host: &Host, interface: &Interface) {
        field!(self.verbs).set(host.context.as_ptr());
        field!(self.port_num).set(interface.port.number());
        field!(self.route.addr.addr.sgid).set(interface.gid);
        field!(self.route.addr.addr.pkey).set(interface.pkey.to_be());
        field!(self.pd).update(|pd| if pd.is_null() { host.pd.as_ptr() } else { pd });
    }

    /// Shows the program the path to the peer.
    pub fn show_route(&self, state: &mut State, record: &PathRec, pkey: u16) {
        *state.path_rec = ibv_sa_path_rec {
            dgid: ibv_gid { raw: record.dgid },
            sgid: ibv_gid { raw: record.sgid },
            dlid: record.dlid.get().to_be(),
            slid: record.slid.get().to_be(),
            flow_label: record.hop_flow_raw.flow_label().to_be(),
            hop_limit: record.hop_flow_raw.hop_limit(),
            traffic_class: record.class.tclass(),
            reversible: 1,
            numb_path: 1,
            pkey: pkey.to_be(),
            sl: record.sl(),
            mtu_selector: SELECTOR_EXACTLY,
            mtu: record.mtu.value(),
            rate_selector: SELECTOR_EXACTLY,
            rate: record.rate.value(),
            packet_life_time_selector: SELECTOR_EXACTLY,
            packet_life_time: record.packet_life.value(),
            ..ibv_sa_path_rec::default()
        };
        field!(self.route.path_rec).set(&raw mut *state.path_rec);
        field!(self.route.num_paths).set(1);
        field!(self.route.addr.addr.dgid).set(ibv_gid { raw: record.dgid });
    }

    pub fn resolve_address(
        self: &Arc<Self>,
        source: Option<SocketAddrV4>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> OrMinusOne {
        let mut state = self.state();
        require(matches!(state.phase, Phase::Idle))?;
        let unicast = (!destination.ip().is_multicast()).then(|| ipv4(destination)).transpose()?;
        if state.lease.is_none() {
            self.bind(&mut state, source.unwrap_or(WILDCARD))?;
        }
        let (host, interface) = state.bound()?;
        let mut peer = destination;
        match unicast.map(|address| *address.ip()) {
            Some(ip) => {
                // As in TCP, these two addresses mean this machine.
                let ip = if ip.is_unspecified() { Ipv4Addr::LOCALHOST } else { ip };
                let ip =
                    if ip.is_loopback() && !interface.ip.is_loopback() { interface.ip } else { ip };
                peer.set_ip(ip.into());
                host.background.resolve(self, &interface.port, ip, timeout.max(LEAST_TIMEOUT))?;
            }
            None => state.channel.push(self, Notice::AddressResolved(None)),
        }
        (state.phase, state.peer) = (Phase::ResolvingAddress, Some(peer));
        field!(self.route.addr.dst_storage).set(store(peer));
        drop(state);
        self.complete()
    }

    pub fn deliver_address(&self, record: Option<PathRec>, event: &mut Event) -> Option<()> {
        let mut state = self.state();
        matches!(state.phase, Phase::ResolvingAddress).then_some(())?;
        let ((host, interface), port) = (state.interface?, state.lease.as_ref()?.number);
        let dgid = match record {
            Some(record) => record.dgid,
            None => mgid_of(state.peer?.ip(), interface.pkey).octets(),
        };
        self.show_device(host, interface);
        field!(self.route.addr.src_storage).set(store(SocketAddrV4::new(interface.ip, port)));
        field!(self.route.addr.addr.dgid).set(ibv_gid { raw: dgid });
        state.phase = Phase::AddressResolved(record);
        event.set(RDMA_CM_EVENT_ADDR_RESOLVED, 0);
        Some(())
    }

    /// Lets the program try again after an address could not be resolved.
    pub fn forget_address(&self) {
        let mut state = self.state();
        if matches!(state.phase, Phase::ResolvingAddress) {
            state.phase = Phase::Idle;
        }
    }

    /// The path came with the address, so this has nothing to wait for.
    pub fn resolve_route(self: &Arc<Self>) -> OrMinusOne {
        let mut state = self.state();
        let Phase::AddressResolved(record) = state.phase else { return Err(Errno::INVAL) };
        let notice = match record {
            Some(record) => {
                let pkey = state.bound()?.1.pkey;
                self.show_route(&mut state, &record, pkey);
                state.phase = Phase::RouteResolved;
                Notice::plain(RDMA_CM_EVENT_ROUTE_RESOLVED, 0)
            }
            None => Notice::plain(RDMA_CM_EVENT_ROUTE_ERROR, -libc::EINVAL),
        };
        state.channel.push(self, notice);
        drop(state);
        self.complete()
    }
}

/// # Safety
/// `source` must be null or a socket address.
pub(super) unsafe fn read_source(source: *const sockaddr) -> Result<Option<SocketAddrV4>, Errno> {
    // SAFETY: the caller's promise. Programs pass a zeroed address for none.
    match unsafe { source.cast::<[u8; 2]>().as_ref() } {
        None | Some([0, 0]) => Ok(None),
        // SAFETY: the caller's promise.
        Some(_) => ipv4(unsafe { read(source) }?).map(Some),
    }
}

export! {
    /// Binds to the card's address or the wildcard, and to a port number. Port 0 picks a free one.
    "RDMACM_1.0" unsafe fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut sockaddr) -> OrMinusOne {
        // SAFETY: the caller gives a socket address.
        let (id, address) = (Id::find(id)?, ipv4(unsafe { read(address) }?)?);
        id.bind(&mut id.state(), address).map(|()| 0)
    }

    /// Starts to find the port that has an address.
    "RDMACM_1.0" unsafe fn rdma_resolve_addr(
        id: *mut rdma_cm_id,
        source: *mut sockaddr,
        destination: *mut sockaddr,
        timeout_ms: c_int,
    ) -> OrMinusOne {
        // SAFETY: the caller gives socket addresses.
        let (source, destination) = unsafe { (read_source(source)?, read(destination)?) };
        let timeout = Duration::from_millis(timeout_ms.try_into().unwrap_or(0));
        Id::find(id)?.resolve_address(source, destination, timeout)
    }

    /// Gives the identifier the path to its resolved address.
    "RDMACM_1.0" unsafe fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> OrMinusOne {
        require(timeout_ms != 0)?;
        Id::find(id)?.resolve_route()
    }
}
