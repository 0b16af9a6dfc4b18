//! Paths and address handles.

use std::net::Ipv6Addr;

use mthca::ProtectionDomain;
use mthca::raw::{self, AhAttrs, QueriedPath};
use mthca_abi::card::wqe::AddressVector;
use mthca_abi::wire::header::Grh;
use zerocopy::FromBytes;

use crate::abi::*;
use crate::card::Card;
use crate::context::Context;
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrErrno, OrMinusOne, OrNull, export};
use crate::memory::Pd;
use crate::objects::{Object, argument, give, kind};
use crate::rate::{mbps_of_rate, rate_of_mbps};

pub(crate) struct Ah {
    pub vector: AddressVector,
    /// Keeps the number in the vector from being reused. As with libmthca, a handle does not make
    /// its domain busy.
    _domain: ProtectionDomain,
}
kind!(Ah, ibv_ah);

/// Checks a path. As in Linux's `mthca_path_set`, a value is cut to the width of its field.
pub(crate) fn path_of(card: &Card, attr: &ibv_ah_attr) -> Result<AhAttrs, Errno> {
    let (port, is_global) = (card.port(attr.port_num)?, attr.is_global != 0);
    let grh = if is_global { attr.grh } else { ibv_global_route::default() };
    require(u16::from(grh.sgid_index) < card.device.limits().gids)?;
    let static_rate_mbps = mbps_of_rate(attr.static_rate.into());
    Ok(AhAttrs {
        dlid: attr.dlid,
        sl: attr.sl & 0xf,
        src_path_bits: attr.src_path_bits & 0x7f,
        static_rate_mbps,
        // The port's rate takes firmware commands to learn, and matters only beside a static rate.
        port_rate_mbps: if static_rate_mbps.is_some() { port.info().errno()?.rate_mbps } else { 0 },
        is_global,
        dgid: address_of(grh.dgid),
        sgid_index: grh.sgid_index,
        hop_limit: grh.hop_limit,
        traffic_class: grh.traffic_class,
        flow_label: grh.flow_label & 0xf_ffff,
    })
}

/// A queue pair's path as C sees it. A path that was never set has no port, and is all zeros.
pub(crate) fn attr_of(card: &Card, path: &QueriedPath) -> Result<ibv_ah_attr, Errno> {
    let Ok(port) = card.port(path.port) else { return Ok(ibv_ah_attr::default()) };
    Ok(ah_attr_of(&path.address(port.info().errno()?.rate_mbps), path.port))
}

pub(crate) fn ah_attr_of(address: &AhAttrs, port_num: u8) -> ibv_ah_attr {
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: address.dgid.octets() },
        flow_label: address.flow_label,
        sgid_index: address.sgid_index,
        hop_limit: address.hop_limit,
        traffic_class: address.traffic_class,
    };
    ibv_ah_attr {
        grh: if address.is_global { grh } else { ibv_global_route::default() },
        dlid: address.dlid,
        sl: address.sl,
        src_path_bits: address.src_path_bits,
        static_rate: address.static_rate_mbps.map_or(IBV_RATE_MAX, rate_of_mbps) as u8,
        is_global: address.is_global.into(),
        port_num,
    }
}

pub(crate) fn address_of(gid: ibv_gid) -> Ipv6Addr {
    // SAFETY: both members of the union are 16 bytes of integers.
    unsafe { gid.raw }.into()
}

fn create(pd: &Object<Pd>, attr: &ibv_ah_attr) -> OrNull<ibv_ah> {
    let card = pd.context.card;
    let vector = raw::address_vector(&pd.domain, &card.port(attr.port_num)?, &path_of(card, attr)?);
    let c = ibv_ah { context: pd.context.as_ptr(), pd: pd.as_ptr(), handle: 0 };
    Ok(Object::create(&pd.context, c, Ah { vector, _domain: pd.domain.clone() }).as_ptr())
}

/// The path back to a datagram's sender.
///
/// # Safety
/// `wc` must be null or a completion. If that has a GRH, `grh` must be null or point to it.
unsafe fn reply_path(
    card: &Card,
    port_num: u8,
    wc: *const ibv_wc,
    grh: *const ibv_grh,
) -> Result<ibv_ah_attr, Errno> {
    // SAFETY: the caller's promise.
    let (wc, port) = (unsafe { argument(wc) }?, card.port(port_num)?);
    let (dlid, sl, src_path_bits) = (wc.slid, wc.sl, wc.dlid_path_bits);
    let local = ibv_ah_attr { dlid, sl, src_path_bits, port_num, ..ibv_ah_attr::default() };
    if wc.wc_flags & IBV_WC_GRH == 0 {
        return Ok(local);
    }
    // SAFETY: the caller's promise. The GRH is read as bytes, as a receive's buffer need not be aligned.
    let bytes = unsafe { argument(grh.cast::<[u8; size_of::<Grh>()]>()) }?;
    let header = Grh::read_from_bytes(bytes).map_err(|_| Errno::INVAL)?;
    // A multicast GID is not in the port's table, so a multicast is answered from the first GID.
    let own = Ipv6Addr::from(header.dgid);
    let index = port.gids().errno()?.iter().position(|&gid| gid == Some(own));
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: header.sgid },
        flow_label: header.class.flow_label(),
        sgid_index: index.or(own.is_multicast().then_some(0)).ok_or(Errno::NOENT)? as u8,
        hop_limit: header.hop_limit,
        traffic_class: header.class.tclass(),
    };
    Ok(ibv_ah_attr { grh, is_global: 1, ..local })
}

export! {
    /// Creates an address handle.
    "IBVERBS_1.1" unsafe fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> OrNull<ibv_ah> {
        // SAFETY: the caller gives a path.
        create(&*Object::find(pd)?, unsafe { argument(attr) }?)
    }

    /// Destroys an address handle. Sends that are still posted have their own copy of it.
    "IBVERBS_1.1" unsafe fn ibv_destroy_ah(ah: *mut ibv_ah) -> OrErrno {
        Object::<Ah>::take(ah, |_| Ok(())).map(drop)
    }

    /// Gives the path back to a datagram's sender.
    "IBVERBS_1.1" unsafe fn ibv_init_ah_from_wc(
        context: *mut ibv_context,
        port: u8,
        wc: *mut ibv_wc,
        grh: *mut ibv_grh,
        attr: *mut ibv_ah_attr,
    ) -> OrMinusOne {
        // SAFETY: the caller gives a completion with its GRH, and a place for the result.
        unsafe { give(attr, reply_path(Context::find(context)?.card, port, wc, grh)?) }.map(|()| 0)
    }

    /// Creates an address handle for the path back to a datagram's sender.
    "IBVERBS_1.1" unsafe fn ibv_create_ah_from_wc(
        pd: *mut ibv_pd,
        wc: *mut ibv_wc,
        grh: *mut ibv_grh,
        port: u8,
    ) -> OrNull<ibv_ah> {
        let pd = Object::<Pd>::find(pd)?;
        // SAFETY: the caller gives a completion with its GRH.
        create(&pd, &unsafe { reply_path(pd.context.card, port, wc, grh) }?)
    }
}
