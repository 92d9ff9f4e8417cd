//! A script that calls the released `rate-limit` command works with today's.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::UNIX_EPOCH,
};

use serde_json::Value;

use crate::{RELEASE_FOLDER, new, old, server::Redis, values::time};

const RELEASED: &str = env!("CARGO_BIN_EXE_released-command");
const TODAYS: &str = env!("CARGO_BIN_EXE_todays-command");

/// Run in this order, each with `--json`. Together they use every subcommand and flag.
const CALLS: &[&str] = &[
    "doctor",
    "rules",
    "rules --prefix elsewhere",
    "top",
    "top --rule login --last 10m --rows 1",
    "top --watch",
    "show acme",
    "show acme --rule login",
    "show acme --rule unknown",
    "show 203.0.113.9",
    "show -",
    "show - --bearer",
    "show - --header x-api-key",
    "override acme --rule login --count 5,000 --for 2d --reason launch --actor sam",
    "override - --bearer --rule api --count 7 --for 1h",
    "override - --header x-api-key --rule api --count 8 --for 1h",
    "ban 203.0.113.0/24 --for 1h --reason scraping --actor sam",
    "ban - --bearer --for 30m",
    "ban - --header x-api-key --for 30m",
    "controls",
    "show acme",
    "show 203.0.113.9",
    "override acme --rule login --remove",
    "override acme --rule login --remove",
    "unban 203.0.113.0/24 --reason mistake --actor sam",
    "unban - --bearer",
    "unban - --header x-api-key",
    "unban nobody",
    "reset acme --rule login --reason support --actor sam",
    "reset acme",
    "reset - --bearer",
    "reset - --header x-api-key",
    "log",
    "check limits.toml",
    "check plans.toml --keys account --plans free,pro",
    "check plans.toml",
    "explain limits.toml GET /health",
    "explain limits.toml GET /v1/search --peer 10.0.0.1 -H x-forwarded-for:198.51.100.7",
    "explain limits.toml POST /v1/reports/7 --header x-api-key:abc",
    "explain plans.toml GET / --keys account --plans free,pro --plan pro",
];

/// For each caller: the rule, its quota, and the number of requests before the calls.
const USAGE: [(&str, &str, &str, usize); 4] = [
    ("acme", "api", "100/year", 5),
    ("acme", "login", "2/day sliding-log", 4),
    ("203.0.113.9", "api", "100/year", 2),
    ("203.0.113.9", "login", "2/day sliding-log", 3),
];

const PLANS_FILE: &str = r#"
[[rule]]
name = "monthly"
key = "account"
quota = { free = "10/month", pro = "unlimited" }
default_plan = "free"

[[rule]]
name = "keyed"
key = "bearer"
quota = "10/second"
"#;

const WRONG_ARGUMENTS: i32 = 2;

#[tokio::test]
async fn todays_command_answers_as_the_released_one_on_a_released_instances_data() {
    let redis = Redis::start();
    let instance = old::instance::Controlled::connect(&redis);
    for (caller, rule, quota, requests) in USAGE {
        for _ in 0..requests {
            instance.check(rule, quota, caller).await;
        }
    }
    instance.publish().await;
    drop(instance);
    compare_commands(&redis);
}

#[tokio::test]
async fn todays_command_answers_as_the_released_one_on_todays_instances_data() {
    let redis = Redis::start();
    let instance = new::instance::Controlled::connect(&redis);
    for (caller, rule, quota, requests) in USAGE {
        for _ in 0..requests {
            instance.check(rule, quota, caller).await;
        }
    }
    instance.publish().await;
    drop(instance);
    compare_commands(&redis);
}

/// The release works on database 0, and today's command on a fresh copy of it in database 1.
fn compare_commands(redis: &Redis) {
    let folder = redis.folder.path();
    fs::copy(format!("{RELEASE_FOLDER}/examples/limits.toml"), folder.join("limits.toml")).unwrap();
    fs::write(folder.join("plans.toml"), PLANS_FILE).unwrap();
    fs::write(folder.join("secret"), "hunter2\n").unwrap();

    let mut accepted = Vec::new();
    for call in CALLS {
        copy_to_database_1(redis);
        let expected = run(RELEASED, redis, 0, call);
        // The call is for a later release.
        if expected.code == Some(WRONG_ARGUMENTS) {
            continue;
        }
        accepted.push(*call);
        let mut actual = run(TODAYS, redis, 1, call);
        assert_eq!(actual.code, expected.code, "{call}: {}", actual.json);
        if *call == "doctor" {
            drop_new_topics(&mut actual.json, &expected.json);
        }
        assert_covers(&actual.json, &expected.json, call);

        // Both commands have made the same change, as the release reads it.
        for view in ["controls", "log", "show acme"] {
            let (actual, expected) = (run(RELEASED, redis, 1, view), run(RELEASED, redis, 0, view));
            assert_covers(&actual.json, &expected.json, &format!("{view}, after {call}"));
        }
    }
    assert_every_flag_is_in(&accepted);
}

fn copy_to_database_1(redis: &Redis) {
    let script = "redis.call('SELECT', 1)
        redis.call('FLUSHDB')
        redis.call('SELECT', 0)
        for _, key in ipairs(redis.call('KEYS', '*')) do redis.call('COPY', key, key, 'DB', 1) end";
    redis.try_run::<()>(&["EVAL", script, "0"]).unwrap();
}

