//! The thread that serves a device's sockets, and what the device may ask of it.

use std::fmt;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use xroce_datapath::engine::Engine;
use xroce_datapath::path::{Audience, Path};
use xroce_datapath::port::FramePool;
use xroce_datapath::sync::{Mutex, MutexGuard};
use xroce_datapath::time::{self, Nanos};
use xroce_datapath::wire::{Qpn, block_of};
use xroce_netdev::LinkState;

use crate::backend::Reach;
use crate::blocks::{BLOCKS, Blocks};
use crate::credentials::Credentials;
use crate::error::{Error, Result};
use crate::inbox::Inbox;
use crate::local::Settings;
use crate::mad::MadPrefix;
use crate::message::Claim;
use crate::outage::Outage;
use crate::service::{Answer, Service};
use crate::service_port::{BindMode, ServicePort};
use crate::sorting::find_manager;
use crate::switch::SwitchControl;
use crate::timeouts::{OWNER_TIMEOUT, TAKEOVER_TIMEOUT};
use crate::{choice, diagnostics};

/// How often a bind looks whether the server is back.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How long a verb waits for the owner's answer. After that the request stands, and any verb but a bind succeeds.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long closing waits for a datagram that has found no room, or whose lane is yet to be handed over.
const LINGER: Duration = Duration::from_millis(200);
/// How long a sender remembers who is in a group, and so how long after a claim all of them know of it.
pub const GROUP_DELAY: Nanos = Nanos::millis(1);

/// A device's place among the others, until this is dropped.
pub struct Share {
    /// What the device's objects keep.
    pub handle: Arc<ShareHandle>,
    thread: Option<JoinHandle<()>>,
}

/// What the device and the thread have in common.
pub struct ShareHandle {
    /// Its links are the switches that the thread rewires.
    pub engine: Arc<Engine>,
    /// Whether its owner has gone.
    pub outage: Outage,
    switch: SwitchControl,
    inbox: Arc<Inbox>,
    service: Mutex<Service>,
    on_reach: OnceLock<Box<dyn Fn(bool) + Send + Sync>>,
    stopping: AtomicBool,
}

impl Share {
    /// Starts a device's engine, and returns once it is the interface's owner or one of its members.
    pub fn open(link: LinkState, settings: &Settings) -> Result<Self> {
        let mut share = Self::new(Service::new(link.clone(), settings)?);
        if let Err(error) = share.handle.settle() {
            if !share.handle.service.lock().has_missed_server() {
                return Err(error);
            }
            drop(share);
            share = Self::new(Service::new(link, &Settings { serving: None, ..settings.clone() })?);
            share.handle.settle()?;
        }
        if let Some(reach) = share.handle.reach() {
            choice::announce(&share.handle.service.lock().local, reach)?;
        }
        let handle = Arc::clone(&share.handle);
        let thread = xroce_datapath::thread::spawn("xroce-share".into(), move || handle.run());
        share.thread = Some(thread?);
        Ok(share)
    }

    fn new(service: Service) -> Self {
        let handle = Arc::new(ShareHandle {
            engine: Arc::clone(&service.local.engine),
            outage: Outage::default(),
            switch: service.local.switch.clone(),
            inbox: Arc::clone(&service.local.inbox),
            service: Mutex::new(service),
            on_reach: OnceLock::new(),
            stopping: AtomicBool::new(false),
        });
        Self { handle, thread: None }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.handle.linger();
        self.handle.stopping.store(true, Ordering::SeqCst);
        self.handle.inbox.waker.wake();
        // A thread that panicked has said so itself.
        let _ = self.thread.take().map(JoinHandle::join);
        self.handle.service.lock().close();
    }
}

impl ShareHandle {
    /// The way to the network, or the last that there was. `None` on the loopback interface.
    pub fn reach(&self) -> Option<Reach> {
        self.service.lock().reach()
    }

    /// Each member with its block, if this process is the owner.
    pub fn members(&self) -> Option<Vec<(u8, Credentials)>> {
        self.service.lock().members()
    }

