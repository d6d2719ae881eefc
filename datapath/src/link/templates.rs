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
        let serial = run.traffic_class.map_or(run.path.envelope.serial(), |_| 0);
        let key = (serial, run.path.next_hop.mac_version(), run.bytes);
        let (known, template) = &mut self.0[(8 * serial as usize + run.bytes / 4) % ENTRIES];
        if *known != key || serial == 0 {
            (*known, *template) = (key, None);
        }
        template.get_or_insert_with(|| make(run))
    }
}

#[inline(never)]
fn make(run: &Outbound<'_>) -> Template {
    let (envelope, next_hop) = (&run.path.envelope, run.path.next_hop.mac().unwrap_or_default());
    match run.traffic_class {
        None => envelope.template(next_hop, run.bytes),
        Some(traffic_class) => envelope.with_traffic_class(traffic_class).template(next_hop, run.bytes),
    }
}
