//! The subcommands that change something.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tower_redis_rate_limit::operator::Operator;

use crate::{
    arguments::Change,
    report::{self, Report},
    show::{no_usage, show},
    views::NO_RULES,
};

const REPLACED: &str = "This replaces an earlier one, which `log` shows.";

pub(crate) async fn reset(
    operator: &Operator,
    change: &Change,
    rule: Option<&str>,
) -> Result<Report> {
    let key = change.who.key()?;
    let was_in_use = operator.reset(&key, rule, &change.reason).await?;
    let line = if was_in_use {
        format!("Reset {key} under {}.", rule.unwrap_or("every rule"))
    } else {
        no_usage(&key)
    };
    // Usage lapses by itself, so to find none is no failure.
    Ok(Report { is_success: true, ..done(&key, was_in_use, line) })
}

pub(crate) async fn set_override(
    operator: &Operator,
    change: &Change,
    rule: &str,
    count: u64,
    span: Duration,
) -> Result<Report> {
    let key = change.who.key()?;
    let has_replaced = operator.set_override(&key, rule, count, span, &change.reason).await?;
    let line = format!("{key} has {count} under {rule} for {}.", report::span(span));
    let mut report = done(&key, true, line);
    report.lines.extend(has_replaced.then(|| REPLACED.to_owned()));
    // The override is made, so a failure to read it back is not the command's.
    if let Ok(shown) = show(operator, &key, Some(rule)).await {
        report.lines.extend([String::new()].into_iter().chain(shown.lines));
    }
    Ok(report)
}

pub(crate) async fn remove_override(
    operator: &Operator,
    change: &Change,
    rule: &str,
) -> Result<Report> {
    let key = change.who.key()?;
    Ok(if operator.remove_override(&key, rule, &change.reason).await? {
        done(&key, true, format!("Removed the override of {key} under {rule}."))
    } else {
        done(&key, false, format!("{key} has no override under {rule}; `controls` lists them."))
    })
}

pub(crate) async fn ban(operator: &Operator, change: &Change, span: Duration) -> Result<Report> {
    let target = change.who.target()?;
    let has_replaced = operator.ban(target.clone(), span, &change.reason).await?;
    let mut report = done(&target, true, format!("Banned {target} for {}.", report::span(span)));
    report.lines.extend(has_replaced.then(|| REPLACED.to_owned()));
    if operator.rules().await.is_ok_and(|rules| rules.is_empty()) {
        report.lines.push(NO_RULES.to_owned());
    }
    Ok(report)
}

pub(crate) async fn unban(operator: &Operator, change: &Change) -> Result<Report> {
    let target = change.who.target()?;
    Ok(if operator.unban(target.clone(), &change.reason).await? {
        done(&target, true, format!("Unbanned {target}."))
    } else {
        done(
            &target,
            false,
            format!(
                "No ban is for exactly {target}. One for a range may cover it; `controls` lists them."
            ),
        )
    })
}

fn done(caller: &impl ToString, has_changed: bool, line: String) -> Report {
    let json = json!({ "caller": caller.to_string(), "changed": has_changed });
    Report { is_success: has_changed, ..Report::new(json, vec![line]) }
}
