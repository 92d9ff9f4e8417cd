//! Instances of a service, built from `the_crate`: the release or today's.

use std::{convert::Infallible, time::SystemTime};

use axum::body::Body;
use http::{Request, Response, StatusCode, request::Parts};
use tower::{Layer, ServiceExt, service_fn};

use super::the_crate::{
    Check, Denial, Key, RateLimiter, RateLimiterBuilder, RedisRateLimitLayer, Rule, Source,
    TestClock, TimeSource, key,
    operator::Target,
    rule_file::{Match, RuleFile},
};
use crate::{server::Redis, values::*};

/// A busy machine must not set off the outage policy.
fn patient() -> RateLimiterBuilder {
    RateLimiter::builder().timeout(HOUR / 60)
}

/// `caller` is written as the command takes it.
fn key_of(caller: &str) -> Key {
    caller.parse::<Target>().unwrap().key().unwrap()
}

/// An instance whose time the test sets.
pub(crate) struct Clocked {
    limiter: RateLimiter,
    pub(crate) clock: TestClock,
}

impl Clocked {
    pub(crate) fn connect(redis: &Redis, now: SystemTime) -> Self {
        let clock = TestClock::new(now);
        let builder = patient().test_clock(&clock).time_source(TimeSource::Instance);
        // Each denial must come from the shared counter.
        let limiter = builder.remember_denials(false).connect_lazy(redis.url()).unwrap();
        Self { limiter, clock }
    }

    pub(crate) async fn check(&self, counter: CalendarCounter) -> Checked {
        let mut rule = Rule::new("billing", counter.quota.parse().unwrap());
        if let Some(zone) = counter.time_zone {
            rule = rule.in_time_zone(zone).unwrap();
        }
        let mut check = Check::new(rule, "acme");
        if let Some(anchor) = counter.anchor {
            check = check.with_anchor(anchor);
        }
        let decision = self.limiter.check_all([check]).await.unwrap();
        assert_eq!(decision.source(), Source::Store, "{decision:?}");
        let outcome = &decision.outcomes()[0];
        Checked {
            is_allowed: outcome.is_allowed(),
            remaining: outcome.remaining(),
            reset_after: outcome.reset_after(),
        }
    }
}

/// An instance with operator controls on.
pub(crate) struct Controlled(RateLimiter);

impl Controlled {
    pub(crate) fn connect(redis: &Redis) -> Self {
        Self::at(&redis.url())
    }

    pub(crate) fn at(url: &str) -> Self {
        Self(patient().operator_controls(true).connect_lazy(url).unwrap())
    }

    pub(crate) async fn check_api(&self, caller: &str) -> Verdict {
        self.check("api", &format!("{API_COUNT}/year"), caller).await
    }

    pub(crate) async fn check(&self, rule: &str, quota: &str, caller: &str) -> Verdict {
        let rule = Rule::new(rule, quota.parse().unwrap());
        let decision = self.0.check(rule, key_of(caller)).await.unwrap();
        let outcome = &decision.outcomes()[0];
        match outcome.denial() {
            None => Verdict::Allowed { limit: outcome.limit() },
            Some(Denial::Banned) => Verdict::Banned,
            Some(_) => Verdict::Denied { limit: outcome.limit() },
        }
    }

    /// Writes this instance's rules and top callers to Redis now.
    pub(crate) async fn publish(&self) {
        self.0.operator().rules().await.unwrap();
    }

    pub(crate) async fn ban(&self, target: &str) {
        self.0.operator().ban(target.parse::<Target>().unwrap(), HOUR, "flood").await.unwrap();
    }

    pub(crate) async fn unban(&self, target: &str) {
        let was_banned = self.0.operator().unban(target.parse::<Target>().unwrap(), "").await;
        assert!(was_banned.unwrap(), "found no ban on {target}");
    }

    pub(crate) async fn override_api(&self, caller: &str, count: u64) {
        self.0.operator().set_override(key_of(caller), "api", count, HOUR, "trial").await.unwrap();
    }

    pub(crate) async fn remove_override(&self, caller: &str) {
        let had_override = self.0.operator().remove_override(key_of(caller), "api", "").await;
        assert!(had_override.unwrap(), "found no override for {caller}");
    }
}

/// An instance that takes its limits from a rules file, and counts in its own memory.
pub(crate) struct FromFile {
    file: RuleFile,
    layer: RedisRateLimitLayer,
}

impl FromFile {
    /// Registers the key, the plans and the anchor that the manual's files use.
    pub(crate) fn load(text: &str) -> Result<Self, String> {
        let account = |request: &Parts| request.extensions.get::<Account>().copied();
        let plan = move |request: &Parts| account(request).map_or("anonymous", |it| it.plan);
        let file = RuleFile::builder()
            .key("account", key::from_fn(move |request| Some(account(request)?.id as u64)))
            .plans(["anonymous", "free", "pro", "staff"], move |it| Some(plan(it).to_owned()))
            .anchor(|_| Some(time("2026-01-31T09:00:00Z")))
            .parse(text)
            .map_err(|error| error.to_string())?;
        let clock = TestClock::new(time("2027-02-10T12:00:00Z"));
        let limiter = RateLimiter::builder().test_clock(&clock).connect_lazy("memory://").unwrap();
        Ok(Self { layer: file.layer(limiter), file })
    }

    pub(crate) fn explain(&self, request: &Parts) -> Explained {
        let explanation = self.file.explain(request);
        let plain = |found: Match| Matched {
            name: found.name,
            quota: found.rule.map(|rule| rule.quota().to_string()),
            caller: found.key.ok().map(|key| key.to_string()),
            cost: found.cost,
        };
        Explained {
            exempt_by_line: explanation.exempt_by_line,
            matches: explanation.matches.into_iter().map(plain).collect(),
        }
    }

    /// Sends the request through the layer, to a handler that answers with `status`.
    pub(crate) async fn answer(&self, request: &Parts, status: StatusCode) -> Answer {
        let handler = service_fn(move |_: Request<Body>| async move {
            Ok::<_, Infallible>(Response::builder().status(status).body(Body::empty()).unwrap())
        });
        let request = Request::from_parts(request.clone(), Body::empty());
        let response = self.layer.layer(handler).oneshot(request).await.unwrap();
        Answer { status: response.status(), headers: response.headers().clone() }
    }
}
