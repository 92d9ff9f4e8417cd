//! A running instance of each crate obeys the bans and overrides that the other writes and lifts.

use super::{first, second};
use crate::{
    server::Redis,
    values::{API_COUNT, Verdict, wait_for},
};

const USUAL: Verdict = Verdict::Allowed { limit: API_COUNT };

struct Ban {
    target: &'static str,
    covered: &'static str,
    spared: &'static str,
}

const BANS: [Ban; 4] = [
    Ban { target: "acme", covered: "acme", spared: "Acme" },
    Ban { target: "198.51.100.7", covered: "198.51.100.7", spared: "198.51.100.8" },
    Ban { target: "203.0.113.0/25", covered: "203.0.113.127", spared: "203.0.113.128" },
    Ban { target: "2001:db8:1::/48", covered: "2001:db8:1:2::9", spared: "2001:db8:2:2::9" },
];

#[tokio::test]
async fn bans_and_range_bans_hold_until_either_side_lifts_them() {
    let redis = Redis::start();
    let (first, second) = (first::Controlled::connect(&redis), second::Controlled::connect(&redis));
    let on_first = async |caller: &str| first.check_api(caller).await;
    let on_second = async |caller: &str| second.check_api(caller).await;

    for ban in &BANS {
        assert_eq!(on_second(ban.covered).await, USUAL);
        first.ban(ban.target).await;
    }
    for ban in &BANS {
        wait_for(Verdict::Banned, ban.covered, on_second).await;
        assert_eq!(on_second(ban.spared).await, USUAL, "{}", ban.spared);
        first.unban(ban.target).await;
    }
    for ban in &BANS {
        wait_for(USUAL, ban.covered, on_second).await;
        first.ban(ban.target).await;
    }
    for ban in &BANS {
        wait_for(Verdict::Banned, ban.covered, on_first).await;
        second.unban(ban.target).await;
    }
    for ban in &BANS {
        wait_for(USUAL, ban.covered, on_first).await;
    }
}

#[tokio::test]
async fn overrides_hold_until_either_side_removes_them() {
    let redis = Redis::start();
    let (first, second) = (first::Controlled::connect(&redis), second::Controlled::connect(&redis));
    let on_first = async |caller: &str| first.check_api(caller).await;
    let on_second = async |caller: &str| second.check_api(caller).await;

    // Only the second has used the rule, so the first must read it from Redis to override it.
    assert_eq!(on_second("acme").await, USUAL);
    second.publish().await;
    first.override_api("acme", 1).await;
    wait_for(Verdict::Denied { limit: 1 }, "acme", on_second).await;
    assert_eq!(on_second("globex").await, USUAL);

    first.remove_override("acme").await;
    wait_for(USUAL, "acme", on_second).await;

    let raised = Verdict::Allowed { limit: 2 * API_COUNT };
    first.override_api("acme", 2 * API_COUNT).await;
    wait_for(raised, "acme", on_first).await;
    wait_for(raised, "acme", on_second).await;

    second.remove_override("acme").await;
    wait_for(USUAL, "acme", on_first).await;
}
