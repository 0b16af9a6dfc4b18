//! Queue pairs. `rules` says which attributes each transition takes, and `attributes` converts them.

mod attributes;
mod rules;

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use mthca::Capacity;
use mthca::raw::{self, QpSpec};
use mthca_abi::card::qp::{QpState, ServiceType};
use mthca_abi::wire::header::{FIRST_MULTICAST_LID, PERMISSIVE_LID};

use crate::abi::*;
use crate::address::address_of;
use crate::async_events::{Element, Subscription};
use crate::card::lock;
use crate::cq::Cq;
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrErrno, OrNull, export};
use crate::memory::Pd;
use crate::objects::{Dependency, Object, QueueLock, argument, give, kind};
use crate::srq::Srq;

/// The locks are taken in the order of these fields, and a CQ's lock after them all.
pub(crate) struct Qp {
    control: Mutex<raw::QueuePair>,
    /// `None` in the states in which nothing may be posted.
    pub send: QueueLock<Option<raw::SendQueue>>,
    pub receive: QueueLock<Option<raw::ReceiveQueue>>,
    pub qp_type: u32,
    /// The flags that every send gets: `IBV_SEND_SIGNALED` with `sq_sig_all`.
    pub forced_flags: u32,
    pub events: Subscription,
    pub srq: Option<Dependency<Srq>>,
    send_cq: Dependency<Cq>,
    receive_cq: Dependency<Cq>,
    _pd: Dependency<Pd>,
}
kind!(Qp, ibv_qp);

fn cap_of(capacity: Capacity) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacity.send_depth,
        max_recv_wr: capacity.receive_depth,
        max_send_sge: capacity.send_segments,
        max_recv_sge: capacity.receive_segments,
        max_inline_data: capacity.inline_len,
    }
}

impl Object<Qp> {
    /// Creates a queue pair, and writes the sizes that it was granted into `init`.
    pub fn create_in(pd: *mut ibv_pd, init: &mut ibv_qp_init_attr) -> Result<Arc<Self>, Errno> {
        let service = match init.qp_type {
            IBV_QPT_RC => ServiceType::Rc,
            IBV_QPT_UC => ServiceType::Uc,
            IBV_QPT_UD => ServiceType::Ud,
            IBV_QPT_RAW_PACKET | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV | IBV_QPT_DRIVER => {
                return Err(Errno::OPNOTSUPP);
            }
            _ => return Err(Errno::INVAL),
        };
        let pd = Object::<Pd>::find(pd)?;
        let (context, cap) = (Arc::clone(&pd.context), init.cap);
        let send_cq = Object::<Cq>::find_for(&context, init.send_cq)?;
        let receive_cq = Object::<Cq>::find_for(&context, init.recv_cq)?;
        let srq = (!init.srq.is_null()).then(|| Object::<Srq>::find_for(&context, init.srq));
        let srq = srq.transpose()?;

        let spec = QpSpec::new(&pd.domain, &context.card.port(1)?, &send_cq.queue.lock());
        let spec = spec.send_sizes(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data);
        let spec = spec.receive_cq(&receive_cq.queue.lock());
        let spec = match &srq {
            Some(srq) => spec.shared_receive_queue(&srq.queue.lock()),
            None => spec.receive_sizes(cap.max_recv_wr, cap.max_recv_sge),
        };
        let control = spec.create(service).errno()?;
        init.cap = cap_of(control.capacity());

        let c = ibv_qp {
            context: context.as_ptr(),
            qp_context: init.qp_context,
            pd: pd.as_ptr(),
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            srq: init.srq,
            qp_num: control.number(),
            state: IBV_QPS_RESET,
            qp_type: init.qp_type,
            ..ibv_qp::default()
        };
        let state = Qp {
            events: Subscription::of(&context, Element::Qp(control.number())),
            control: Mutex::new(control),
            send: QueueLock::new(None),
            receive: QueueLock::new(None),
            qp_type: init.qp_type,
            forced_flags: if init.sq_sig_all != 0 { IBV_SEND_SIGNALED } else { 0 },
            srq: srq.map(Dependency::from),
            send_cq: send_cq.into(),
            receive_cq: receive_cq.into(),
            _pd: pd.into(),
        };
        let qp = Object::create(&context, c, state);
        qp.events.start(qp.as_ptr());
        Ok(qp)
    }

    pub fn number(&self) -> u32 {
        lock(&self.control).number()
    }

    /// Sets the attributes that `mask` names, all or none.
    pub fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> OrErrno {
        let mut control = lock(&self.control);
        let wanted = (mask & IBV_QP_STATE != 0).then(|| attributes::state_of(attr.qp_state));
        let wanted = wanted.transpose()?;
        if (wanted, mask) == (Some(QpState::Reset), IBV_QP_STATE) {
            self.reset(&mut control)?;
        } else {
            // The card changes the state by itself when a request fails, so it is asked each time.
            let queried = control.query().errno()?;
            let from = queried.as_ref().map_or(QpState::Reset, |queried| queried.state);
            let to = wanted.unwrap_or(if from == QpState::Draining { QpState::Sqd } else { from });
            rules::check(self.qp_type, from, to, mask)?;
            require(
                mask & IBV_QP_CUR_STATE == 0 || attr.cur_qp_state == attributes::code_of(from),
            )?;
            let port = queried.map(|queried| queried.primary_path.port);
            let changes = attributes::changes(self.context.card, attr, mask, (to, port))?;
            // Only RC may follow a new path to the other port.
            require(to != QpState::Sqd || self.qp_type == IBV_QPT_RC || changes.port.is_none())?;
            let wants_event =
                mask & IBV_QP_EN_SQD_ASYNC_NOTIFY != 0 && attr.en_sqd_async_notify != 0;
            if to != QpState::Reset {
                let (send, receive) = (&mut *self.send.lock(), &mut *self.receive.lock());
                control.modify((from, to), changes, wants_event, (send, receive)).errno()?;
            }
        }
        wanted.inspect(|_| self.show_state(attr.qp_state));
        Ok(())
    }

