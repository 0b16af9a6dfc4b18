//! An identifier's own queue pair, SRQ and CQs, and the attributes with which a queue pair follows
//! the handshake. Those are as in Linux's `ib_cm_init_qp_attr`.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use mthca::raw_cm;

use super::id::{Id, Phase, State, field};
use crate::abi::*;
use crate::address::ah_attr_of;
use crate::channel::{ibv_create_comp_channel, ibv_destroy_comp_channel};
use crate::cq::{ibv_create_cq, ibv_destroy_cq};
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrErrno, OrMinusOne, export};
use crate::memory::{Pd, REMOTE_ACCESS};
use crate::objects::{Object, give};
use crate::qp::Qp;
use crate::srq::{ibv_create_srq, ibv_destroy_srq};

/// The result of one of this library's own functions that return null and set `errno`.
fn created<T>(pointer: *mut T) -> Result<*mut T, Errno> {
    if pointer.is_null() { Err(Errno::from_raw_os_error(errno::errno().0)) } else { Ok(pointer) }
}

impl Id {
    pub fn qp(&self) -> Result<Option<Arc<Object<Qp>>>, Errno> {
        let pointer = field!(self.qp).get();
        (!pointer.is_null()).then(|| Object::find(pointer)).transpose()
    }

    /// The number of the identifier's own queue pair, or else of the one that `param` names, and
    /// whether it has an SRQ.
    pub fn qp_number(&self, param: Option<&rdma_conn_param>) -> Result<(u32, bool), Errno> {
        match (self.qp()?, param) {
            (Some(qp), _) => Ok((qp.number(), qp.srq.is_some())),
            (None, Some(param)) => Ok((param.qp_num, param.srq != 0)),
            (None, None) => Err(Errno::INVAL),
        }
    }

    /// The attributes and the mask with which a queue pair enters `qp_state`.
    fn qp_attr(&self, state: &State, qp_state: u32) -> Result<(ibv_qp_attr, u32), Errno> {
        let (_, interface) = state.bound()?;
        let port = &interface.port;
        let connection = match &state.phase {
            Phase::Connection(connection) if connection.has_ended() => return Err(Errno::INVAL),
            Phase::Connection(connection) => Some(connection),
            Phase::Listening(_) if self.space == RDMA_PS_TCP => return Err(Errno::INVAL),
            _ => None,
        };
        let terms = connection.and_then(|connection| connection.terms.as_deref());
        let mut attr = ibv_qp_attr { qp_state, port_num: port.number(), ..ibv_qp_attr::default() };
        let mask = match (qp_state, connection.zip(terms)) {
            (IBV_QPS_INIT, _) => {
                attr.pkey_index = terms.map_or(interface.pkey_index, |terms| terms.pkey_index);
                attr.qkey = RDMA_UDP_QKEY;
                attr.qp_access_flags =
                    match connection.map(|known| known.depths.responder_resources) {
                        None => 0,
                        Some(0) => IBV_ACCESS_REMOTE_WRITE,
                        Some(_) => REMOTE_ACCESS,
                    };
                let own = if self.space == RDMA_PS_UDP { IBV_QP_QKEY } else { IBV_QP_ACCESS_FLAGS };
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | own
            }
            (IBV_QPS_RTR, _) if self.space == RDMA_PS_UDP => 0,
            (IBV_QPS_RTS, _) if self.space == RDMA_PS_UDP => IBV_QP_SQ_PSN,
            (IBV_QPS_RTR, Some((connection, terms))) => {
                attr.ah_attr =
                    ah_attr_of(&raw_cm::path_attrs(port, &terms.path).errno()?, port.number());
                (attr.path_mtu, attr.dest_qp_num) = (terms.path_mtu.into(), terms.peer.qpn);
                (attr.rq_psn, attr.max_dest_rd_atomic) =
                    (terms.rq_psn, connection.depths.responder_resources);
                // The RNR timer stays 0, which is its longest delay, as on Linux.
                IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER
            }
            (IBV_QPS_RTS, Some((connection, terms))) => {
                (attr.sq_psn, attr.timeout) =
                    (terms.sq_psn, state.ack_timeout.unwrap_or(terms.timeout));
                (attr.retry_cnt, attr.rnr_retry) = (terms.retry_count, terms.peer.rnr_retry_count);
                attr.max_rd_atomic = connection.depths.initiator_depth;
                IBV_QP_SQ_PSN
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_MAX_QP_RD_ATOMIC
            }
            _ => return Err(Errno::INVAL),
        };
        Ok((attr, mask | IBV_QP_STATE))
    }

