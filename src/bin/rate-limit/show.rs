//! The `show` subcommand.

use anyhow::Result;
use serde_json::{Value, json};
use tower_redis_rate_limit::{
    Denial, Key,
    operator::{Control, Operator, Standing},
};

use crate::{
    report::{Report, span, table, time},
    views::{NO_RULES, control_json, control_table, rule_json},
};

pub(crate) async fn show(operator: &Operator, key: &Key, rule: Option<&str>) -> Result<Report> {
    let standings = operator.show(key, rule).await?;
    let heading = ["RULE", "QUOTA", "USED", "LIMIT", "STATE", "RETRY IN", "RESETS AT"];
    let mut lines = vec![key.to_string()];
    lines.extend(table(heading, standings.iter().map(row)));
    let mut controls: Vec<Control> = Vec::new();
    for control in standings.iter().flat_map(|standing| &standing.controls) {
        if !controls.contains(control) {
            controls.push(control.clone());
        }
    }
    if !controls.is_empty() {
        lines.extend([String::new()].into_iter().chain(control_table(&controls)));
    }
    if standings.iter().all(|it| it.used == 0 && it.denial.is_none()) {
        lines.extend([String::new(), no_usage(key)]);
    }
    let json = standings.iter().map(|standing| standing_json(key, standing)).collect();
    Ok(Report::new(json, lines).or_say(NO_RULES))
}

/// A mistyped name is a caller too, and looks like one who has spent nothing.
pub(crate) fn no_usage(key: &Key) -> String {
    format!(
        "No usage is recorded for {key}. Names are case-sensitive; `top` shows how each is written."
    )
}

fn state(standing: &Standing) -> &'static str {
    match standing.denial {
        None => "allowed",
        Some(Denial::Banned) => "banned",
        Some(Denial::Blocked) => "blocked",
        Some(Denial::LockedOut) => "locked-out",
        Some(_) => "quota-spent",
    }
}

fn row(standing: &Standing) -> [String; 7] {
    let Standing { rule, used, limit, resets_at, retry_after, .. } = standing;
    let shadow = if rule.is_shadow() { " (shadow)" } else { "" };
    [
        format!("{}{shadow}", rule.name()),
        rule.quota().to_string(),
        used.to_string(),
        limit.to_string(),
        state(standing).to_owned(),
        span(retry_after.unwrap_or_default()),
        if *used > 0 { time(*resets_at) } else { "-".to_owned() },
    ]
}

fn standing_json(key: &Key, standing: &Standing) -> Value {
    json!({
        "caller": key.to_string(),
        "rule": rule_json(&standing.rule),
        "used": standing.used,
        "limit": standing.limit,
        "state": state(standing),
        "retry_after_ms": standing.retry_after.map(|wait| wait.as_millis()),
        "resets_at": time(standing.resets_at),
        "controls": standing.controls.iter().map(control_json).collect::<Value>(),
    })
}
