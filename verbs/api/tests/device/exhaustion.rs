//! Running out of memory in a Rust program that has an allocator of its own.

use std::any::Any;

use rustix::process::{Resource, Rlimit, setrlimit};
use xroce::*;

use crate::support::{in_own_process, inline};

/// Lets the process have this much more private memory. A limit on addresses would leave it the heaps
/// that its threads have mapped ahead.
fn allow(bytes: u64) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_once("VmData:").unwrap().1.split_whitespace().next().unwrap();
    let current = Some(kib.parse::<u64>().unwrap() * 1024 + bytes);
    setrlimit(Resource::Data, Rlimit { current, maximum: None }).unwrap();
}

#[test]
fn opening_and_creating_are_refused_in_time_and_work_again_afterwards() {
    in_own_process(|| {
        let mut opening = (0..200).map(|mib| {
            allow(mib << 20);
            Device::memory_pair(&inline(2), &inline(1))
        });
        let is_refused = |error: &Error| error.kind() == ErrorKind::Exhausted;
        let [device, _peer] =
            opening.find(|opened| !opened.as_ref().is_err_and(is_refused)).unwrap().unwrap();

        let mut made = Vec::with_capacity(1 << 18);
        allow(16 << 20);
        let (domain, queue) = (device.create_domain().unwrap(), device.create_completion_queue(1).unwrap());
        fn boxed(object: impl Any) -> Box<dyn Any> {
            Box::new(object)
        }
        let kinds: [&dyn Fn() -> Result<Box<dyn Any>>; 4] = [
            &|| domain.create_queue_pair(&QueuePairOptions::reliable(&queue)).map(boxed),
            &|| device.create_completion_queue(1024).map(boxed),
            &|| domain.create_shared_receive_queue(1024, 1, 0).map(boxed),
            &|| domain.register(vec![0; 512], Access::FULL).map(boxed),
        ];
        for make in kinds {
            let error =
                (0..made.capacity()).find_map(|_| make().map(|object| made.push(object)).err()).unwrap();
            assert!(is_refused(&error) && error.to_string().contains("ulimit") && made.len() > 50, "{error}");
            made.clear();
        }
    });
}
