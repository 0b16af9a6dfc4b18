//! The attributes of the device and of its ports, and their GID and P_Key tables.
//!
//! The values come from the places where Linux's `mthca_query_device` and `mthca_query_port` take
//! them.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs;
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mthca::{FirmwareVersion, raw};
use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::query::DevLimFlags;

use crate::abi::*;
use crate::card::Card;
use crate::context::{Context, DEVICE_FOLDER, c_text};
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrErrno, OrMinusOne, OrNegatedErrno, callback, export};
use crate::objects::{give, give_sized};

/// What every one of these cards can do.
const COMMON_CAPABILITIES: u32 = IBV_DEVICE_CHANGE_PHY_PORT
    | IBV_DEVICE_PORT_ACTIVE_EVENT
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN;
/// What firmware says that a card can do.
const REPORTED_CAPABILITIES: [(DevLimFlags, u32); 5] = [
    (DevLimFlags::BAD_PKEY_COUNTER, IBV_DEVICE_BAD_PKEY_CNTR),
    (DevLimFlags::BAD_QKEY_COUNTER, IBV_DEVICE_BAD_QKEY_CNTR),
    (DevLimFlags::AUTO_PATH_MIG, IBV_DEVICE_AUTO_PATH_MIG),
    (DevLimFlags::UD_AV_PORT_ENFORCE, IBV_DEVICE_UD_AV_PORT_ENFORCE),
    (DevLimFlags::MEMORY_WINDOWS, IBV_DEVICE_MEM_WINDOW),
];

fn device_attr(card: &Card) -> Result<ibv_device_attr, Errno> {
    let (node, limits) = (raw::node_info(&card.port(1)?).errno()?, card.device.limits());
    let (flags, ports) = raw::capabilities(limits);
    let reported = REPORTED_CAPABILITIES.iter().filter(|(flag, _)| flags.contains(*flag));
    let int = |limit: u32| c_int::try_from(limit).unwrap_or(c_int::MAX);
    let has_windows = flags.contains(DevLimFlags::MEMORY_WINDOWS);
    Ok(ibv_device_attr {
        fw_ver: c_text(&firmware_text(card.device.info().firmware_version)),
        node_guid: node.node_guid.get().to_be(),
        sys_image_guid: node.sys_image_guid.get().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: (!(PAGE_SIZE as u32 - 1)).into(),
        vendor_id: node.origin.vendor_id(),
        vendor_part_id: node.device_id.get().into(),
        hw_ver: node.revision.get(),
        max_qp: int(limits.queue_pairs),
        max_qp_wr: int(limits.queue_depth),
        device_cap_flags: reported.fold(COMMON_CAPABILITIES, |all, (_, flag)| all | flag),
        max_sge: int(limits.segments),
        max_sge_rd: int(limits.segments),
        max_cq: int(limits.completion_queues),
        max_cqe: int(limits.completion_depth),
        max_mr: int(limits.memory_keys),
        max_mw: if has_windows { int(limits.memory_keys) } else { 0 },
        max_pd: int(limits.protection_domains),
        max_qp_rd_atom: int(limits.responder_depth),
        max_res_rd_atom: int(limits.responder_depth * limits.queue_pairs),
        max_qp_init_rd_atom: int(limits.read_depth),
        atomic_cap: if flags.contains(DevLimFlags::ATOMICS) {
            IBV_ATOMIC_HCA
        } else {
            IBV_ATOMIC_NONE
        },
        max_mcast_grp: int(limits.multicast_groups),
        max_mcast_qp_attach: int(limits.multicast_members),
        max_total_mcast_qp_attach: int(limits.multicast_groups * limits.multicast_members),
        // An address handle takes nothing on the card.
        max_ah: c_int::MAX,
        max_srq: int(limits.shared_receive_queues),
        max_srq_wr: int(limits.shared_receive_depth),
        max_srq_sge: int(limits.shared_receive_segments),
        max_pkeys: limits.pkeys,
        local_ca_ack_delay: ports.local_ca_ack_delay(),
        phys_port_cnt: limits.ports,
        ..ibv_device_attr::default()
    })
}

fn firmware_text(version: FirmwareVersion) -> String {
    format!("{}.{}.{}", version.major, version.minor, version.subminor)
}

