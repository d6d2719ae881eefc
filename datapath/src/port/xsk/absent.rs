//! What stands for `attachment` in a build without the `xdp` feature. Such a process can still be the member of one
//! that has it.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Netdev, ProgramDescriptors, XskConfig, XskError, XskReport};
use crate::fork::NotInherited;
use crate::port::FramePool;

/// No value of it exists.
#[derive(Debug)]
pub enum Attachment {}

/// None is ever made.
pub type XskPort = crate::port::shm::ShmPort;

#[allow(missing_docs)]
impl Attachment {
    pub fn add_address(&self, _: IpAddr, _: Option<u16>) -> Result<(), XskError> {
        match *self {}
    }

    pub fn remove_address(&self, _: IpAddr, _: Option<u16>) -> Result<(), XskError> {
        match *self {}
    }

    pub fn set_host_addresses(&self, _: &[IpAddr]) -> Result<(), XskError> {
        match *self {}
    }

    pub fn report(&self) -> XskReport {
        match *self {}
    }

    pub fn grow(&mut self, _: &Netdev) -> Result<Vec<XskPort>, XskError> {
        match *self {}
    }

    pub fn share(&self) -> io::Result<Vec<NotInherited<OwnedFd>>> {
        match *self {}
    }

    pub fn frame_pool(&self) -> &Arc<FramePool> {
        match *self {}
    }
}

/// Always fails.
pub fn open(_: &Netdev, _: &XskConfig) -> Result<(Attachment, Vec<XskPort>), XskError> {
    Err(XskError::NotBuilt)
}

/// Always fails.
pub fn take_over(
    _: &Netdev,
    _: &XskConfig,
    _: (&ProgramDescriptors, &XskReport),
) -> Result<(Attachment, Vec<XskPort>), XskError> {
    Err(XskError::NotBuilt)
}