struct Output {
    /// `None` for `--watch`, which runs until it is killed.
    code: Option<i32>,
    /// The report or the error. Text that is not JSON is kept as a string.
    json: Value,
}

fn run(program: &str, redis: &Redis, database: u8, call: &str) -> Output {
    let mut command = Command::new(program);
    command.args(call.split(' ')).args(["--json", "--url", &format!("{}/{database}", redis.url())]);
    command.env_clear().env("USER", "desk").current_dir(&redis.folder);
    command.stdin(fs::File::open(redis.folder.path().join("secret")).unwrap());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    let mut text = String::new();
    let mut reports = BufReader::new(child.stdout.take().unwrap());
    reports.read_line(&mut text).unwrap();
    if call.contains("--watch") && !text.is_empty() {
        child.kill().unwrap();
    }
    let output = child.wait_with_output().unwrap();
    if text.is_empty() {
        text = String::from_utf8(output.stderr).unwrap();
    }
    let json = serde_json::from_str(&text).unwrap_or(Value::String(text));
    Output { code: output.status.code(), json }
}

/// Today's `doctor` may look at more than the release's.
fn drop_new_topics(actual: &mut Value, expected: &Value) {
    let topics: Vec<&Value> = expected.as_array().unwrap().iter().map(|it| &it["topic"]).collect();
    actual.as_array_mut().unwrap().retain(|finding| topics.contains(&&finding["topic"]));
}

/// Every field of `expected` is in `actual` with the same value. `actual` may have more fields.
fn assert_covers(actual: &Value, expected: &Value, place: &str) {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            for (name, expected) in expected {
                let place = format!("{place}: {name}");
                let actual = actual.get(name).unwrap_or_else(|| panic!("{place} is missing"));
                if !differs_harmlessly(name, actual, expected) {
                    assert_covers(actual, expected, &place);
                }
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (actual, expected) in actual.iter().zip(expected) {
                assert_covers(actual, expected, place);
            }
        }
        _ => assert_eq!(actual, expected, "{place}"),
    }
}

/// The two commands run one after the other, so their times may be up to a minute apart. Advice
/// for people may be reworded.
fn differs_harmlessly(field: &str, actual: &Value, expected: &Value) -> bool {
    let millis = |value: &Value| match field {
        "retry_after_ms" => value.as_u64().map(u128::from),
        _ => Some(time(value.as_str()?).duration_since(UNIX_EPOCH).unwrap().as_millis()),
    };
    match field {
        "at" | "until" | "resets_at" | "retry_after_ms" => {
            millis(actual).zip(millis(expected)).is_some_and(|(a, b)| a.abs_diff(b) < 60_000)
        }
        "detail" | "error" => actual.is_string() && expected.is_string(),
        _ => false,
    }
}

/// Fails if the release's help lists a subcommand or a flag that none of `calls` uses.
fn assert_every_flag_is_in(calls: &[&str]) {
    // `run` adds the first two to every call. The others have tests of their own.
    let tested_apart = ["--json", "--url", "--prefix", "-h", "--help"];
    let calls: Vec<Vec<&str>> = calls.iter().map(|call| call.split(' ').collect()).collect();
    for subcommand in released_subcommands() {
        let words = calls.iter().filter(|words| words[0] == subcommand).flatten();
        let words: Vec<&str> = words.copied().collect();
        assert!(!words.is_empty(), "add a call of `{subcommand}` to CALLS");
        for flag in released_flags(&subcommand) {
            let is_used = words.contains(&flag.as_str()) || tested_apart.contains(&flag.as_str());
            assert!(is_used, "add a call of `{subcommand} {flag}` to CALLS");
        }
    }
}

#[test]
fn todays_command_takes_the_released_help_version_and_prefix_flags() {
    for flag in ["-h", "--help", "-V", "--version"] {
        printed_by(TODAYS, &[flag]);
    }
    for subcommand in released_subcommands() {
        printed_by(TODAYS, &["help", &subcommand]);
        printed_by(TODAYS, &[&subcommand, "-h"]);
        printed_by(TODAYS, &[&subcommand, "--prefix", "elsewhere", "--help"]);
    }
}

fn released_subcommands() -> Vec<String> {
    let lines = released_help(&["-h"], "Commands:");
    let names = lines.iter().filter_map(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").map(str::to_owned).collect()
}

/// A line of help starts as `-H, --header <HEADER>` or `--bearer`.
fn released_flags(subcommand: &str) -> Vec<String> {
    let mut flags = Vec::new();
    for line in released_help(&[subcommand, "-h"], "Options:") {
        let words = line.split_whitespace().take_while(|word| word.starts_with('-'));
        flags.extend(words.map(|word| word.trim_end_matches(',').to_owned()));
    }
    flags
}

/// The lines under one heading.
fn released_help(arguments: &[&str], heading: &str) -> Vec<String> {
    let help = printed_by(RELEASED, arguments);
    let section = help.lines().skip_while(|line| *line != heading).skip(1);
    let lines: Vec<_> = section.take_while(|line| !line.is_empty()).map(str::to_owned).collect();
    assert!(!lines.is_empty(), "nothing is under {heading} in {help}");
    lines
}

fn printed_by(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).env_clear().output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
