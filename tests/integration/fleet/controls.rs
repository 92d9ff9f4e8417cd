//! Operators change controls while links are cut and Redis loses data. In the end, Redis and every
//! instance must have the latest change that any instance has seen.

use futures_util::future::join_all;
use proptest::{collection::vec, prelude::*, sample::select};
use tower_redis_rate_limit::{RateLimiter, RedisRateLimitLayer, key::Global};

use crate::support::*;

const INSTANCES: usize = 3;
const CALLERS: [&str; 2] = ["alice", "bob"];
const COUNT: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// Made through an instance, which has therefore seen it. `None` lifts the control, and otherwise it
    /// lasts for so many days.
    Change {
        at: usize,
        control: Control,
        days: Option<u32>,
    },
    Cut(usize),
    Mend(usize),
    /// The instance reads and restores now, and not after its next pause.
    Sync(usize),
    Snapshot,
    /// Redis goes back to the last snapshot, or to nothing.
    Revert,
    Evict(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Control {
    Ban(usize),
    Override(usize),
    Exemption(usize),
    Pause,
}

pub(super) fn steps() -> impl Strategy<Value = Vec<Step>> {
    let caller = || 0..CALLERS.len();
    let control = prop_oneof![
        4 => caller().prop_map(Control::Ban),
        2 => caller().prop_map(Control::Override),
        1 => caller().prop_map(Control::Exemption),
        1 => Just(Control::Pause),
    ];
    let change = (0..INSTANCES, control, proptest::option::weighted(0.6, 1..9_u32));
    let step = prop_oneof![
        10 => change.prop_map(|(at, control, days)| Step::Change { at, control, days }),
        2 => (0..INSTANCES).prop_map(Step::Cut),
        2 => (0..INSTANCES).prop_map(Step::Mend),
        3 => (0..INSTANCES).prop_map(Step::Sync),
        2 => Just(Step::Snapshot),
        2 => Just(Step::Revert),
        2 => select(&["controls", "index", "ends", "lifted"]).prop_map(Step::Evict),
    ];
    vec(step, 1..30)
}

pub(super) async fn run(redis: &Redis, prefix: u32, steps: &[Step]) -> Result<(), String> {
    let clock = clock();
    let builder = on(&clock).prefix(prefix.to_string());
    let start = async |url| builder.clone().operator_controls(true).connect(url).await.unwrap();
    let links = join_all((0..INSTANCES).map(|_| Proxy::to(redis.port))).await;
    let fleet = join_all(links.iter().map(|link| start(link.url()))).await;
    let api = rule(&format!("{COUNT}/day"));
    let _layers: Vec<_> =
        fleet.iter().map(|it| RedisRateLimitLayer::new(it, &api, Global)).collect();
    let sync = async |at: usize| {
        eventually("a sync", async || fleet[at].operator().rules().await.is_ok()).await
    };
    let copy = |from: &str, to: &str| {
        let script = "for _, key in ipairs(redis.call('KEYS', ARGV[2] .. ':*')) do redis.call('DEL', key) end
            for _, key in ipairs(redis.call('KEYS', ARGV[1] .. ':*')) do
              redis.call('COPY', key, ARGV[2] .. key:sub(#ARGV[1] + 1))
            end";
        redis.try_run::<()>(&["EVAL", script, "0", from, to]).unwrap();
    };
    let (live, saved) = (prefix.to_string(), format!("saved{prefix}"));

    let (mut is_cut, mut model) = ([false; INSTANCES], Vec::<(Control, u32)>::new());
    for step in steps {
        clock.advance(ms(1_000));
        match *step {
            Step::Change { at, .. } | Step::Sync(at) if is_cut[at] => {}
            Step::Change { at, control, days } => {
                eventually("a change", async || change(&fleet[at], control, days).await).await;
                model.retain(|(known, _)| *known != control);
                model.extend(days.map(|days| (control, days)));
            }
            Step::Cut(at) | Step::Mend(at) => {
                is_cut[at] = matches!(step, Step::Cut(_));
                links[at].set(if is_cut[at] { Mode::Cut } else { Mode::Pass });
            }
            Step::Sync(at) => sync(at).await,
            Step::Snapshot => copy(&live, &saved),
            Step::Revert => copy(&saved, &live),
            Step::Evict(key) => redis.exec(&format!("DEL {prefix}:v1:~ops:{{all}}:{key}")),
        }
    }

    links.iter().for_each(|link| link.set(Mode::Pass));
    // An instance looks for evicted keys in one poll of four, and others then read what it restores.
    for at in (0..INSTANCES).cycle().take(6 * INSTANCES) {
        sync(at).await;
    }
    let newcomer = start(redis.url()).await;
    let listed = newcomer.operator().controls().await.unwrap();
    if listed.len() != model.len() {
        return Err(format!("Redis holds {listed:?}, not {model:?}"));
    }
    let days = |control| model.iter().find(|(known, _)| *known == control).map(|(_, days)| *days);
    for (at, instance) in fleet.iter().chain([&newcomer]).enumerate() {
        for (index, caller) in CALLERS.into_iter().enumerate() {
            let decision = instance.peek(&api, caller).await.unwrap();
            let found = &decision.outcomes()[0];
            let is_relieved = days(Control::Exemption(index)).or(days(Control::Pause)).is_some();
            let expected = match days(Control::Ban(index)) {
                Some(_) => (false, COUNT, false),
                None => {
                    (true, days(Control::Override(index)).map_or(COUNT, count_for), is_relieved)
                }
            };
            if (decision.is_allowed(), found.limit(), found.check().rule().is_shadow()) != expected
            {
                return Err(format!("instance {at} gives {found:?}, under {model:?}"));
            }
        }
    }
    Ok(())
}

fn count_for(days: u32) -> u64 {
    100 + u64::from(days)
}

/// It can fail on a connection that was cut before, or as Redis loses the rules.
async fn change(instance: &RateLimiter, control: Control, days: Option<u32>) -> bool {
    let (operator, span) = (instance.operator(), HOUR * 24 * days.unwrap_or(0));
    let whom = |caller: usize| target(CALLERS[caller]);
    match (control, days) {
        (Control::Ban(caller), Some(_)) => operator.ban(whom(caller), span, "").await,
        (Control::Ban(caller), None) => operator.unban(whom(caller), "").await,
        (Control::Override(caller), Some(days)) => {
            operator.set_override(CALLERS[caller], "api", count_for(days), span, "").await
        }
        (Control::Override(caller), None) => {
            operator.remove_override(CALLERS[caller], "api", "").await
        }
        (Control::Exemption(caller), Some(_)) => {
            operator.exempt(whom(caller), None, span, "").await
        }
        (Control::Exemption(caller), None) => {
            operator.remove_exemption(whom(caller), None, "").await
        }
        (Control::Pause, Some(_)) => operator.pause("api", span, "").await,
        (Control::Pause, None) => operator.resume("api", "").await,
    }
    .is_ok()
}
