//! The UDP port space: looking a service up, and multicast groups.

use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr, SocketAddrV4};
use std::sync::{Arc, Weak};
use std::time::Duration;

use libc::sockaddr;
use mthca::raw_cm::{self, Membership};
use mthca::{DatagramService, Error, Path, Port, RejectReason};
use mthca_abi::card::Number;
use mthca_abi::wire::cm::SidrStatus;
use mthca_abi::wire::header::PKEY_FULL_MEMBER;

use super::background::spawn;
use super::events::{Event, Notice, status_of};
use super::id::{Id, Phase, field};
use super::sockaddr::read;
use crate::abi::*;
use crate::address::ah_attr_of;
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrErrno, OrMinusOne, export};
use crate::objects::{Object, argument};
use crate::qp::Qp;

/// Longer than the driver's own retries last, so those decide.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A SIDR_REQ's private data, less rdma_cm's header.
const LOOKUP_PRIVATE_DATA: usize = 180;
/// The size of a SIDR_REP's private data.
const ANSWER_PRIVATE_DATA: usize = 136;
/// The signature of an MGID that a subnet administrator has chosen.
const ASSIGNED: u16 = 0xa01b;

/// A group that an identifier has joined or is joining.
pub(super) struct Group {
    address: IpAddr,
    membership: Arc<Membership>,
    is_send_only: bool,
    /// Comes back in the event.
    context: *mut c_void,
    /// Where the identifier's own queue pair has been attached.
    attached: Option<(ibv_gid, u16)>,
}

/// The MGID of a group's address, as Linux's `cma_set_mgid` makes it: that of IPoIB (RFC 4391), with
/// a signature of rdma_cm's own.
pub(super) fn mgid_of(address: IpAddr, pkey: u16) -> Ipv6Addr {
    let (signature, group): (u16, u128) = match address {
        IpAddr::V6(mgid)
            if mgid.segments()[0] & 0xfff0 == 0xff10 && mgid.segments()[1] == ASSIGNED =>
        {
            return mgid;
        }
        // The wildcard asks for a new group. A random MGID does as well as one that is assigned.
        _ if address.is_unspecified() => (ASSIGNED, RandomState::new().hash_one(()).into()),
        IpAddr::V4(address) => (0x4001, (address.to_bits() & 0x0fff_ffff).into()),
        IpAddr::V6(address) => (0x6001, address.to_bits() & ((1 << 80) - 1)),
    };
    let prefix = Ipv6Addr::new(0xff12, signature, pkey | PKEY_FULL_MEMBER, 0, 0, 0, 0, 0);
    (prefix.to_bits() | group).into()
}

fn ud_param(port: &Port, path: &Path, qp_num: u32, qkey: u32) -> mthca::Result<rdma_ud_param> {
    let ah_attr = ah_attr_of(&raw_cm::path_attrs(port, path)?, port.number());
    Ok(rdma_ud_param { ah_attr, qp_num, qkey, ..rdma_ud_param::default() })
}

impl Group {
    fn detach(&mut self, qp: *mut ibv_qp) {
        // The program may have detached or destroyed the queue pair itself.
        if let (Some((gid, lid)), Ok(qp)) = (self.attached.take(), Object::<Qp>::find(qp)) {
            let _ = qp.set_attached(gid, lid, false);
        }
    }
}

impl Id {
    pub fn start_lookup(
        self: &Arc<Self>,
        port: &'static Port,
        from: u16,
        to: SocketAddrV4,
        data: &[u8],
    ) -> OrErrno {
        require(data.len() <= LOOKUP_PRIVATE_DATA)?;
        let (id, data) = (Arc::clone(self), data.to_vec());
        spawn(move || id.notify(Notice::Found(raw_cm::look_up(port, from, to, &data, TIMEOUT))))
    }

    /// The events and statuses are those of Linux's `cma_sidr_rep_handler`.
    pub fn deliver_service(
        &self,
        found: mthca::Result<DatagramService>,
        event: &mut Event,
    ) -> Option<()> {
        let port = &self.state().interface?.1.port;
        let described = found.and_then(|service| {
            Ok((
                ud_param(port, &service.path, service.queue_pair, service.qkey)?,
                service.private_data,
            ))
        });
        let (status, mut data) = match described {
            Ok((param, data)) => {
                match param.qkey {
                    RDMA_UDP_QKEY => event.set(RDMA_CM_EVENT_ESTABLISHED, 0),
                    _ => event.set(RDMA_CM_EVENT_ADDR_ERROR, -libc::EINVAL),
                }
                event.c.param.ud = param;
                event.attach(data);
                return Some(());
            }
            Err(Error::NobodyListening(_)) => (SidrStatus::Unsupported.0, Vec::new()),
            Err(Error::Rejected { reason, private_data, .. }) => match reason {
                RejectReason::NoResources => (SidrStatus::NoQp.0, private_data),
                RejectReason::Other(status) => (status as u8, private_data),
                _ => (SidrStatus::Reject.0, private_data),
            },
            Err(error) => {
                event.set(RDMA_CM_EVENT_UNREACHABLE, status_of(&error));
                return Some(());
            }
        };
        data.resize(ANSWER_PRIVATE_DATA, 0);
        event.set(RDMA_CM_EVENT_UNREACHABLE, status.into());
        event.attach(data);
        Some(())
    }

