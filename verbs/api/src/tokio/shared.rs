//! What a host's handles, listeners and connections have in common. It lasts as long as any of them.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::pool::Pool;
use super::reactor::Reactor;
use crate::{Device, Error, ProtectionDomain, Result};

pub(super) struct Shared {
    pub domain: ProtectionDomain,
    pub pool: Arc<Pool>,
    pub reactor: Arc<Reactor>,
    pub runtime: Handle,
    task: JoinHandle<()>,
}

impl Shared {
    pub fn start(device: &Device) -> Result<Arc<Self>> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::invalid("a host needs a tokio runtime; make it in an async function"))?;
        let domain = device.create_domain()?;
        let (reactor, task) = Reactor::new(&domain)?;
        Ok(Arc::new(Self {
            pool: Pool::new(domain.clone()),
            domain,
            reactor,
            task: runtime.spawn(task),
            runtime,
        }))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.task.abort();
    }
}
