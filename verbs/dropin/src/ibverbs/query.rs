//! What a device says about itself, its port and its addresses.

use std::ffi::c_int;
use std::fmt::Display;
use std::mem::offset_of;

use xroce::{Device, GidEntry, Limits, RoceVersion};

use super::context::Context;
use super::device::ibv_get_device_guid;
use super::{clock, device_memory, on_demand};
use crate::abi::sys::*;
use crate::abi::{Code, Errno, MinusOne, OrMinusErrno, OrMinusOne, Pointee, Result, copy_prefix, copy_text};

/// The only partition: the default one, with full membership.
pub(crate) const PARTITION_KEY: u16 = 0xffff;
pub(crate) const PORT_CAPABILITIES: u32 = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
/// The identifier that no vendor has. With part 0, programs apply no adapter's special cases.
pub(super) const NO_VENDOR: u32 = 0xff_ffff;

const CAPABILITIES: ibv_device_cap_flags = IBV_DEVICE_UD_AV_PORT_ENFORCE
    | IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_PORT_ACTIVE_EVENT
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_SRQ_RESIZE
    | IBV_DEVICE_XRC
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS;

/// Link speeds in Mb/s, each with the codes of an InfiniBand width and lane speed that make it up.
const LINK_RATES: [(u32, u8, u8); 9] = [
    (2_500, 1, 1),
    (5_000, 1, 2),
    (10_000, 1, 4),
    (25_000, 1, 32),
    (40_000, 2, 4),
    (50_000, 1, 64),
    (100_000, 2, 32),
    (200_000, 2, 64),
    (400_000, 2, 128),
];

pub(super) fn check_port(port: impl Into<u32> + Display + Copy) -> Result<()> {
    match port.into() {
        1 => Ok(()),
        _ => Err(Errno::INVALID.because(format_args!("port {port} does not exist; the only port is 1"))),
    }
}

fn device_attributes(context: &Context) -> ibv_device_attr {
    let limits = Limits::DEVICE;
    let guid = match context.device.is_inherited() {
        // SAFETY: a context names its device. The parent's port is behind a lock that a child must not take.
        true => unsafe { ibv_get_device_guid((*context.as_c()).device) },
        false => context.device.port().guid().to_be(),
    };
    let mut attributes = ibv_device_attr {
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        vendor_id: NO_VENDOR,
        device_cap_flags: CAPABILITIES,
        max_qp: limits.queue_pairs as c_int,
        max_qp_wr: limits.work_requests as c_int,
        max_sge: limits.pieces as c_int,
        max_sge_rd: limits.pieces as c_int,
        max_cq: limits.completion_queues as c_int,
        max_cqe: limits.completions as c_int,
        max_mr: limits.regions as c_int,
        max_pd: limits.domains as c_int,
        max_qp_rd_atom: limits.reads.into(),
        max_qp_init_rd_atom: limits.reads.into(),
        max_res_rd_atom: c_int::from(limits.reads) * limits.queue_pairs as c_int,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: limits.windows as c_int,
        max_mcast_grp: limits.multicast_groups as c_int,
        max_mcast_qp_attach: limits.multicast_members as c_int,
        max_total_mcast_qp_attach: (limits.multicast_groups * limits.multicast_members) as c_int,
        max_ah: limits.address_handles as c_int,
        max_srq: limits.shared_receive_queues as c_int,
        max_srq_wr: limits.work_requests as c_int,
        max_srq_sge: limits.pieces as c_int,
        max_pkeys: 1,
        // 134 ms, since an ACK may have to wait for the scheduler.
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Default::default()
    };
    copy_text(env!("CARGO_PKG_VERSION"), &mut attributes.fw_ver);
    attributes
}

/// The highest of [`LINK_RATES`] that the port reaches, or the lowest of all.
pub(crate) fn link_rate(port: &xroce::PortStatus) -> (u32, u8, u8) {
    LINK_RATES.into_iter().rfind(|&(mbps, ..)| Some(mbps) <= port.speed_mbps).unwrap_or(LINK_RATES[0])
}

fn port_attributes(device: &Device) -> ibv_port_attr {
    const PHYSICALLY_DISABLED: u8 = 3;
    const PHYSICALLY_UP: u8 = 5;
    let (port, limits) = (device.port(), device.limits());
    let (_, active_width, active_speed) = link_rate(&port);
    ibv_port_attr {
        state: if port.up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        phys_state: if port.up { PHYSICALLY_UP } else { PHYSICALLY_DISABLED },
        max_mtu: IBV_MTU_4096,
        active_mtu: port.mtu as ibv_mtu,
        gid_tbl_len: limits.gid_entries as c_int,
        port_cap_flags: PORT_CAPABILITIES,
        max_msg_sz: limits.message_bytes,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        active_width,
        active_speed,
        flags: IB_UVERBS_QPF_GRH_REQUIRED as u8,
        link_layer: IBV_LINK_LAYER_ETHERNET as u8,
        ..Default::default()
    }
}

/// The entry, or none for an empty place in the table. Programs scan it, some until that fails, so neither
/// gets a line.
fn gid_slot(device: &Device, port: u32, index: u32) -> Result<Option<GidEntry>> {
    check_port(port)?;
    (index < device.limits().gid_entries).then(|| device.gid(index).ok()).ok_or(Errno::INVALID)
}

fn gid_entry(entry: &GidEntry) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: ibv_gid { raw: entry.gid.octets() },
        gid_index: entry.index,
        port_num: 1,
        gid_type: if entry.version == RoceVersion::V1 { IBV_GID_TYPE_ROCE_V1 } else { IBV_GID_TYPE_ROCE_V2 },
        ndev_ifindex: entry.interface_index(),
    }
}

