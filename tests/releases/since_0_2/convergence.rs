//! Today's controls converge beside a released instance, which stamps nothing.

use tower_redis_rate_limit::{Key, RateLimiter};

use crate::{
    new, old,
    proxy::{Mode, Proxy},
    server::Redis,
    values::{API_COUNT, Verdict, wait_for},
};

const USUAL: Verdict = Verdict::Allowed { limit: API_COUNT };

#[tokio::test]
async fn released_instance_that_missed_a_lift_does_not_bring_the_ban_back() {
    let redis = Redis::start();
    let links = [Proxy::to(redis.port).await, Proxy::to(redis.port).await];
    let released = old::instance::Controlled::at(&links[0].url());
    let todays = new::instance::Controlled::at(&links[1].url());
    let on_released = async |caller: &str| released.check_api(caller).await;
    todays.ban("eve").await;
    wait_for(Verdict::Banned, "eve", on_released).await;
    released.publish().await;

    links[0].set(Mode::Cut);
    todays.unban("eve").await;
    links[1].set(Mode::Cut);
    redis.exec("FLUSHALL");
    links[0].set(Mode::Pass);
    let newcomer = new::instance::Controlled::connect(&redis);
    let on_newcomer = async |caller: &str| newcomer.check_api(caller).await;
    wait_for(Verdict::Banned, "eve", on_newcomer).await;

    links[1].set(Mode::Pass);
    wait_for(USUAL, "eve", on_released).await;
    wait_for(USUAL, "eve", on_newcomer).await;
    assert_eq!(todays.check_api("eve").await, USUAL);
}

#[tokio::test]
async fn operator_is_told_of_a_released_instance_that_has_the_same_rule_as_todays() {
    let redis = Redis::start();
    let operator = RateLimiter::connect_lazy(redis.url()).unwrap().operator();
    let has_older =
        async || operator.reach(Key::from("eve"), None).await.unwrap()[0].has_older_instance;
    let (todays, released) =
        (new::instance::Controlled::connect(&redis), old::instance::Controlled::connect(&redis));
    todays.check_api("eve").await;
    todays.publish().await;
    assert!(!has_older().await);

    released.check_api("eve").await;
    released.publish().await;
    todays.publish().await;
    assert!(has_older().await);
    assert_eq!(operator.rules().await.unwrap().len(), 1);
}
