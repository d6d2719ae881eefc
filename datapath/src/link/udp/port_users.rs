//! Finding out who has a UDP port.

use std::fs;

use procfs::net::{UdpNetEntries, UdpNetEntry};
use procfs::process::{FDTarget, Process, all_processes};
use procfs::{FromReadSI, current_system_info};

/// The sockets that have `port` in this thread's network namespace, which may not be the process's.
fn sockets(port: u16) -> Vec<UdpNetEntry> {
    let table =
        |name| UdpNetEntries::from_file(format!("/proc/thread-self/net/{name}"), current_system_info());
    let all = ["udp", "udp6"].into_iter().flat_map(table).flat_map(|UdpNetEntries(sockets)| sockets);
    all.filter(|socket| socket.local_address.port() == port).collect()
}

/// Whether any socket has `port`.
pub fn is_port_bound(port: u16) -> bool {
    !sockets(port).is_empty()
}

pub(super) fn is_only_ours(port: u16) -> bool {
    let (sockets, us) = (sockets(port), rustix::process::geteuid().as_raw());
    !sockets.is_empty() && sockets.iter().all(|socket| socket.uid == us)
}

/// Who has `port`, in words that fit a message, preferring another user to this one. `None` if nobody is seen to.
pub fn port_holder(port: u16) -> Option<String> {
    let us = rustix::process::geteuid().as_raw();
    let UdpNetEntry { uid: user, inode, .. } =
        sockets(port).into_iter().min_by_key(|socket| socket.uid == us)?;
    Some(match process_with(inode) {
        Some(process) => process,
        None if user != 0 => format!("a process of user {user}"),
        None if fs::exists("/sys/module/rdma_rxe").unwrap_or(false) => {
            "the kernel's Soft-RoCE (rdma_rxe)".into()
        }
        None => "a process of root's, or the kernel".into(),
    })
}

/// Only root sees the descriptors of other users.
fn process_with(socket_inode: u64) -> Option<String> {
    let has_socket = |process: &Process| {
        let mut files = process.fd().into_iter().flatten().flatten();
        files.any(|file| matches!(file.target, FDTarget::Socket(inode) if inode == socket_inode))
    };
    let process = all_processes().ok()?.flatten().find(has_socket)?;
    Some(format!("{}[{}]", process.stat().ok()?.comm.as_bytes().escape_ascii(), process.pid))
}
