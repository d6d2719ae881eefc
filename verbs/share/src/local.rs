//! This process's device, as every role needs to know it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use xroce_datapath::engine::{Engine, Mode};
use xroce_datapath::link::udp::UdpConfig;
use xroce_datapath::port::xsk::XskConfig;
use xroce_datapath::wire::Qpn;
use xroce_netdev::LinkState;

use crate::backend::Backend;
use crate::blocks::{BLOCKS, Blocks};
use crate::claims::Claims;
use crate::credentials::Group;
use crate::directory::Directory;
use crate::error::Result;
use crate::inbox::Inbox;
use crate::message::Claim;
use crate::run_directory::RunDirectory;
use crate::switch::{SharedLink, SwitchControl};

/// What a device brings to an interface.
#[derive(Clone)]
pub struct Settings {
    /// Who runs the workers.
    pub mode: Mode,
    /// How many workers the engine has. As an owner on AF_XDP, it needs a queue for each.
    pub workers: usize,
    /// The way to the network that it asks for.
    pub backend: Backend,
    /// How to take the queues, should it come to own them.
    pub port: XskConfig,
    /// How to open UDP sockets instead.
    pub udp: UdpConfig,
    /// Whether it may read payloads straight from its peers' memory.
    pub pulls: bool,
    /// With a group to serve, it will only be the owner.
    pub serving: Option<Group>,
    /// Is told the block of each process on this host that has gone.
    pub on_departure: Arc<dyn Fn(u8) + Send + Sync>,
}

pub(crate) struct Local {
    pub engine: Arc<Engine>,
    pub switch: SwitchControl,
    pub inbox: Arc<Inbox>,
    pub on_departure: Arc<dyn Fn(u8) + Send + Sync>,
    pub link: LinkState,
    pub backend: Backend,
    pub config: XskConfig,
    pub udp: UdpConfig,
    /// Who opened the device. It stays theirs after a `setuid`.
    pub user: u32,
    pub pulls: bool,
    /// The group that a server admits.
    pub serving: Option<Group>,
    /// Where a server would be. The loopback interface has none.
    pub run_directory: Option<RunDirectory>,
    /// The public directory, while there is no server. On an interface with an owner it only says who is there.
    presence: Option<Arc<Directory>>,
    /// What any owner must be told.
    pub claims: Claims,
    /// Which of those each connected queue pair has made.
    pub targets: HashMap<Qpn, Claim>,
}

impl Local {
    /// Starts the engine, with no ports or lanes yet.
    pub fn start(
        link: LinkState,
        settings: &Settings,
        block: u8,
        inbox: Arc<Inbox>,
        run_directory: Option<RunDirectory>,
    ) -> Result<Self> {
        let Settings { mode, workers, backend, port: config, udp, pulls, serving, on_departure } =
            settings.clone();
        let links = (0..workers).map(|_| SharedLink::new(block, &inbox)).collect::<io::Result<_>>()?;
        let engine = Arc::new(Engine::start(mode, links, block)?);
        engine.open_journal()?;
        Ok(Self {
            switch: SwitchControl(Arc::clone(&engine)),
            engine,
            inbox,
            on_departure,
            link,
            backend,
            config,
            udp,
            user: rustix::process::geteuid().as_raw(),
            pulls,
            serving,
            run_directory,
            presence: None,
            claims: Claims::default(),
            targets: HashMap::new(),
        })
    }

    /// The interface, for messages.
    pub fn name(&self) -> impl std::fmt::Display {
        self.link.name.escape_debug()
    }

    /// Whether a server keeps its claims, though none may run just now.
    pub fn is_served(&self) -> bool {
        self.claims.directory().is_none()
    }

    /// What to say while the interface has no owner.
    pub fn owner_has_ended(&self) -> String {
        let name = self.name();
        if self.is_served() {
            format!("`xroce serve {name}` has ended; start it again")
        } else {
            format!("the process that owned {name} has ended; share it with `sudo xroce serve {name}`")
        }
    }

    /// Starts to do without a server. Until an owner shares its directory, this device has one of its own.
    pub fn open_directories(&mut self) -> Result<()> {
        let block = self.engine.block();
        let public = Directory::public(self.link.ifindex, block)?;
        let directory = if self.link.loopback { Arc::clone(&public) } else { Directory::private(block)? };
        self.claims.set_directory(Some(directory));
        self.switch.set_served(false);
        self.presence = Some(public);
        Ok(())
    }

    /// Has the blocks that its queue pairs are connected to called again, since a server has come or gone.
    pub fn call_peers_again(&self) {
        for target in self.targets.values() {
            if let &Claim::Sender { block, .. } = target {
                self.inbox.request(block);
            }
        }
    }

    /// Leaves its claims to a server.
    pub fn use_server(&mut self) {
        self.switch.set_served(true);
        self.claims.set_directory(None);
        self.presence = None;
    }

    /// The other devices that have the interface open without a server. Any user can add to them.
    pub fn others(&self) -> Blocks {
        self.presence.as_ref().map(|directory| directory.others()).unwrap_or_default()
    }

    /// Tells the engine and the device that the process which had `block` has ended.
    pub fn report_departure(&self, block: u8, died: bool) {
        if self.engine.are_deaths_silent() {
            return;
        }
        // One that left in good order may have peers that are still reading their last completions.
        if died {
            self.engine.abort_connections_to(block);
        }
        (self.on_departure)(block);
    }
}

/// What to say when no block is free.
pub(crate) fn crowding(interface: impl std::fmt::Display) -> String {
    format!("{interface} is open in {} processes, which is the limit; end one", BLOCKS.len())
}
