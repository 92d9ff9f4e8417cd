//! Writes a call as the command that its script takes.

use redis::Cmd;

use super::{
    Settings,
    call::{Call, Task},
    names, script,
};
use crate::{
    Algorithm,
    store::{Action, terms::Terms, time::earliest_reaching},
};

/// Past any real time, and exact in Lua.
const FOREVER_MS: u64 = 1 << 52;

/// What the script needs to know about time.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// The time to use in place of Redis's.
    pub(super) given: Option<u64>,
    /// The latest time seen.
    pub(super) floor: u64,
    /// The time by which windows are named.
    pub(super) named: u64,
    /// How long after its window's end the script still accepts a name.
    pub(super) leeway: u64,
}

pub(super) fn command(call: &Call, settings: &Settings, timing: Timing, with_source: bool) -> Cmd {
    let width = |task: &Task| task.terms.iter().map(|t| 1 + usize::from(t.lockout.is_some())).sum();
    let keys: usize =
        call.entries.iter().map(|entry| -> usize { width(&call.tasks[entry.task]) }).sum();
    let mut command = Cmd::with_capacity(keys + 4, keys * 72 + 320);
    let plain = call.plain_window();
    let script = if plain.is_some() { &script::FIXED_WINDOW_ONLY } else { &script::GENERAL };
    if with_source {
        command.arg("EVAL").arg(script.source).arg(keys);
    } else {
        command.arg("EVALSHA").arg(script.sha1.as_str()).arg(keys);
    }

    let mut name = String::with_capacity(128);
    for entry in &call.entries {
        let task = &call.tasks[entry.task];
        for (check, terms) in call.jobs[entry.first_job].draft.checks().zip(&task.terms) {
            name.clear();
            names::counter(&mut name, &settings.prefix, check);
            let counter_length = name.len();
            if terms.algorithm == Algorithm::FixedWindow {
                names::window(&mut name, window_time(task.action, timing) / terms.period);
            }
            command.arg(name.as_str());
            if terms.lockout.is_some() {
                name.truncate(counter_length);
                names::lockout(&mut name);
                command.arg(name.as_str());
            }
        }
    }
    match plain {
        Some(terms) => plain_arguments(&mut command, call, terms, settings, timing),
        None => drop(command.arg(plan(call, settings, timing))),
    }
    command
}

/// The arguments of `lua/fixed_window_only.lua`.
fn plain_arguments(
    command: &mut Cmd,
    call: &Call,
    terms: &Terms,
    settings: &Settings,
    timing: Timing,
) {
    let ends = terms.window_end(timing.named);
    match timing.given {
        Some(time) => command.arg(time),
        None => command.arg(""),
    };
    command.arg(earliest_reaching(ends - terms.period, timing.floor)).arg(ends + timing.leeway);
    command.arg(ends + settings.grace_ms).arg(terms.capacity).arg(terms.cost);
    let merged =
        call.entries.iter().rposition(|entry| entry.callers > 1).map_or(0, |last| last + 1);
    for entry in call.entries.iter().take(merged) {
        command.arg(entry.callers * terms.cost);
    }
}

/// A refund goes to the window of its charge, and all else to the present one.
fn window_time(action: Action, timing: Timing) -> u64 {
    match action {
        Action::Refund(receipt) => receipt.at,
        _ => timing.named,
    }
}

/// The JSON argument of `lua/driver.lua`. It holds only numbers and the crate's own words, so nothing in it
/// needs escaping.
fn plan(call: &Call, settings: &Settings, timing: Timing) -> String {
    let mut json = String::with_capacity(320);
    let (mut from, mut to) = (0, FOREVER_MS);
    json.push_str(r#"{"tasks":["#);
    for task in &call.tasks {
        json.extend([r#"{"action":""#, word(task.action), r#"","rules":["#]);
        for terms in &task.terms {
            rule(&mut json, task.action, terms, timing);
            if terms.algorithm == Algorithm::FixedWindow
                && !matches!(task.action, Action::Refund(_))
            {
                let ends = terms.window_end(timing.named);
                (from, to) = (from.max(ends - terms.period), to.min(ends + timing.leeway));
            }
        }
        close(&mut json, "]},");
    }
    close(&mut json, r#"],"runs":["#);
    for run in call.entries.chunk_by(|a, b| (a.task, a.callers) == (b.task, b.callers)) {
        for number in [run[0].task as u64 + 1, run[0].callers, run.len() as u64] {
            json.extend([itoa::Buffer::new().format(number), ","]);
        }
    }
    close(&mut json, "],");
    if let Some(time) = timing.given {
        fields(&mut json, [("time", time)]);
    }
    fields(
        &mut json,
        [("floor", timing.floor), ("from", from), ("to", to), ("grace", settings.grace_ms)],
    );
    close(&mut json, "}");
    json
}

fn rule(json: &mut String, action: Action, terms: &Terms, timing: Timing) {
    json.extend([r#"{"algorithm":""#, terms.algorithm.word(), r#"","#]);
    fields(json, [("capacity", terms.capacity), ("period", terms.period), ("cost", terms.cost)]);
    match terms.algorithm {
        Algorithm::FixedWindow => {
            fields(json, [("ends", terms.window_end(window_time(action, timing)))])
        }
        Algorithm::TokenBucket | Algorithm::LeakyBucket => fields(json, [("count", terms.count)]),
        Algorithm::Concurrency => json.push_str(&format!(r#""slot":"{:016x}","#, terms.slot)),
        Algorithm::SlidingLog | Algorithm::SlidingWindow => {}
    }
    match action {
        Action::Refund(receipt) => {
            let period = u128::from(terms.period);
            let (whole, part) = ((receipt.level / period) as u64, (receipt.level % period) as u64);
            fields(json, [("at", receipt.at), ("whole", whole), ("part", part)]);
        }
        Action::BlockMs(span) => fields(json, [("span", span)]),
        Action::Charge | Action::Peek | Action::Debit | Action::Reset => {}
    }
    if let Some(lockout) = terms.lockout {
        fields(json, [("lockout", lockout)]);
    }
    if terms.shadow {
        json.push_str(r#""shadow":true,"#);
    }
    close(json, "},");
}

fn word(action: Action) -> &'static str {
    match action {
        Action::Charge => "charge",
        Action::Peek => "peek",
        Action::Debit => "debit",
        Action::Refund(_) => "refund",
        Action::Reset => "reset",
        Action::BlockMs(_) => "block",
    }
}

fn fields<const N: usize>(json: &mut String, fields: [(&str, u64); N]) {
    for (name, value) in fields {
        json.extend(["\"", name, "\":", itoa::Buffer::new().format(value), ","]);
    }
}

/// Replaces the comma after the last member with `end`.
fn close(json: &mut String, end: &str) {
    json.pop();
    json.push_str(end);
}
