//! Two devices, and connections between them.

#[path = "../../src/tests/bytes.rs"]
mod bytes;

use std::process::Command;

use xroce::*;
use xroce_lab::{Exclusive, Host, INTERFACE, LIMIT, Process, Wire, exclusive, veth_pair};

pub use self::bytes::{contents, mend, pattern};

/// Two devices that have the machine's processors to themselves.
pub struct Pair {
    pub domains: [ProtectionDomain; 2],
    /// None for the memory link.
    pub hosts: Option<[Host; 2]>,
    _processors: Exclusive,
}

impl Pair {
    pub fn in_memory([first, second]: [&Config; 2]) -> Self {
        let _processors = exclusive();
        let domains = Device::memory_pair(first, second).unwrap().map(|it| it.create_domain().unwrap());
        Self { domains, hosts: None, _processors }
    }

    pub fn of(devices: [&Device; 2]) -> Self {
        Self { domains: devices.map(|it| it.create_domain().unwrap()), hosts: None, _processors: exclusive() }
    }

    /// Frames that worker N sends arrive on the peer's queue N.
    pub fn on_veth(wire: Wire, configs: [&Config; 2]) -> Self {
        Self::on_hosts(exclusive(), veth_pair(wire), configs)
    }

    pub fn on_hosts(_processors: Exclusive, hosts: [Host; 2], configs: [&Config; 2]) -> Self {
        let open = |side: usize| hosts[side].run(|| Device::open(INTERFACE, configs[side])).unwrap();
        let domains = [0, 1].map(|side| open(side).create_domain().unwrap());
        Self { domains, hosts: Some(hosts), _processors }
    }

    pub fn device(&self, side: usize) -> &Device {
        self.domains[side].device()
    }

    pub fn register(&self, side: usize, bytes: Vec<u8>) -> MemoryRegion {
        self.domains[side].register(bytes, Access::FULL).unwrap()
    }

    pub fn queues(&self) -> [CompletionQueue; 2] {
        [0, 1].map(|side| self.device(side).create_completion_queue(1024).unwrap())
    }

    /// A reliable connection whose ends start on these workers.
    pub fn connect(&self, queues: &[CompletionQueue; 2], workers: [usize; 2]) -> [QueuePair; 2] {
        let ends = [0, 1].map(|side| {
            let mut options = QueuePairOptions::reliable(&queues[side]);
            options.worker = Some(workers[side]);
            self.domains[side].create_queue_pair(&options).unwrap()
        });
        // A loaded machine may leave a worker waiting for a long time.
        let mut options = ConnectOptions::default();
        options.timeout = 21;
        ends[0].connect(ends[1].endpoint().unwrap(), &options).unwrap();
        ends[1].connect(ends[0].endpoint().unwrap(), &options).unwrap();
        ends
    }
}

/// Runs the calling test again, alone in a process that has the processors and must print no complaint.
pub fn in_own_process(test: impl FnOnce()) {
    const MARK: &str = "TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let _processors = exclusive();
    let (mut command, thread) = (Command::new(std::env::current_exe().unwrap()), std::thread::current());
    command.args(["--exact", thread.name().unwrap()]).env(MARK, "1");
    let output = Process::spawn(&mut command).succeed(LIMIT);
    assert!(output.stdout.contains("1 passed") && output.stderr.is_empty(), "{output}");
}

pub fn inline(workers: u32) -> Config {
    let mut config = Config::default();
    config.workers = workers;
    config
}

/// Workers on the first cores that this process may use, shared if they are too few.
pub fn pinned(workers: usize) -> Config {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let mut config = Config::default();
    config.cores = cores.cycle().take(workers).map(|core| core as u32).collect();
    config
}

/// The next completion, however it ended. Waiting yields, since workers may need this core.
#[track_caller]
pub fn next(queue: &CompletionQueue) -> Completion {
    let start = std::time::Instant::now();
    loop {
        if let Some(completion) = queue.poll().unwrap() {
            return completion;
        }
        assert!(start.elapsed() < LIMIT, "nothing completed");
        std::thread::yield_now();
    }
}

#[track_caller]
pub fn succeed(queue: &CompletionQueue) -> Completion {
    next(queue).ok().unwrap_or_else(|error| panic!("{error}"))
}
