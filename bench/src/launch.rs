//! Opens the devices, places the ends on cores and threads, and prints what they found.

use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::thread::{self, ScopedJoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use xroce::{Config, Counters, Device, ErrorKind, PrivateLink};

use crate::end::{End, Outcome};
use crate::endpoint::offered_mtu_bytes;
use crate::error::{Error, Result, ensure};
use crate::exchange::{Channel, Lobby, Peer, tcp};
use crate::managed::{self, NOT_WITH_PERFTEST};
use crate::output::{self, Path, Printer};
use crate::plan::{Link, Place, Plan};
use crate::task::Task;
use crate::workload::Role;

/// Room for RoCE MTU 4096 and its headers.
const VETH_MTU_BYTES: u32 = 4200;

pub fn run(plan: &Plan) -> Result<()> {
    let (path, outcome, counters) = match &plan.place {
        Place::Network { interface, server, port } => run_one_end(plan, interface, server.as_deref(), *port)?,
        Place::Local(link) => run_both_ends(plan, *link)?,
    };
    match plan.style.json {
        true => output::print(output::document(&path, &outcome.setup, &outcome.rows, &counters)),
        false => Ok(()),
    }
}

fn run_one_end(
    plan: &Plan,
    interface: &str,
    server: Option<&str>,
    port: u16,
) -> Result<(Path, Outcome, Counters)> {
    let cpus = if plan.cpus.is_empty() { allowed_cpus()? } else { plan.cpus.clone() };
    pin(&cpus)?;
    let device = Device::open(interface, &plan.device)?;
    device.check_port()?;
    // What is wrong with this end is said before waiting for the other.
    offered_mtu_bytes(&device, &plan.tuning)?;
    plan.tuning.gid_index.map(|index| device.gid(index.into())).transpose()?;

    let path = Path::new(interface, &[&device], cpus);
    let printer = Printer::new(&path, plan.style);
    let (role, stream) = match server {
        Some(server) => {
            let advise = |error| match plan.workload.managed {
                true => Error::new(format!("{error} ({NOT_WITH_PERFTEST})")),
                false => error,
            };
            (Role::Client, tcp::connect(server, port).map_err(advise)?)
        }
        None => {
            let lobby = Lobby::new(tcp::listen(port)?, Peer::is_version)?;
            printer.waiting(port)?;
            match plan.workload.managed {
                true => (Role::Server, managed::await_client(&device, lobby, port)?),
                false => (Role::Server, lobby.await_client()?),
            }
        }
    };
    let source: IpAddr = stream.local_addr()?.ip().to_canonical();
    let channel = Channel::new(stream)?;
    let end =
        End { plan, role, device: &device, channel, source: Some(source), shares_thread: false, printer };
    let outcome = Task::new(end.run()).finish()?;
    Ok((path, outcome, device.counters()))
}

fn run_both_ends(plan: &Plan, link: Option<Link>) -> Result<(Path, Outcome, Counters)> {
    let cpus =
        if plan.cpus.is_empty() { allowed_cpus()?.into_iter().take(2).collect() } else { plan.cpus.clone() };
    pin(&cpus)?;
    let (link, devices) = open_pair(plan, link, halves(&cpus))?;
    let path = Path::new(link, &devices.each_ref(), cpus.clone());

    // An end that sleeps on events needs a thread of its own.
    let shares_thread = cpus.len() == 1 && !plan.tuning.events;
    let (near, far) = UnixStream::pair()?;
    let end = |role, device, stream: UnixStream, printer| -> Result<End> {
        Ok(End { plan, role, device, channel: Channel::new(stream)?, source: None, shares_thread, printer })
    };
    let ends = [
        end(Role::Client, &devices[0], near, Printer::new(&path, plan.style))?,
        end(Role::Server, &devices[1], far, Printer::SILENT)?,
    ];
    let outcome = match if shares_thread { on_this_thread(ends) } else { on_two_threads(ends, halves(&cpus)) }
    {
        [Ok(client), Ok(_)] => client,
        [Err(client), Err(server)] => return Err(if client.secondhand { server } else { client }),
        [Err(error), _] | [_, Err(error)] => return Err(error),
    };
    let mut counters = devices[0].counters();
    counters += devices[1].counters();
    Ok((path, outcome, counters))
}

fn on_this_thread(ends: [End; 2]) -> [Result<Outcome>; 2] {
    let [mut client, mut server] = ends.map(|end| Task::new(end.run()));
    while !(client.step() & server.step()) {}
    [client.finish(), server.finish()]
}

fn on_two_threads([client, server]: [End; 2], cpus: [&[u32]; 2]) -> [Result<Outcome>; 2] {
    let run = |end: End, cpus| pin(cpus).and_then(|()| Task::new(end.run()).finish());
    thread::scope(|scope| {
        let server = scope.spawn(|| run(server, cpus[1]));
        [run(client, cpus[0]), join(server)]
    })
}

/// The link's name, and the client's device and the server's.
fn open_pair(plan: &Plan, link: Option<Link>, cpus: [&[u32]; 2]) -> Result<(&'static str, [Device; 2])> {
    let configs = halves(&plan.device.cores).map(|cores| {
        let mut config = plan.device.clone();
        config.cores = cores.to_vec();
        config
    });
    if link != Some(Link::Memory) {
        match open_veth(&configs, cpus) {
            Ok(devices) => return Ok(("veth", devices)),
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(error.into()),
            Err(error) if link.is_some() => return Err(Error::new(format!("{error}; or use --link memory"))),
            Err(_) => crate::error::remark(
                "a veth pair needs root, so the ends are joined in memory; use sudo to run over AF_XDP",
            ),
        }
    }
    Ok(("memory", Device::memory_pair(&configs[0], &configs[1])?))
}

fn open_veth(configs: &[Config; 2], cpus: [&[u32]; 2]) -> xroce::Result<[Device; 2]> {
    let named = configs[0].queues.iter().flatten().map(|queue| queue + 1);
    let queues = named.chain([configs[0].workers, configs[0].cores.len() as u32]).max().unwrap_or(1);
    let link = PrivateLink::new(VETH_MTU_BYTES, queues)?;
    // A device's threads inherit the namespace and the cores of the thread that opens it.
    let open = |side: usize| {
        link.enter(side)?;
        pin(cpus[side]).expect("the process is pinned to these cores and more");
        Device::open(PrivateLink::INTERFACE, &configs[side])
    };
    let [client, server] =
        thread::scope(|scope| [0, 1].map(|side| scope.spawn(move || open(side))).map(join));
    Ok([client?, server?])
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The client's share and the server's. A single core serves both.
fn halves(cores: &[u32]) -> [&[u32]; 2] {
    if cores.len() < 2 { [cores; 2] } else { cores.split_at(cores.len().div_ceil(2)).into() }
}

fn allowed_cpus() -> Result<Vec<u32>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u32).collect())
}

/// Confines the calling thread, and those that it starts, to `cpus`.
fn pin(cpus: &[u32]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().map(|&cpu| cpu as usize).filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
    // The kernel silently leaves out the cores that it cannot give, so look at what it made of them.
    let granted = sched_setaffinity(None, &set).map_or(Ok(Vec::new()), |()| allowed_cpus())?;
    for cpu in cpus {
        ensure!(
            granted.contains(cpu),
            "core {cpu} is not available; give --cpus cores that `lscpu` lists and the cpuset allows"
        );
    }
    Ok(())
}
