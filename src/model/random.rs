use std::hash::{BuildHasher, RandomState};

/// 64 bits that no other call gives, in this process or another. They are no secret.
pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one(())
}
