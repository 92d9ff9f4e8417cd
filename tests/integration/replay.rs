//! `rate-limit replay`. The files in `tests/logs/` were written by nginx 1.22.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::UNIX_EPOCH,
};

use axum::Router;
use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, Request, StatusCode};
use proptest::{collection::vec, sample::select};
use serde_json::{Value, json};
use tower_redis_rate_limit::rule_file::RuleFile;

use crate::{
    properties::check,
    support::{command::run, *},
};

const NGINX_TEXT: &str = include_str!("../logs/nginx.log");
const NGINX_JSON: &str = include_str!("../logs/nginx.json");

fn rule_text(name: &str, lines: &str) -> String {
    let key = if lines.contains("key =") { "" } else { "key = 'ip'" };
    format!("[[rule]]\nname = '{name}'\n{key}\n{lines}\n")
}

fn printed(rules: &str, logs: &[&[u8]], flags: &str) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    let save = |(number, bytes): (usize, &[u8])| {
        let path = folder.path().join(number.to_string());
        std::fs::write(&path, bytes).unwrap();
        path.display().to_string()
    };
    let paths: Vec<String> =
        [rules.as_bytes()].iter().chain(logs).copied().enumerate().map(save).collect();
    run("", format!("replay {} {flags}", paths.join(" ")).trim(), "")
}

#[track_caller]
fn replay(rules: &str, logs: &[&[u8]], flags: &str) -> Value {
    let (code, text) = printed(rules, logs, format!("--json {flags}").trim());
    assert_eq!(code, 0, "{text}");
    serde_json::from_str(&text).unwrap()
}

/// Each rule's requests, denials, callers and denied callers.
fn counts(report: &Value) -> Vec<[u64; 4]> {
    let of = |rule: &Value| {
        ["requests", "denied", "callers", "callers_denied"].map(|it| rule[it].as_u64().unwrap())
    };
    report["rules"].as_array().unwrap().iter().map(of).collect()
}

/// A JSON line, so many milliseconds after `START`.
fn line(time: u64, caller: u8, path: &str, more: Value) -> String {
    let mut line = json!({ "time": START + time, "ip": format!("192.0.2.{caller}"), "method": "GET", "path": path });
    line.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    format!("{line}\n")
}

#[test]
fn reads_what_nginx_wrote_as_text_and_as_json() {
    let rules = [
        rule_text("login", "path = 'POST /login'\nhost = '*.example.test'\nquota = '3/hour sliding-log'\ncount = [401]"),
        rule_text("query", "path = '/search'\nkey = 'query:q'\nif_no_key = 'skip'\nquota = '3/hour sliding-log'\nshadow = true"),
        rule_text("crawlers", "when = { 'header:user-agent' = 'crawler*' }\nquota = '9/hour'"),
        rule_text("keys", "path = '/search'\nkey = 'header:x-api-key'\nquota = '9/hour'"),
    ].concat();
    for (log, flags) in [(NGINX_TEXT, "--field header:x-api-key=1"), (NGINX_JSON, "")] {
        let report = replay(&rules, &[log.as_bytes()], flags);
        assert_eq!([&report["requests"], &report["unreadable"], &report["denied"]], [10, 1, 2]);
        assert_eq!(counts(&report), [[5, 2, 1, 1], [4, 1, 1, 1], [3, 0, 1, 0], [5, 0, 2, 0]]);
    }
}

#[test]
fn reads_other_servers_logs_with_no_flags() {
    let rules = rule_text("a", "path = '/a'\nquota = '1/hour'\nrefund = ['5xx']");
    for line in [
        r#"192.0.2.1 - bob [27/Dec/2026:08:00:00 -0500] "GET /a HTTP/1.0" 200 -"#,
        r#"example.test:443 192.0.2.1 - - [27/Dec/2026:14:00:00 +0100] "GET /a?b=\"c\" HTTP/1.1" 200 5 "-" "x \"y\"" 1234"#,
        r#"{"level":"info","ts":1798376400.25,"request":{"remote_ip":"10.0.0.1","client_ip":"192.0.2.1","method":"GET","host":"a","uri":"/a?b","headers":{"Accept":["*/*"]}},"duration":0.01,"size":5,"status":200}"#,
        r#"{"start_time":"2026-12-27T13:00:00.250Z","method":"GET","path":"/a","response_code":200,"duration":12,"downstream_remote_address":"192.0.2.1:5000","user_agent":null}"#,
        r#"{"@timestamp":"2026-12-27 18:30:00+05:30","remote_addr":"::ffff:192.0.2.1","request":"GET /a HTTP/2.0","status":"200"}"#,
    ] {
        let report = replay(&rules, &[format!("\u{feff}{line}\r\n\r\n{line}").as_bytes()], "");
        let expected = json!([{ "caller": "ip:192.0.2.1", "count": 1, "first": "2026-12-27T13:00:00Z", "last": "2026-12-27T13:00:00Z" }]);
        assert_eq!(
            (&report["rules"][0]["most_denied"], &report["unreadable"]),
            (&expected, &json!(0)),
            "{line}"
        );
    }
}

