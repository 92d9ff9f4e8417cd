//! The metrics as Prometheus sees them. A binary of its own, since it installs a global recorder.

#[allow(dead_code)]
#[path = "integration/support/server.rs"]
mod server;

use std::{collections::BTreeSet, fs, time::Duration};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use tower_redis_rate_limit::{
    Check, RateLimiter, RedisRateLimitLayer, Rule, key::Header, operator::Target,
    rule_file::RuleFile,
};

use self::server::Redis;

const ALERTS: &str = include_str!("../docs/alerts.yml");
const OPERATIONS: &str = include_str!("../docs/operations.md");

const GAUGE_TIMEOUT: Duration = Duration::from_secs(2);
const RULES: &str = r#"
[[rule]]
name = "filed"
quota = "5/hour"
key = "global"
"#;

struct Scrape(String);

impl Scrape {
    fn of(handle: &PrometheusHandle) -> Self {
        Self(handle.render())
    }

    /// The name, labels and value of each sample.
    fn samples(&self) -> impl Iterator<Item = (&str, &str, f64)> {
        self.0.lines().filter(|line| line.starts_with("rate_limit_")).map(|line| {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            (name, labels, value.parse().unwrap())
        })
    }

    fn names(&self) -> BTreeSet<&str> {
        self.samples().map(|(name, ..)| name).collect()
    }

    /// Asserts that exactly one series of `name` has these labels, and that it is at `expected`.
    #[track_caller]
    fn has(&self, name: &str, labels: &[(&str, &str)], expected: u32) {
        let name = format!("rate_limit_{name}");
        let is_wanted = |all: &str| {
            labels.iter().all(|(label, value)| all.contains(&format!("{label}=\"{value}\"")))
        };
        let values: Vec<f64> = self
            .samples()
            .filter(|(found, all, _)| *found == name && is_wanted(all))
            .map(|(.., value)| value)
            .collect();
        assert_eq!(values, [f64::from(expected)], "{name} {labels:?} in\n{}", self.0);
    }

    #[track_caller]
    fn has_requests(&self, allowed: u32, denied: u32, banned: u32) {
        for (outcome, count) in [("allowed", allowed), ("denied", denied), ("banned", banned)] {
            self.has("requests_total", &[("outcome", outcome)], count);
        }
        self.has("bans_total", &[], banned);
    }
}

fn names_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("rate_limit_")).collect()
}

/// The metric that a summary's `_sum` or `_count` belongs to.
fn family(name: &str) -> &str {
    name.strip_suffix("_sum").or(name.strip_suffix("_count")).unwrap_or(name)
}

fn rule(name: &str, quota: &str) -> Rule {
    Rule::new(name, quota.parse().unwrap())
}

