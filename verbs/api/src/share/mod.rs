//! Several processes on one interface.
//!
//! Each has a block of queue pair numbers, and runs its own transport on its own memory. One is the
//! [`owner`] of the NIC's queues, and the others are its [`member`]s. Those of one user are also [`peers`],
//! and talk directly. Blocks and the ownership are names of Unix sockets, and ports and groups are claims
//! in a [directory](xroce_datapath::directory), so the kernel frees them all when a process dies. A closed
//! connection is the news of that.
//!
//! Every user can take those names, and whoever has the directory can write to it. So where the owner is a server for several
//! users, it hands out blocks, ports and groups itself, and keeps them in its [`ledger`].
//!
//! A thread for each device sleeps on the sockets and rewires the engine. It waits for no other process,
//! and no worker waits for it.

mod admission;
mod claim_file;
mod claims;
mod credentials;
mod enrolment;
mod ledger;
mod member;
mod message;
mod owner;
mod peers;
mod run_directory;
mod service;
mod serving;
mod socket;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use xroce_datapath::engine::{Engine, Exchange, block_of};
use xroce_datapath::netdev::LinkState;
use xroce_datapath::path::Path;
use xroce_datapath::port::FramePool;
use xroce_datapath::port::xsk::XskReport;
use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::Qpn;

pub(crate) use self::claims::Hold;
pub(crate) use self::credentials::{Credentials, Group, ROOT};
use self::message::Interest;
use self::service::Service;
pub(crate) use self::socket::refuse_descriptors;
use crate::error::Explain;
use crate::events::EventQueue;
use crate::{Config, Error, ErrorKind, Result, diagnostics};

/// How long opening waits for an owner to answer. It may be busy restarting the NIC.
const OWNER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long opening waits for one of the other processes to take the interface over.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a verb waits for the owner's answer. After that the request stands, and any verb but a bind succeeds.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long closing waits for a datagram that has no lane yet.
const LINGER: Duration = Duration::from_millis(200);

/// A device's place among the others, until this is dropped.
pub(crate) struct Share {
    pub seat: Arc<Seat>,
    thread: Option<JoinHandle<()>>,
}

/// What the device and the thread have in common.
pub(crate) struct Seat {
    pub engine: Arc<Engine>,
    /// The blocks of processes on this host that have gone.
    pub departures: Arc<EventQueue<u8>>,
    exchange: Arc<Exchange>,
    service: Mutex<Service>,
    on_reach: OnceLock<Box<dyn Fn(bool) + Send + Sync>>,
    stopping: AtomicBool,
}

/// How a device reaches the network.
pub(crate) struct Reach {
    /// The owner's sockets.
    pub sockets: XskReport,
    /// The owner's process ID, if it is another process.
    pub owner: Option<u32>,
}

impl Share {
    /// Starts a device's engine, and returns once it is the interface's owner or one of its members. With
    /// a group to serve, it will only be the owner.
    pub fn open(link: LinkState, config: &Config, serving: Option<Group>) -> Result<Self> {
        let mut share = Self::new(Service::new(link.clone(), config, serving)?);
        if let Err(error) = share.seat.settle() {
            if !share.seat.service.lock().has_missed_server() {
                return Err(error);
            }
            drop(share);
            share = Self::new(Service::new(link, config, None)?);
            share.seat.settle()?;
        }
        let seat = Arc::clone(&share.seat);
        let thread = xroce_datapath::thread::spawn("xroce-share".into(), move || seat.run());
        share.thread = Some(thread.map_err(Explain::explain)?);
        Ok(share)
    }

    fn new(service: Service) -> Self {
        let seat = Arc::new(Seat {
            engine: Arc::clone(&service.local.engine),
            departures: Arc::clone(&service.local.departures),
            exchange: Arc::clone(&service.local.exchange),
            service: Mutex::new(service),
            on_reach: OnceLock::new(),
            stopping: AtomicBool::new(false),
        });
        Self { seat, thread: None }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        while self.seat.engine.is_holding_datagrams() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.seat.stopping.store(true, Ordering::SeqCst);
        self.seat.exchange.waker.wake();
        // A thread that panicked has said so itself.
        let _ = self.thread.take().map(JoinHandle::join);
        self.seat.service.lock().close();
    }
}

