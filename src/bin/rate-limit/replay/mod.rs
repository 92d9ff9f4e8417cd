//! The `replay` subcommand. docs/replay.md shows its use.
//!
//! This thread reads the `logs` and measures the `demand`. Another runs the `engine`.

mod demand;
mod engine;
mod entry;
mod fields;
mod findings;
mod line;
mod logs;
mod options;
mod rules;

use std::{
    sync::mpsc::{self, SyncSender},
    thread,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Result, anyhow, ensure};
use http::{HeaderName, HeaderValue, Request, header::AUTHORIZATION};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(crate) use self::options::Options;
use self::{
    demand::Demand,
    engine::Logged,
    entry::Entry,
    fields::{Field, Fields},
    findings::Findings,
    logs::Logs,
    rules::{Rules, carrier},
};
use crate::report::Report;

const BATCH: usize = 256;

pub(crate) fn replay(options: &Options) -> Result<Report> {
    let (mut fields, times) = (Fields::new(options.field.clone()), options.times());
    let mut rules = Rules::read(options, &mut fields)?;
    for (what, _) in &options.field {
        ensure!(
            fields.find(what).is_some(),
            "--field {what}: nothing needs that; these rules take {}",
            fields.wanted().join(", ")
        );
    }

    let progress = progress_bar(options)?;
    let mut logs = Logs::open(&options.logs, &fields, &times, &progress)?;
    let mut notes = Vec::new();
    let is_in_sample = |what: &str| fields.find(what).is_some_and(|field| logs.all_have(field));
    let file =
        rules.load(|what| is_in_sample(what) || fields.given_name(what).is_some(), &mut notes)?;
    if fields.find("duration").is_some_and(|field| logs.all_have(field)) {
        notes.extend(options.assumptions(logs.all_have(fields::START)));
    }

    let mut demand = Demand::new(file.clone(), &rules.each)?;
    let (sender, receiver) = mpsc::sync_channel(16);
    let engine = thread::spawn(move || engine::run(&file, receiver));
    let fed = feed(&mut logs, &fields, &mut demand, sender);
    let denials = engine.join().map_err(|_| anyhow!("the replay failed"))??;
    fed?;

    for (what, name) in &options.field {
        ensure!(
            fields.find(what).is_some_and(|field| logs.all_have(field)),
            "--field {what}={name}: a log has no field {name:?}"
        );
    }
    let has_whole_seconds = !logs.all_have_fractions();
    Ok(Findings { summary: logs.summary, demand, denials, notes, has_whole_seconds }
        .report(options))
}

fn feed(
    logs: &mut Logs<'_>,
    fields: &Fields,
    demand: &mut Demand<'_>,
    engine: SyncSender<Vec<Request<Logged>>>,
) -> Result<()> {
    let carriers = (0..fields.wanted().len()).map(|field| carrier(fields, field));
    let (carriers, duration) = (carriers.collect::<Result<Vec<_>>>()?, fields.find("duration"));
    let mut batch = Vec::with_capacity(BATCH);
    while let Some(entry) = logs.next()? {
        let (head, logged) = request_of(&entry, &carriers, duration)?.into_parts();
        demand.add(&head, &entry)?;
        batch.push(Request::from_parts(head, logged));
        if batch.len() == BATCH {
            engine.send(std::mem::replace(&mut batch, Vec::with_capacity(BATCH)))?;
        }
    }
    Ok(engine.send(batch)?)
}

fn request_of(
    entry: &Entry,
    carriers: &[HeaderName],
    duration: Option<Field>,
) -> Result<Request<Logged>> {
    let mut request = Request::new(Logged {
        time: UNIX_EPOCH + Duration::from_micros(entry.time),
        status: entry.status,
        duration: Duration::from_millis(entry.duration_ms.into()),
    });
    let (method, url, peer, values) = entry.parts();
    (*request.method_mut(), *request.uri_mut()) = (method, url);
    if let Some(peer) = peer {
        request.extensions_mut().insert(peer);
    }
    for (field, value) in values {
        let value = match &carriers[field] {
            _ if Some(field) == duration => entry.duration_ms.into(),
            // A log may have the token alone, or a name that stands for it.
            name if name == AUTHORIZATION && !value.contains(' ') => {
                HeaderValue::try_from(format!("Bearer {value}"))?
            }
            _ => HeaderValue::try_from(value)?,
        };
        request.headers_mut().try_insert(carriers[field].clone(), value)?;
    }
    Ok(request)
}

/// It is drawn only on a terminal. A pipe has no length, so it then shows the bytes alone.
fn progress_bar(options: &Options) -> Result<ProgressBar> {
    let length =
        |path: &std::path::PathBuf| Some(path.metadata().ok().filter(|it| it.is_file())?.len());
    let (bar, template) = match options.logs.iter().map(length).sum() {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes}"),
    };
    Ok(bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear))
}