fn port_attr(card: &Card, port: u8) -> Result<ibv_port_attr, Errno> {
    let (info, limits) = (raw::port_info(&card.port(port)?).errno()?, card.device.limits());
    Ok(ibv_port_attr {
        state: info.link.state().0.into(),
        max_mtu: info.operation.mtu_cap().into(),
        active_mtu: info.vls.neighbor_mtu().into(),
        gid_tbl_len: limits.gids.into(),
        port_cap_flags: info.capability_mask.get(),
        max_msg_sz: limits.message_len,
        bad_pkey_cntr: info.pkey_violations.get().into(),
        qkey_viol_cntr: info.subnet.qkey_violations().into(),
        pkey_tbl_len: limits.pkeys,
        lid: info.lid.get(),
        sm_lid: info.sm_lid.get(),
        lmc: info.link.lmc(),
        max_vl_num: info.vls.vl_cap(),
        sm_sl: info.vls.master_sm_sl(),
        subnet_timeout: info.subnet.subnet_timeout(),
        init_type_reply: info.operation.init_type_reply(),
        active_width: info.link_width_active,
        active_speed: info.link.link_speed_active(),
        phys_state: info.link.physical_state().0,
        link_layer: IBV_LINK_LAYER_INFINIBAND,
        ..ibv_port_attr::default()
    })
}

/// A port's GID table. As on Linux, an entry without a GUID still has the subnet's prefix.
fn gid_table(card: &Card, port: u32) -> Result<Vec<ibv_gid_entry>, Errno> {
    let gids = card.port(port.try_into().map_err(|_| Errno::INVAL)?)?.gids().errno()?;
    let prefix = gids.iter().flatten().next().map_or(0, |gid| gid.to_bits() >> 64 << 64);
    let entry = |(gid_index, gid): (u32, Option<Ipv6Addr>)| ibv_gid_entry {
        gid: ibv_gid { raw: gid.unwrap_or(prefix.into()).octets() },
        gid_index,
        port_num: port,
        gid_type: IBV_GID_TYPE_IB,
        ndev_ifindex: 0,
    };
    Ok((0..).zip(gids).map(entry).collect())
}

fn gid_entry(context: *mut ibv_context, port: u32, index: u32) -> Result<ibv_gid_entry, Errno> {
    let table = gid_table(Context::find(context)?.card, port)?;
    table.get(index as usize).copied().ok_or(Errno::INVAL)
}

fn pkey_table(context: *mut ibv_context, port: u8) -> Result<Vec<u16>, Errno> {
    Context::find(context)?.card.port(port)?.pkeys().errno()
}

/// The contents of one of the files that the kernel's driver would have for the card.
fn device_file(name: &[u8]) -> Result<Vec<u8>, Errno> {
    let info = Card::get()?.device.info();
    match name {
        b"board_id" => Ok(info.board_id.clone().into_bytes()),
        b"fw_ver" => Ok(firmware_text(info.firmware_version).into_bytes()),
        _ => Err(Errno::NOENT),
    }
}

callback! {
    /// The header's `ibv_query_device_ex`.
    pub(crate) unsafe fn query_device_ex(
        context: *mut ibv_context,
        input: *const ibv_query_device_ex_input,
        attr: *mut ibv_device_attr_ex,
        size: usize,
    ) -> OrErrno {
        // SAFETY: the caller gives options or null.
        require(unsafe { input.as_ref() }.is_none_or(|input| input.comp_mask == 0))?;
        let orig_attr = device_attr(Context::find(context)?.card)?;
        let all = ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
            ..ibv_device_attr_ex::default()
        };
        // SAFETY: the caller gives a place of that size.
        unsafe { give_sized(attr, size, &all) }
    }

    /// The header's `ibv_query_port`.
    pub(crate) unsafe fn query_port(
        context: *mut ibv_context,
        port: u8,
        attr: *mut ibv_port_attr,
        size: usize,
    ) -> OrErrno {
        let all = port_attr(Context::find(context)?.card, port)?;
        // SAFETY: the caller gives a place of that size.
        unsafe { give_sized(attr, size, &all) }
    }
}

