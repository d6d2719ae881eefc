//! What has been done, by service and route, and what a run must have done to prove anything.

use std::fmt;
use std::ops::{AddAssign, Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::network::Route;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Rc,
    Uc,
    Ud,
    /// RC, connected by the connection manager.
    Cm,
}

/// Requests and bytes count once they have been checked. Queue pairs and endings count at each end that has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    QueuePairs,
    Sends,
    Writes,
    Reads,
    Atomics,
    Bytes,
    /// UC and UD messages that did not arrive.
    Lost,
    Flushed,
    TimedOut,
    /// Attempts to connect that an outage defeated.
    NoRoute,
    Established,
    Rejected,
    NoListener,
    Disconnected,
    PeerKilled,
    /// The peer left, and the connection manager's word of it was lost.
    Unheard,
}

const TRAFFIC: [Count; 10] = {
    use Count::*;
    [QueuePairs, Sends, Writes, Reads, Atomics, Bytes, Lost, Flushed, TimedOut, NoRoute]
};
const HANDSHAKES: [Count; 6] = {
    use Count::*;
    [Established, Rejected, NoListener, Disconnected, PeerKilled, Unheard]
};

impl Service {
    const ALL: [Self; 4] = [Self::Rc, Self::Uc, Self::Ud, Self::Cm];

    pub fn transport(self) -> xroce::Service {
        match self {
            Self::Rc | Self::Cm => xroce::Service::ReliableConnected,
            Self::Uc => xroce::Service::UnreliableConnected,
            Self::Ud => xroce::Service::UnreliableDatagram,
        }
    }

    fn on(self, route: Route) -> String {
        format!("{}, {}", format!("{self:?}").to_uppercase(), route.name())
    }

    /// What it must have done on every route.
    fn duties(self) -> &'static [Count] {
        use Count::*;
        match self {
            Self::Rc => &[Bytes, Sends, Writes, Reads, Atomics, Flushed],
            Self::Uc => &[Bytes, Sends, Writes],
            Self::Ud => &[Bytes, Sends],
            Self::Cm => &[Bytes, Sends, Writes, Reads, Atomics, Rejected, Disconnected, PeerKilled],
        }
    }
}

/// Those of one service on one route.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counts([u64; TRAFFIC.len() + HANDSHAKES.len()]);

impl Index<Count> for Counts {
    type Output = u64;

    fn index(&self, count: Count) -> &u64 {
        &self.0[count as usize]
    }
}

impl IndexMut<Count> for Counts {
    fn index_mut(&mut self, count: Count) -> &mut u64 {
        &mut self.0[count as usize]
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    counts: [[Counts; Route::ALL.len()]; Service::ALL.len()],
    pub retransmitted_packets: u64,
}

impl Tally {
    pub fn of(&mut self, service: Service, route: Route) -> &mut Counts {
        &mut self.counts[service as usize][route as usize]
    }

    pub fn total(&self, count: Count) -> u64 {
        self.rows().map(|(.., counts)| counts[count]).sum()
    }

    /// Names something that should have happened and has not.
    pub fn gap(&self) -> Option<String> {
        self.rows().find_map(|(service, route, counts)| {
            let missing = service.duties().iter().find(|&&count| counts[count] == 0)?;
            Some(format!("{}: {missing:?} is 0", service.on(route)))
        })
    }

    fn rows(&self) -> impl Iterator<Item = (Service, Route, Counts)> {
        let row = |service, route| (service, route, self.counts[service as usize][route as usize]);
        Service::ALL.into_iter().flat_map(move |service| Route::ALL.map(|route| row(service, route)))
    }

    fn write_table(
        &self,
        f: &mut fmt::Formatter<'_>,
        services: &[Service],
        columns: &[Count],
    ) -> fmt::Result {
        write!(f, "{:19}", "")?;
        columns.iter().try_for_each(|count| write!(f, " {:>12}", format!("{count:?}")))?;
        for (service, route, counts) in self.rows().filter(|(service, ..)| services.contains(service)) {
            write!(f, "\n{:19}", service.on(route))?;
            columns.iter().try_for_each(|&count| write!(f, " {:12}", counts[count]))?;
        }
        writeln!(f)
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        for (service, route, counts) in other.rows() {
            self.of(service, route).0.iter_mut().zip(counts.0).for_each(|(sum, count)| *sum += count);
        }
        self.retransmitted_packets += other.retransmitted_packets;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_table(f, &Service::ALL, &TRAFFIC)?;
        self.write_table(f, &[Service::Cm], &HANDSHAKES)?;
        let gigabytes = self.total(Count::Bytes) as f64 / 1e9;
        write!(f, "{gigabytes:.2} GB checked; {} packets sent again", self.retransmitted_packets)
    }
}
