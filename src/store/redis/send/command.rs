//! Writes a batch as the command that `lua/general/driver.lua` takes.

use redis::Cmd;

use super::{
    batch::{Batch, Operation},
    job::Job,
    script::SCRIPT,
};
use crate::{
    algorithm::Limit,
    store::{
        Action,
        redis::{
            connect::{server::Timing, settings::Settings},
            names,
        },
    },
};

/// Past any real time, and exact in Lua.
const FOREVER_MS: u64 = 1 << 52;

/// Which of a call's keys are in `KEYS`. Unless all are, they are listed after its other arguments.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Declared {
    All,
    /// A node that is importing a hash slot refuses a call that declares a key which it lacks,
    /// unless that is the only one.
    First,
    /// A Cluster node checks each key as the script uses it.
    None,
}

pub(crate) struct Command<'a> {
    pub(crate) declared: Declared,
    pub(crate) jobs: &'a [Job],
    pub(crate) batch: &'a Batch,
    pub(crate) settings: &'a Settings,
    pub(crate) timing: Timing,
}

impl Command<'_> {
    /// `EVAL` if it is to carry the script's source, and otherwise `EVALSHA`.
    pub(crate) fn write(&self, with_source: bool) -> Cmd {
        let Batch { operations, steps, .. } = self.batch;
        let keys: usize = steps.iter().map(|step| operations[step.operation].keys()).sum();

        let mut command = Cmd::with_capacity(keys + 5, keys * 72 + 320);
        if with_source {
            command.arg("EVAL").arg(SCRIPT.source.as_str());
        } else {
            command.arg("EVALSHA").arg(SCRIPT.sha1.as_str());
        }
        let declared = match self.declared {
            Declared::All => keys,
            Declared::First => 1,
            Declared::None => 0,
        };
        command.arg(declared);
        self.write_keys(&mut command, declared);

        let mut bytes = Vec::with_capacity(512);
        self.write_operations(&mut bytes);
        command.arg(bytes.as_slice());
        bytes.clear();
        bytes.extend(steps.iter().flat_map(|step| [step.operation as u8 + 1, step.callers]));
        command.arg(bytes.as_slice());
        if self.declared != Declared::All {
            self.write_keys(&mut command, keys);
        }
        command
    }

    /// Writes the first `count` keys.
    fn write_keys(&self, command: &mut Cmd, mut count: usize) {
        let mut name = String::with_capacity(128);
        for step in self.batch.steps.iter().take(count) {
            let job = &self.jobs[step.first_job];
            let noted_by = job.note().map(|_| self.settings.ledger.name.as_str());
            for (check, limit) in job.pending.checks().zip(self.batch.limits(step)) {
                names::each_key(&mut name, &self.settings.prefix, check, &limit, noted_by, |key| {
                    if count > 0 {
                        command.arg(key);
                        count -= 1;
                    }
                });
            }
        }
    }

    fn write_operations(&self, bytes: &mut Vec<u8>) {
        let (from, to) = self.batch.valid_times();
        let to = to.min(FOREVER_MS) + self.timing.leeway;
        write_optional(bytes, self.timing.given);
        write_numbers(bytes, [self.timing.floor, from, to, self.settings.grace_ms]);
        // Operations are numbered in the order of their first steps.
        let mut written = 0;
        for step in &self.batch.steps {
            if step.operation == written {
                write_operation(bytes, &self.batch.operations[written], &self.jobs[step.first_job]);
                written += 1;
            }
        }
    }
}

/// `job` is one that asks for the operation.
fn write_operation(bytes: &mut Vec<u8>, Operation { action, limits, note }: &Operation, job: &Job) {
    let word = match action {
        Action::Charge => "charge",
        Action::Peek => "peek",
        Action::Debit => "debit",
        Action::Refund(_) => "refund",
        Action::Reset => "reset",
        Action::BlockMs(_) => "block",
        Action::Repay { .. } => "repay",
    };
    write_text(bytes, word);
    bytes.push(limits.len() as u8);
    limits.iter().for_each(|limit| write_limit(bytes, limit));
    match (action, job.pending.checks().next()) {
        (Action::Refund(receipt), Some(check)) => {
            let period = u128::from(check.rule.quota().period_ms());
            let (whole, part) = ((receipt.level / period) as u64, (receipt.level % period) as u64);
            write_numbers(
                bytes,
                [receipt.at, check.window_at(receipt.at).number.unwrap_or(0), whole, part],
            );
        }
        (Action::BlockMs(span), _) => write_numbers(bytes, [*span]),
        (Action::Repay { at, lock }, Some(check)) => {
            let window = check.window_at(*at).number.unwrap_or(0);
            write_numbers(bytes, [*at, window, lock.blocked_until, lock.locked_until]);
        }
        _ => {}
    }
    if !action.is_decision() {
        write_numbers(bytes, note.map_or([0; 3], |note| [note.id, note.after, note.lifetime_ms]));
    }
}

fn write_limit(bytes: &mut Vec<u8>, limit: &Limit) {
    let Limit {
        algorithm,
        capacity,
        ceiling,
        count,
        period,
        cost,
        window,
        lockout,
        slot,
        is_shadow,
    } = *limit;
    write_text(bytes, algorithm.word());
    write_text(bytes, &if slot == 0 { String::new() } else { format!("{slot:016x}") });
    bytes.push(is_shadow.into());
    write_optional(bytes, lockout.millis());
    write_numbers(
        bytes,
        [capacity, ceiling, count, period, cost, window.number.unwrap_or(0), window.end],
    );
}

fn write_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend(text.as_bytes());
    bytes.push(0);
}

/// Each is exact as a double, being under 2^53.
fn write_numbers<const N: usize>(bytes: &mut Vec<u8>, numbers: [u64; N]) {
    numbers.into_iter().for_each(|number| write_optional(bytes, Some(number)));
}

fn write_optional(bytes: &mut Vec<u8>, number: Option<u64>) {
    bytes.extend(number.map_or(-1.0, |number| number as f64).to_le_bytes());
}
