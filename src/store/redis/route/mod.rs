//! Finding the server that holds a key.

pub(crate) mod cluster;
mod migration;
mod slots;
