//! Inputs and results that belong to neither crate, so that both can be compared.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

pub(crate) const HOUR: Duration = Duration::from_secs(3_600);

/// The count of the rule `api`, which no test uses up.
pub(crate) const API_COUNT: u64 = 1_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct CalendarCounter {
    pub(crate) quota: &'static str,
    pub(crate) time_zone: Option<&'static str>,
    pub(crate) anchor: Option<SystemTime>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Checked {
    pub(crate) is_allowed: bool,
    pub(crate) remaining: u64,
    pub(crate) reset_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Allowed { limit: u64 },
    Denied { limit: u64 },
    Banned,
}

/// What an application's authentication puts in a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub(crate) id: usize,
    pub(crate) plan: &'static str,
}

/// What a rules file says about a request.
#[derive(Debug, PartialEq)]
pub(crate) struct Explained {
    pub(crate) exempt_by_line: Option<usize>,
    pub(crate) matches: Vec<Matched>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Matched {
    pub(crate) name: String,
    pub(crate) quota: Option<String>,
    pub(crate) caller: Option<String>,
    pub(crate) cost: u64,
}

pub(crate) struct Answer {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
}

pub(crate) fn time(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap()
}

/// Waits until `check` gives `expected`. The bound is only there to end a hang.
pub(crate) async fn wait_for(
    expected: Verdict,
    caller: &str,
    check: impl AsyncFn(&str) -> Verdict,
) {
    let started = std::time::Instant::now();
    loop {
        let verdict = check(caller).await;
        if verdict == expected {
            return;
        }
        let is_in_time = started.elapsed() < Duration::from_secs(20);
        assert!(is_in_time, "{caller} is still {verdict:?}, not {expected:?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
