//! A server's record of who has which block, ports, groups and peers, and the rules for getting them.
//!
//! It is the only judge of claims on a served interface. Each is written to the [`RunDirectory`] before it
//! is granted, so the next server starts with all of them in force.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io;
use std::net::IpAddr;

use xroce_datapath::wire::{Qpn, block_of};

use super::claim_file::{ClaimFile, Holder};
use crate::blocks::{BLOCKS, Blocks};
use crate::credentials::ROOT;
use crate::diagnostics;
use crate::local::{Local, crowding};
use crate::message::{Claim, Objection};
use crate::run_directory::RunDirectory;
use crate::service_port::{BindMode, Cover, FIRST_UNPRIVILEGED_PORT, ServicePort};
use crate::socket::{self, Descriptor};
use crate::switch::Target;

// What one user may hold. Each limit leaves some for the others.
const MAX_PROCESSES: usize = 192;
const MAX_PORTS: usize = 16_384;
const MAX_GROUPS: usize = 128;
const MAX_CONNECTIONS: usize = 262_144;

pub(crate) struct Ledger {
    directory: RunDirectory,
    accounts: BTreeMap<u8, Account>,
    /// Everyone's ports, and their blocks.
    ports: BTreeSet<(ServicePort, BindMode, u8)>,
}

struct Account {
    holder: Holder,
    claims: ClaimFile,
    /// Those of its claims that are groups.
    groups: HashSet<(IpAddr, Option<u16>)>,
    /// How many are ports.
    ports: usize,
    /// What its process has yet to state again, and may have given up while it was away.
    doubted: HashSet<Claim>,
}

/// A claim that was not granted.
pub(crate) struct Denial {
    pub objection: Objection,
    /// The block whose claim is in the way.
    pub rival: Option<u8>,
}

impl From<Objection> for Denial {
    fn from(objection: Objection) -> Self {
        Self { objection, rival: None }
    }
}

impl Ledger {
    /// Takes up what earlier servers granted to processes that still live.
    pub fn open(local: &Local, directory: RunDirectory) -> io::Result<Self> {
        let mut ledger = Self { directory, accounts: BTreeMap::new(), ports: BTreeSet::new() };
        for block in BLOCKS {
            if let Some((holder, claims)) = ClaimFile::open(&ledger.directory.claim_file(block))? {
                ledger.enter(local, block, holder, claims);
                if ledger.has_ended(block) {
                    ledger.release(local, block);
                }
            }
        }
        for block in ledger.blocks() {
            let claims = ledger.accounts[&block].claims.all().to_vec();
            claims.into_iter().for_each(|claim| ledger.apply(local, block, claim, true));
        }
        Ok(ledger)
    }

    pub fn blocks(&self) -> Blocks {
        self.accounts.keys().copied().collect()
    }

    pub fn user_of(&self, block: u8) -> Option<u32> {
        self.accounts.get(&block).map(|account| account.holder.user)
    }

    /// Whether queue pair `number` of `block` has connected to the process that has `sender` now, and not to
    /// one that had it before.
    pub fn hears(&self, block: u8, number: u32, sender: u8) -> bool {
        let claim = Claim::Sender { number, block: sender };
        let named = self.accounts.get(&block).and_then(|account| account.claims.tenant_of(&claim));
        named.is_some() && named == self.tenant(sender)
    }

    /// Each block's groups, with their VLANs.
    pub fn groups(&self) -> impl Iterator<Item = (u8, (IpAddr, Option<u16>))> {
        self.accounts
            .iter()
            .flat_map(|(&block, account)| account.groups.iter().map(move |&group| (block, group)))
    }

    /// The block that requests for a port go to.
    pub fn listener(&self, port: ServicePort) -> Option<u8> {
        let own = port.cover.within().into_iter().find_map(|cover| {
            let port = ServicePort { cover, ..port };
            self.ports
                .range((port, BindMode::Listening, 0)..=(port, BindMode::Former, u8::MAX))
                .next()
                .map(|it| it.2)
        });
        own.or_else(|| {
            self.listener(port.forerunner()?).filter(|&block| self.others_on(port, block).next().is_none())
        })
    }

