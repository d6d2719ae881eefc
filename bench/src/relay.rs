//! perftest's exchange over RDMA, as it makes it under `-R` and `-z`.
//!
//! There each item is one SEND on a connection of its own, and a key record is binary. A thread carries the items between
//! that connection and a socket, so an end speaks to it as it does over TCP.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use xroce::cm::Connection;
use xroce::{
    Access, CompletionChannel, CompletionKind, CompletionQueue, Data, Device, MemoryRegion, QueuePair,
    QueuePairOptions, SendRequest,
};

use crate::error::Result;
use crate::exchange::{DONE, KeyRecord};

/// Each end waits for the other's item, so few are ever on their way.
const SLOTS: usize = 8;
const SLOT_BYTES: usize = 256;

pub struct Relay {
    pub queue_pair: QueuePair,
    completions: CompletionQueue,
    events: CompletionChannel,
    slots: MemoryRegion,
}

impl Relay {
    /// Its queue pair is ready to be connected.
    pub fn new(device: &Device) -> Result<Self> {
        let (domain, events) = (device.create_domain()?, device.create_completion_channel()?);
        let completions = device.create_completion_queue_with(2 * SLOTS as u32, Some(&events), 0)?;
        let mut options = QueuePairOptions::reliable(&completions);
        (options.capacities.send_depth, options.capacities.receive_depth) = (SLOTS as u32, SLOTS as u32);
        options.capacities.inline_bytes = SLOT_BYTES as u32;
        let slots = domain.register(vec![0; SLOTS * SLOT_BYTES], Access::LOCAL_WRITE)?;
        let relay = Self { queue_pair: domain.create_queue_pair(&options)?, completions, events, slots };
        relay.queue_pair.initialize()?;
        (0..SLOTS).try_for_each(|slot| relay.post_receive(slot))?;
        Ok(relay)
    }

    /// The end's socket. Closing it disconnects, and it closes when the peer does.
    pub fn start(self, connection: Connection) -> Result<File> {
        let (near, far) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::ioctl_fionbio(&far, true)?;
        std::thread::Builder::new().spawn(move || (self.carry(&mut far.into()).is_ok(), connection))?;
        Ok(near.into())
    }

    fn post_receive(&self, slot: usize) -> Result<()> {
        let piece = self.slots.slice(slot * SLOT_BYTES..(slot + 1) * SLOT_BYTES);
        Ok(self.queue_pair.post_receive(slot as u64, &[piece])?)
    }

    fn carry(&self, socket: &mut File) -> Result<()> {
        let mut buffer = [0; SLOT_BYTES];
        loop {
            self.events.next_event(Some(Duration::ZERO));
            self.completions.arm(false);
            while let Some(completion) = self.completions.poll()? {
                let completion = completion.ok()?;
                if completion.kind == CompletionKind::Receive {
                    let (slot, item) = (completion.id as usize, &mut buffer[..completion.bytes as usize]);
                    self.slots.read_at(slot * SLOT_BYTES, item);
                    self.post_receive(slot)?;
                    match item.first_chunk() {
                        Some(record) => socket.write_all(&KeyRecord::from_binary(record).encode()),
                        None => socket.write_all(item),
                    }?;
                }
            }
            match socket.read(&mut buffer).map(|bytes| &buffer[..bytes]) {
                Ok([]) => return Ok(()),
                Ok(DONE) => {}
                Ok(item) => {
                    let record =
                        item.try_into().ok().map(KeyRecord::decode).transpose()?.map(|it| it.to_binary());
                    let item = record.as_ref().map_or(item, |record| record);
                    self.queue_pair.post_send(SendRequest::send(Data::Inline(item)).signaled())?;
                }
                // Any way of waking early will do.
                Err(_) => {
                    _ = poll(
                        &mut [PollFd::new(socket, PollFlags::IN), PollFd::new(&self.events, PollFlags::IN)],
                        None,
                    );
                }
            }
        }
    }
}