    fn join(
        self: &Arc<Self>,
        address: IpAddr,
        is_send_only: bool,
        context: *mut c_void,
    ) -> OrMinusOne {
        let mut state = self.state();
        let has_device = !field!(self.verbs).get().is_null()
            && matches!(state.phase, Phase::Idle | Phase::AddressResolved(_));
        require(self.space == RDMA_PS_UDP && has_device)?;
        let (_, interface) = state.bound()?;
        let membership =
            Membership::join(&interface.port, mgid_of(address, interface.pkey), RDMA_UDP_QKEY);
        let membership = Arc::new(membership.errno()?);
        let (id, joining) = (Arc::clone(self), Arc::clone(&membership));
        spawn(move || id.notify(Notice::Joined(Arc::downgrade(&joining), joining.wait(TIMEOUT))))?;
        state.groups.push(Group { address, membership, is_send_only, context, attached: None });
        drop(state);
        self.complete()
    }

    /// Attaches the identifier's own queue pair to the group, unless the program has left it again.
    pub fn deliver_join(
        &self,
        membership: &Weak<Membership>,
        granted: mthca::Result<(Path, u32)>,
        event: &mut Event,
    ) -> Option<()> {
        let mut state = self.state();
        let port = &state.interface?.1.port;
        let is_it = |group: &&mut Group| Arc::as_ptr(&group.membership) == membership.as_ptr();
        let group = state.groups.iter_mut().find(is_it)?;
        let param = granted.and_then(|(path, qkey)| ud_param(port, &path, Number::MASK, qkey));
        let joined = param.map_err(|error| status_of(&error)).and_then(|param| {
            let (gid, lid) = (param.ah_attr.grh.dgid, param.ah_attr.dlid);
            let attach = || {
                require(param.qkey == RDMA_UDP_QKEY)?;
                let Some(qp) = self.qp()?.filter(|_| !group.is_send_only) else { return Ok(None) };
                qp.set_attached(gid, lid, true).map(|()| Some((gid, lid)))
            };
            group.attached = attach().map_err(|errno| -errno.raw_os_error())?;
            Ok(param)
        });
        match joined {
            Ok(_) => event.set(RDMA_CM_EVENT_MULTICAST_JOIN, 0),
            Err(status) => event.set(RDMA_CM_EVENT_MULTICAST_ERROR, status),
        }
        event.c.param.ud =
            rdma_ud_param { private_data: group.context, ..joined.unwrap_or_default() };
        Some(())
    }

    /// Detaches a queue pair that is about to be destroyed, which it could not be otherwise.
    pub fn detach_groups(&self, qp: *mut ibv_qp) {
        self.state().groups.iter_mut().for_each(|group| group.detach(qp));
    }
}

export! {
    /// Starts to join a multicast group.
    "RDMACM_1.0" unsafe fn rdma_join_multicast(id: *mut rdma_cm_id, address: *mut sockaddr, context: *mut c_void) -> OrMinusOne {
        // SAFETY: the caller gives a socket address.
        Id::find(id)?.join(unsafe { read(address) }?.ip(), false, context)
    }

    /// Starts to join a multicast group, perhaps only to send to it.
    "RDMACM_1.1" unsafe fn rdma_join_multicast_ex(
        id: *mut rdma_cm_id,
        attr: *mut rdma_cm_join_mc_attr_ex,
        context: *mut c_void,
    ) -> OrMinusOne {
        // SAFETY: the caller gives the attributes.
        let attr = unsafe { argument(attr) }?;
        if attr.comp_mask & !(RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let has_both = attr.comp_mask == RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        require(has_both && attr.join_flags <= RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER)?;
        let is_send_only = attr.join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
        // SAFETY: the caller gives a socket address.
        Id::find(id)?.join(unsafe { read(attr.addr.cast()) }?.ip(), is_send_only, context)
    }

    /// Leaves a multicast group, and detaches the identifier's own queue pair from it.
    "RDMACM_1.0" unsafe fn rdma_leave_multicast(id: *mut rdma_cm_id, address: *mut sockaddr) -> OrMinusOne {
        // SAFETY: the caller gives a socket address.
        let (id, address) = (Id::find(id)?, unsafe { read(address) }?.ip());
        let groups = &mut id.state().groups;
        let index = groups.iter().position(|group| group.address == address);
        groups.remove(index.ok_or(Errno::ADDRNOTAVAIL)?).detach(field!(id.qp).get());
        Ok(0)
    }
}
