//! Sends the logged requests through the real layer, on the log's own time, and notes its denials.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    future::{Ready, ready},
    hash::BuildHasher,
    sync::{Arc, mpsc::Receiver},
    task::{Context, Poll},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use foldhash::{HashMap, quality::RandomState};
use http::{Request, Response, StatusCode};
use parking_lot::Mutex;
use tower::{Layer, Service};
use tower_redis_rate_limit::{
    Algorithm, Decision, HeaderStyle, RateLimiter, TestClock, rule_file::RuleFile,
};

/// The body of a request: what the log says became of it.
pub(super) struct Logged {
    pub(super) time: SystemTime,
    pub(super) status: StatusCode,
    pub(super) duration: Duration,
}

#[derive(Default)]
pub(super) struct Denials {
    pub(super) requests: u64,
    /// By the rule's name, and then by the hash of the caller's key. A shadow's count here too.
    pub(super) by_rule: HashMap<String, HashMap<u64, DeniedCaller>>,
}

pub(super) struct DeniedCaller {
    pub(super) key: Box<str>,
    pub(super) count: u64,
    /// In seconds since the Unix epoch.
    pub(super) first: u64,
    pub(super) last: u64,
}

/// Decisions, by when their requests end.
type InFlight = BTreeMap<SystemTime, Vec<Decision>>;

/// Answers as the log says, with the request's own headers, which carry any real cost.
#[derive(Clone)]
struct LoggedService {
    /// `None` if no rule counts requests in flight.
    in_flight: Option<Arc<Mutex<InFlight>>>,
}

impl Service<Request<Logged>> for LoggedService {
    type Response = Response<()>;
    type Error = Infallible;
    type Future = Ready<Result<Response<()>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Logged>) -> Self::Future {
        let (mut head, Logged { time, status, duration }) = request.into_parts();
        if let Some(in_flight) = &self.in_flight
            && let Some(decision) = head.extensions.remove::<Decision>()
        {
            in_flight.lock().entry(time + decision.delay() + duration).or_default().push(decision);
        }
        let mut response = Response::new(());
        (*response.status_mut(), *response.headers_mut()) = (status, head.headers);
        ready(Ok(response))
    }
}

pub(super) fn run(file: &RuleFile, batches: Receiver<Vec<Request<Logged>>>) -> Result<Denials> {
    let (clock, denials) = (TestClock::new(UNIX_EPOCH), Arc::new(Mutex::new(Denials::default())));
    let builder = RateLimiter::builder().test_clock(&clock).remember_denials(false);
    let limiter = builder.max_local_keys(usize::MAX).connect_lazy("memory://")?;
    let (noted, time, hasher) = (denials.clone(), clock.clone(), RandomState::default());
    let layer = file.layer(&limiter).headers(HeaderStyle::NONE).on_decision(move |_, decision| {
        if decision.outcomes().iter().any(|outcome| !outcome.is_allowed()) {
            noted.lock().add(decision, time.now(), &hasher);
        }
    });

    let has = |algorithm| file.rules().iter().any(|rule| rule.quota().algorithm() == algorithm);
    let in_flight = has(Algorithm::Concurrency).then(Arc::default);
    let has_tasks = in_flight.is_some() || has(Algorithm::LeakyBucket);
    let mut service = layer.layer(LoggedService { in_flight: in_flight.clone() });

    // With so long an interval, one yield lets every task do all that it can.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .event_interval(u32::MAX)
        .build()?;
    runtime.block_on(async {
        for request in batches.into_iter().flatten() {
            let now = request.body().time;
            clock.set(now);
            if !has_tasks {
                drop(service.call(request).await);
                continue;
            }
            tokio::task::yield_now().await;
            if let Some(mut in_flight) = in_flight.as_deref().map(Mutex::lock) {
                while let Some(ended) = in_flight.first_entry().filter(|first| *first.key() <= now)
                {
                    ended.remove();
                }
            }
            tokio::spawn(service.call(request));
            tokio::task::yield_now().await;
        }
        // Whoever still waits in a leaky bucket goes through.
        clock.advance(tower_redis_rate_limit::Quota::MAX_PERIOD);
        tokio::task::yield_now().await;
    });
    Ok(std::mem::take(&mut denials.lock()))
}

impl Denials {
    fn add(&mut self, decision: &Decision, time: SystemTime, hasher: &RandomState) {
        let now = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.requests += u64::from(!decision.is_allowed());
        for check in decision.outcomes().iter().filter(|it| !it.is_allowed()).map(|it| it.check()) {
            let callers = self.by_rule.entry(check.rule().name().to_owned()).or_default();
            let caller =
                callers.entry(hasher.hash_one(check.key())).or_insert_with(|| DeniedCaller {
                    key: check.key().to_string().into(),
                    count: 0,
                    first: now,
                    last: now,
                });
            (caller.count, caller.last) = (caller.count + 1, now);
        }
    }
}