    fn move_qp(&self, qp: &Object<Qp>, state: &State, through: &[u32]) -> OrErrno {
        through.iter().try_for_each(|&qp_state| {
            let (attr, mask) = self.qp_attr(state, qp_state)?;
            qp.modify(&attr, mask)
        })
    }

    /// Moves the identifier's own queue pair, if it has one. It enters Init again, because only the
    /// handshake has settled what the peer may do.
    pub fn move_qp_to_rts(&self, state: &State) -> OrErrno {
        self.qp()?.map_or(Ok(()), |qp| {
            self.move_qp(&qp, state, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])
        })
    }

    /// Flushes the identifier's own queue pair, unless the program has reset or destroyed it.
    pub fn move_qp_to_error(&self) {
        let attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..ibv_qp_attr::default() };
        let _ = self.qp().map(|qp| qp.map(|qp| qp.modify(&attr, IBV_QP_STATE)));
    }

    /// The domain for a new queue: `pd`, or else the identifier's.
    fn domain(&self, pd: *mut ibv_pd) -> Result<*mut ibv_pd, Errno> {
        let pd = Object::<Pd>::find(if pd.is_null() { field!(self.pd).get() } else { pd })?;
        require(pd.context.as_ptr() == field!(self.verbs).get()).map(|()| pd.as_ptr())
    }

    /// Creates the identifier's own queue pair, and a CQ with a channel for each that `init` lacks.
    pub fn create_qp(&self, pd: *mut ibv_pd, init: &mut ibv_qp_init_attr) -> OrErrno {
        let (pd, srq) = (self.domain(pd)?, field!(self.srq).get());
        require(field!(self.qp).get().is_null())?;
        let mut filled =
            ibv_qp_init_attr { srq: if init.srq.is_null() { srq } else { init.srq }, ..*init };
        let qp =
            self.create_cqs(&mut filled).and_then(|()| Object::<Qp>::create_in(pd, &mut filled));
        let qp = qp.inspect_err(|_| self.destroy_qp())?;
        field!(self.qp).set(qp.as_ptr());
        field!(self.pd).set(pd);
        let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
        let moved = self.move_qp(
            &qp,
            &self.state(),
            if self.space == RDMA_PS_UDP { &states } else { &states[..1] },
        );
        drop(qp);
        moved.inspect_err(|_| self.destroy_qp())?;
        // Writing the whole would overwrite the extended attributes that lie in its padding.
        (init.send_cq, init.recv_cq) = (filled.send_cq, filled.recv_cq);
        (init.srq, init.cap) = (filled.srq, filled.cap);
        Ok(())
    }

    fn create_cqs(&self, init: &mut ibv_qp_init_attr) -> OrErrno {
        let (verbs, id) = (field!(self.verbs).get(), self.as_ptr());
        let wanted =
            [(&mut init.send_cq, init.cap.max_send_wr), (&mut init.recv_cq, init.cap.max_recv_wr)];
        for ((named, depth), (cq, channel)) in wanted.into_iter().zip(self.own_cqs()) {
            if named.is_null() {
                let depth = depth.max(1).try_into().map_err(|_| Errno::INVAL)?;
                // SAFETY: both functions look their pointers up.
                unsafe {
                    channel.set(created(ibv_create_comp_channel(verbs))?);
                    cq.set(created(ibv_create_cq(verbs, depth, id.cast(), channel.get(), 0))?);
                }
                *named = cq.get();
            }
        }
        Ok(())
    }

    /// The CQs that were made for the identifier's send queue and receive queue, with their channels.
    fn own_cqs(&self) -> [(&Cell<*mut ibv_cq>, &Cell<*mut ibv_comp_channel>); 2] {
        [
            (field!(self.send_cq), field!(self.send_cq_channel)),
            (field!(self.recv_cq), field!(self.recv_cq_channel)),
        ]
    }

    /// Destroys the identifier's own queue pair and CQs, as far as it has them. A field is cleared
    /// only afterwards, as another thread may need it to acknowledge the event that is waited for.
    pub fn destroy_qp(&self) {
        let qp = field!(self.qp);
        self.detach_groups(qp.get());
        // There is no way to report a failure, and a null pointer is only one of those.
        let _ = Object::<Qp>::destroy(qp.get());
        qp.take();
        for (cq, channel) in self.own_cqs().into_iter().filter(|(_, it)| !it.get().is_null()) {
            // SAFETY: both functions look their pointers up.
            unsafe {
                ibv_destroy_cq(cq.get());
                ibv_destroy_comp_channel(channel.take());
            }
            cq.take();
        }
    }

    fn create_srq(&self, pd: *mut ibv_pd, init: &mut ibv_srq_init_attr) -> OrMinusOne {
        // SAFETY: the function looks the domain up, and `init` is valid.
        let srq = created(unsafe { ibv_create_srq(self.domain(pd)?, init) })?;
        field!(self.srq).set(srq);
        Ok(0)
    }

    pub fn destroy_srq(&self) {
        let srq = field!(self.srq).get();
        if !srq.is_null() {
            // SAFETY: the function looks its pointer up.
            unsafe { ibv_destroy_srq(srq) };
            field!(self.srq).take();
        }
    }
}

