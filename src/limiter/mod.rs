//! The engine: [`RateLimiter`] and what stands between it and its store. No HTTP.

mod builder;
mod charge;
mod decider;
mod denials;
mod for_layer;
mod heads;
mod leases;
mod lines;
mod listing;
mod meter;
mod open_meters;
mod outage;
mod payments;
mod rate_limiter;
mod slots;
mod stacking;
mod store;
mod table;
mod threshold;
mod waiting;

#[cfg(feature = "rule-file")]
pub(crate) use self::listing::ListedFile;
pub use self::{
    builder::RateLimiterBuilder,
    meter::Meter,
    outage::OutagePolicy,
    rate_limiter::{IntoLimiter, RateLimiter},
    store::{IntoStore, Store},
};
pub(crate) use self::{
    charge::{Charge, Hold},
    decider::{Adjusting, first_error},
    for_layer::Deciding,
    stacking::Covered,
};
