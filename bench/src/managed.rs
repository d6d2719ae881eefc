//! `-R`: the connection manager connects the queue pairs, on its own port with the exchange's number.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use xroce::cm::{self, Connection, Failure, Listener, Request};
use xroce::{ConnectOptions, Device, ErrorKind, GidEntry, QueuePair, RoceVersion};

use crate::endpoint::Endpoint;
use crate::error::{Error, Result, ensure};
use crate::exchange::KeyRecord;
use crate::exchange::tcp::HEAD_START;
use crate::session::Session;

pub enum Manager {
    Client { port: u16 },
    Server(Box<Listener>),
}

impl Manager {
    /// Connects all of the endpoint's queue pairs. perftest's `records` come only afterwards.
    pub async fn connect(
        &self,
        session: &mut Session<'_>,
        endpoint: &mut Endpoint,
        peer: IpAddr,
        records: Option<&[KeyRecord]>,
        mtu_bytes: usize,
    ) -> Result<()> {
        let GidEntry { version, index, .. } = *endpoint.source();
        ensure!(
            version == RoceVersion::V2,
            "-R connects over RoCEv2, and GID {index} is RoCEv1; leave out -R or -x"
        );
        for qp in 0..endpoint.workload().queue_pairs {
            let theirs = records.map(|records| &records[qp]);
            let keys = theirs.map(|theirs| [endpoint.key_record(qp).remote_key, theirs.remote_key]);
            let options = endpoint.options(qp, theirs, mtu_bytes);
            let connection = self.connect_one(session, endpoint.queue_pair(qp), peer, keys, &options).await?;
            endpoint.keep(connection);
        }
        Ok(())
    }

    /// Between xroce ends a request's private data is the sender's rkey, so that no stranger's is accepted.
    /// `keys` are this end's and the peer's.
    async fn connect_one(
        &self,
        session: &mut Session<'_>,
        queue_pair: &QueuePair,
        peer: IpAddr,
        keys: Option<[u32; 2]>,
        options: &ConnectOptions,
    ) -> Result<Connection> {
        let [ours, theirs] = [0, 1].map(|end| keys.map_or(Vec::new(), |keys| keys[end].to_be_bytes().into()));
        let listener = match self {
            Self::Server(listener) => listener,
            Self::Client { port } => {
                let start = Instant::now();
                loop {
                    // perftest starts to listen only after it has said that it is ready.
                    match cm::connect_with(queue_pair, SocketAddr::new(peer, *port), options, &ours) {
                        Err(Failure::Rejected { .. }) if keys.is_none() && start.elapsed() < HEAD_START => {
                            session.nap()
                        }
                        outcome => return Ok(outcome?),
                    }
                }
            }
        };
        let expected = |request: &Request| {
            request.peer_address().ip().to_canonical() == peer && request.private_data().starts_with(&theirs)
        };
        let request = session.wait(None, |_| Ok(waiting_request(listener)?.filter(expected))).await?;
        Ok(request.accept(queue_pair, options, &[])?)
    }
}

pub fn listen(device: &Device, port: u16) -> Result<Listener> {
    Ok(Listener::bind(device, (Ipv6Addr::UNSPECIFIED, port))?)
}

pub fn waiting_request(listener: &Listener) -> Result<Option<Request>> {
    match listener.next_request(Some(Duration::ZERO)) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        request => request.map(Some).map_err(Error::from),
    }
}
