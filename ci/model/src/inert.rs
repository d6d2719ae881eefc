//! What the checked files name, and no model depends on.

pub type FxHashMap<K, V> = std::collections::HashMap<K, V>;

pub mod link {
    pub trait Link {}

    pub trait Sink {}
}

pub mod fork {
    pub type NotInherited<T> = Box<T>;

    pub struct Postponed;

    pub fn postpone() -> Postponed {
        Postponed
    }
}

pub mod limits {
    pub const MAX_WORKERS: usize = 1;
}

pub mod pages {
    pub enum LockError {}

    #[derive(Default)]
    pub struct PageLock(());

    impl PageLock {
        pub fn add<T>(&mut self, _: &[T]) -> Result<(), LockError> {
            Ok(())
        }
    }
}

pub mod wire {
    pub type Qpn = u32;
}
