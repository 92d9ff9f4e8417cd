//! The `rate-limit` command. docs/on-call.md shows its use.

mod arguments;
mod changes;
mod files;
mod report;
mod show;
mod top;
mod views;

use std::{io::ErrorKind, process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tower_redis_rate_limit::{RateLimiter, operator::Operator};

use crate::{
    arguments::{Arguments, Change, Command},
    report::Report,
};

/// A person waits longer than a request does, and may be far from Redis.
const TIMEOUT: Duration = Duration::from_secs(5);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let printed = run(&arguments).await.and_then(|report| {
        report.print(arguments.json)?;
        Ok(report.is_success)
    });
    match printed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            report::print_error(&error, arguments.json);
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: &Arguments) -> Result<Report> {
    let operator = || connect(arguments);
    let actor = |change: &Change| operator().map(|it| it.acting_as(&change.actor));
    match &arguments.command {
        Command::Doctor => Ok(views::doctor(&operator()?).await),
        Command::Rules => views::rules(&operator()?).await,
        Command::Top { rule, last, rows, watch } => {
            let query = top::Query { rule: rule.as_deref(), last: *last, rows: *rows };
            if *watch {
                return query.watch(&operator()?, arguments.json).await;
            }
            query.report(&operator()?).await
        }
        Command::Show { who, rule } => show::show(&operator()?, &who.key()?, rule.as_deref()).await,
        Command::Reset { change, rule } => {
            changes::reset(&actor(change)?, change, rule.as_deref()).await
        }
        Command::Override { change, rule, count, span, .. } => match count.zip(*span) {
            Some((count, span)) => {
                changes::set_override(&actor(change)?, change, rule, count, span).await
            }
            None => changes::remove_override(&actor(change)?, change, rule).await,
        },
        Command::Ban { change, span } => changes::ban(&actor(change)?, change, *span).await,
        Command::Unban(change) => changes::unban(&actor(change)?, change).await,
        Command::Controls => views::controls(&operator()?).await,
        Command::Log => views::log(&operator()?).await,
        Command::Check(file) => files::check(file),
        Command::Explain { file, request } => files::explain(file, request),
    }
}

fn connect(arguments: &Arguments) -> Result<Operator> {
    let url =
        arguments.url.as_deref().context("no Redis is named; pass --url, or set REDIS_URL")?;
    ensure!(
        !url.trim().to_lowercase().starts_with("memory:"),
        "memory:// is inside the service's own process; use limiter.operator() there"
    );
    let builder = RateLimiter::builder().prefix(&arguments.prefix).timeout(TIMEOUT);
    Ok(builder.connect_lazy(url)?.operator())
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
}
