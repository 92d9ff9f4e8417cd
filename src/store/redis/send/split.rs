//! A decision whose keys no one script call can touch.

use std::sync::Arc;

use super::job::Job;
use crate::{
    model::{Check, Outcome, PendingDecision},
    store::{Action, Answer, Failure, ledger::Ledger},
    tasks,
};

/// Decides `job` in parts, one for each `group` of its checks, by giving new jobs to `submit`.
///
/// It runs as a task, since a caller who leaves must not stop the refunds of a denial.
pub(crate) fn spawn(
    mut job: Job,
    ledger: Arc<Ledger>,
    group: impl Fn(&Check) -> u64,
    submit: impl Fn(Job) + Send + Sync + 'static,
) {
    let parts = parts(&job.pending, group);
    tasks::spawn(async move {
        if job.is_wanted() {
            job.may_have_run = true;
            let answer = decide(&job, parts, &ledger, submit).await;
            job.answer(answer, job.deadline);
        }
    });
}

/// Charges part after part. Once one denies, the earlier ones are refunded and the later ones only
/// read. If one fails, its checks stay undecided and the others go on.
async fn decide(
    job: &Job,
    parts: Vec<PendingDecision>,
    ledger: &Arc<Ledger>,
    submit: impl Fn(Job),
) -> Answer {
    let (mut action, mut pending, mut time_left) = (job.action, job.pending.clone(), job.deadline);
    let (mut first_error, mut late) = (None, Vec::new());
    for part in parts {
        let (job_of_part, reply) = Job::new(action, part.clone(), time_left);
        submit(job_of_part);
        let answer;
        (answer, time_left) = reply.await;
        let answered = match answer {
            Ok(answered) => answered,
            // A shadow rule that cannot be counted is left out, and fails nothing.
            Err(_) if is_shadow(&part) => PendingDecision::default(),
            Err(failure) => {
                first_error.get_or_insert(failure.error);
                late.extend(failure.late);
                failure.pending
            }
        };
        pending.absorb(&part, &answered);

        if action == Action::Charge && answered.outcomes().iter().any(Outcome::denies) {
            action = Action::Peek;
            // The refunds are queued ahead of the caller's next check, so it need not wait for them.
            for outcome in pending.outcomes_mut() {
                if let Some(receipt) = outcome.take_back() {
                    // A full ledger has logged and counted what it drops.
                    drop(ledger.adjust(Action::Refund(receipt), outcome));
                }
            }
        }
    }
    match first_error {
        Some(error) => Err(Failure { error, pending, late }),
        None => Ok(pending),
    }
}

/// The checks by group. Leaky buckets, whose places cannot always be given back, come late, and
/// parts with only shadow rules come last.
fn parts(pending: &PendingDecision, group: impl Fn(&Check) -> u64) -> Vec<PendingDecision> {
    let mut parts: Vec<(u64, PendingDecision)> = Vec::new();
    for outcome in pending.outcomes() {
        let own = group(&outcome.check);
        match parts.iter_mut().find(|(other, _)| *other == own) {
            Some((_, part)) => part.outcomes_mut().push(outcome.clone()),
            None => parts.push((own, outcome.clone().into())),
        }
    }
    parts.sort_by_key(|(_, part)| (is_shadow(part), part.checks().any(Check::queues)));
    parts.into_iter().map(|(_, part)| part).collect()
}

fn is_shadow(part: &PendingDecision) -> bool {
    part.checks().all(|check| check.rule.is_shadow())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Key, Quota, Rule},
        store::redis::connect::sharding::Grouping,
    };

    #[test]
    fn a_partition_shares_a_part_and_what_is_hard_to_refund_comes_late() {
        let (plain, leaky) = (Quota::per_second(1), "1/s leaky-bucket".parse::<Quota>().unwrap());
        let pending = PendingDecision::from_iter([
            Check::new(Rule::from(plain).shadow(), "trial"),
            Check::new(leaky, "queue"),
            Check::new(plain, Key::from("alice").within("acme")),
            Check::new(plain, "acme"),
        ]);
        let keys = |part: &PendingDecision| part.checks().map(|check| check.key.text()).collect();
        let order: Vec<String> =
            parts(&pending, |check| Grouping::ByTag.group(check)).iter().map(keys).collect();
        assert_eq!(order, ["t:alicet:acme", "t:queue", "t:trial"]);
    }
}
