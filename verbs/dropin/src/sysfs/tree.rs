//! The devices' files, laid over the host's as the kernel would arrange them.
//!
//! A device's directory lies below its NIC's, or in `/sys/devices/virtual`, and `/sys/class` has a link to it.
//! Programs follow that link to learn which NUMA node and PCIe switch the device is near.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::attribute::Attribute;
use super::claim::is_subsystem;
use crate::abi::{Errno, Result};
use crate::process;

/// The kernel's limit for one path.
const MAX_LINKS: usize = 40;

pub(super) enum Node {
    Directory,
    Link(PathBuf),
    /// Programs only check that they could open it.
    CharacterDevice,
    /// A file of the device with that index.
    File(usize, Attribute),
}

#[derive(Default)]
struct Tree(BTreeMap<PathBuf, Node>);

static TREE: LazyLock<Tree> = LazyLock::new(|| {
    let mut tree = Tree::default();
    (0..process::interfaces().len()).for_each(|device| tree.add_device(device));
    tree
});

impl Tree {
    fn add_device(&mut self, device: usize) {
        let name = process::device_name(device);
        let nic = fs::canonicalize(format!("/sys/class/net/{}/device", process::interfaces()[device]));
        let nic = nic.ok().filter(|nic| nic.starts_with("/sys/devices"));
        let parent = nic.as_deref().unwrap_or(Path::new("/sys/devices/virtual"));
        let [home, verbs] = ["infiniband", "infiniband_verbs"].map(|class| {
            let home = parent.join(class).join(&name);
            let link = Path::new("../..").iter().chain(home.iter().skip(2)).collect();
            self.add(format!("/sys/class/{class}/{name}").into(), Node::Link(link));
            nic.iter().for_each(|nic| self.add(home.join("device"), Node::Link(nic.clone())));
            home
        });
        Attribute::all().for_each(|(file, it)| self.add(home.join(file), Node::File(device, it)));
        self.add(verbs.join("ibdev"), Node::File(device, Attribute::Name));
        self.add(format!("/dev/infiniband/{name}").into(), Node::CharacterDevice);
    }

    fn add(&mut self, path: PathBuf, node: Node) {
        let parent = path.parent().filter(|parent| parent.iter().any(is_subsystem));
        if let Some(parent) = parent.filter(|&parent| !self.0.contains_key(parent)) {
            self.add(parent.to_owned(), Node::Directory);
        }
        self.0.insert(path, node);
    }
}

/// Our entries in a directory. The host may have others there.
pub(super) fn children(directory: &Path) -> impl Iterator<Item = (&'static OsStr, &'static Node)> {
    let below = TREE.0.range(directory.to_owned()..).take_while(move |(path, _)| path.starts_with(directory));
    let within = below.filter(move |(path, _)| path.parent() == Some(directory));
    within.filter_map(|(path, node)| Some((path.file_name()?, node)))
}

/// What becomes of a link that a path ends in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LastLink {
    Followed,
    Kept,
}

/// Where an absolute path leads, with no link or `..` left in it, and what is there unless that is the host's.
/// The host may have nothing under the last name.
pub(super) fn resolve(path: &Path, last_link: LastLink) -> Result<(PathBuf, Option<&'static Node>)> {
    // Unlike `components`, this keeps a final slash, which asks for a directory.
    let backwards = |path: &Path| -> Vec<_> {
        let names = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
        names.map(|name| OsStr::from_bytes(name).to_owned()).collect()
    };
    let (mut reached, mut ahead, mut links) = (PathBuf::from("/"), backwards(path), 0);
    while let Some(name) = ahead.pop() {
        match name.as_bytes() {
            b"" | b"." => continue,
            b".." => {
                reached.pop();
                continue;
            }
            _ => reached.push(name),
        }
        let target = match TREE.0.get(&reached) {
            _ if ahead.is_empty() && last_link == LastLink::Kept => break,
            Some(Node::Link(target)) => target.clone(),
            Some(Node::Directory) => continue,
            Some(_) if ahead.is_empty() => break,
            Some(_) => return Err(Errno(libc::ENOTDIR)),
            None => match fs::read_link(&reached) {
                Ok(target) => target,
                Err(error) if error.kind() == ErrorKind::InvalidInput || ahead.is_empty() => continue,
                Err(error) => return Err(error.into()),
            },
        };
        links += 1;
        if links > MAX_LINKS {
            return Err(Errno(libc::ELOOP));
        }
        reached.pop();
        if target.is_absolute() {
            reached.push("/");
        }
        ahead.extend(backwards(&target));
    }
    let node = TREE.0.get(&reached);
    Ok((reached, node))
}
