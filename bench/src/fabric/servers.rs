//! The servers of a fabric: finding out which are there, and having some of them test others from a common start.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::time::{Duration, Instant};

use crate::conductor::is_interrupted;
use crate::error::{Error, Result};
use crate::exchange::{JsonLines, tcp};
use crate::launch::join;
use crate::orders::{self, Done, Go, Order, Reply, Request, Welcome};
use crate::secret::{Purpose, Secret};

/// A server gives up on reaching another after 5 s.
const READY_PATIENCE: Duration = Duration::from_secs(15);
/// Beyond the time of an order's rounds, for a slow link to drain or a queue pair to fail.
const DONE_PATIENCE: Duration = Duration::from_secs(60);

/// A server that has answered.
pub struct Server {
    place: tcp::Server,
    pub welcome: Welcome,
}

/// Asks all hosts at once, so that those that are down cost their time once.
pub fn greet(names: &[String], port: u16, interface: Option<&str>, secret: &Secret) -> Vec<Result<Server>> {
    let ask = |name: &String| {
        let place = tcp::Server::find(name, port, interface)?;
        let (_, welcome) = request(&place, tcp::HEAD_START, secret, None)?;
        Ok(Server { place, welcome })
    };
    std::thread::scope(|scope| {
        let asked: Vec<_> = names.iter().map(|name| scope.spawn(move || ask(name))).collect();
        asked.into_iter().map(join).collect()
    })
}

fn request(
    place: &tcp::Server,
    patience: Duration,
    secret: &Secret,
    order: Option<Order>,
) -> Result<(JsonLines, Welcome)> {
    let mut stream = place.connect(patience)?;
    stream.write_all(&orders::GREETING)?;
    let mut line = JsonLines::new(stream, orders::MAX_REPLY_BYTES)?;
    let challenge = match line.receive(orders::PROMPTLY)? {
        Reply::Challenge(challenge) => challenge,
        other => return Err(objection(other)),
    };
    line.send(&Request { proof: secret.prove(Purpose::Order, &challenge), order })?;
    match line.receive(orders::PROMPTLY)? {
        Reply::Welcome(welcome) => Ok((line, welcome)),
        other => Err(objection(other)),
    }
}

/// The error for a reply that is not the one that was due.
fn objection(reply: Reply) -> Error {
    match reply {
        Reply::Refused(reason) => Error::new(reason),
        _ => Error::new("its server spoke out of turn; run the same release of xroce-bench on every host"),
    }
}

/// Where an order stands.
enum State {
    UnderWay(JsonLines),
    Over(Done),
}

impl State {
    fn failed(error: Error) -> Self {
        Self::Over(Done { error: Some(error.to_string()), ..Done::default() })
    }

    /// `Done` ends an order at any time, and any other reply but the one that is due fails it.
    fn ended_by(reply: Reply) -> Self {
        match reply {
            Reply::Done(done) => Self::Over(done),
            other => Self::failed(objection(other)),
        }
    }

    fn line(&self) -> Option<&JsonLines> {
        if let Self::UnderWay(line) = self { Some(line) } else { None }
    }

    fn await_ready(self, deadline: Instant) -> Self {
        let Self::UnderWay(mut line) = self else { return self };
        match line.receive_by(deadline, is_interrupted) {
            Ok(Some(Reply::Ready)) => Self::UnderWay(line),
            Ok(Some(reply)) => Self::ended_by(reply),
            Ok(None) => Self::Over(Done::default()),
            Err(error) => Self::failed(error),
        }
    }
}

/// Places each server's orders on a thread, and no more after one that failed, so that a dead host holds up no other.
fn place(orders: &[(&Server, Order)], secret: &Secret) -> Vec<State> {
    let mut by_server = BTreeMap::<_, Vec<_>>::new();
    for (number, (server, order)) in orders.iter().enumerate() {
        by_server.entry(server.welcome.identity).or_default().push((number, server, order));
    }
    let place_in_turn = |orders: Vec<(usize, &&Server, &Order)>| {
        let mut error = None;
        let place = |(number, server, order): (usize, &&Server, &Order)| {
            if error.is_none() && !is_interrupted() {
                match request(&server.place, Duration::ZERO, secret, Some(order.clone())) {
                    Ok((line, _)) => return (number, State::UnderWay(line)),
                    Err(first) => error = Some(first.to_string()),
                }
            }
            (number, State::Over(Done { error: error.clone(), ..Done::default() }))
        };
        orders.into_iter().map(place).collect::<Vec<_>>()
    };
    let placed: BTreeMap<_, _> = std::thread::scope(|scope| {
        let threads: Vec<_> = by_server.into_values().map(|it| scope.spawn(|| place_in_turn(it))).collect();
        threads.into_iter().flat_map(join).collect()
    });
    placed.into_values().collect()
}

/// Has each server connect, starts them together, and returns when that was and what each found. The orders take `time`.
pub fn run_together(orders: Vec<(&Server, Order)>, time: Duration, secret: &Secret) -> (Instant, Vec<Done>) {
    let placed = place(&orders, secret);
    let deadline = Instant::now() + READY_PATIENCE;
    let mut states: VecDeque<_> = placed.into_iter().map(|it| it.await_ready(deadline)).collect();
    let start = Instant::now();
    // A line that has broken shows when it is read.
    states.iter().filter_map(State::line).for_each(|line| _ = line.send(&Go));

    let (mut deadline, mut is_stopped, mut found) = (start + time + DONE_PATIENCE, false, Vec::new());
    while let Some(state) = states.pop_front() {
        match state {
            State::Over(done) => found.push(done),
            State::UnderWay(mut line) => {
                match line.receive_by(deadline, || !is_stopped && is_interrupted()) {
                    Ok(Some(reply)) => states.push_front(State::ended_by(reply)),
                    Err(error) => states.push_front(State::failed(error)),
                    Ok(None) => {
                        states.push_front(State::UnderWay(line));
                        states.iter().filter_map(State::line).for_each(JsonLines::stop);
                        (is_stopped, deadline) = (true, Instant::now() + orders::PROMPTLY);
                    }
                }
            }
        }
    }
    (start, found)
}