    /// The frames that the queues can send in place, if they are this process's own.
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
            true => Claim::Sender { number: number.get(), block },
            false => Claim::Target { host, number: peer.get() },
        };
        let mut service = self.service.lock();
        if service.local.targets.get(&number) == Some(&target) {
            return Ok(());
        }
        let answer = service.want(target)?;
        drop(service);
        let reached = if path.local { self.reach_block(block) } else { Ok(()) };
        reached.and_then(|()| hope_for(answer)).inspect_err(|_| self.service.lock().unwant(target))?;
        self.disconnect(number);
        self.service.lock().local.targets.insert(number, target);
        Ok(())
    }

    /// Makes the way for a datagram that is about to be posted, so that its buffer is read at once. A `message` for a
    /// queue pair 1 on this host gets a path of its own, which is returned.
    #[inline]
    pub fn prepare_datagram(&self, path: &Path, to: Qpn, message: &[u8]) -> Result<Option<Path>> {
        match to {
            Qpn::MULTICAST => self.look_up_group(path).map(|()| None),
            _ if !path.local => Ok(None),
            Qpn::MANAGEMENT => self.path_to_manager(path, message),
            _ => self.reach_block(block_of(to)).map(|()| None),
        }
    }

    #[inline]
    fn reach_block(&self, block: u8) -> Result<()> {
        if block == self.engine.block() || !BLOCKS.contains(&block) {
            Ok(())
        } else {
            self.inbox.reach(block)
        }
    }

    /// A server hands out its members' multicast datagrams itself.
    fn look_up_group(&self, Path { envelope, audience, .. }: &Path) -> Result<()> {
        let now = time::Instant::now();
        if now.0 >= audience.until.load(Ordering::Acquire) {
            let directory = self.service.lock().local.claims.directory().cloned();
            let blocks = directory.map(|it| it.group(envelope.addressing().destination)).unwrap_or_default();
            self.address(audience, blocks)?;
            audience.until.store((now + GROUP_DELAY).0, Ordering::Release);
        }
        Ok(())
    }

    fn path_to_manager(&self, path: &Path, message: &[u8]) -> Result<Option<Path>> {
        let Some(message) = MadPrefix::new(message) else { return Ok(None) };
        let host = path.envelope.addressing().destination;
        let block = find_manager(&self.service.lock().local, &message, host);
        let path = Path {
            envelope: path.envelope.clone(),
            next_hop: path.next_hop.clone(),
            interface: path.interface.clone(),
            local: true,
            static_rate_kbps: 0,
            audience: Audience::default(),
        };
        self.address(&path.audience, block.into_iter().collect()).map(|()| Some(path))
    }

    fn address(&self, audience: &Audience, blocks: Blocks) -> Result<()> {
        blocks.into_iter().try_for_each(|block| self.reach_block(block))?;
        blocks.store(&audience.blocks);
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
        self.linger();
        self.service.lock().say_goodbye();
    }

    fn linger(&self) {
        let deadline = Instant::now() + LINGER;
        while (self.switch.is_holding_datagrams() || self.service.lock().has_backlog())
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn turn(&self, longest: Option<Duration>) {
        let (watched, deadline) = self.service.lock().plan();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let ready = watched.sleep(&self.inbox.waker, left.into_iter().chain(longest).min());
        self.service.lock().serve(&ready);
    }

    /// Takes turns on the calling thread until the device has a role.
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
            self.outage.set(service.outage());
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
            if let Some(error) = setback.map(|setback| setback.error.to_string())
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

/// A port or a multicast group, held until drop.
pub struct Hold {
    handle: Arc<ShareHandle>,
    claim: Claim,
}

impl ShareHandle {
    /// Has a multicast group's frames on one VLAN come to this device.
    pub fn claim_group(self: &Arc<Self>, group: IpAddr, vlan: Option<u16>) -> Result<Hold> {
        let (hold, answer) = self.ask(self.service.lock(), Claim::Group { group, vlan })?;
        hope_for(answer).map(|()| hold)
    }

    /// Whether a server keeps the claims.
    pub fn is_served(&self) -> bool {
        self.service.lock().local.is_served()
    }

    /// Takes a port. Fails with [`Error::PortInUse`] if another process has it.
    ///
    /// Only a server knows what is free on its interface, so while there is none this waits.
    pub fn claim_port(self: &Arc<Self>, port: ServicePort, mode: BindMode) -> Result<Hold> {
        let port = port.held_as(mode);
        let deadline = Instant::now() + OWNER_TIMEOUT;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let service = self.service.lock();
            if mode != BindMode::Former && service.is_regrouping() {
                drop(service);
                std::thread::sleep(RETRY_INTERVAL);
                continue;
            }
            let (hold, answer) = self.ask(service, Claim::Port { port, mode })?;
            // A listener that closes must not wait, and loses little if it is refused.
            if mode == BindMode::Former {
                return Ok(hold);
            }
            match answer {
                Answer::Granted => return Ok(hold),
                Answer::Awaited(channel) => match channel.recv_timeout(left) {
                    Ok(verdict) => return verdict.map(|()| hold),
                    Err(RecvTimeoutError::Timeout) => break,
                    Err(RecvTimeoutError::Disconnected) => {}
                },
                Answer::NoServer => {}
            }
            drop(hold);
            std::thread::sleep(RETRY_INTERVAL);
        }
        let message = "no port can be bound while `xroce serve` does not answer; start it again";
        Err(Error::NoServer(message.to_owned()))
    }

    fn ask(self: &Arc<Self>, mut service: MutexGuard<'_, Service>, claim: Claim) -> Result<(Hold, Answer)> {
        let answer = service.want(claim)?;
        Ok((Hold { handle: Arc::clone(self), claim }, answer))
    }
}

/// Waits a little for the owner's answer. Without one the request stands, and counts as granted.
fn hope_for(answer: Answer) -> Result<()> {
    match answer {
        Answer::Awaited(channel) => channel.recv_timeout(ANSWER_TIMEOUT).unwrap_or(Ok(())),
        Answer::Granted | Answer::NoServer => Ok(()),
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // In a forked child it is the parent's, and the lock may be held for good.
        if !self.handle.engine.is_inherited() {
            self.handle.service.lock().unwant(self.claim);
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.claim.fmt(f)
    }
}
