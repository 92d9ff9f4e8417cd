//! Both crates count in the same calendar windows, whichever of them wrote first.

use std::time::{Duration, SystemTime};

use super::{first, second};
use crate::{
    server::Redis,
    values::{CalendarCounter, time},
};

const QUOTAS: [&str; 5] = ["5/day", "5/week", "5/month", "5/3months", "5/year"];
/// Lord Howe's daylight saving moves the clock by half an hour.
const TIME_ZONES: [Option<&str>; 3] = [None, Some("Europe/Berlin"), Some("Australia/Lord_Howe")];
const ANCHORS: [Option<&str>; 3] = [
    None,
    // The 31st, at 02:30 in Berlin: a day that some months lack, and a time that one day lacks.
    Some("2026-01-31T01:30:00Z"),
    // A leap day that is yet to come.
    Some("2028-02-29T09:00:00.250Z"),
];
/// In a short month, and in the nights when Berlin's daylight saving starts and ends.
const MOMENTS: [&str; 3] = ["2027-02-27T23:30:00Z", "2027-03-28T00:30:00Z", "2027-10-31T00:15:00Z"];

#[tokio::test]
async fn both_spend_from_one_window_and_turn_it_at_the_same_moment() {
    let redis = Redis::start();
    for quota in QUOTAS {
        for time_zone in TIME_ZONES {
            for anchor in ANCHORS {
                let counter = CalendarCounter { quota, time_zone, anchor: anchor.map(time) };
                for moment in MOMENTS {
                    redis.exec("FLUSHALL");
                    share_a_window(&redis, counter, time(moment)).await;
                }
            }
        }
    }
}

async fn share_a_window(redis: &Redis, counter: CalendarCounter, now: SystemTime) {
    let first = first::Clocked::connect(redis, now);
    let second = second::Clocked::connect(redis, now);
    let set_clocks = |time| {
        first.clock.set(time);
        second.clock.set(time);
    };
    let case = format!("{counter:?} at {}", humantime::format_rfc3339(now));

    let mut checked = Vec::new();
    for _ in 0..3 {
        checked.push(first.check(counter).await);
        checked.push(second.check(counter).await);
    }
    let allowed = checked.iter().filter(|checked| checked.is_allowed);
    let remainders: Vec<u64> = allowed.map(|checked| checked.remaining).collect();
    assert_eq!(remainders, [4, 3, 2, 1, 0], "{case}");
    assert_eq!(checked[0].reset_after, checked[1].reset_after, "{case}");

    let end = now + checked[0].reset_after;
    set_clocks(end - Duration::from_millis(1));
    assert!(!second.check(counter).await.is_allowed, "{case}");
    set_clocks(end);
    assert_eq!(first.check(counter).await.remaining, 4, "{case}");
    assert_eq!(second.check(counter).await.remaining, 3, "{case}");
}
