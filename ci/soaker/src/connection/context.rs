//! What all connections of a node use.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use xroce::cm::{Channel, Id, PortSpace};
use xroce::{Access, CompletionChannel, Device, MemoryRegion, ProtectionDomain};

use super::script;
use crate::error::Result;
use crate::network::Outages;
use crate::orders::Orders;
use crate::tally::Tally;

pub struct Context {
    pub domain: ProtectionDomain,
    pub completion_channel: CompletionChannel,
    pub cm_channel: Channel,
    _listener: Id,
    pub port: u16,
    pub table: Vec<u8>,
    pub table_region: MemoryRegion,
    pub host: usize,
    pub addresses: [IpAddr; 2],
    pub outages: Outages,
    pub mean_rest: Duration,
    pub stopping: bool,
    pub tally: Tally,
}

impl Context {
    pub fn new(device: &Device, orders: &Orders) -> Result<Self> {
        let (domain, table) = (device.create_domain()?, script::table(orders.table_seed));
        let (listener, cm_channel) = (Id::new(vec![device.clone()], PortSpace::Tcp), Channel::new()?);
        // A port of its own, so that no request for a node that was killed reaches the next.
        let port = 1024 + (orders.number % 30_000) as u16;
        listener.report_to(&cm_channel);
        listener.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
        listener.listen(0)?;
        Ok(Self {
            completion_channel: device.create_completion_channel()?,
            cm_channel,
            _listener: listener,
            port,
            table_region: domain.register(table.clone(), Access::REMOTE_READ)?,
            domain,
            table,
            host: orders.host,
            addresses: orders.addresses,
            outages: Outages::new(&orders.directory),
            mean_rest: Duration::from_millis(orders.rest_ms.into()),
            stopping: false,
            tally: Tally::default(),
        })
    }
}