#[test]
fn merges_logs_by_time_from_files_gzip_and_standard_input() {
    let rules = rule_text("a", "quota = '1/minute sliding-log'");
    let log = |minutes: &[u64]| {
        minutes.iter().map(|it| line(it * 60_000, 1, "/", json!({}))).collect::<String>()
    };
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(log(&[2, 0, 40, 38]).as_bytes()).unwrap();
    let report =
        replay(&rules, &[log(&[1, 3, 39, 38, 90]).as_bytes(), b"", &zipped.finish().unwrap()], "");
    assert_eq!(
        (counts(&report), &report["out_of_order"]),
        (vec![[9, 1, 1, 1]], &json!({ "skipped": 0, "delayed": 0 }))
    );

    let report = replay(&rules, &[log(&[0, 1, 99_999, 2, 30, 31, 60, 61, 3]).as_bytes()], "");
    assert_eq!(
        [&report["requests"], &report["out_of_order"]["skipped"], &report["denied"]],
        [8, 1, 0]
    );

    let (code, text) = run("", "replay examples/limits.toml - --json", &log(&[0, 1]));
    assert!(code == 0 && text.contains("\"requests\":2"), "{text}");
}

#[test]
fn rule_that_needs_what_the_log_lacks_is_not_replayed_until_a_flag_supplies_it() {
    let more = json!({ "who": "ann", "tier": "pro", "took": 1500, "spent": "7", "status": 200 });
    let log = [0, 1_000, 2_000].map(|time| line(time, 1, "/", more.clone())).concat();
    for (lines, flag, flags, denied) in [
        (
            "key = ['account', 'ip']\nquota = '2/hour'",
            "--field account=NAME",
            "--field account=who",
            1,
        ),
        (
            "key = 'bearer'\nquota = '2/hour'",
            "--field header:authorization=NAME",
            "--field header:authorization=who",
            1,
        ),
        (
            "quota = { free = '1/hour', pro = '2/hour' }\ndefault_plan = 'free'",
            "--plan PLAN",
            "--field plan=tier",
            1,
        ),
        (
            "quota = { free = '1/hour', pro = '2/hour' }\ndefault_plan = 'free'",
            "--field plan=NAME",
            "--plan FREE",
            2,
        ),
        (
            "quota = '1 concurrent'",
            "--field duration=NAME",
            "--field duration=took --duration-unit ms",
            1,
        ),
        (
            "quota = '2000/hour'\nsettle = 'milliseconds'",
            "--field duration=NAME",
            "--field duration=took --duration-unit ms --logged-at start",
            1,
        ),
        (
            "quota = '7/hour'\nsettle = 'header:x-used'",
            "--field response:x-used=NAME",
            "--field response:x-used=spent",
            2,
        ),
        ("quota = '14/hour'\ncost_from = 'size'", "--field size=NAME", "--field size=spent", 1),
    ] {
        let rules = rule_text("a", lines);
        let without = replay(&rules, &[log.as_bytes()], "");
        assert_eq!(without["rules"][0]["lacks"].as_array().unwrap().len(), 1);
        assert!(printed(&rules, &[log.as_bytes()], "").1.contains(flag), "{without}");
        assert_eq!(counts(&without), [[0; 4]]);
        assert_eq!(
            counts(&replay(&rules, &[log.as_bytes()], flags)),
            [[3, denied, 1, 1]],
            "{lines}"
        );
    }
}

#[test]
fn client_is_found_as_the_proxy_section_says() {
    let rules = |proxy: &str| {
        format!(
            "[proxy]\nheader = 'x-forwarded-for'\n{proxy}\n[[exempt]]\naddresses = '192.0.2.7'\n"
        ) + &rule_text("a", "quota = 'deny'")
    };
    for (proxy, peer, forwarded, denied) in [
        ("hops = 2", 1, "203.0.113.9, 198.51.100.1", json!("ip:203.0.113.9")),
        ("trusted = '192.0.2.1'", 1, "198.51.100.1, 203.0.113.9", json!("ip:203.0.113.9")),
        ("trusted = '10.0.0.0/8'", 7, "192.0.2.7", Value::Null),
    ] {
        let log = line(0, peer, "/", json!({ "http_x_forwarded_for": forwarded }));
        assert_eq!(
            replay(&rules(proxy), &[log.as_bytes()], "")["rules"][0]["most_denied"][0]["caller"],
            denied
        );
    }
}