    fn reset(&self, control: &mut raw::QueuePair) -> OrErrno {
        let result = control.reset((&mut self.send.lock(), &mut self.receive.lock()));
        self.send_cq.queue.lock().discard(control.number());
        self.receive_cq.queue.lock().discard(control.number());
        result.errno()
    }

    fn show_state(&self, state: u32) {
        // SAFETY: the queue pair is alive, and libibverbs sets its state in the same calls.
        unsafe { (*self.as_ptr()).state = state };
    }

    /// Destroys a queue pair, unless it is attached to a multicast group. It waits until the events
    /// that the program has taken are acknowledged.
    pub fn destroy(pointer: *mut ibv_qp) -> OrErrno {
        let release =
            |qp: &Qp| if lock(&qp.control).is_attached() { Err(Errno::BUSY) } else { Ok(()) };
        let qp = Self::take(pointer, release)?;
        qp.events.stop();
        // This fails only with the card, and a program must be able to clean up after that.
        let _ = qp.reset(&mut lock(&qp.control));
        qp.events.source.wait_for_acknowledgements();
        Ok(())
    }

    /// Attaches to a multicast group or detaches from it, with the checks of Linux's `ib_attach_mcast`.
    pub fn set_attached(&self, gid: ibv_gid, lid: u16, is_attached: bool) -> OrErrno {
        require(
            self.qp_type == IBV_QPT_UD && (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&lid),
        )?;
        let (control, mgid) = (lock(&self.control), address_of(gid));
        if is_attached { control.attach(mgid) } else { control.detach(mgid) }.errno()
    }
}

export! {
    /// Creates a queue pair in the reset state, and writes the sizes that it was granted back.
    "IBVERBS_1.1" unsafe fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> OrNull<ibv_qp> {
        // SAFETY: the caller gives the attributes.
        Ok(Object::create_in(pd, unsafe { init.as_mut() }.ok_or(Errno::INVAL)?)?.as_ptr())
    }

    /// Changes a queue pair's state, its attributes or both.
    "IBVERBS_1.1" unsafe fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> OrErrno {
        // SAFETY: the caller gives the attributes.
        Object::<Qp>::find(qp)?.modify(unsafe { argument(attr) }?, mask.cast_unsigned())
    }

    /// Gives all of a queue pair's attributes, whatever the mask asks for.
    "IBVERBS_1.1" unsafe fn ibv_query_qp(
        pointer: *mut ibv_qp,
        attr: *mut ibv_qp_attr,
        mask: c_int,
        init: *mut ibv_qp_init_attr,
    ) -> OrErrno {
        let qp = Object::<Qp>::find(pointer)?;
        let control = lock(&qp.control);
        let (queried, cap) = (control.query().errno()?, cap_of(control.capacity()));
        let all = queried.map(|queried| attributes::attr(qp.context.card, &queried)).transpose()?;
        let all = ibv_qp_attr { cap, ..all.unwrap_or_default() };
        if mask.cast_unsigned() & IBV_QP_STATE != 0 {
            qp.show_state(all.qp_state);
        }
        // SAFETY: the queue pair is alive, and the caller gives places for the results.
        unsafe {
            let ibv_qp { qp_context, send_cq, recv_cq, srq, .. } = *pointer;
            let (qp_type, sq_sig_all) = (qp.qp_type, (qp.forced_flags != 0).into());
            give(attr, all)?;
            give(init, ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all })
        }
    }

    /// Destroys a queue pair, and removes its completions from its CQs.
    "IBVERBS_1.1" unsafe fn ibv_destroy_qp(qp: *mut ibv_qp) -> OrErrno {
        Object::<Qp>::destroy(qp)
    }

    /// Attaches a UD queue pair to a multicast group. That does not join the group.
    "IBVERBS_1.1" unsafe fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> OrErrno {
        // SAFETY: the caller gives a GID.
        Object::<Qp>::find(qp)?.set_attached(*unsafe { argument(gid) }?, lid, true)
    }

    /// Detaches a queue pair from a multicast group.
    "IBVERBS_1.1" unsafe fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> OrErrno {
        // SAFETY: the caller gives a GID.
        Object::<Qp>::find(qp)?.set_attached(*unsafe { argument(gid) }?, lid, false)
    }

    /// Returns 0: no source promises that these cards write a message's bytes in order.
    "IBVERBS_1.14" unsafe fn ibv_query_qp_data_in_order(_: *mut ibv_qp, _: u32, _: u32) -> c_int {
        0
    }
}
