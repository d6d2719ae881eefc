//! One host's registered memory, and the oracle that knows which of its bytes a peer may touch.
//!
//! Each region has a guarded page of its own. Bytes that nobody may read hold [`SECRET`], which no honest
//! payload does. Bytes that nobody may write are compared with a copy after every step.

use std::ops::Range;

use xroce::{Access, ProtectionDomain, RawRegion, Remote, Slice};
use xroce_fuzz::Input;

use crate::guarded::GuardedPage;

/// Odd, while all that is public or that peers store or add is even.
pub const SECRET: u8 = 0xa5;
const PUBLIC: u8 = 0x10;
const MARGIN_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Zone {
    Open,
    /// The middle of its page, addressed from zero.
    Inner,
    /// Also where the host's own requests take their data from.
    ReadOnly,
    WriteOnly,
    /// Closed but for windows.
    Windowed,
    /// Closed but for posted receives and the results of requests.
    Inbox,
    /// Open, in another protection domain.
    Foreign,
    /// Open until it is deregistered.
    Fleeting,
}

impl Zone {
    pub const ALL: [Self; 8] = {
        use Zone::*;
        [Open, Inner, ReadOnly, WriteOnly, Windowed, Inbox, Foreign, Fleeting]
    };

    fn access(self) -> Access {
        match self {
            Self::Open | Self::Foreign | Self::Fleeting => Access::FULL,
            Self::Inner => Access::FULL | Access::ZERO_BASED,
            Self::ReadOnly => Access::REMOTE_READ,
            Self::WriteOnly => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Self::Windowed => Access::LOCAL_WRITE | Access::BIND_WINDOW,
            Self::Inbox => Access::LOCAL_WRITE,
        }
    }

    fn margin_bytes(self) -> usize {
        if self == Self::Inner { MARGIN_BYTES } else { 0 }
    }

    /// One region ends where addresses are about to wrap.
    fn start(self) -> u64 {
        match self {
            Self::Inner => 0,
            Self::Fleeting => (2 * GuardedPage::bytes() as u64).wrapping_neg(),
            _ => (self as u64 + 1) << 32,
        }
    }
}

/// A size or offset at or near one of those that the checks care about.
pub fn edge(input: &mut Input) -> u32 {
    let page = GuardedPage::bytes() as u32;
    let edges = [0, 8, 256, 512, 1024, page - 2 * MARGIN_BYTES as u32, page - 256, page - 8, page, 1 << 31];
    input.pick(&edges).wrapping_add_signed(input.nudge())
}

/// The start of the `bytes` that end at `end`. By chance, few ranges would end right at an edge.
pub fn ending_at(end: Remote, bytes: u32) -> Remote {
    end.offset(u64::from(bytes).wrapping_neg())
}

/// On whose account bytes may change.
#[derive(Clone, Copy, PartialEq)]
pub enum Holder {
    Region(Zone),
    Window(usize),
    Request(u64),
}

struct Area {
    page: GuardedPage,
    region: Option<RawRegion>,
    /// It outlives the region, as a peer's copy would.
    key: u32,
    expected: Vec<u8>,
}

pub struct Memory {
    /// The queue pairs', and another.
    domains: [ProtectionDomain; 2],
    areas: [Area; Zone::ALL.len()],
    writable: Vec<(Holder, Zone, Range<usize>)>,
}

impl Memory {
    pub fn new(domain: &ProtectionDomain) -> Self {
        let area = |_| Area { page: GuardedPage::leak(), region: None, key: 0, expected: Vec::new() };
        let domains = [domain.clone(), domain.device().create_domain().unwrap()];
        Self { domains, areas: Zone::ALL.map(area), writable: Vec::new() }
    }

    /// Puts everything back as every run finds it.
    pub fn reset(&mut self) {
        self.writable.clear();
        for zone in Zone::ALL {
            let (area, margin_bytes) = (&mut self.areas[zone as usize], zone.margin_bytes());
            let domain = &self.domains[usize::from(zone == Zone::Foreign)];
            let register = || area.page.register(domain, margin_bytes, zone.start(), zone.access());
            area.key = area.region.get_or_insert_with(register).key();
            self.fill(zone, 0..GuardedPage::bytes(), SECRET);
            if zone != Zone::Foreign {
                let length = GuardedPage::bytes() - 2 * margin_bytes;
                self.grant(Holder::Region(zone), zone, margin_bytes as u32, length as u32, zone.access());
            }
        }
    }

    fn fill(&mut self, zone: Zone, range: Range<usize>, byte: u8) {
        let area = &mut self.areas[zone as usize];
        area.page.fill(range, byte);
        area.expected = area.page.contents();
    }

    /// Notes what a peer may now do with as much of this range as lies in the page.
    pub fn grant(&mut self, holder: Holder, zone: Zone, offset: u32, length: u32, access: Access) {
        let [start, end] =
            [offset, offset.saturating_add(length)].map(|at| GuardedPage::bytes().min(at as usize));
        if access.lets_peers_write() {
            self.writable.push((holder, zone, start..end));
        }
        if access.intersects(Access::REMOTE_READ | Access::REMOTE_ATOMIC) {
            self.fill(zone, start..end, PUBLIC);
        }
    }

    pub fn revoke(&mut self, holder: Holder) {
        self.writable.retain(|grant| grant.0 != holder);
    }

    pub fn deregister(&mut self) {
        self.areas[Zone::Fleeting as usize].region = None;
        self.revoke(Holder::Region(Zone::Fleeting));
        self.fill(Zone::Fleeting, 0..GuardedPage::bytes(), SECRET);
    }

    pub fn remote(&self, zone: Zone, offset: u32) -> Remote {
        Remote { address: zone.start(), key: self.areas[zone as usize].key }.offset(offset as i32 as u64)
    }

    pub fn slice(&self, zone: Zone, offset: u32, length: u32) -> Slice {
        let Remote { address, key } = self.remote(zone, offset);
        Slice { address, length, key }
    }

    /// Panics if a byte has changed that nobody had leave to change.
    pub fn check(&mut self) {
        for (zone, area) in Zone::ALL.into_iter().zip(&mut self.areas) {
            let found = area.page.contents();
            if found != area.expected {
                for (_, _, range) in self.writable.iter().filter(|grant| grant.1 == zone) {
                    area.expected[range.clone()].copy_from_slice(&found[range.clone()]);
                }
                let first_change = || std::iter::zip(&found, &area.expected).position(|(a, b)| a != b);
                assert!(found == area.expected, "byte {:?} of {zone:?} was not granted", first_change());
                xroce_fuzz::reached(format_args!("a write to {zone:?}"));
            }
        }
    }
}