fn check_gid_query(flags: u32, entry_bytes: usize) -> Result<()> {
    (flags == 0 && entry_bytes >= size_of::<ibv_gid_entry>()).then_some(()).ok_or(Errno::INVALID)
}

callback! {
    /// A forked child may ask too, as it does before it allocates device memory.
    pub(super) fn query_device_ex(
        context: *mut ibv_context,
        _input: *const ibv_query_device_ex_input,
        target: *mut ibv_device_attr_ex,
        target_bytes: usize,
    ) -> Code {
        let attributes = ibv_device_attr_ex {
            // SAFETY: the context is open.
            orig_attr: device_attributes(unsafe { Context::even_if_inherited(context) }?),
            odp_caps: on_demand::capabilities(),
            xrc_odp_caps: on_demand::RELIABLE & !IBV_ODP_SUPPORT_RECV,
            completion_timestamp_mask: u64::MAX,
            hca_core_clock: clock::KILOHERTZ,
            cq_mod_caps: ibv_cq_moderation_caps { max_cq_count: u16::MAX, max_cq_period: u16::MAX },
            max_dm_size: device_memory::MAX_BYTES as u64,
            device_cap_flags_ex: CAPABILITIES.into(),
            packet_pacing_caps: ibv_packet_pacing_caps {
                qp_rate_limit_min: 1,
                qp_rate_limit_max: u32::MAX,
                supported_qpts: 1 << IBV_QPT_RC | 1 << IBV_QPT_UC | 1 << IBV_QPT_UD | 1 << IBV_QPT_XRC_SEND,
            },
            phys_port_cnt_ex: 1,
            ..Default::default()
        };
        // SAFETY: the header passes the size of the program's struct.
        unsafe { copy_prefix(&attributes, target, target_bytes) }
    }

    pub(super) fn query_port(
        context: &Context,
        port: u8,
        target: *mut ibv_port_attr,
        target_bytes: usize,
    ) -> Code {
        check_port(port)?;
        // SAFETY: the header passes the size of the program's struct.
        unsafe { copy_prefix(&port_attributes(&context.device), target, target_bytes) }
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_query_device(context: &Context, target: &mut ibv_device_attr) -> Code {
        *target = device_attributes(context);
        Ok(())
    }

    fn ibv_query_port(context: &Context, port: u8, target: *mut ibv_port_attr) -> Code {
        check_port(port)?;
        // SAFETY: the oldest form of the struct, which callers of this symbol may have, ends there.
        unsafe {
            copy_prefix(&port_attributes(&context.device), target, offset_of!(ibv_port_attr, port_cap_flags2))
        }
    }

    fn ibv_query_gid(context: &Context, port: u8, index: u32, target: &mut ibv_gid) -> MinusOne {
        target.raw =
            gid_slot(&context.device, port.into(), index)?.map_or([0; 16], |entry| entry.gid.octets());
        Ok(())
    }

    fn ibv_query_pkey(_context: &Context, port: u8, index: c_int, target: &mut u16) -> MinusOne {
        // Programs read the table until that fails.
        *target = ((port, index) == (1, 0)).then_some(PARTITION_KEY).ok_or(Errno(libc::ENOENT))?;
        Ok(())
    }
}

export! {
    "IBVERBS_1.5":

    fn ibv_get_pkey_index(_context: &Context, port: u8, key: u16) -> OrMinusOne {
        ((port, key) == (1, PARTITION_KEY)).then_some(0).ok_or(Errno(libc::ENOENT))
    }
}

export! {
    "IBVERBS_1.11":

    fn _ibv_query_gid_ex(
        context: &Context,
        port: u32,
        index: u32,
        target: *mut ibv_gid_entry,
        flags: u32,
        entry_bytes: usize,
    ) -> Code {
        check_gid_query(flags, entry_bytes)?;
        let entry = gid_slot(&context.device, port, index)?.ok_or(Errno(libc::ENODATA))?;
        // SAFETY: the header passes the size of the program's struct.
        unsafe { copy_prefix(&gid_entry(&entry), target, entry_bytes) }
    }

    fn _ibv_query_gid_table(
        context: &Context,
        target: *mut ibv_gid_entry,
        room: usize,
        flags: u32,
        entry_bytes: usize,
    ) -> OrMinusErrno {
        check_gid_query(flags, entry_bytes)?;
        let entries = context.device.gids();
        if entries.len() > room {
            return Err(Errno::INVALID);
        }
        for (place, entry) in entries.iter().enumerate() {
            // SAFETY: the program's array has `room` structs of that size.
            unsafe {
                copy_prefix(&gid_entry(entry), target.wrapping_byte_add(place * entry_bytes), entry_bytes)
            }?;
        }
        Ok(entries.len())
    }
}

export! {
    "IBVERBS_1.16":

    /// In units of 100 Mb/s. A link that names no speed has the one that `ibv_query_port` gives it.
    fn ibv_query_port_speed(context: &Context, port: u32, speed: &mut u64) -> Code {
        check_port(port)?;
        *speed = (context.device.port().speed_mbps.unwrap_or(LINK_RATES[0].0) / 100).into();
        Ok(())
    }
}

export! {
    "":

    /// Private to rdma-core, whose own tools call it. Its numbers are sysfs's, not `ibv_gid_type`'s.
    fn ibv_query_gid_type(context: &Context, port: u8, index: u32, is_version_2: &mut u32) -> MinusOne {
        let entry = gid_slot(&context.device, port.into(), index)?;
        *is_version_2 = entry.is_some_and(|entry| entry.version != RoceVersion::V1).into();
        Ok(())
    }
}
