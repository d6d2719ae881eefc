//! The crate's tokio layer from outside: its examples as an ordinary user, and stock rping as its peer.

use std::process::Command;

use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use xroce::Remote;
use xroce_lab::{
    GUEST_LIMIT, Host, INTERFACE, LIMIT, Output, Process, Wire, binary, poll, require, veth_pair,
};

use crate::support::{finish, xroce_run};
use crate::users::{Installation, NOBODY, as_user};

struct Example {
    name: &'static str,
    installation: Installation,
}

impl Example {
    fn new(name: &'static str) -> Self {
        let installation = Installation::new();
        installation.add(binary(&format!("examples/{name}")));
        Self { name, installation }
    }

    fn command(&self, host: &Host, line: &str) -> Command {
        let (mut command, home) = (as_user(host, NOBODY), self.installation.path());
        command.arg(home.join(self.name)).args(line.split(' ')).current_dir(home);
        command
    }

    /// Runs a client, again if its server was not yet listening.
    #[track_caller]
    fn ask(&self, host: &Host, line: &str) -> Output {
        let attempt = || {
            Some(finish(&mut self.command(host, line))).filter(|it| !it.stderr.contains("nothing listens"))
        };
        poll(LIMIT, attempt).expect("the server never listens")
    }

    /// Runs a test within one host, and between two. It gets the client's host, the server's, the interface and the address.
    fn on_both_links(&self, test: impl Fn(&Host, &Host, &str, &str)) {
        let [near, far] = &veth_pair(Wire::default());
        test(near, near, "lo", "localhost");
        test(near, far, INTERFACE, &far.ipv4.to_string());
    }
}

#[test]
fn the_echo_example_echoes() {
    require!("setpriv");
    let echo = Example::new("echo");
    echo.on_both_links(|near, far, interface, server| {
        let _server = Process::spawn(&mut echo.command(far, interface));
        for text in ["héllo", &"long".repeat(20_000)] {
            assert!(
                echo.ask(near, &format!("{interface} {server} {text}")).succeeded().stdout
                    == format!("{text}\n")
            );
        }
    });
}

#[test]
fn a_server_whose_clients_are_idle_has_no_thread_that_runs() {
    require!("setpriv");
    let (echo, [near, far]) = (Example::new("echo"), &veth_pair(Wire::default()));
    let server = Process::spawn(&mut echo.command(far, INTERFACE));
    echo.ask(near, &format!("{INTERFACE} {} first", far.ipv4)).succeeded();
    let _idle = on_host(near, async |host| xroce::tokio::Channel::new(host.connect((far.ipv4, 7471)).await?));
    let ticks = || {
        procfs::process::Process::new(server.id() as i32)
            .unwrap()
            .stat()
            .map(|it| it.utime + it.stime)
            .unwrap()
    };
    let before = ticks();
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(ticks() - before <= 2, "{} ticks", ticks() - before);
}

#[test]
fn the_store_example_reads_what_was_put() {
    require!("setpriv");
    let kv = Example::new("kv");
    kv.on_both_links(|near, far, interface, server| {
        let _server = Process::spawn(&mut kv.command(far, interface));
        let ask = |words: &str| kv.ask(near, &format!("{interface} {server} {words}"));
        assert!(ask("colour").stderr.contains("no such key"));
        ["colour green", "shape round", "colour red"]
            .into_iter()
            .for_each(|words| drop(ask(words).succeeded()));
        assert!(ask(&format!("colour {}", "x".repeat(245))).stderr.contains("must fit 250 bytes"));
        assert_eq!(["colour", "shape"].map(|key| ask(key).succeeded().stdout), ["red\n", "round\n"]);
    });
}

#[test]
fn the_copy_example_copies_and_overwrites_nothing() {
    require!("setpriv");
    let copy = Example::new("copy");
    let (home, data) =
        (copy.installation.path(), (0..3_000_001u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    std::fs::write(home.join("old"), &data).unwrap();
    copy.on_both_links(|near, far, interface, server| {
        let receiver = Process::spawn(&mut copy.command(far, &format!("{interface} {interface}.new")));
        copy.ask(near, &format!("{interface} old {server}")).succeeded();
        receiver.succeed(LIMIT);
        assert!(std::fs::read(home.join(format!("{interface}.new"))).unwrap() == data);
        assert!(
            finish(&mut copy.command(far, &format!("{interface} old"))).stderr.contains("old: File exists")
        );
    });
}

const PINGS: usize = 5;
pub const RPING: &str = "rping -c -V -C 5 -S 20001 -a";

/// Plays rping's server to the client that `start` starts. That names a source, which is read, and then a sink, to which
/// the same bytes are written. Each step is answered with a message.
pub fn serve_rping<T>(host: &Host, start: impl FnOnce() -> T) -> T {
    on_host(host, async |host| {
        let listener = host.listen("0.0.0.0:7174")?;
        let (client, connection) = (start(), listener.accept().await?);
        let (mut ping, mut pings) = (None, 0);
        while let Some(message) = connection.receive(16).await? {
            let word = |at: usize| u32::from_be_bytes(message[at..at + 4].try_into().unwrap());
            let remote = Remote { address: u64::from(word(0)) << 32 | u64::from(word(4)), key: word(8) };
            match ping.take() {
                None => ping = Some(connection.read(remote, word(12) as usize).await?),
                Some(ping) => {
                    pings += connection.write(remote, ping).await?.starts_with(b"rdma-ping-") as usize
                }
            }
            connection.send(message).await?;
        }
        assert_eq!(pings, PINGS);
        Ok(client)
    })
    .0
}

/// Returns the runtime too, without which no connection lasts.
fn on_host<T>(host: &Host, work: impl AsyncFnOnce(xroce::tokio::Host) -> xroce::Result<T>) -> (T, Runtime) {
    let device = host.run(|| xroce::Device::open(INTERFACE, &xroce::Config::default())).unwrap();
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let work = async { timeout(GUEST_LIMIT, work(xroce::tokio::Host::new(&device).unwrap())).await };
    (runtime.block_on(work).unwrap().unwrap(), runtime)
}

#[test]
fn a_connection_serves_stock_rping() {
    require!("rping");
    let [near, far] = &veth_pair(Wire::default());
    let start = || Process::spawn(xroce_run(near, "env").args(RPING.split(' ')).arg(far.ipv4.to_string()));
    serve_rping(far, start).succeed(LIMIT);
}