#[test]
fn nothing_is_guessed_silently() {
    let text = r#"198.51.100.1, 192.0.2.1 - - [27/Dec/2026:08:00:00 -0500] "GET /a HTTP/1.0" 200 5 since=2026-01-15"#;
    for (lines, flags, expected) in [
        ("key = 'user'", "", "--field user=NAME"),
        ("key = 'ip + route'", "", "--field route=NAME"),
        ("grpc = 'a.B'\ncount = [401]", "", "gRPC calls that failed"),
        ("anchor = true", "--field anchor=since", "--time-zone"),
        ("anchor = true", "--field anchor=since --time-zone UTC", "Callers: 1."),
        ("when.addresses = '192.0.2.1'", "", "Callers: 1."),
        ("", "--logged-at end", "needs durations"),
    ] {
        let (_, text) = printed(
            &rule_text("a", &format!("quota = '1/month'\n{lines}")),
            &[text.as_bytes()],
            flags,
        );
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn long_request_holds_its_slot_until_its_logged_end() {
    let ended = |seconds: u64, took: f64| {
        line(seconds * 1_000 + 500, 1, "/", json!({ "request_time": took }))
    };
    let error = line(2_000_000, 1, "/", json!({ "logger": "http.log.error" }));
    let log = [
        ended(0, 1.0),
        ended(1_000, 1.0),
        ended(1_990, 1.0),
        error,
        ended(2_000, 1_500.0),
        ended(2_002, 1.0),
    ]
    .concat();
    let report = replay(&rule_text("a", "quota = '1 concurrent'"), &[log.as_bytes()], "");
    assert_eq!((counts(&report), &report["unreadable"]), (vec![[5, 1, 1, 1]], &json!(1)));
}

#[test]
fn leaky_bucket_queues_on_the_logs_time() {
    let log = [0, 0, 0, 0, 1_000, 1_000].map(|time| line(time, 1, "/", json!({}))).concat();
    let report =
        replay(&rule_text("a", "quota = '1/s leaky-bucket burst=2'"), &[log.as_bytes()], "");
    assert_eq!((counts(&report), &report["rules"][0]["rough"]), (vec![[6, 2, 1, 1]], &json!(true)));
}

#[test]
fn peaks_are_those_of_callers_in_the_rules_own_windows() {
    // Midnight in Tokyo is at 15:00, between the two halves of the last caller's requests.
    let quiet =
        (1..=99).flat_map(|caller| (0..=caller / 50).map(move |_| line(0, caller, "/", json!({}))));
    let busy = [14, 16]
        .into_iter()
        .flat_map(|hour| (0..20).map(move |_| line(hour * 3_600_000, 200, "/", json!({}))));
    let log: String = quiet.chain(busy).collect();
    let rules = rule_text("utc", "quota = '5/day'")
        + &rule_text("tokyo", "quota = '5/day'\ntime_zone = 'Asia/Tokyo'\nlockout = '1m'");
    let report = replay(&rules, &[log.as_bytes()], "");
    let peaks = |maximum: u64, spare: u64| {
        json!([{
            "quota": "5/day", "callers": 100, "median": 2, "p99": 2, "p99_9": maximum, "maximum": maximum,
            "count_for_99": 2 + spare, "count_for_99_9": maximum + spare, "count_for_all": maximum + spare,
        }])
    };
    assert_eq!(
        [&report["rules"][0]["peaks"], &report["rules"][1]["peaks"]],
        [&peaks(40, 0), &peaks(20, 1)]
    );
}

#[test]
fn bad_input_is_refused_with_its_cause_and_text_cannot_steer_the_terminal() {
    let (rules, good) = (rule_text("a", "quota = '1/hour'"), line(0, 1, "/", json!({})));
    let zoneless = r#"{"time":"2026-12-27 13:00:00","ip":"192.0.2.1","method":"GET","path":"/"}"#;
    for (log, flags, code, expected) in [
        ("a,b,c\n", "", 1, "common or combined"),
        ("", "", 1, "empty"),
        (&"x".repeat(2 << 20), "", 1, "at most 1 MiB"),
        (zoneless, "", 1, "--time-zone"),
        (zoneless, "--time-zone asia/tokyo", 0, "2026-12-27T04:00:00Z"),
        (&good, "--field status=code", 1, "no field \"code\""),
        (&good, "--field adress=ip", 1, "nothing needs that"),
        (
            &format!("{good}\x1b[2Jboo\n"),
            "",
            0,
            ":2: it is not in the common or combined format: \\u{1b}[2Jboo",
        ),
        (&good.repeat(4), "--fail-above 75%", 0, "3 (75.00%)"),
        (&good.repeat(4), "--fail-above 74.9%", 1, "more than 74.9%"),
        (&good, "--fail-above 0.5", 2, "percentage"),
    ] {
        let (found, text) = printed(&rules, &[log.as_bytes()], flags);
        assert!(
            found == code && text.contains(expected) && !text.contains('\x1b'),
            "{flags}: {text}"
        );
    }
    assert!(printed("[[rule]]\nname = 5", &[good.as_bytes()], "").1.contains(":2: "));
}

#[test]
fn manual_shows_a_real_run() {
    let (code, text) = run("", "replay examples/limits.toml examples/access.log", "");
    assert!(
        code == 0 && include_str!("../../docs/replay.md").replace("\r\n", "\n").contains(&text),
        "{text}"
    );
}

/// The time since the last request, the caller, the path and the status.
type Logged = (u64, u8, &'static str, u16);

/// The callers that each rule denies, once for each denial.
async fn denied_by_the_layer(rules: &str, requests: &[Logged]) -> BTreeMap<String, Vec<String>> {
    let (clock, denied) = (clock(), Arc::new(Mutex::new(BTreeMap::<String, Vec<String>>::new())));
    let noted = denied.clone();
    let layer = RuleFile::builder().parse(rules).unwrap().layer(memory(&clock)).on_decision(
        move |_, decision| {
            for check in
                decision.outcomes().iter().filter(|it| !it.is_allowed()).map(|it| it.check())
            {
                noted
                    .lock()
                    .unwrap()
                    .entry(check.rule().name().to_owned())
                    .or_default()
                    .push(check.key().to_string());
            }
        },
    );
    let answer = async |headers: HeaderMap| {
        (StatusCode::from_bytes(headers["status"].as_bytes()).unwrap(), headers)
    };
    let app = Router::new().fallback(answer).layer(layer);
    for &(time, caller, path, status) in requests {
        clock.set(UNIX_EPOCH + ms(START + time));
        send(
            &app,
            Request::get(path)
                .header("status", status)
                .header("used", time % 4)
                .extension(SocketAddr::from(([192, 0, 2, caller], 1))),
        )
        .await;
    }
    denied.lock().unwrap().clone()
}

#[test]
fn replay_agrees_with_the_layer_and_its_count_for_all_denies_nobody() {
    let extra = select(&[
        "",
        "path = '/a/*'",
        "refund = ['5xx']",
        "count = [404]",
        "lockout = '7s'",
        "shadow = true",
        "costs = { '/a/b' = 2 }",
        "key = 'path'",
        "settle = 'header:used'",
        "count = [404]\nlockout = '7s'",
        "settle = 'header:used'\nlockout = '7s'\nrefund = [503]",
    ]);
    let rule = (2..6_u64, select(&["1s", "5s"]), select(&ALGORITHMS[..4]), extra);
    let request =
        (1..900_u64, 1..4_u8, select(&["/", "/a", "/A/b/"]), select(&[200_u16, 200, 404, 503]));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    check(
        120,
        (vec(rule, 1..4), vec(request, 20..120)),
        |(rules, mut requests): (_, Vec<Logged>)| {
            let mut now = 0;
            for (time, ..) in &mut requests {
                now += *time;
                *time = now;
            }
            let text_of = |index: usize, count: u64| {
                let (_, period, algorithm, extra) = rules[index];
                rule_text(
                    &index.to_string(),
                    &format!("quota = '{count}/{period} {algorithm}'\n{extra}"),
                )
            };
            let text: String =
                (0..rules.len()).map(|index| text_of(index, rules[index].0)).collect();
            let mut lines: Vec<String> = requests
                .iter()
                .map(|&(time, caller, path, status)| {
                    line(time, caller, path, json!({ "status": status, "used": time % 4 }))
                })
                .collect();
            lines.chunks_mut(7).for_each(<[String]>::reverse);
            let report = replay(&text, &[lines.concat().as_bytes()], "");

            let denied = runtime.block_on(denied_by_the_layer(&text, &requests));
            for (index, [_, denials, _, callers]) in counts(&report).into_iter().enumerate() {
                let expected = denied.get(&index.to_string()).cloned().unwrap_or_default();
                assert_eq!(
                    [denials, callers],
                    [expected.len(), BTreeSet::from_iter(&expected).len()].map(|it| it as u64)
                );

                let Some(enough) = report["rules"][index]["peaks"][0]["count_for_all"].as_u64()
                else {
                    continue;
                };
                let denies = |count| {
                    !runtime
                        .block_on(denied_by_the_layer(&text_of(index, count), &requests))
                        .is_empty()
                };
                assert!(!denies(enough.max(2)), "{report}");
                let is_exact =
                    rules[index].2 != "token-bucket" && !rules[index].3.contains("lockout");
                assert!(!is_exact || enough < 3 || denies(enough - 1), "{report}");
            }
        },
    );
}
