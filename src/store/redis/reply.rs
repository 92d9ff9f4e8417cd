//! Reads the script's reply. The head of each file in `lua/` gives its part.

use std::slice::Iter;

use redis::Value;

use super::{call::Task, errors};
use crate::{
    Algorithm, Error, ErrorKind,
    store::{
        judge::{Reading, Readings},
        terms::Terms,
        usage::{Usage, times},
    },
};

/// The largest integer that a Lua number holds exactly. The script sends none larger.
const MAX_NUMBER: i64 = 1 << 53;

/// Takes one decision's part off `values`.
pub(super) fn readings(
    values: &mut Iter<'_, Value>,
    task: &Task,
    named: u64,
) -> Result<Readings, Error> {
    if let Some(Value::BulkString(message)) = values.as_slice().first() {
        values.next();
        return Err(errors::from_script(&String::from_utf8_lossy(message)));
    }
    if !task.action.is_decision() {
        return number(values).map(|_| Readings::new());
    }
    let mut readings = Readings::new();
    for terms in &task.terms {
        readings.push(reading(values, *terms, named)?);
    }
    Ok(readings)
}

fn reading(
    values: &mut Iter<'_, Value>,
    terms: Terms,
    named: u64,
) -> Result<Option<Reading>, Error> {
    if let Some(Value::Nil) = values.as_slice().first() {
        values.next();
        return Ok(None);
    }
    let mut next = || number(values);
    let usage = match terms.algorithm {
        Algorithm::FixedWindow => {
            Usage::FixedWindow { used: next()?, ends: terms.window_end(named) }
        }
        Algorithm::SlidingWindow => {
            Usage::SlidingWindow { number: next()?, current: next()?, previous: next()? }
        }
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            let (at, whole, part) = (next()?, next()?, next()?);
            let level = times(whole, terms.period) + u128::from(part);
            Usage::Bucket { at, level, count: next()? }
        }
        Algorithm::SlidingLog => Usage::Log { used: next()?, newest: next()?, frees: next()? },
        Algorithm::Concurrency => Usage::Slots { used: next()? },
    };
    let locked_until = if terms.lockout.is_some() { next()? } else { 0 };
    Ok(Some(Reading { terms, usage, locked_until }))
}

pub(super) fn number(values: &mut Iter<'_, Value>) -> Result<u64, Error> {
    match values.next() {
        Some(Value::Int(number)) => Ok((*number).clamp(0, MAX_NUMBER).unsigned_abs()),
        other => Err(unexpected(other)),
    }
}

pub(super) fn unexpected(value: Option<&Value>) -> Error {
    Error::new(ErrorKind::Redis, format_args!("unexpected reply from Redis: {value:?}"))
}
