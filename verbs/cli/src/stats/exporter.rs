//! `xroce stats --listen`: the Prometheus text, read anew for each scrape.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce_datapath::sync::Mutex;

use super::http::{self, Response};
use super::prometheus;
use super::report::Report;
use crate::tool::{self, Error, Result, Selection};

/// Scrapes that come this close together share a reading, so a flood of them costs the devices little.
const FRESH: Duration = Duration::from_millis(250);

/// A port alone is the loopback address's.
pub fn address(text: &str) -> std::result::Result<SocketAddr, &'static str> {
    let text = text.trim();
    let found = match text.strip_prefix(':').unwrap_or(text).parse() {
        Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next()),
    };
    found.ok_or("give a port up to 65535, or an address with one, such as 9791, 0.0.0.0:9791 or [::1]:9791")
}

/// Returns only on failure.
pub fn serve(address: SocketAddr, selection: &Selection) -> Result<ExitCode> {
    selection.holders()?;
    let listener = TcpListener::bind(address).map_err(|error| {
        Error::Other(format!(
            "cannot listen on {address}: {error}; choose a free port, and an address of this host"
        ))
    })?;
    tool::remark(format_args!("serving metrics at http://{}/metrics", listener.local_addr()?));
    let latest = Mutex::new(None::<(Instant, Response)>);
    http::serve(&listener, |path| {
        if path != "/metrics" {
            return Response::new("404 Not Found", "The metrics are at /metrics.\n");
        }
        let mut latest = latest.lock();
        latest.take_if(|(taken, _)| taken.elapsed() > FRESH);
        let (_, response) = latest.get_or_insert_with(|| {
            let response = read(selection);
            (Instant::now(), response)
        });
        response.clone()
    })
}

fn read(selection: &Selection) -> Response {
    match Report::take(selection) {
        Ok((report, failures)) => Response {
            status: "200 OK",
            content_type: "text/plain; version=0.0.4; charset=utf-8",
            body: Arc::from(prometheus::render(&report, failures.len())),
        },
        Err(error) => Response::new("503 Service Unavailable", &format!("{error}\n")),
    }
}
