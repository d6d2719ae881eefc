//! Finding out who has a UDP port.

use std::fs;

/// The user and the inode of each socket that has `port` in this thread's network namespace.
fn sockets(port: u16) -> Vec<(u32, u64)> {
    let tables = ["udp", "udp6"].map(|name| fs::read_to_string(format!("/proc/thread-self/net/{name}")));
    let (rows, suffix) = (tables.iter().flatten().flat_map(|table| table.lines()), format!(":{port:04X}"));
    let socket = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, _, _, _, _, user, _, inode, ..] if local.ends_with(&suffix) => {
            user.parse().ok().zip(inode.parse().ok())
        }
        _ => None,
    };
    rows.filter_map(socket).collect()
}

/// Whether any socket has `port`.
pub fn is_port_bound(port: u16) -> bool {
    !sockets(port).is_empty()
}

pub(super) fn is_only_ours(port: u16) -> bool {
    let (sockets, us) = (sockets(port), rustix::process::geteuid().as_raw());
    !sockets.is_empty() && sockets.iter().all(|&(user, _)| user == us)
}

/// Who has `port`, in words that fit a message, and another user for choice. `None` if nobody is seen to.
pub fn port_holder(port: u16) -> Option<String> {
    let us = rustix::process::geteuid().as_raw();
    let (user, inode) = sockets(port).into_iter().min_by_key(|&(user, _)| user == us)?;
    Some(match process_with(&format!("socket:[{inode}]")) {
        Some(process) => process,
        None if user != 0 => format!("a process of user {user}"),
        None if fs::exists("/sys/module/rdma_rxe").unwrap_or(false) => {
            "the kernel's Soft-RoCE (rdma_rxe)".into()
        }
        None => "a process of root's, or the kernel".into(),
    })
}

/// Only root sees the descriptors of other users.
fn process_with(file: &str) -> Option<String> {
    let entries =
        |directory| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let process = entries("/proc".into()).find(|process| {
        !process.is_symlink()
            && entries(process.join("fd"))
                .any(|link| fs::read_link(link).is_ok_and(|it| it.as_os_str() == file))
    })?;
    let command = fs::read(process.join("comm")).ok()?;
    Some(format!("{}[{}]", command.trim_ascii_end().escape_ascii(), process.file_name()?.display()))
}