export! {
    /// Gives the card's identity and limits.
    "IBVERBS_1.1" unsafe fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> OrErrno {
        // SAFETY: the caller gives a place for the result.
        unsafe { give(attr, device_attr(Context::find(context)?.card)?) }
    }

    /// Gives a port's attributes, in the structure of the oldest programs.
    "IBVERBS_1.1" unsafe fn ibv_query_port(
        context: *mut ibv_context,
        port: u8,
        attr: *mut _compat_ibv_port_attr,
    ) -> OrErrno {
        let all = port_attr(Context::find(context)?.card, port)?;
        // SAFETY: the caller gives a place for the old structure, which is the start of the new one.
        unsafe { give_sized(attr.cast(), size_of::<_compat_ibv_port_attr>(), &all) }
    }

    /// Gives an entry of a port's GID table.
    "IBVERBS_1.1" unsafe fn ibv_query_gid(
        context: *mut ibv_context,
        port: u8,
        index: c_int,
        gid: *mut ibv_gid,
    ) -> OrMinusOne {
        let entry = gid_entry(context, port.into(), index.cast_unsigned())?;
        // SAFETY: the caller gives a place for the result.
        unsafe { give(gid, entry.gid) }.map(|()| 0)
    }

    /// Gives a GID's type as sysfs tells it, in which 0 stands for InfiniBand.
    "IBVERBS_PRIVATE_34" unsafe fn ibv_query_gid_type(
        context: *mut ibv_context,
        port: u8,
        index: u32,
        gid_type: *mut u32,
    ) -> OrMinusOne {
        gid_entry(context, port.into(), index)?;
        // SAFETY: the caller gives a place for the result.
        unsafe { give(gid_type, 0) }.map(|()| 0)
    }

    /// Gives an entry of a port's GID table, with its type.
    "IBVERBS_1.11" unsafe fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        entry_size: usize,
    ) -> OrErrno {
        require(flags == 0 && entry_size >= size_of::<ibv_gid_entry>())?;
        // SAFETY: the caller gives a place of that size.
        unsafe { give_sized(entry, entry_size, &gid_entry(context, port, index)?) }
    }

    /// Gives the GID tables of all ports, and returns the number of entries.
    "IBVERBS_1.11" unsafe fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut ibv_gid_entry,
        room: usize,
        flags: u32,
        entry_size: usize,
    ) -> OrNegatedErrno {
        let card = Context::find(context)?.card;
        let tables = (1..=card.device.limits().ports).map(|port| gid_table(card, port.into()));
        let all = tables.collect::<Result<Vec<_>, _>>()?.concat();
        require(flags == 0 && entry_size >= size_of::<ibv_gid_entry>() && all.len() <= room)?;
        for (index, entry) in all.iter().enumerate() {
            // SAFETY: the caller gives places for `room` entries of that size.
            unsafe { give_sized(entries.wrapping_byte_add(index * entry_size), entry_size, entry) }?;
        }
        Ok(all.len().cast_signed())
    }

    /// Gives an entry of a port's P_Key table.
    "IBVERBS_1.1" unsafe fn ibv_query_pkey(
        context: *mut ibv_context,
        port: u8,
        index: c_int,
        pkey: *mut be16,
    ) -> OrMinusOne {
        let entry = *pkey_table(context, port)?.get(index as usize).ok_or(Errno::INVAL)?;
        // SAFETY: the caller gives a place for the result.
        unsafe { give(pkey, entry.to_be()) }.map(|()| 0)
    }

    /// Returns the index of a P_Key in a port's table.
    "IBVERBS_1.5" unsafe fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: be16) -> OrMinusOne {
        let index = pkey_table(context, port)?.iter().position(|entry| entry.to_be() == pkey);
        Ok(index.ok_or(Errno::NOENT)? as c_int)
    }

    /// Reads a short file as a C string without its last newline, and returns its length.
    "IBVERBS_1.0" unsafe fn ibv_read_sysfs_file(
        folder: *const c_char,
        name: *const c_char,
        into: *mut c_char,
        size: usize,
    ) -> OrMinusOne {
        require(!folder.is_null() && !name.is_null() && !into.is_null())?;
        // SAFETY: the caller gives two C strings.
        let [folder, name] = [folder, name].map(|text| unsafe { CStr::from_ptr(text) }.to_bytes());
        let mut text = if folder == DEVICE_FOLDER.as_bytes() {
            device_file(name)?
        } else {
            let path = [folder, name].join(&b'/');
            fs::read(Path::new(OsStr::from_bytes(&path)))
                .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?
        };
        text.pop_if(|last| *last == b'\n');
        text.push(0);
        if text.len() > size {
            return Err(Errno::OVERFLOW);
        }
        // SAFETY: the caller gives a place of `size` bytes.
        unsafe { into.copy_from(text.as_ptr().cast(), text.len()) };
        Ok(text.len() as c_int - 1)
    }
}
