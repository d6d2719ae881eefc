//! One command's test: opens the devices, places the ends on cores and threads, and prints what they found.

use std::os::unix::net::UnixStream;
use std::thread::{self, ScopedJoinHandle};

use xroce::{Config, Counters, Device, ErrorKind, PrivateLink};
use xroce_console::allowed_cpus;

use crate::conductor::{Crew, catch_interrupts};
use crate::cores::{halves, pin};
use crate::end::End;
use crate::endpoint::offered_mtu_bytes;
use crate::error::{Error, Result, ensure};
use crate::host::Host;
use crate::meeting::Meeting;
use crate::output::{Path, Printer, Recorder};
use crate::plan::{Link, Place, Plan};
use crate::task::{self, Task};
use crate::workload::{Length, Role};

/// Room for RoCE MTU 4096 and its headers.
const VETH_MTU_BYTES: u32 = 4200;

/// The ends that one thread runs, and the cores that it may use.
type Job<'a> = (Vec<(End<'a>, Meeting)>, &'a [u32]);

pub fn run(plan: &Plan) -> Result<()> {
    let threads = plan.workload.map_or(1, |workload| workload.threads);
    match &plan.place {
        Place::Network { interface, server, port } => {
            run_one_side(plan, threads, interface, server.as_deref(), *port)
        }
        Place::Local(link) => run_both_sides(plan, threads, *link),
    }
}

/// Opens a network's device on the plan's cores. What is wrong with this end is said before waiting for the other.
pub fn open(plan: &Plan, interface: &str) -> Result<(Device, Vec<u32>)> {
    let cpus = if plan.cpus.is_empty() { allowed_cpus()? } else { plan.cpus.clone() };
    pin(&cpus)?;
    let device = Device::open(interface, &plan.device)?;
    device.check_port()?;
    offered_mtu_bytes(&device, &plan.tuning)?;
    plan.tuning.gid_index.map(|index| device.gid(index.into())).transpose()?;
    Ok((device, cpus))
}

fn run_one_side(plan: &Plan, threads: usize, interface: &str, server: Option<&str>, port: u16) -> Result<()> {
    let (device, cpus) = open(plan, interface)?;
    let printer = Printer::new(&Path::new(interface, &[&device], cpus.clone()), &plan.style);
    let rdma = plan.may_meet_over_rdma.then_some(&device);
    let (role, meetings) = match server {
        Some(server) => {
            check_cores(threads, &cpus)?;
            let meet = |_| Meeting::with_server(server, port, interface, rdma.filter(|_| threads == 1));
            (Role::Client, (0..threads).map(meet).collect::<Result<_>>()?)
        }
        None => (Role::Server, Meeting::with_client(port, rdma, &printer)?),
    };
    let (host, threads) = (Host::this(Some(interface)), meetings.len());
    let (crew, recorder) = (Crew::new(threads), Recorder::new(printer.clone(), threads, plan.style.interval));
    let job = |(thread, meeting)| {
        let (device, host, conductor, recorder) = (&device, &host, &crew, &recorder);
        let end = End { plan, role, device, host, thread, shares_thread: false, conductor, recorder };
        (vec![(end, meeting)], share(&cpus, thread, threads))
    };
    let outcome = perform(meetings.into_iter().enumerate().map(job).collect(), &crew);
    conclude(plan, &printer, recorder, &device.counters(), outcome)
}

fn run_both_sides(plan: &Plan, threads: usize, link: Option<Link>) -> Result<()> {
    let cpus = if plan.cpus.is_empty() {
        allowed_cpus()?.into_iter().take(2 * threads).collect()
    } else {
        plan.cpus.clone()
    };
    pin(&cpus)?;
    check_cores(threads, &cpus)?;
    let sides = if cpus.len() < 2 * threads { [&cpus[..]; 2] } else { halves(&cpus) };
    let (link, devices) = open_pair(plan, link, sides)?;
    let printer = Printer::new(&Path::new(link, &devices.each_ref(), cpus.clone()), &plan.style);
    let recorders = [Recorder::new(printer.clone(), threads, plan.style.interval), Recorder::silent(None)];
    let (host, crew) = (Host::this(None), Crew::new(threads));

    // An end that sleeps on events needs a thread of its own.
    let shares_thread = cpus.len() < 2 * threads && !plan.tuning.events;
    let mut jobs = Vec::new();
    for thread in 0..threads {
        let (near, far) = UnixStream::pair()?;
        let job = |side: usize, role, stream| -> Result<Job> {
            let (device, recorder) = (&devices[side], &recorders[side]);
            let end =
                End { plan, role, device, host: &host, thread, shares_thread, conductor: &crew, recorder };
            Ok((vec![(end, Meeting::local(stream)?)], share(sides[side], thread, threads)))
        };
        let (mut client, mut server) = (job(0, Role::Client, near)?, job(1, Role::Server, far)?);
        if shares_thread {
            client.0.append(&mut server.0);
        }
        jobs.extend([client, server].into_iter().filter(|(ends, _)| !ends.is_empty()));
    }
    let outcome = perform(jobs, &crew);
    let mut counters = devices[0].counters();
    counters += devices[1].counters();
    let [recorder, _] = recorders;
    conclude(plan, &printer, recorder, &counters, outcome)
}

fn check_cores(threads: usize, cpus: &[u32]) -> Result<()> {
    let cores = cpus.len();
    ensure!(
        threads <= cores,
        "--threads {threads} needs a core for each, and has {cores}; lower it, or widen --cpus"
    );
    Ok(())
}

/// A lone thread has all of the cores. Several have one each, as far as they go.
fn share(cpus: &[u32], thread: usize, threads: usize) -> &[u32] {
    if threads == 1 { cpus } else { std::slice::from_ref(&cpus[thread % cpus.len()]) }
}

/// Runs the first job on this thread, and the others beside it. Of several errors it returns the one nearest the cause.
fn perform(mut jobs: Vec<Job<'_>>, crew: &Crew) -> Result<()> {
    catch_interrupts()?;
    let run = |(ends, cpus): Job<'_>| -> Vec<Error> {
        pin(cpus).expect("the process is pinned to these cores and more");
        let tasks = ends.into_iter().map(|(end, meeting)| Task::new(end.run(meeting))).collect();
        let mut errors = Vec::new();
        task::run_all(tasks, |outcome| errors.extend(outcome.err().inspect(|_| crew.note_failure())));
        errors
    };
    let first = jobs.remove(0);
    let errors = thread::scope(|scope| {
        let others: Vec<_> = jobs.into_iter().map(|job| scope.spawn(|| run(job))).collect();
        let mut errors = run(first);
        errors.extend(others.into_iter().flat_map(join));
        errors
    });
    errors.into_iter().min_by_key(|error| error.cause).map_or(Ok(()), Err)
}

/// Prints whatever was measured, however the run ended, and holds it to the limits.
fn conclude(
    plan: &Plan,
    printer: &Printer,
    recorder: Recorder,
    counters: &Counters,
    outcome: Result<()>,
) -> Result<()> {
    let Some(record) = recorder.finish()? else { return outcome };
    let is_expected = |error: &Error| error.is_interrupt() && record.setup.workload.length == Length::Endless;
    let error = outcome.err().filter(|error| !is_expected(error));
    printer.end(&record, counters, error.as_ref())?;
    error.map_or_else(|| plan.limits.check(&record.rows, &plan.style), Err)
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

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