export! {
    /// Creates the identifier's own queue pair, which it then moves from state to state itself.
    "RDMACM_1.0" unsafe fn rdma_create_qp(id: *mut rdma_cm_id, pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> OrMinusOne {
        // SAFETY: the caller gives the attributes.
        Id::find(id)?.create_qp(pd, unsafe { init.as_mut() }.ok_or(Errno::INVAL)?).map(|()| 0)
    }

    /// Like [`rdma_create_qp`]. The cards have none of the extended attributes but the domain.
    "RDMACM_1.0" unsafe fn rdma_create_qp_ex(id: *mut rdma_cm_id, init: *mut ibv_qp_init_attr_ex) -> OrMinusOne {
        require(!init.is_null())?;
        // SAFETY: the caller gives the attributes, which start as the plain ones do. Only the fields
        // that every release has are read.
        let (mask, pd, init) = unsafe { ((*init).comp_mask, (*init).pd, &mut *init.cast()) };
        match mask {
            0 => Id::find(id)?.create_qp(ptr::null_mut(), init),
            IBV_QP_INIT_ATTR_PD => Id::find(id)?.create_qp(pd, init),
            _ => Err(Errno::OPNOTSUPP),
        }
        .map(|()| 0)
    }

    /// Destroys the identifier's own queue pair, and the CQs that were made for it.
    "RDMACM_1.0" unsafe fn rdma_destroy_qp(id: *mut rdma_cm_id) {
        let _ = Id::find(id).map(|id| id.destroy_qp());
    }

    /// Creates the SRQ that the identifier's own queue pair will use.
    "RDMACM_1.0" unsafe fn rdma_create_srq(id: *mut rdma_cm_id, pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> OrMinusOne {
        // SAFETY: the caller gives the attributes.
        Id::find(id)?.create_srq(pd, unsafe { init.as_mut() }.ok_or(Errno::INVAL)?)
    }

    /// Like [`rdma_create_srq`]. The cards have only the basic type.
    "RDMACM_1.0" unsafe fn rdma_create_srq_ex(id: *mut rdma_cm_id, init: *mut ibv_srq_init_attr_ex) -> OrMinusOne {
        require(!init.is_null())?;
        // SAFETY: as in `rdma_create_qp_ex`.
        let (mask, srq_type, pd, init) =
            unsafe { ((*init).comp_mask, (*init).srq_type, (*init).pd, &mut *init.cast()) };
        require(mask & IBV_SRQ_INIT_ATTR_TYPE != 0)?;
        if srq_type != IBV_SRQT_BASIC {
            return Err(Errno::OPNOTSUPP);
        }
        Id::find(id)?.create_srq(if mask & IBV_SRQ_INIT_ATTR_PD != 0 { pd } else { ptr::null_mut() }, init)
    }

    /// Destroys the identifier's SRQ.
    "RDMACM_1.0" unsafe fn rdma_destroy_srq(id: *mut rdma_cm_id) {
        let _ = Id::find(id).map(|id| id.destroy_srq());
    }

    /// Gives the attributes and the mask with which a queue pair of the program's enters the state
    /// that `attr` names.
    "RDMACM_1.2" unsafe fn rdma_init_qp_attr(id: *mut rdma_cm_id, attr: *mut ibv_qp_attr, mask: *mut c_int) -> OrMinusOne {
        require(!attr.is_null())?;
        let id = Id::find(id)?;
        // SAFETY: the caller gives attributes of which the state is set, and a place for the mask.
        unsafe {
            let (filled, bits) = id.qp_attr(&id.state(), (*attr).qp_state)?;
            give(attr, filled)?;
            give(mask, bits.cast_signed()).map(|()| 0)
        }
    }
}
