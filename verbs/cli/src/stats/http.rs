//! Answers one GET on each connection. Each has a thread and a deadline, and when there are too many the oldest
//! that is waiting for its client makes room, so no client can keep another out.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

const MAX_CLIENTS: usize = 128;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// For sending the request, and again for taking the response.
const CLIENT_TIME: Duration = Duration::from_secs(10);
/// Out of descriptors or threads, accepting must not spin.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Response {
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: Arc<str>,
}

impl Response {
    pub fn new(status: &'static str, text: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: text.into() }
    }
}

struct Client {
    stream: TcpStream,
    is_being_served: AtomicBool,
}

/// `respond` is given the path, without its query.
pub fn serve(listener: &TcpListener, respond: impl Fn(&str) -> Response + Sync) -> ! {
    let (mut clients, respond) = (VecDeque::new(), &respond);
    thread::scope(|scope| {
        loop {
            let started = listener.accept().and_then(|(stream, _)| {
                make_room(&mut clients)?;
                let client = Arc::new(Client { stream, is_being_served: AtomicBool::new(false) });
                clients.push_back(Arc::downgrade(&client));
                thread::Builder::new().spawn_scoped(scope, move || client.answer(respond))
            });
            if started.is_err() {
                thread::sleep(RETRY_INTERVAL);
            }
        }
    })
}

fn make_room(clients: &mut VecDeque<Weak<Client>>) -> io::Result<()> {
    clients.retain(|client| client.strong_count() != 0);
    if clients.len() >= MAX_CLIENTS {
        let is_silent =
            |it: &Weak<Client>| it.upgrade().is_none_or(|it| !it.is_being_served.load(Ordering::Relaxed));
        // One that waits for the metrics would keep its thread.
        let oldest = clients.remove(clients.iter().position(is_silent).ok_or(io::ErrorKind::ResourceBusy)?);
        if let Some(client) = oldest.as_ref().and_then(Weak::upgrade) {
            let _ = client.stream.shutdown(Shutdown::Both);
        }
    }
    Ok(())
}

impl Client {
    fn answer(&self, respond: impl Fn(&str) -> Response) -> io::Result<()> {
        let request = self.read_request()?;
        self.is_being_served.store(true, Ordering::Relaxed);
        let Response { status, content_type, body } = match &request {
            Some((method, path)) if method == "GET" || method == "HEAD" => respond(path),
            Some(_) => Response::new("405 Method Not Allowed", "Use GET.\n"),
            None => Response::new("400 Bad Request", "That is no HTTP request, or too long a one.\n"),
        };
        self.is_being_served.store(false, Ordering::Relaxed);
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             X-Content-Type-Options: nosniff\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        let body = if request.is_some_and(|(method, _)| method == "HEAD") { "" } else { &body };
        let mut stream = Timed::new(&self.stream);
        stream.write_all(head.as_bytes())?;
        stream.write_all(body.as_bytes())?;
        // Closing with bytes unread would reset the connection, and could take the response with it.
        self.stream.shutdown(Shutdown::Write)?;
        io::copy(&mut stream.take(MAX_REQUEST_BYTES as u64), &mut io::sink()).map(drop)
    }

    /// Its method and path, unless it is malformed.
    fn read_request(&self) -> io::Result<Option<(String, String)>> {
        let (mut stream, mut bytes, mut filled) = (Timed::new(&self.stream), [0; MAX_REQUEST_BYTES], 0);
        while filled < bytes.len() {
            match stream.read(&mut bytes[filled..])? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                more => filled += more,
            }
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&bytes[..filled]) {
                Ok(httparse::Status::Partial) => {}
                Ok(httparse::Status::Complete(_)) => {
                    let path = request.path.and_then(|target| target.split('?').next());
                    return Ok(request.method.map(str::to_owned).zip(path.map(str::to_owned)));
                }
                Err(_) => break,
            }
        }
        Ok(None)
    }
}

/// A socket's own timeout starts again with each call, so a trickle of bytes would never reach it.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    fn new(stream: &'a TcpStream) -> Self {
        Self { stream, deadline: Instant::now() + CLIENT_TIME }
    }

    fn left(&self) -> io::Result<Duration> {
        self.deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.left()?))?;
        self.stream.read(buffer)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
