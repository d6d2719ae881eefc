//! The templates that a worker has used lately, so that a run of one packet need not make its own.

use super::seam::Outbound;
use crate::wire::Template;

/// Enough for the few sizes of each of some dozens of busy flows.
const ENTRIES: usize = 128;

/// The envelope's serial number, the next hop's MAC, and the size of the packets.
type Key = (u64, u64, usize);

/// A direct-mapped cache.
pub struct Templates(Box<[(Key, Option<Template>); ENTRIES]>);

impl Default for Templates {
    fn default() -> Self {
        Self(Box::new([((0, 0, 0), None); ENTRIES]))
    }
}

impl Templates {
    /// The outer headers of every frame of `run`.
    #[inline]
    pub fn of(&mut self, run: &Outbound<'_>) -> &Template {
        let serial = run.marking.map_or(run.path.envelope.serial(), |_| 0);
        let key @ (_, mac, _) = (serial, run.path.next_hop.mac_word(), run.bytes);
        let (known, template) = &mut self.0[(8 * serial as usize + run.bytes / 4) % ENTRIES];
        if *known != key || serial == 0 {
            (*known, *template) = (key, None);
        }
        template.get_or_insert_with(|| make(run, mac))
    }
}

#[inline(never)]
fn make(run: &Outbound<'_>, mac: u64) -> Template {
    let (envelope, [next_hop @ .., _, _]) = (&run.path.envelope, mac.to_le_bytes());
    match run.marking {
        None => envelope.template(next_hop, run.bytes),
        Some((traffic_class, priority)) => {
            envelope.remarked(traffic_class, Some(priority)).template(next_hop, run.bytes)
        }
    }
}