#[tokio::test]
async fn scrape_has_what_the_alerts_need_from_the_start_and_counts_right() -> anyhow::Result<()> {
    let handle = PrometheusBuilder::new()
        .idle_timeout(MetricKindMask::GAUGE, Some(GAUGE_TIMEOUT))
        .install_recorder()?;
    let redis = Redis::start();
    let builder = RateLimiter::builder().timeout(Duration::from_secs(60)).operator_controls(true);
    let limiter = builder.connect(redis.url()).await?;
    let (tight, loose) = (rule("tight", "100/day sliding-log"), rule("loose", "1000/day"));
    let layer = RedisRateLimitLayer::new(
        &limiter,
        [&tight, &loose].map(Rule::clone),
        Header::new("x-user")?,
    );
    let streams = rule("streams", "1 concurrent");
    let _slots_layer = RedisRateLimitLayer::new(&limiter, &streams, Header::new("x-user")?);
    let path = redis.folder.path().join("limits.toml");
    fs::write(&path, RULES)?;
    let file = RuleFile::builder().watch(&path)?;
    let _file_layer = file.layer(&limiter);

    file.replace(&(RULES.to_owned() + &RULES.replace("filed", "added")))?;

    let scrape = Scrape::of(&handle);
    assert!(!names_in(ALERTS).is_empty());
    for name in names_in(ALERTS) {
        assert!(scrape.names().contains(name), "an alert needs {name}:\n{}", scrape.0);
    }
    let families: BTreeSet<&str> = scrape.names().into_iter().map(family).collect();
    for name in &families {
        assert!(scrape.0.contains(&format!("# HELP {name} ")), "{name} has no help text");
    }
    assert_eq!(families, names_in(OPERATIONS), "docs/operations.md lists every metric");

    scrape.has_requests(0, 0, 0);
    for rule in ["tight", "loose", "filed", "added"] {
        for outcome in ["allowed", "denied", "denied_elsewhere"] {
            let labels = [("rule", rule), ("outcome", outcome), ("source", "store")];
            scrape.has("decisions_total", &labels, 0);
        }
        scrape.has("refunds_total", &[("rule", rule)], 0);
    }
    for kind in ["invalid_input", "connection", "authentication", "timeout", "overloaded", "redis"]
    {
        scrape.has("errors_total", &[("kind", kind)], 0);
    }
    scrape.has("breaker_open", &[], 0);
    scrape.has("rule_file_ok", &[], 1);

    // Two rules make one request, and there are enough requests for the handles to be kept.
    let request = async |caller: &str| {
        limiter.check_all([Check::new(&tight, caller), Check::new(&loose, caller)]).await
    };
    for _ in 0..150 {
        let _ = request("alice").await?;
    }
    let _ = limiter.peek(&tight, "alice").await?;
    let scrape = Scrape::of(&handle);
    scrape.has_requests(100, 50, 0);
    scrape.has("decisions_total", &[("rule", "tight"), ("outcome", "denied")], 50);
    scrape.has("decisions_total", &[("rule", "loose"), ("outcome", "denied_elsewhere")], 50);

    // A charge is refunded once, and a denial has nothing to refund.
    let (charged, denied) = (request("bob").await?, request("alice").await?);
    for decision in [&charged, &charged, &denied] {
        limiter.refund(decision).await?;
    }
    let scrape = Scrape::of(&handle);
    scrape.has("refunds_total", &[("rule", "tight")], 1);
    scrape.has("refunds_total", &[("rule", "loose")], 1);
    scrape.has_requests(101, 51, 0);

    limiter
        .operator()
        .ban("carol".parse::<Target>()?, Duration::from_secs(600), "scraping")
        .await?;
    // A ban may take a moment to reach the instance, and peeking is not counted.
    tokio::time::timeout(Duration::from_secs(60), async {
        while limiter.peek(&tight, "carol").await.unwrap().is_allowed() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await?;
    for _ in 0..40 {
        assert!(!request("carol").await?.is_allowed());
    }
    let scrape = Scrape::of(&handle);
    scrape.has_requests(101, 51, 40);
    assert!(["alice", "bob", "carol"].iter().all(|caller| !scrape.0.contains(caller)));

    // A request with no key is counted by its rule.
    let app = axum::Router::new().fallback(async || "hello").layer(layer);
    let response =
        tower::ServiceExt::oneshot(app, http::Request::new(axum::body::Body::empty())).await?;
    assert_eq!(response.status(), 400);
    Scrape::of(&handle).has("missing_keys_total", &[("rule", "tight"), ("mode", "enforced")], 1);

    // Units follow the real cost, and a caller is waiting until it has its slot.
    let tokens = rule("tokens", "1000/day");
    for real in [30, 250] {
        let decision = limiter.check_all([Check::new(&tokens, "grace").with_cost(100)]).await?;
        limiter.meter(&decision, "tokens")?.add(real);
    }
    let slot = limiter.check(&streams, "grace").await?;
    let waiter = limiter.clone();
    let waiter =
        tokio::spawn(
            async move { waiter.acquire(streams, "grace", Duration::from_secs(60)).await },
        );
    while !handle.render().contains("rate_limit_waiting 1") {
        assert!(!waiter.is_finished());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Scrape::of(&handle).has("slots_held", &[("rule", "streams")], 1);
    drop(slot);
    assert!(waiter.await??.is_allowed());
    let scrape = Scrape::of(&handle);
    scrape.has("units_total", &[("rule", "tokens")], 350);
    scrape.has("units_refunded_total", &[("rule", "tokens")], 70);
    scrape.has("slots_held", &[("rule", "streams")], 0);
    scrape.has("waiting", &[], 0);
    scrape.has("wait_seconds_count", &[], 1);

    // A quota for each customer makes no series for each.
    for count in 1..=150 {
        let quota: tower_redis_rate_limit::Quota = format!("{count}/hour").parse()?;
        limiter.refund(&limiter.check(quota, "dave").await?).await?;
    }
    let scrape = Scrape::of(&handle);
    scrape.has("decisions_total", &[("rule", "other")], 50);
    scrape.has("refunds_total", &[("rule", "other")], 50);

    // Nothing listens on this socket, so what is admitted stays owed until the limiter is dropped.
    let nowhere = format!("unix://{}", redis.folder.path().join("none.sock").display());
    let cut_off = RateLimiter::connect_lazy(nowhere)?;
    for caller in ["erin", "erin", "frank"] {
        assert!(cut_off.check(&loose, caller).await?.is_allowed());
    }
    assert!(cut_off.flush(Duration::ZERO).await.is_err());
    Scrape::of(&handle).has("adjustments_unsent", &[], 2);
    drop(cut_off);
    tokio::time::timeout(Duration::from_secs(60), async {
        while !handle.render().contains("rate_limit_adjustments_unsent 0") {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await?;
    Scrape::of(&handle).has("adjustments_dropped_total", &[], 2);

    // The exporter's timeout runs on real time.
    tokio::time::sleep(GAUGE_TIMEOUT * 5 / 4).await;
    let scrape = Scrape::of(&handle);
    scrape.has("breaker_open", &[("node", &redis.url().replace("redis://", ""))], 0);
    scrape.has("rule_file_ok", &[], 1);
    scrape.has("adjustments_unsent", &[], 0);
    Ok(())
}

#[tokio::test]
async fn units_change_no_name() {
    let names = |is_recommended| {
        let recorder =
            PrometheusBuilder::new().with_recommended_naming(is_recommended).build_recorder();
        metrics::with_local_recorder(&recorder, || RateLimiter::connect_lazy("memory://").unwrap());
        Scrape::of(&recorder.handle()).names().into_iter().map(String::from).collect::<Vec<_>>()
    };
    assert!(names(false).contains(&"rate_limit_redis_seconds_sum".to_owned()));
    assert_eq!(names(true), names(false));
}
