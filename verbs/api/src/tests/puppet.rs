//! A peer played by the test, which sends whatever it likes.

use xroce_datapath::wire::{Aeth, Header, Kind, Opcode, Syndrome, forge};

use super::harness::*;
use crate::*;

/// Where the IPv4 header and the BTH lie in an untagged frame.
pub const IP: usize = 14;
pub const BTH: usize = 42;

/// A number that no real queue pair has.
pub const PUPPET: Qpn = Qpn::new(0x22);

/// Host 1 has a real queue pair, connected to one on host 0 that does not exist.
pub fn facing_puppet(terms: &Terms) -> (Sim, End) {
    let sim = Sim::new(1, 2, 1);
    sim.network.record();
    let end = sim.hosts[1].end(terms.service, |it| it.capacities = terms.capacities);
    end.connect_to(sim.hosts[0].gid(), PUPPET, terms);
    (sim, end)
}

/// A header for `end`, this many packets after the default first PSN.
pub fn header_for(end: &End, code: u8, packets: u32) -> Header {
    let psn = Psn::new(Terms::default().psn.get().wrapping_add(packets));
    Header::new(Opcode::from_code(code), end.queue_pair.number(), psn)
}

pub fn acknowledgement(end: &End, packets: u32, syndrome: Syndrome) -> Header {
    let code = Opcode::reliable(Kind::Acknowledge).code;
    Header { aeth: Aeth { syndrome, msn: 0 }, ..header_for(end, code, packets) }
}

impl Sim {
    /// Hands host 1 a packet from host 0's address.
    pub fn puppet_sends(&self, header: &Header, payload: &[u8]) {
        self.network.inject(1, &self.frame([0, 1], header, payload));
    }

    /// A frame from one host's address to another's.
    pub fn frame(&self, [from, to]: [usize; 2], header: &Header, payload: &[u8]) -> Vec<u8> {
        forge::frame(forge::flow(self.hosts[from].gid(), self.hosts[to].gid()), header, payload)
    }
}
