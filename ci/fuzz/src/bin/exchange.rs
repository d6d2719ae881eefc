//! Two whole ends of the benchmark, on devices joined in memory, whose side channel is tampered with.
//!
//! Each item that an end writes may be changed, dropped, repeated or preceded by another. So the input
//! reaches not only the decoders but whatever believes them: layouts, credits, checks and the table.
//! An end may fail, in one line of plain text, but never panic.
#![no_main]

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use xroce::{Config, Device};
use xroce_bench::fuzzing::{
    self, Atomic, Command, Connection, Crew, End, Few, Findings, Format, Greeting, Hello, Host, Latency,
    Layout, Length, Meeting, Metric, Note, Path, Plan, Printer, Rate, Recorder, Role, Sizes, Style, Tally,
    Task, Test, Verb, Workload,
};
use xroce_fuzz::{Input, reached, script};

const STEP_BYTES: usize = 16;
/// Ends look at the side channel once a millisecond, so this long without a word means that they are stuck.
const SILENCE: Duration = Duration::from_millis(3);
const MAX_TURNS: usize = 4000;

static DEVICES: LazyLock<[Device; 2]> =
    LazyLock::new(|| Device::memory_pair(&Config::default(), &Config::default()).unwrap());
/// Short queues and a short timeout. Each run puts its own workload in.
static PLAN: LazyLock<Plan> = LazyLock::new(|| Command::parse_line("write-bw --local -t 8 -r 16 -o 4 -u 6"));
static ITEMS_WRITTEN: AtomicUsize = AtomicUsize::new(0);

xroce_fuzz::steps! {
    Overwrite, Truncate, Repeat, Close, InsertBytes, InsertNote,
    /// Puts another number in the place of one in a note.
    Renumber,
    ReplaceByHello,
}

fn number(input: &mut Input) -> u64 {
    let small = u64::from(input.byte());
    input.pick(&[small, small << 8, 1 << (small % 64), (1 << (small % 64)) - 1, u64::MAX - small])
}

fn workload(input: &mut Input, number: impl Fn(&mut Input) -> u64) -> Workload {
    let verb = input.pick(&[Verb::Write, Verb::Read, Verb::Send, Verb::Atomic]);
    let test = Test { verb, metric: input.pick(&[Metric::Bandwidth, Metric::Latency]) };
    let (connection, flags) = (input.pick(&[Connection::Rc, Connection::Uc, Connection::Ud]), input.byte());
    let flag = |bit: u8| flags >> bit & 1 != 0;
    let (bytes, count, queue_pairs) = (number(input), number(input), number(input) as usize);
    Workload {
        test,
        connection,
        verify: flag(0),
        bidirectional: flag(1),
        atomic: if flag(2) { Atomic::CmpAndSwap } else { Atomic::FetchAndAdd },
        sizes: [Sizes::Listed(Few::one(bytes)), Sizes::Usual, Sizes::All][usize::from(flags >> 3 & 3) % 3],
        length: if flag(5) { Length::Timed(Duration::from_micros(count)) } else { Length::Iterations(count) },
        managed: flag(6),
        reversed: flag(7),
        queue_pairs,
        ..Workload::usual(test)
    }
}

fn note(input: &mut Input) -> Vec<u8> {
    let (kind, qp, count) = (input.byte() % 7, number(input) as usize, number(input));
    let figure = input.pick(&[1.0, 0.0, -1.0, f64::MAX, f64::MIN_POSITIVE]);
    line(&match kind {
        0 => Note::Credit { qp, limit: count },
        1 => Note::Completed { qp, count },
        2 => Note::Finished { messages: count },
        4 => Note::Stop,
        5 => Note::Sent { packets: count },
        6 => Note::Tally(Tally { received_packets: count, stops: input.flag() }),
        _ => Note::Findings(Box::new(Findings {
            rate: input.flag().then_some(Rate {
                messages: count,
                per_second: figure,
                peak_per_second: figure,
            }),
            latency: input.flag().then(|| Latency {
                iterations: count,
                max_us: figure,
                ..Latency::default()
            }),
            lost_messages: count,
            verified_messages: qp as u64,
        })),
    })
}

