//! What all handles of a device share.

use std::sync::Arc;

use xroce_datapath::engine::{Engine, Mode};
use xroce_datapath::link::{EthernetPort, Nic};
use xroce_datapath::memory::KeySource;
use xroce_datapath::pages::LockError;
use xroce_datapath::port::FramePool;
use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::{Gid, Qpn};
use xroce_share::Group;

use super::history::History;
use super::injection::Injection;
use super::link::Link;
use super::moderator::Moderator;
use super::multicast::Groups;
use super::port::PortState;
use super::quota::Quotas;
use super::timeline::Timeline;
use super::timer::Timer;
use crate::error::Explain;
use crate::limits::claim_memory;
use crate::{Config, Result};

pub(crate) struct Adapter {
    /// This and the link are first, so that their threads have ended before the rest goes.
    _timeline: Option<Timer>,
    pub link: Link,
    pub history: Arc<History>,
    pub port: Arc<PortState>,
    pub engine: Arc<Engine>,
    pub frames: Arc<FramePool>,
    pub keys: Mutex<KeySource>,
    pub quotas: Arc<Quotas>,
    groups: Groups,
    pub moderator: Moderator,
    pub injection: Option<Arc<Injection>>,
    pub config: Config,
}

impl Adapter {
    pub fn start(
        link: Link,
        ports: Vec<Vec<Box<dyn EthernetPort>>>,
        mode: Mode,
        config: &Config,
    ) -> Result<Arc<Self>> {
        let links = ports.into_iter().map(Nic::new).collect::<Result<_, _>>().map_err(Explain::explain)?;
        // A random block keeps a restarted process from reusing the numbers that peers remember.
        let engine = Arc::new(
            Engine::start(mode, links, xroce_datapath::random().u8(1..u8::MAX)).map_err(Explain::explain)?,
        );
        Self::assemble(link, engine, config)
    }

    /// Opens a network interface, as a server if there is a group to serve.
    pub fn open(interface: &str, config: &Config, serving: Option<Group>) -> Result<Arc<Self>> {
        let (link, engine) = Link::open(interface, config, serving)?;
        let config = config.for_interface(&link.state().name).for_interface(interface);
        Self::assemble(link, engine, &config)
    }

    fn assemble(link: Link, engine: Arc<Engine>, config: &Config) -> Result<Arc<Self>> {
        engine.set_dcqcn(config.dcqcn);
        if config.lock_memory {
            engine.lock_memory().map_err(Explain::explain)?;
        }
        let port = PortState::follow(&link, &engine)?;
        let frames = match link.frame_pool() {
            Some(frames) => frames,
            None => claim_memory("the frame pool", config.frame_pool_bytes as usize)
                .map(|_memory| FramePool::on_heap(config.pool_chunks()))?,
        };
        let (mut injection, mut _timeline) = (None, None);
        if let Some(faults) = &config.inject {
            let injection = injection.insert(Injection::start(faults, &engine)?);
            _timeline = Timeline::start(faults, injection, &engine, &port)?;
        }
        let quotas = Arc::new(Quotas::new(engine.workers(), injection.clone()));
        let (keys, groups) = Default::default();
        Ok(Arc::new(Self {
            _timeline,
            link,
            history: Arc::default(),
            port,
            engine,
            frames,
            keys,
            quotas,
            groups,
            moderator: Moderator::default(),
            injection,
            config: config.clone(),
        }))
    }

    /// Runs `lock` if the device keeps its memory locked.
    pub fn if_locking(&self, lock: impl FnOnce() -> Result<(), LockError>) -> Result<()> {
        if self.config.lock_memory { lock().map_err(Explain::explain) } else { Ok(()) }
    }

    pub fn attach(&self, group: Gid, queue_pair: Qpn) -> Result<()> {
        self.groups.attach(&self.link, &self.engine, group, queue_pair)
    }

    pub fn detach(&self, group: Gid, queue_pair: Qpn) -> Result<()> {
        self.groups.detach(&self.engine, group, queue_pair)
    }

    /// Ends a key: when this returns, no worker is using its memory or ever will.
    pub fn revoke(&self, key: u32) {
        if !self.engine.is_inherited() {
            self.engine.revoke(key);
            self.keys.lock().retire(key);
        }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        if self.engine.is_inherited() {
            // The threads that these would join exist only in the parent.
            std::mem::forget((std::mem::replace(&mut self.link, Link::memory(1)), Arc::clone(&self.port)));
        }
    }
}
