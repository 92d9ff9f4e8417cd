use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header::Entry};
use smallvec::SmallVec;

use crate::{Decision, Outcome};

static RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
static POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
static X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// The largest integer in an RFC 9651 field.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Which headers tell a client its quota. Shadow rules are never shown.
///
/// ```
/// use tower_redis_rate_limit::HeaderStyle;
///
/// let both = HeaderStyle::IETF_DRAFT_10.and(HeaderStyle::X_RATELIMIT);
/// assert_ne!(both, HeaderStyle::default());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderStyle {
    ietf_draft_10: bool,
    x_ratelimit: bool,
}

impl HeaderStyle {
    /// No quota headers.
    pub const NONE: Self = Self { ietf_draft_10: false, x_ratelimit: false };

    /// `RateLimit-Policy: "api";q=100;w=60` and `RateLimit: "api";r=50;t=30`, from
    /// draft-ietf-httpapi-ratelimit-headers-10, with an item for each rule. This is the default.
    ///
    /// `w` is left out for a period that is not whole seconds. For a rule that denies, `t` is the
    /// time until it would not.
    pub const IETF_DRAFT_10: Self = Self { ietf_draft_10: true, ..Self::NONE };

    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset` (in seconds from now),
    /// for the tightest rule.
    pub const X_RATELIMIT: Self = Self { x_ratelimit: true, ..Self::NONE };

    /// The headers of both styles.
    #[must_use]
    pub const fn and(self, other: Self) -> Self {
        Self {
            ietf_draft_10: self.ietf_draft_10 || other.ietf_draft_10,
            x_ratelimit: self.x_ratelimit || other.x_ratelimit,
        }
    }

    /// Writes the quota headers of `decision`, for a handler that checks by itself. As between
    /// stacked layers, it adds to the IETF lists and keeps the tighter `X-RateLimit-*` values.
    pub fn write(self, decision: &Decision, headers: &mut HeaderMap) {
        self.write_counted(decision, true, headers);
    }

    /// If the request is not counted after all, its cost is shown as given back.
    pub(super) fn write_counted(
        self,
        decision: &Decision,
        is_counted: bool,
        headers: &mut HeaderMap,
    ) {
        let shown = || decision.outcomes().iter().filter(|outcome| outcome.is_enforced());
        let remaining = |outcome: &Outcome| {
            let is_refunded = !is_counted && !outcome.check().takes_slot();
            outcome.remaining() + if is_refunded { outcome.check().cost() } else { 0 }
        };
        if self.ietf_draft_10 {
            extend_list(headers, &POLICY, shown(), write_policy);
            extend_list(headers, &RATELIMIT, shown(), |item, outcome| {
                parameter(item, b";r=", remaining(outcome));
                if !outcome.check().takes_slot() {
                    parameter(item, b";t=", reset(outcome));
                }
            });
        }
        let tightness =
            |outcome: &&Outcome| (outcome.is_allowed(), remaining(outcome), !reset(outcome));
        if self.x_ratelimit
            && let Some(tightest) = shown().min_by_key(tightness)
        {
            let number = |name: &HeaderName| headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
            let (remaining, reset) = (remaining(tightest), reset(tightest));
            let earlier =
                number(&X_REMAINING).map(|earlier| (earlier, !number(&X_RESET).unwrap_or(0)));
            if earlier.is_none_or(|earlier| (remaining, !reset) < earlier) {
                for (name, value) in
                    [(&X_LIMIT, tightest.limit()), (&X_REMAINING, remaining), (&X_RESET, reset)]
                {
                    // Fails only if the response has as many headers as it can hold.
                    let _ = headers.try_insert(name, value.into());
                }
            }
        }
    }
}

impl Default for HeaderStyle {
    fn default() -> Self {
        Self::IETF_DRAFT_10
    }
}

type Text = SmallVec<[u8; 128]>;

/// Adds an item for each outcome to the list in `name`, on one line with what is there.
fn extend_list<'a>(
    headers: &mut HeaderMap,
    name: &HeaderName,
    outcomes: impl Iterator<Item = &'a Outcome>,
    parameters: impl Fn(&mut Text, &Outcome),
) {
    let Ok(entry) = headers.try_entry(name) else { return };
    let mut list = Text::new();
    if let Entry::Occupied(earlier) = &entry {
        earlier.iter().for_each(|line| push_item(&mut list, line.as_bytes()));
    }
    for outcome in outcomes {
        push_item(&mut list, outcome.check().rule().header_name().as_bytes());
        parameters(&mut list, outcome);
    }
    match (entry, HeaderValue::from_bytes(&list)) {
        (Entry::Occupied(mut entry), Ok(value)) => drop(entry.insert(value)),
        (Entry::Vacant(entry), Ok(value)) if !value.is_empty() => drop(entry.try_insert(value)),
        _ => {}
    }
}

fn push_item(list: &mut Text, item: &[u8]) {
    if !list.is_empty() {
        list.extend_from_slice(b", ");
    }
    list.extend_from_slice(item);
}

fn write_policy(item: &mut Text, outcome: &Outcome) {
    let quota = outcome.check().rule().quota();
    parameter(item, b";q=", quota.count());
    if outcome.check().takes_slot() {
        item.extend_from_slice(b";qu=\"concurrent-requests\"");
    } else if quota.period().subsec_millis() == 0 {
        parameter(item, b";w=", quota.period().as_secs());
    }
}

fn parameter(item: &mut Text, name: &[u8], value: u64) {
    item.extend_from_slice(name);
    item.extend_from_slice(itoa::Buffer::new().format(value.min(MAX_INTEGER)).as_bytes());
}

/// For a rule that denies, this is its retry time, so `Retry-After` never points earlier.
fn reset(outcome: &Outcome) -> u64 {
    seconds(outcome.retry_after().unwrap_or(outcome.reset_after()))
}

/// Rounded up, so that a client who waits this long has waited enough.
pub(super) fn seconds(span: Duration) -> u64 {
    span.as_secs() + u64::from(span.subsec_nanos() > 0)
}