    /// Gives `user` a free block out of `choice`, with the user's key and the socket that holds the block.
    /// It is picked at random, so that a restarted process does not reuse numbers that peers remember.
    pub fn allot(
        &mut self,
        local: &Local,
        user: u32,
        choice: impl Iterator<Item = u8>,
    ) -> Result<(u8, u64, Descriptor), Objection> {
        check_room(user, "processes", self.accounts_of(user).count(), MAX_PROCESSES)?;
        let free: Vec<_> = choice.filter(|block| !self.accounts.contains_key(block)).collect();
        let block = xroce_datapath::random()
            .choice(free)
            .ok_or_else(|| Objection::Exhausted(crowding(local.name())))?;
        let known_key = self.accounts_of(user).next().map(|account| account.holder.key);
        let key = known_key.unwrap_or_else(xroce_datapath::secret);
        let holder = Holder { user, key, tenant: xroce_datapath::secret() };
        let claims = ClaimFile::create(&self.directory.claim_file(block), holder).map_err(unrecorded)?;
        let socket = self.directory.bind_block(block, holder.key).map_err(unrecorded)?;
        self.enter(local, block, holder, claims);
        Ok((block, holder.key, socket))
    }

    /// Whether a block's socket has closed, however its process ended.
    pub fn has_ended(&self, block: u8) -> bool {
        let socket = self.accounts.get(&block).map(|it| self.directory.block_socket(block, it.holder.key));
        socket.is_some_and(|socket| !socket::is_bound(&socket))
    }

    /// Frees a block and all its claims.
    pub fn release(&mut self, local: &Local, block: u8) {
        let Some(account) = self.accounts.remove(&block) else { return };
        let socket = self.directory.block_socket(block, account.holder.key);
        // What is left behind is found ended again by the next server.
        let _ = [socket, self.directory.claim_file(block)].map(fs::remove_file);
        self.ports.retain(|&(.., holder)| holder != block);
        local.switch.forget_block(block);
    }

    /// A process that comes back states its claims again. They stay in force meanwhile.
    pub fn begin_restating(&mut self, block: u8) {
        if let Some(account) = self.accounts.get_mut(&block) {
            account.doubted = account.claims.all().iter().copied().collect();
        }
    }

    pub fn end_restating(&mut self, local: &Local, block: u8) {
        let dropped = self.accounts.get_mut(&block).map(|account| std::mem::take(&mut account.doubted));
        dropped.into_iter().flatten().for_each(|claim| self.withdraw(local, block, claim));
    }

    /// Granting it twice is the same as once.
    pub fn grant(&mut self, local: &Local, block: u8, claim: Claim) -> Result<(), Denial> {
        let Some(account) = self.accounts.get_mut(&block) else { return Ok(()) };
        account.doubted.remove(&claim);
        if account.claims.contains(&claim) {
            return Ok(());
        }
        self.check(local, block, claim)?;
        let tenant = if let Claim::Sender { block, .. } = claim { self.tenant(block) } else { None };
        self.account(block).claims.insert(claim, tenant).map_err(unrecorded)?;
        if let Claim::Port { port, .. } = claim {
            let former: Vec<_> = self.others_on(port, block).filter(|it| it.1 == BindMode::Former).collect();
            for (port, mode, block) in former {
                self.withdraw(local, block, Claim::Port { port, mode });
            }
        }
        self.apply(local, block, claim, true);
        Ok(())
    }

    pub fn withdraw(&mut self, local: &Local, block: u8, claim: Claim) {
        if let Some(account) = self.accounts.get_mut(&block).filter(|it| it.claims.contains(&claim)) {
            account.claims.remove(&claim).unwrap_or_else(diagnostics::say);
            self.apply(local, block, claim, false);
        }
    }