fn line(note: &Note) -> Vec<u8> {
    [serde_json::to_vec(note).unwrap(), b"\n".to_vec()].concat()
}

fn renumber(item: &mut Vec<u8>, input: &mut Input) {
    let starts: Vec<_> =
        (1..item.len()).filter(|&at| item[at - 1] == b':' && item[at].is_ascii_digit()).collect();
    if let Some(&start) = input.recent(&starts) {
        let digits = item[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        item.splice(start..start + digits, number(input).to_string().into_bytes());
    }
}

/// Plans a workload as a server would, and says whether running it would take too much of the fuzzer's time.
fn is_large(workload: &Workload) -> bool {
    let Ok(sizes) = workload.check().and_then(|()| workload.message_sizes(4096)) else { return false };
    fuzzing::script(workload, &sizes);
    let verified = Workload { verify: true, ..*workload };
    let layout = Layout::new(&verified, Role::Server, sizes[sizes.len() - 1], 4096);
    workload.queue_pairs > 8 || layout.region_bytes() > 3 << 20
}

/// One end's socket. The channel writes each item with one call.
struct Tampered {
    socket: UnixStream,
    /// Each starts with the number of the item that it is for.
    edits: Vec<Vec<u8>>,
    role: Role,
    poses_as_perftest: bool,
    items: u8,
    sent: Vec<u8>,
}

impl Tampered {
    fn edit(&self, item: &mut Vec<u8>, input: &mut Input) {
        match input.pick(Step::ALL) {
            Step::Overwrite => {
                let (at, count) = (input.byte().into(), input.byte() % 9);
                item.iter_mut().skip(at).take(count.into()).for_each(|byte| *byte = input.byte());
            }
            Step::Truncate => item.truncate(input.byte().into()),
            Step::Repeat => item.extend_from_within(..item.len().min(4096)),
            Step::Close => _ = self.socket.shutdown(Shutdown::Write),
            Step::InsertBytes => {
                let (at, count) = (usize::from(input.byte()).min(item.len()), input.byte().into());
                item.splice(at..at, input.bytes(count).iter().copied());
            }
            Step::InsertNote => _ = item.splice(..0, note(input)),
            Step::Renumber => renumber(item, input),
            Step::ReplaceByHello => {
                let workload = Some(workload(input, number));
                *item = line(&Note::Hello(Box::new(Hello {
                    workload,
                    host: Host::default(),
                    challenge: [0; _],
                })));
            }
        }
    }

    fn asks_for_too_much(&self) -> bool {
        let hello =
            self.sent.get(size_of::<Greeting>()..).and_then(|rest| rest.split(|&byte| byte == b'\n').next());
        matches!(hello.map(serde_json::from_slice), Some(Ok(Note::Hello(hello))) if hello.workload.as_ref().is_some_and(is_large))
    }
}

impl Write for Tampered {
    fn write(&mut self, original: &[u8]) -> io::Result<usize> {
        let mut item = original.to_vec();
        if self.poses_as_perftest && self.items == 0 {
            item[4..].fill(0);
        }
        for edit in self.edits.iter().filter(|edit| edit[0] == self.items) {
            self.edit(&mut item, &mut Input(&edit[1..]));
        }
        self.items = self.items.saturating_add(1);
        ITEMS_WRITTEN.fetch_add(1, Relaxed);
        if !self.sent.iter().skip(size_of::<Greeting>()).any(|&byte| byte == b'\n') {
            self.sent.extend(&item);
            if self.role == Role::Client && self.asks_for_too_much() {
                reached("a large workload, planned and not run");
                self.socket.shutdown(Shutdown::Write)?;
            }
        }
        self.socket.write(&item).map(|_| original.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Tampered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buffer)
    }
}

impl AsFd for Tampered {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn plan(workload: Workload) -> Plan {
    Plan { workload: Some(workload), ..PLAN.clone() }
}

async fn run_end(plan: &Plan, role: Role, stream: Tampered) {
    let device = &DEVICES[role as usize];
    let path = Path::new("memory", &[device], Vec::new());
    let (recorder, host, conductor) =
        (&Recorder::new(Printer::new(&path, &plan.style), 1, None), &Host::default(), &Crew::new(1));
    let end = End { plan, role, device, host, thread: 0, shares_thread: true, conductor, recorder };
    let outcome = end.run(Meeting::local(stream).unwrap()).await;
    let record = recorder.finish().unwrap();
    for (record, format) in record.iter().flat_map(|record| [(record, Format::Table), (record, Format::Json)])
    {
        let printer = Printer::new(&path, &Style { format, ..Style::default() });
        printer.end(record, &device.counters(), outcome.as_ref().err()).unwrap();
    }
    match outcome {
        Ok(()) => reached(format_args!("finished, with a peer taken for {:?}", record.unwrap().setup.peer)),
        Err(error) => {
            let text = error.to_string();
            assert!(!text.contains(char::is_control), "{text:?}");
            let words =
                text.split([' ', ':']).take_while(|word| word.bytes().all(|byte| byte.is_ascii_lowercase()));
            reached(format_args!("failed: {}", words.take(5).collect::<Vec<_>>().join(" ")));
        }
    }
}

fn run(input: Input) {
    let mut steps = input.steps(STEP_BYTES, 8);
    let Some(mut terms) = steps.next() else { return };
    let poses_as_perftest = terms.flag();
    let workload = workload(&mut terms, |input| (input.byte() % 16).into());
    if workload.check().is_err() || is_large(&workload) {
        return;
    }
    let plans =
        [workload, if poses_as_perftest { workload } else { Workload::usual(workload.test) }].map(plan);
    let (steps, sockets): (Vec<_>, _) = (steps.collect(), UnixStream::pair().unwrap());
    let ends = [(Role::Client, sockets.0), (Role::Server, sockets.1)].map(|(role, socket)| {
        let own = steps.iter().filter(|step| step.0.len() > 1 && step.0[0] & 1 == role as u8);
        let edits = own.map(|step| [&[step.0[1] % 20], &step.0[2..]].concat()).collect();
        let stream = Tampered { socket, edits, role, poses_as_perftest, items: 0, sent: Vec::new() };
        Task::new(run_end(&plans[role as usize], role, stream))
    });
    let (mut ends, mut last_word, mut silent_turns) = (Vec::from(ends), Instant::now(), 0);
    for _ in 0..MAX_TURNS {
        let before = ITEMS_WRITTEN.load(Relaxed);
        ends.retain_mut(|end| end.step().is_none());
        if ends.is_empty() {
            return;
        }
        silent_turns += 1;
        if ITEMS_WRITTEN.load(Relaxed) != before {
            (last_word, silent_turns) = (Instant::now(), 0);
        } else if silent_turns > 100 && last_word.elapsed() > SILENCE {
            return;
        }
    }
}

/// Every test, undisturbed and with a note slipped in.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (verb, metric) in (0..4).flat_map(|verb| [(verb, 0), (verb, 1)]) {
        for (perftest, connection, flags) in
            [(0, 0, 0), (0, 0, 1), (0, 0, 3), (0, 1, 1), (0, 2, 1), (1, 0, 0), (1, 0, 2)]
        {
            let terms = [perftest, verb, metric, connection, flags, 8, 5, 1];
            seeds.push(script(STEP_BYTES, &[&terms]));
            seeds.push(script(STEP_BYTES, &[&terms, &[metric, 9, Step::InsertNote as u8, verb, 0, 0, 1]]));
        }
    }
    let hello = [0, 1, Step::ReplaceByHello as u8, 0, 0, 0, 1, 8, 0, 5, 0, 2];
    seeds.push(script(STEP_BYTES, &[&[0, 0, 0, 0, 0, 8, 5, 1], &hello]));
    seeds
}

xroce_fuzz::target!(run, seeds);
