//! Every test that needs Redis starts a real one: `redis-server`, or what `REDIS_SERVER` names.

mod algorithms;
mod batching;
mod cluster;
mod config;
mod connecting;
mod examples;
mod faults;
mod format;
mod grpc;
mod headers;
mod keys;
mod layer;
mod leases;
mod lockouts;
mod observing;
mod outages;
mod properties;
mod proxies;
mod quotas;
mod refunds;
mod remembering;
mod sentinel;
mod slots;
mod support;
mod time;
mod waiting;
