//! This crate's layer, for each kind of work.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use http::request::Parts;
use tower_redis_rate_limit::{
    Check, Plan, Quota, RateLimiter, RedisRateLimitLayer, Rule, key, rule_file::RuleFile,
};

use crate::contenders::{Caller, Contender, Work, team};

fn caller(request: &Parts) -> u32 {
    request.extensions.get().map_or(0, |Caller(id)| *id)
}

pub fn layer(
    limiter: RateLimiter,
    work: Work,
    contender: Contender,
) -> Result<RedisRateLimitLayer> {
    let (rule, key) =
        (Rule::new("api", work.quota()), key::from_fn(|request| Some(caller(request))));
    if let Contender::FromFile(count) = contender {
        let entry = |name: &str, path: String| {
            format!(
                "[[rule]]\nname = '{name}'\npath = '{path}'\nkey = 'caller'\nquota = '{}'\n",
                work.quota()
            )
        };
        // Of 1,000 rules, the others have every word that takes part in matching.
        let other = |number: usize| {
            let with = |path: &str, lines: &str| {
                entry(&format!("r{number}"), path.replace('N', &number.to_string())) + lines
            };
            match if count < 1_000 { 0 } else { number % 5 } {
                0 => with("/v1/thingsN/{id}", ""),
                1 => with("POST /v1/thingsN/{id}", "count = [401]\n"),
                2 => with("/v1/thingsN.*", "if_no_key = 'skip'\n"),
                3 => with(
                    "/v1/thingsN/*",
                    &format!(
                        "except = '/v1/things{number}/free'\nwhen = {{ 'query:page' = '*' }}\n"
                    ),
                ),
                _ => with("/*", &format!("host = '*.tenant{number}.test'\n")),
            }
        };
        let others = (1..count).map(other);
        let text: String = others.chain([entry("api", "GET /v1/users/{id}".to_owned())]).collect();
        return Ok(RuleFile::builder().key("caller", key).parse(&text)?.layer(limiter));
    }
    Ok(match work {
        Work::One(_) if contender == Contender::Leased => {
            RedisRateLimitLayer::new(limiter, rule.leased()?, key)
        }
        Work::One(_) if matches!(contender, Contender::ByAddress | Contender::Controlled) => {
            let address = |id: u32| IpAddr::from(Ipv4Addr::from_bits((100 << 24) + id));
            let key = key::from_fn(move |request| Some(address(caller(request))));
            RedisRateLimitLayer::new(limiter, rule, key)
        }
        Work::One(quota) if contender == Contender::Monthly => {
            let rule = Rule::new("api", Quota::per_month(u32::try_from(quota.count())?));
            // Spread over the days of a month, and none within the benchmark's own hour.
            let first = SystemTime::now() + Duration::from_secs(3_600);
            RedisRateLimitLayer::with_policy(limiter, move |request| {
                let id = caller(&request);
                let anchor = first + (id % 10_000) * Duration::from_secs(240);
                std::future::ready(Ok(Plan::check([Check::new(&rule, id).with_anchor(anchor)])))
            })
        }
        Work::One(_) => RedisRateLimitLayer::new(limiter, rule, key),
        Work::TwoWindows(quota) => {
            let daily = Rule::new("daily", Quota::per_day(u32::try_from(quota.count())?));
            RedisRateLimitLayer::new(limiter, [rule, daily], key)
        }
        Work::ThreeKeys(quota) => RedisRateLimitLayer::new(limiter, rule, key)
            .and(Rule::new("team", quota), key::from_fn(|request| Some(team(caller(request)))))?
            .and(Rule::new("all", quota), key::Global)?,
        Work::Plans(quota) => {
            let plan = |times: u64| {
                anyhow::Ok(Rule::new("api", Quota::new(times * quota.count(), quota.period())?))
            };
            let plans = [plan(1)?, plan(2)?, plan(3)?];
            RedisRateLimitLayer::with_policy(limiter, move |request| {
                let id = caller(&request);
                std::future::ready(Ok(Plan::check([Check::new(&plans[id as usize % 3], id)])))
            })
        }
    })
}

/// Bans 10,000 names and ranges, none of which the load uses.
pub async fn ban_others(limiter: &RateLimiter) -> Result<()> {
    let operator = limiter.operator();
    for number in 0..5_000 {
        let range = format!("10.{}.{}.0/24", number / 256, number % 256);
        for target in [format!("banned-{number}"), range] {
            let target: tower_redis_rate_limit::operator::Target = target.parse()?;
            operator.ban(target, std::time::Duration::from_secs(3_600), "").await?;
        }
    }
    Ok(())
}