    fn check(&self, local: &Local, block: u8, claim: Claim) -> Result<(), Denial> {
        let Account { holder: Holder { user, .. }, ref claims, .. } = self.accounts[&block];
        let forbid = |reason| Err(Objection::Forbidden(reason).into());
        let room_for_connection = || {
            let held = self.accounts_of(user).map(|it| it.claims.all().len() - it.ports - it.groups.len());
            Ok(check_room(user, "connected queue pairs", held.sum(), MAX_CONNECTIONS)?)
        };
        match claim {
            Claim::Port { port, .. } if port.number < FIRST_UNPRIVILEGED_PORT && user != ROOT => forbid(
                format!("only root may bind port {}; use {FIRST_UNPRIVILEGED_PORT} or above", port.number),
            ),
            Claim::Port { port, mode: BindMode::Former }
                if !BindMode::HOLDING
                    .into_iter()
                    .any(|mode| claims.contains(&Claim::Port { port: port.held_as(mode), mode })) =>
            {
                Err(Objection::PortInUse.into())
            }
            Claim::Port { port, mode } => {
                if let Some((.., rival)) = self.others_on(port, block).find(|it| it.1.excludes(mode)) {
                    return Err(Denial { objection: Objection::PortInUse, rival: Some(rival) });
                }
                Ok(check_room(user, "ports", self.accounts_of(user).map(|it| it.ports).sum(), MAX_PORTS)?)
            }
            Claim::Group { vlan, .. } if !local.link.addresses.iter().any(|own| own.vlan == vlan) => {
                forbid(format!("{} has no address on that VLAN; give it one", local.name()))
            }
            Claim::Group { group, vlan } => {
                // A group counts once, however many of the user's processes are in it.
                let mut held: HashSet<_> = self.accounts_of(user).flat_map(|it| &it.groups).collect();
                let wanted = (group, vlan);
                held.remove(&wanted);
                Ok(check_room(user, "multicast groups", held.len(), MAX_GROUPS)?)
            }
            Claim::Target { host, number } => {
                let mut accounts = self.accounts.iter();
                match accounts.find(|(_, it)| it.holder.user != user && it.claims.contains(&claim)) {
                    None => room_for_connection(),
                    Some((&rival, _)) => {
                        let reason = format!(
                            "another user's queue pair is connected to QP {} at {host}; check the peer's GID and QP number",
                            Qpn::new(number)
                        );
                        Err(Denial { objection: Objection::Busy(reason), rival: Some(rival) })
                    }
                }
            }
            Claim::Sender { number, .. } if block_of(Qpn::new(number)) != block => {
                forbid(format!("QP {} is not this process's", Qpn::new(number)))
            }
            Claim::Sender { .. } => room_for_connection(),
        }
    }

    /// Brings the indexes and the workers into line with a claim that has come or gone.
    fn apply(&mut self, local: &Local, block: u8, claim: Claim, held: bool) {
        let (switch, account) = (&local.switch, self.account(block));
        match claim {
            Claim::Port { port, mode } if held => {
                account.ports += 1;
                self.ports.insert((port, mode, block));
            }
            Claim::Port { port, mode } => {
                account.ports -= 1;
                self.ports.remove(&(port, mode, block));
            }
            Claim::Group { group, vlan } if held => _ = account.groups.insert((group, vlan)),
            Claim::Group { group, vlan } => _ = account.groups.remove(&(group, vlan)),
            Claim::Target { host, number } => {
                switch.set_target(block, Target::remote(host.into(), Qpn::new(number)), held);
            }
            Claim::Sender { number, block: sender } if held && !self.hears(block, number, sender) => {}
            Claim::Sender { number, block: sender } => {
                switch.set_target(sender, Target::local(Qpn::new(number)), held);
            }
        }
    }

    fn enter(&mut self, local: &Local, block: u8, holder: Holder, claims: ClaimFile) {
        let (groups, ports, doubted) = Default::default();
        self.accounts.insert(block, Account { holder, claims, groups, ports, doubted });
        local.switch.make_room_for_targets();
    }

    /// The claims of other blocks to the same port, on any of the same addresses.
    fn others_on(&self, port: ServicePort, block: u8) -> impl Iterator<Item = (ServicePort, BindMode, u8)> {
        let first = (ServicePort { cover: Cover::ANY, ..port }, BindMode::Shared, 0);
        let onward = self.ports.range(first..).copied();
        onward
            .take_while(move |(other, ..)| (other.datagram, other.number) == (port.datagram, port.number))
            .filter(move |&(other, _, holder)| holder != block && other.cover.overlaps(port.cover))
    }

    fn tenant(&self, block: u8) -> Option<u64> {
        self.accounts.get(&block).map(|account| account.holder.tenant)
    }

    fn account(&mut self, block: u8) -> &mut Account {
        self.accounts.get_mut(&block).expect("its claim is being changed")
    }

    fn accounts_of(&self, user: u32) -> impl Iterator<Item = &Account> {
        self.accounts.values().filter(move |account| account.holder.user == user)
    }
}

/// Whether a user who has `held` may have one more.
fn check_room(user: u32, what: &str, held: usize, limit: usize) -> Result<(), Objection> {
    if held < limit {
        return Ok(());
    }
    Err(Objection::Exhausted(format!(
        "user {user} has the {limit} {what} that `xroce serve` allows each user; give some up first"
    )))
}

fn unrecorded(error: io::Error) -> Objection {
    Objection::Exhausted(format!(
        "`xroce serve` cannot record the claim: {error}; make room in /run, or raise the server's `ulimit -n`"
    ))
}
