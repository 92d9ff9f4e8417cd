//! Sending work to one server.
//!
//! A [`job`] waits in a [`queue`] of its [`node`]. An [`exchange`] merges it into a [`batch`], writes
//! that as a [`command`], sends it, and answers it from the [`reply`].

pub(crate) mod batch;
mod command;
mod connections;
mod exchange;
mod flow;
pub(crate) mod job;
mod lanes;
pub(crate) mod node;
mod probe;
mod queue;
mod reply;
pub(crate) mod script;
pub(crate) mod split;
mod totals;
mod turns;
