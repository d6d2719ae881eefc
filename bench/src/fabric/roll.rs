//! The servers of a fabric: finding out which are there, and having some of them test others from a common start.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use crate::conductor::is_interrupted;
use crate::error::{Error, Result};
use crate::exchange::tcp;
use crate::launch::join;
use crate::orders::{self, Done, Go, Line, Order, Reply, Request, Welcome};
use crate::secret::{Challenge, Purpose, Secret};

/// A server gives up on reaching another after 5 s.
const READY_PATIENCE: Duration = Duration::from_secs(15);
/// Beyond the time of an order's rounds, for a slow link to drain or a queue pair to fail.
const DONE_PATIENCE: Duration = Duration::from_secs(60);

/// A server that has answered.
pub struct Present {
    place: tcp::Server,
    pub welcome: Welcome,
}

/// Asks all hosts at once, so that those that are down cost their time once.
pub fn call(names: &[String], port: u16, interface: Option<&str>, secret: &Secret) -> Vec<Result<Present>> {
    let ask = |name: &String| {
        let place = tcp::Server::find(name, port, interface)?;
        let (_, welcome) = request(&place, tcp::HEAD_START, secret, None)?;
        Ok(Present { place, welcome })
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
) -> Result<(Line, Welcome)> {
    let mut stream = place.connect(patience)?;
    stream.write_all(&orders::GREETING)?;
    let mut line = Line::new(stream, orders::MAX_REPLY_BYTES)?;
    let challenge =
        line.receive::<std::result::Result<Challenge, String>>(orders::PROMPTLY)?.map_err(Error::new)?;
    line.send(&Request { proof: secret.prove(Purpose::Order, &challenge), order })?;
    match line.receive(orders::PROMPTLY)? {
        Reply::Welcome(welcome) => Ok((line, welcome)),
        Reply::Refused(reason) => Err(Error::new(reason)),
        Reply::Ready | Reply::Done(_) => Err(out_of_turn()),
    }
}

fn out_of_turn() -> Error {
    Error::new("its server spoke out of turn; run the same release of xroce-bench on every host")
}

/// An order that is under way, or what came of it.
type Progress = std::result::Result<Line, Done>;

fn failure(error: Error) -> Done {
    Done { error: Some(error.to_string()), ..Done::default() }
}

/// Places each server's orders on a thread, and no more after one that failed, so that a dead host holds up no other.
fn place(orders: &[(&Present, Order)], secret: &Secret) -> Vec<Progress> {
    let mut by_server = BTreeMap::<_, Vec<_>>::new();
    for (number, (server, order)) in orders.iter().enumerate() {
        by_server.entry(server.welcome.identity).or_default().push((number, server, order));
    }
    let place_in_turn = |orders: Vec<(usize, &&Present, &Order)>| {
        let mut error = None;
        let place = |(number, server, order): (usize, &&Present, &Order)| {
            if error.is_none() && !is_interrupted() {
                match request(&server.place, Duration::ZERO, secret, Some(order.clone())) {
                    Ok((line, _)) => return (number, Ok(line)),
                    Err(first) => error = Some(first.to_string()),
                }
            }
            (number, Err(Done { error: error.clone(), ..Done::default() }))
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
pub fn run_together(orders: Vec<(&Present, Order)>, time: Duration, secret: &Secret) -> (Instant, Vec<Done>) {
    let placed = place(&orders, secret);
    let deadline = Instant::now() + READY_PATIENCE;
    let await_ready = |mut line: Line| match line.receive_by(deadline, is_interrupted).map_err(failure)? {
        Some(Reply::Ready) => Ok(line),
        Some(Reply::Done(done)) => Err(done),
        Some(_) => Err(failure(out_of_turn())),
        None => Err(Done::default()),
    };
    let mut running: Vec<_> = placed.into_iter().map(|it| it.and_then(await_ready)).collect();
    let start = Instant::now();
    // A line that has broken shows when it is read.
    running.iter().flatten().for_each(|line| _ = line.send(&Go));

    let mut deadline = start + time + DONE_PATIENCE;
    let mut is_stopped = false;
    while let Some(place) = running.iter().position(Progress::is_ok) {
        let Ok(line) = &mut running[place] else { break };
        running[place] = match line.receive_by(deadline, || !is_stopped && is_interrupted()) {
            Ok(Some(Reply::Done(done))) => Err(done),
            Ok(Some(_)) => Err(failure(out_of_turn())),
            Err(error) => Err(failure(error)),
            Ok(None) => {
                running.iter().flatten().for_each(Line::stop);
                (is_stopped, deadline) = (true, Instant::now() + orders::PROMPTLY);
                continue;
            }
        };
    }
    (start, running.into_iter().filter_map(Progress::err).collect())
}
