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
