use std::sync::OnceLock;

use parking_lot::{Mutex, MutexGuard};

/// `SIZE` places, one of which a hash selects. It cannot grow, needs no eviction pass, and callers
/// with different keys rarely meet at a lock. It takes no memory until it is first written.
pub(super) struct Table<T, const SIZE: usize>(OnceLock<Box<[Mutex<Option<T>>]>>);

impl<T, const SIZE: usize> Table<T, SIZE> {
    /// The place for `hash`, unless nothing was ever written.
    pub(super) fn find(&self, hash: u64) -> Option<MutexGuard<'_, Option<T>>> {
        Some(self.0.get()?[hash as usize % SIZE].lock())
    }

    pub(super) fn place(&self, hash: u64) -> MutexGuard<'_, Option<T>> {
        let places = self.0.get_or_init(|| (0..SIZE).map(|_| Mutex::new(None)).collect());
        places[hash as usize % SIZE].lock()
    }
}

impl<T, const SIZE: usize> Default for Table<T, SIZE> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}
