//! Loading the variant of the program that asks the driver for the tag that it stripped.
//!
//! That takes a call to a kernel function, from a program that is bound to its interface. aya loads
//! neither, so it makes the maps, and the instructions are finished and loaded here.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aya::{Btf, Ebpf};
use aya_obj::Object;
use aya_obj::btf::BtfKind;
use aya_obj::generated::{
    BPF_CALL, BPF_F_XDP_HAS_FRAGS, BPF_JMP, BPF_PSEUDO_KFUNC_CALL, bpf_attach_type, bpf_cmd, bpf_prog_type,
};
use zerocopy::{Immutable, IntoBytes};

use crate::{OBJECT, link};

const NAME: &str = "xroce_metadata";
/// The number of the helper that the program calls in place of the kernel function.
const PLACEHOLDER: i32 = 0x7a6;
const BPF_F_XDP_DEV_BOUND_ONLY: u32 = 1 << 6;

/// The start of `bpf_attr` for `BPF_PROG_LOAD`.
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct Load {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log: [u32; 4],
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    ifindex: u32,
    attach_type: u32,
}

/// The program on the maps of `loaded`, for native mode on one interface. `None` if the kernel has no
/// BTF or no JIT, or is older than 6.8.
#[allow(unsafe_code)]
pub(crate) fn load(loaded: &Ebpf, ifindex: u32) -> Option<OwnedFd> {
    let function =
        Btf::from_sys_fs().ok()?.id_by_type_name_kind("bpf_xdp_metadata_rx_vlan_tag", BtfKind::Func).ok()?;
    let mut object = Object::parse(OBJECT).ok()?;
    let definitions = std::mem::take(&mut object.maps);
    let maps = definitions.iter().filter_map(|(name, definition)| {
        Some((name.as_str(), link::descriptor_of(loaded.map(name)?)?.as_fd().as_raw_fd(), definition))
    });
    object.relocate_maps(maps, &HashSet::new()).ok()?;

    let instructions =
        &mut object.functions.get_mut(&object.programs.get(NAME)?.function_key())?.instructions;
    let call = instructions
        .iter_mut()
        .find(|it| u32::from(it.code) == BPF_JMP | BPF_CALL && it.imm == PLACEHOLDER)?;
    call.set_src_reg(BPF_PSEUDO_KFUNC_CALL as u8);
    call.imm = function as i32;

    let mut attributes = Load {
        kind: bpf_prog_type::BPF_PROG_TYPE_XDP as u32,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr().expose_provenance() as u64,
        license: object.license.as_ptr().expose_provenance() as u64,
        flags: BPF_F_XDP_HAS_FRAGS | BPF_F_XDP_DEV_BOUND_ONLY,
        ifindex,
        attach_type: bpf_attach_type::BPF_XDP as u32,
        ..Load::default()
    };
    attributes.name[..NAME.len()].copy_from_slice(NAME.as_bytes());
    // SAFETY: the instructions and the license outlive the call, which only reads them and has no log.
    unsafe { link::bpf(bpf_cmd::BPF_PROG_LOAD, attributes.as_bytes()) }.ok()
}
