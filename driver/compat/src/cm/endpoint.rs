//! Endpoints: synchronous identifiers that are set up from the result of `rdma_getaddrinfo`.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::binding::{WILDCARD, read_source};
use super::id::{Id, field};
use super::sockaddr::read;
use crate::abi::*;
use crate::errors::require;
use crate::event_queue::{Look, take_event};
use crate::export::{Errno, OrErrno, OrMinusOne, export, version};
use crate::objects::{argument, give};

/// What librdmacm allows an endpoint's address.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

impl Id {
    /// Binds a passive endpoint, or resolves an active one's route and gives it a queue pair.
    ///
    /// # Safety
    /// The addresses of `info` must be valid.
    unsafe fn set_up(
        self: &Arc<Self>,
        info: &rdma_addrinfo,
        pd: *mut ibv_pd,
        mut init: Option<&mut ibv_qp_init_attr>,
    ) -> OrErrno {
        init.iter_mut().for_each(|init| init.qp_type = field!(self.qp_type).get());
        // SAFETY: the caller's promise.
        let source = unsafe { read_source(info.ai_src_addr.cast()) }?;
        if info.ai_flags & RAI_PASSIVE != 0 {
            let mut state = self.state();
            self.bind(&mut state, source.unwrap_or(WILDCARD))?;
            state.qp_template = init.copied();
            if !pd.is_null() {
                field!(self.pd).set(pd);
            }
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.resolve_address(source, unsafe { read(info.ai_dst_addr.cast()) }?, RESOLVE_TIMEOUT)?;
        self.resolve_route()?;
        init.map_or(Ok(()), |init| self.create_qp(pd, init))
    }

    fn destroy_with_queues(self: &Arc<Self>) {
        self.destroy_qp();
        self.destroy_srq();
        self.destroy();
    }

    /// Takes a listening endpoint's next request, if there is one. The new identifier keeps the event.
    fn take_request(&self) -> Result<Result<Arc<Self>, c_int>, Errno> {
        let state = self.state();
        require(state.is_synchronous)?;
        let (channel, template) = (Arc::clone(&state.channel), state.qp_template);
        drop(state);
        self.acknowledge_kept_event();
        let Some(event) = channel.pop() else { return Ok(Err(channel.queue.descriptor())) };
        if event.c.event != RDMA_CM_EVENT_CONNECT_REQUEST {
            let errno = event.result().err().unwrap_or(Errno::INVAL);
            self.keep_event(event);
            return Err(errno);
        }
        let child = Self::find(event.c.id)?;
        child.keep_event(event);
        let created =
            template.map_or(Ok(()), |mut init| child.create_qp(field!(self.pd).get(), &mut init));
        created.inspect_err(|_| child.destroy())?;
        Ok(Ok(child))
    }
}

/// Waits for a listening endpoint's next request.
///
/// # Safety
/// `id` must be null or valid for writing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    id: *mut *mut rdma_cm_id,
) -> c_int {
    take_event(move || {
        require(!id.is_null())?;
        match Id::find(listener)?.take_request()? {
            // SAFETY: the caller's promise.
            Ok(child) => unsafe { give(id, child.as_ptr()) }.map(|()| Look::Taken),
            Err(descriptor) => Ok(Look::Empty(descriptor)),
        }
    })
}
version!("RDMACM_1.0", rdma_get_request);

export! {
    /// Creates an endpoint that is ready to listen or to connect.
    "RDMACM_1.0" unsafe fn rdma_create_ep(
        result: *mut *mut rdma_cm_id,
        info: *mut rdma_addrinfo,
        pd: *mut ibv_pd,
        init: *mut ibv_qp_init_attr,
    ) -> OrMinusOne {
        require(!result.is_null())?;
        // SAFETY: the caller gives a result of `rdma_getaddrinfo`, attributes or null, and a place
        // for the identifier.
        unsafe {
            let info = argument(info)?;
            if !matches!(info.ai_qp_type as u32, 0 | IBV_QPT_RC | IBV_QPT_UD) {
                return Err(Errno::OPNOTSUPP);
            }
            let id = Id::create(None, ptr::null_mut(), info.ai_port_space as u32)?;
            id.set_up(info, pd, init.as_mut()).inspect_err(|_| id.destroy_with_queues())?;
            give(result, id.as_ptr()).map(|()| 0)
        }
    }

    /// Destroys an endpoint, with its queue pair and its SRQ.
    "RDMACM_1.0" unsafe fn rdma_destroy_ep(id: *mut rdma_cm_id) {
        let _ = Id::find(id).map(|id| id.destroy_with_queues());
    }
}
