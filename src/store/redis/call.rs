//! One script call: a batch of jobs, merged, and the way from its reply back to each caller.

use foldhash::{HashMap, HashMapExt};
use redis::Value;
use smallvec::SmallVec;

use super::{job::Job, reply};
use crate::{
    Algorithm, Error,
    store::{
        Action, Failure,
        judge::{Readings, judge},
        terms::Terms,
        time::Moment,
    },
};

pub(super) struct Call {
    pub(super) jobs: Vec<Job>,
    pub(super) tasks: Vec<Task>,
    pub(super) entries: Vec<Entry>,
    /// For each job, its place in `entries`.
    places: Vec<usize>,
}

/// What is done, apart from the counters that it is done to.
#[derive(PartialEq)]
pub(super) struct Task {
    pub(super) action: Action,
    pub(super) terms: SmallVec<[Terms; 1]>,
}

/// Equal jobs, which the script decides as one.
pub(super) struct Entry {
    pub(super) task: usize,
    pub(super) first_job: usize,
    pub(super) callers: u64,
}

impl Call {
    /// A job joins an earlier equal one only if nothing in between touches its counters, so the
    /// call comes out as if the jobs ran one by one, in order.
    pub(super) fn new(jobs: Vec<Job>) -> Self {
        let size = jobs.len();
        let (mut tasks, mut entries) = (Vec::<Task>::new(), Vec::<Entry>::with_capacity(size));
        let mut places = Vec::<usize>::with_capacity(size);
        let mut last_touch = HashMap::<u64, usize>::with_capacity(size);

        for (index, job) in jobs.iter().enumerate() {
            // On a hot key, a job is most often the same as the one before.
            if let (Some(&place), Some(before)) = (places.last(), jobs.get(index.wrapping_sub(1)))
                && job.action.is_decision()
                && job.action == before.action
                && job.draft.checks().eq(before.draft.checks())
            {
                entries[place].callers += 1;
                places.push(place);
                continue;
            }
            let task =
                Task { action: job.action, terms: job.draft.checks().map(Terms::of).collect() };
            let task = tasks.iter().rposition(|known| *known == task).unwrap_or_else(|| {
                tasks.push(task);
                tasks.len() - 1
            });
            let mut touched = job.draft.checks().map(|check| last_touch.get(&check.counter_hash));
            let earlier =
                touched.next().flatten().filter(|first| touched.all(|at| at == Some(first)));
            let twin = earlier.copied().filter(|at| {
                let mut pairs = jobs[entries[*at].first_job].draft.checks().zip(job.draft.checks());
                job.action.is_decision()
                    && entries[*at].task == task
                    && pairs.all(|(earlier, check)| earlier.shares_counter(check))
            });
            let place = twin.unwrap_or_else(|| {
                last_touch
                    .extend(job.draft.checks().map(|check| (check.counter_hash, entries.len())));
                entries.push(Entry { task, first_job: index, callers: 0 });
                entries.len() - 1
            });
            entries[place].callers += 1;
            places.push(place);
        }
        Self { jobs, tasks, entries, places }
    }

    /// The call with its shadow rules decided as enforced ones, on their own counters.
    pub(super) fn enforced(mut self) -> Self {
        self.tasks
            .iter_mut()
            .flat_map(|task| &mut task.terms)
            .for_each(|terms| terms.shadow = false);
        self
    }

    /// The terms of every job, if each charges one fixed window and nothing else is to be done.
    pub(super) fn plain_window(&self) -> Option<&Terms> {
        let [Task { action: Action::Charge, terms }] = self.tasks.as_slice() else { return None };
        let [terms] = terms.as_slice() else { return None };
        let is_plain =
            terms.algorithm == Algorithm::FixedWindow && terms.lockout.is_none() && !terms.shadow;
        (is_plain && (1..=terms.capacity).contains(&terms.cost)).then_some(terms)
    }

    /// Answers every job from the part of the reply after the time, and returns the errors of those
    /// that failed. `named` is the time by which the windows were named.
    pub(super) fn deliver(self, values: &[Value], moment: Moment, named: u64) -> Vec<Error> {
        let mut values = values.iter();
        let read = |entry: &Entry| reply::readings(&mut values, &self.tasks[entry.task], named);
        let mut readings: Vec<Result<Readings, Error>> = self.entries.iter().map(read).collect();

        for (mut job, place) in self.jobs.into_iter().zip(self.places) {
            let answer = match &mut readings[place] {
                Ok(_) if !job.action.is_decision() => Ok(job.draft),
                Ok(readings) => {
                    judge(job.action, &mut job.draft, readings, moment);
                    Ok(job.draft)
                }
                Err(error) => Failure::answer(error.clone(), job.draft),
            };
            // The caller may have left.
            let _ = job.answer.send(answer);
        }
        readings.into_iter().filter_map(Result::err).collect()
    }

    pub(super) fn fail(self, error: &Error) {
        self.jobs.into_iter().for_each(|job| job.fail(error));
    }
}
