//! Requests that give axum's own extractors the same value must have the same key.

use std::{cell::RefCell, collections::HashMap};

use axum::{Extension, Router, extract, routing};
use proptest::{collection::vec, sample::select};
use serde::Deserialize;
use tower_redis_rate_limit::{
    Decision, RedisRateLimitLayer,
    key::{PathParam, QueryParam, UrlPath},
    rule_file::RuleFile,
};

use crate::{properties::check, support::*};

#[derive(Deserialize)]
struct Named<T> {
    v: T,
}

/// The value as the handler has it, and the keys of its decision.
fn seen(kind: &str, value: impl ToString, decision: &Decision) -> String {
    let keys: Vec<String> =
        decision.outcomes().iter().map(|it| it.check().key().to_string()).collect();
    format!("{kind} {}\n{}", value.to_string().to_lowercase(), keys.join(" "))
}

#[test]
fn no_spelling_of_a_value_gets_a_fresh_key() {
    let entry = |name: &str, path: &str| {
        format!("[[rule]]\nname = '{name}'\npath = {path}\nkey = '{name}'\nquota = '9999999/s'\n")
    };
    let text = entry("param:v", "['/v1/text/{v}', '/number/{v}', '/v1/rest/{*v}']")
        + &entry("query:v", "'/v1/query/*'");
    let (limiter, roomy) = (memory(&clock()), |name| {
        tower_redis_rate_limit::Rule::new(name, "9999999/s".parse().unwrap())
    });
    let from_file = RuleFile::builder().parse(&text).unwrap().layer(&limiter);
    let by_path: RedisRateLimitLayer = from_file
        .clone()
        .and(roomy("a"), PathParam::new("v").unwrap())
        .unwrap()
        .and(roomy("b"), UrlPath)
        .unwrap();
    let by_query = from_file.and(roomy("c"), QueryParam::new("v").unwrap()).unwrap();

    macro_rules! route {
        ($kind:literal, $from:ident, $value:ty) => {
            routing::get(
                async |extract::$from(it): extract::$from<Named<$value>>,
                       Extension(decision): Extension<Decision>| {
                    seen($kind, it.v, &decision)
                },
            )
        };
    }
    let nested = Router::new()
        .route("/text/{v}", route!("text", Path, String).layer(by_path.clone()))
        .route("/number/{v}", route!("number", Path, i64).layer(by_path.clone()))
        .route("/rest/{*v}", route!("rest", Path, String).layer(by_path))
        .route("/query/text", route!("query", Query, String).layer(by_query.clone()))
        .route("/query/number", route!("page", Query, u32).layer(by_query));
    let app = Router::new().nest("/v1", nested);

    let start = select(&[
        "text/",
        "number/",
        "rest/",
        "query/text?v=",
        "query/text?x=1&%76=",
        "query/number?v=",
    ]);
    let piece = select(&[
        "a", "A", "%61", "%2561", "0", "7", "%37", "+", "%2B", "%20", "/", "%2F", ".", "%2e", ";",
        "%C3%84", "%c3%a4", "&",
    ]);
    let (runtime, keys) = (
        tokio::runtime::Builder::new_current_thread().build().unwrap(),
        RefCell::new(HashMap::new()),
    );
    check(6_000, (start, vec(piece, 1..4)), |(start, pieces)| {
        let answer = runtime.block_on(send(&app, get(&format!("/v1/{start}{}", pieces.concat()))));
        if let Some((value, found)) = answer.body.split_once('\n').filter(|_| answer.status == 200)
        {
            let mut each = found.split(' ');
            assert_eq!(each.next(), each.next(), "the file and the extractor agree");
            assert_eq!(
                keys.borrow_mut().entry(value.to_owned()).or_insert_with(|| found.to_owned()),
                found,
                "{value}"
            );
        }
    });
    assert!(keys.borrow().len() > 300);
}

#[test]
fn keys_are_spelt_as_documented() {
    let room = PathParam::new("room").unwrap();
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    for other in [
        uuid.to_uppercase(),
        uuid.replace('-', ""),
        format!("{{{uuid}}}"),
        format!("urn:uuid:{uuid}"),
    ] {
        assert_eq!(room.key_of(&other), room.key_of(uuid));
    }
    let cookie = tower_redis_rate_limit::key::Cookie::new("sid").unwrap();
    let keys = [
        room.key_of("Lobby"),
        QueryParam::new("q").unwrap().key_of("007"),
        cookie.key_of("xA"),
        UrlPath.key_of("/A/b"),
    ];
    assert_eq!(
        keys.map(|key| key.to_string()),
        [
            "h#3wftcYiQcriFOL713F7o2g",
            "h#oSInlkG_BuYpdBvptC1R7g",
            "h#hbTL60xIARBL3jxk_lkCxw",
            "h#x-EWfYxtFj9TuweAJlbfFg"
        ]
    );
}