impl Seat {
    /// The way to the network, or the last that there was. `None` on the loopback interface.
    pub fn reach(&self) -> Option<Reach> {
        self.service.lock().reach()
    }

    pub fn frame_pool(&self) -> Option<Arc<FramePool>> {
        self.service.lock().frame_pool()
    }

    /// Has the thread say when the interface has been without an owner for a while, and when it has one again.
    pub fn watch(&self, on_reach: impl Fn(bool) + Send + Sync + 'static) {
        let _ = self.on_reach.set(Box::new(on_reach));
    }

    /// Follows a change of the interface's addresses or MTU.
    pub fn set_link(&self, link: LinkState) -> Result<()> {
        self.service.lock().set_link(link)
    }

    /// Says whom a queue pair is about to be connected to.
    pub fn connect(&self, number: Qpn, path: &Path, peer: Qpn) -> Result<()> {
        let (host, block) = (path.envelope.addressing().destination.ip(), block_of(peer));
        if path.local && block == self.engine.block() {
            self.disconnect(number);
            return Ok(());
        }
        let target = match path.local {
            true => Interest::Sender { number: number.get(), block },
            false => Interest::Target { host, number: peer.get() },
        };
        let mut service = self.service.lock();
        if service.local.targets.get(&number) == Some(&target) {
            return Ok(());
        }
        let answer = service.want(target)?;
        drop(service);
        // Asked for now, so that the peer's death is noticed even if nothing is ever sent.
        if path.local {
            self.exchange.request(block);
        }
        claims::hope_for(answer).inspect_err(|_| self.service.lock().unwant(target))?;
        self.disconnect(number);
        self.service.lock().local.targets.insert(number, target);
        Ok(())
    }

    /// Says that a queue pair will send no more.
    pub fn disconnect(&self, number: Qpn) {
        let mut service = self.service.lock();
        if let Some(target) = service.local.targets.remove(&number) {
            service.unwant(target);
        }
    }

    /// Tells the other processes that this one is ending of its own accord.
    pub fn say_goodbye(&self) {
        self.service.lock().say_goodbye();
    }

    fn turn(&self, longest: Option<Duration>) {
        let (watched, deadline) = self.service.lock().plan();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let ready = watched.sleep(&self.exchange.waker, left.into_iter().chain(longest).min());
        self.service.lock().serve(&ready);
    }

    fn settle(&self) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut service = self.service.lock();
            if service.is_settled() {
                return Ok(());
            }
            match service.setback.take() {
                Some(setback) if !setback.may_pass || start.elapsed() > TAKEOVER_TIMEOUT => {
                    return Err(setback.error);
                }
                _ if start.elapsed() > OWNER_TIMEOUT => return Err(service.silence()),
                _ => drop(service),
            }
            self.turn(Some(Duration::from_millis(100)));
        }
    }

    fn run(&self) {
        let (mut was_in_reach, mut last_said) = (true, None);
        while !self.stopping.load(Ordering::SeqCst) {
            self.turn(None);
            let mut service = self.service.lock();
            let in_reach = service.is_in_reach();
            let setback = service.setback.take_if(|_| !in_reach);
            // The port's lock comes before the service's.
            drop(service);
            if let Some(on_reach) = self.on_reach.get()
                && std::mem::replace(&mut was_in_reach, in_reach) != in_reach
            {
                on_reach(in_reach);
                last_said = None;
            }
            if let Some(error) = setback.map(|setback| setback.error)
                && last_said.as_ref() != Some(&error)
            {
                diagnostics::say(format_args!(
                    "the port is down until the interface has an owner again: {error}"
                ));
                last_said = Some(error);
            }
        }
    }
}

fn denied(message: String) -> Error {
    Error::new(ErrorKind::PermissionDenied, message)
}
