//! Sends a batch's jobs to one server until each is answered, or its deadline passes.
//!
//! Each round trip carries one script call for each group of jobs that may share one. This file
//! makes the calls and keeps the deadlines, and [`replies`] handles what comes back.

mod replies;

use std::{future::poll_fn, pin::pin, sync::Arc, time::Duration};

use foldhash::HashSet;
use redis::{Cmd, Pipeline, RedisResult, ServerError, Value, aio::MultiplexedConnection};
use smallvec::{SmallVec, smallvec};
use tokio::time::Instant;

use super::{
    batch::Batch,
    command::{Command, Declared},
    job::Job,
    totals::Totals,
    turns::Turn,
};
use crate::{
    model::Error,
    store::redis::{
        connect::{
            connection::Connection,
            server::Server,
            sharding::Grouping,
            timing::{Patience, Timeliness, Timing},
        },
        deadline::{interval, wait_a_beat},
        errors,
    },
    telemetry,
};

/// A reply is waited for this many deadlines, to learn what became of checks that have timed out.
const LATE_REPLY_DEADLINES: u32 = 4;

/// A second call costs about as much as the short script saves on so many charges.
const MIN_PLAIN_CHARGES: usize = 4;

/// A list that mostly has one item.
type Few<T> = SmallVec<[T; 1]>;

/// One script call. It has totals if the fixed-window script can run it.
type Planned = (Batch, Option<Totals>);

/// What runs an exchange: a node's worker, or a probe.
pub(super) trait Host: Sync {
    /// Lets the clock of the jobs' deadlines beat, and gives its time.
    fn beat(&self) -> Duration;
    /// Returns `false` if there is no breaker to open.
    fn open_breaker(&self, error: &Error) -> bool;
    /// Takes away the jobs that the exchange will not send again, so that they need not wait until
    /// its other jobs are answered.
    fn take_over(&self, detours: &mut Vec<(Job, Detour)>, declined: &mut Vec<Job>);
}

pub(super) struct Exchange<'a> {
    server: &'a Server,
    connection: &'a Arc<Connection>,
    /// Given up with the first call.
    turn: Turn,
    host: &'a dyn Host,
    patience: Patience,
    now: Duration,
    /// The jobs that are left, with one list for each script call.
    calls: Few<Vec<Job>>,
    grouping: Grouping,
    /// How many round trips have met `NOSCRIPT`.
    script_misses: u32,
    /// See [`Timing::leeway`]. It is 0 until a call has missed its window.
    leeway: u64,
    /// The ledger's [event](crate::store::ledger::Ledger::next_event) at which the calls last left.
    sent_event: u64,
    /// How long the last reply took, without any time in which this process stood still.
    pub(super) round_trip: Duration,
    pub(super) timeliness: Timeliness,
    /// Checks that reached Redis too late, and have not run.
    pub(super) declined: Vec<Job>,
    /// Jobs that have not run, and must go another way. Their deadlines are the time left.
    pub(super) detours: Vec<(Job, Detour)>,
    /// Errors with which single jobs have been answered. The host logs them.
    pub(super) job_errors: Vec<Error>,
}

pub(super) enum Detour {
    /// The job's checks cannot share a call.
    Split(Grouping),
    /// A Cluster node answered `MOVED`, `ASK` or `TRYAGAIN`.
    Redirected(ServerError),
    /// A Cluster node does not serve one of the job's undeclared keys, and has named no other node.
    KeyNotServed,
}

pub(super) enum Interruption {
    /// These jobs fail, but the next may well succeed.
    Transient(Error),
    /// The server cannot be reached, or cannot serve.
    Outage(Error),
    /// The connection had been discarded before it failed, so the failure says nothing about the
    /// server, and is not logged.
    StaleConnection(Error),
}

impl<'a> Exchange<'a> {
    pub(super) fn new(
        server: &'a Server,
        connection: &'a Arc<Connection>,
        turn: Turn,
        jobs: Vec<Job>,
        patience: Patience,
        host: &'a dyn Host,
    ) -> Self {
        Self {
            server,
            connection,
            turn,
            host,
            patience,
            now: host.beat(),
            timeliness: Timeliness::NoReply,
            declined: Vec::new(),
            round_trip: Duration::ZERO,
            calls: smallvec![jobs],
            grouping: Grouping::All,
            script_misses: 0,
            leeway: 0,
            sent_event: 0,
            detours: Vec::new(),
            job_errors: Vec::new(),
        }
    }

    /// A job is sent again only after the server has said that it did not run. After an
    /// interruption, the caller must [`fail`](Self::fail) those that are left.
    pub(super) async fn run(&mut self) -> Result<(), Interruption> {
        while !self.calls.is_empty() {
            self.host.take_over(&mut self.detours, &mut self.declined);
            let mut connection = match self.connection.current_if_alive() {
                Some(connection) if self.turn.has_come() => connection,
                // Boxing what is rare keeps each worker's task small.
                _ => Box::pin(self.connect()).await?,
            };
            self.drop_unwanted();
            self.split_calls();
            if self.calls.is_empty() {
                break;
            }
            self.host.take_over(&mut self.detours, &mut self.declined);
            let generation = self.server.generation();
            match self.call(&mut connection, generation).await {
                Err(Interruption::Transient(error) | Interruption::Outage(error))
                    if self.server.generation() != generation =>
                {
                    return Err(Interruption::StaleConnection(error));
                }
                result => result?,
            }
            self.drop_unwanted();
        }
        Ok(())
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.calls.drain(..).flatten().for_each(|mut job| job.fail(error, self.now));
    }

    fn beat(&mut self) {
        self.now = self.now.max(self.host.beat());
    }

    /// Waits for the batch's turn, and for the connection to open.
    async fn connect(&mut self) -> Result<MultiplexedConnection, Interruption> {
        let timeout = self.server.settings.timeout;
        let started = self.now;
        let (turn, connection) = (self.turn.wait(), self.connection);
        let mut connecting = pin!(async {
            turn.await;
            connection.get().await
        });
        loop {
            if let Some(result) = self.wait(&mut connecting, started).await {
                self.beat();
                return result.map_err(Interruption::Outage);
            }
            // Until its turn, the batch waits for this process and not for the server.
            if self.turn.has_come() && self.finds_silence(started) {
                return Err(Interruption::Outage(self.connection.explain_silence(timeout)));
            }
            self.time_out_on_slow_server();
            // With no caller left to wait for, the worker is not held up for much longer.
            if self.next_deadline() == Duration::MAX && self.now >= started + 2 * timeout {
                return Err(Interruption::Transient(errors::too_slow(timeout)));
            }
        }
    }

    /// Makes one round trip on a connection of the server's `generation`.
    async fn call(
        &mut self,
        connection: &mut MultiplexedConnection,
        generation: u64,
    ) -> Result<(), Interruption> {
        let started = self.now;
        let sent = Instant::now();
        let timing = self.timing();
        let batches: Few<Planned> = self.calls.iter().map(|jobs| plan(jobs, timing)).collect();
        self.sent_event = self.server.settings.ledger.next_event();
        let commands = self.commands(&batches, timing);
        self.calls.iter_mut().flatten().for_each(|job| job.may_have_run = true);
        let mut turn = Some(std::mem::take(&mut self.turn));
        let mut sending = pin!(send(connection, commands));
        // The first poll queues the commands on the connection, unless its own queue is full.
        let replies = poll_fn(|cx| {
            let _turn = turn.take();
            sending.as_mut().poll(cx)
        });
        let replies = self.wait_for_replies(replies, generation).await?;

        self.server.record_answer();
        self.beat();
        let elapsed = sent.elapsed();
        self.round_trip = elapsed.min(self.now - started);
        telemetry::answered(self.calls.iter().map(Vec::len).sum(), elapsed, sent.into_std());

        let is_miss = |reply: &Value| matches!(reply, Value::ServerError(error) if error.code() == "NOSCRIPT");
        let script_misses = self.script_misses;
        if replies.iter().any(is_miss) {
            self.script_misses += 1;
        }
        let mut replies = replies.into_iter();
        let mut outage = None;
        let calls = std::mem::take(&mut self.calls).into_iter().zip(&batches);
        for (index, (jobs, batch)) in calls.enumerate() {
            // Skips the replies to what `commands` has put before the call.
            if has_source(index, script_misses) {
                replies.next();
            }
            if is_asking(&jobs) {
                replies.next();
            }
            let reply = replies.next().unwrap_or_default();
            outage = self.take_reply(jobs, batch, reply, timing).err().or(outage);
        }
        // A reply from before an outage, or to a probe, can be late though Redis has no queue.
        let can_show_queue = timing.deadline.is_some() && self.server.generation() == generation;
        self.server.set_has_queue(can_show_queue && self.timeliness >= Timeliness::Queued);
        // One job's error, such as `OOM`, can show that the server will take no job at all.
        match outage.or_else(|| self.job_errors.iter().find(|it| errors::is_outage(it)).cloned()) {
            Some(error) => Err(Interruption::Outage(error)),
            None => Ok(()),
        }
    }

    fn timing(&self) -> Timing {
        let checks = self.calls.iter().flatten().filter(|job| job.action.is_decision());
        let first_deadline = checks.map(|job| job.deadline).min();
        let checks = match first_deadline {
            Some(deadline) if self.server.can_decline(self.grouping) => {
                Some((deadline.saturating_sub(self.now), self.patience))
            }
            _ => None,
        };
        self.server.timing(self.leeway, checks)
    }

    /// Fails, unsent, the checks that can no longer be answered, and drops those whose caller has left.
    fn drop_unwanted(&mut self) {
        for jobs in &mut self.calls {
            let cutoff = self.now + self.server.min_time_left();
            for job in jobs.iter_mut().filter(|it| it.deadline <= cutoff && it.action.is_decision())
            {
                let error = errors::too_slow(self.server.settings.timeout);
                if self.job_errors.is_empty() && job.is_wanted() {
                    self.job_errors.push(error.clone());
                }
                job.fail(&error, self.now);
            }
            jobs.retain(Job::is_wanted);
        }
        self.calls.retain(|jobs| !jobs.is_empty());
    }

    /// Times each job out as its deadline passes, and opens the breaker if the server is silent. It
    /// reads on after both, since a late reply tells what Redis has charged.
    async fn wait_for_replies(
        &mut self,
        mut replies: impl Future<Output = RedisResult<Few<Value>>> + Unpin,
        generation: u64,
    ) -> Result<Few<Value>, Interruption> {
        let timeout = self.server.settings.timeout;
        let started = self.now;
        let error = loop {
            match self.wait(&mut replies, started).await {
                Some(Ok(replies)) => return Ok(replies),
                Some(Err(error)) => break errors::from_client(error),
                None => {}
            }
            // Silence on a connection that has been given up says nothing of the one that replaced it.
            if self.server.generation() != generation {
                self.time_out_overdue(&errors::timed_out(timeout));
            } else if self.finds_silence(started) {
                let error = self.connection.explain_silence(timeout);
                if !self.host.open_breaker(&error) {
                    return Err(Interruption::Outage(error));
                }
                self.time_out_overdue(&error);
            } else {
                self.time_out_on_slow_server();
            }
            if self.now >= started + timeout * LATE_REPLY_DEADLINES {
                break errors::too_slow(timeout);
            }
        };
        if self.server.generation() == generation {
            self.connection.discard();
        }
        Err(Interruption::Transient(error))
    }

    /// Waits for `future` until a job's deadline, one timeout after `started` or the clock's next beat.
    async fn wait<F: Future + Unpin>(
        &mut self,
        future: &mut F,
        started: Duration,
    ) -> Option<F::Output> {
        let timeout = self.server.settings.timeout;
        let mut until = self.next_deadline().min(self.now + interval(timeout));
        if self.now < started + timeout {
            until = until.min(started + timeout);
        }
        let output = wait_a_beat(future, until.saturating_sub(self.now)).await;
        if output.is_none() {
            self.beat();
        }
        output
    }

    /// Whether the server has stopped answering. That is judged only once a job's deadline has
    /// passed, or one timeout since `started`, so that the breaker never opens while all could
    /// still be answered in time.
    fn finds_silence(&self, started: Duration) -> bool {
        let verdict = self.next_deadline().min(started + self.server.settings.timeout);
        self.now >= verdict && self.server.is_silent(self.now - started)
    }

    fn time_out_overdue(&mut self, error: &Error) {
        let is_overdue = |job: &&mut Job| job.deadline <= self.now && !job.is_answered();
        for job in self.calls.iter_mut().flatten().filter(is_overdue) {
            job.time_out(error, self.now);
        }
    }

    /// Times out the overdue jobs of a server that still answers. One error is enough for the log.
    fn time_out_on_slow_server(&mut self) {
        if self.next_deadline() <= self.now {
            let error = errors::too_slow(self.server.settings.timeout);
            self.time_out_overdue(&error);
            if self.job_errors.is_empty() {
                self.job_errors.push(error);
            }
        }
    }

    /// `Duration::MAX` if every caller has been answered.
    fn next_deadline(&self) -> Duration {
        let waiting = self.calls.iter().flatten().filter(|job| !job.is_answered());
        waiting.map(|job| job.deadline).min().unwrap_or(Duration::MAX)
    }

    /// Makes one call for each group of jobs that may share one. Jobs keep their order.
    fn split_calls(&mut self) {
        self.grouping = self.server.grouping();
        let may_share_with_any =
            |job: &Job| self.grouping == Grouping::All || self.declared(job) == Declared::None;
        if !self.calls.iter().flatten().all(may_share_with_any) {
            let mut routed = Vec::new();
            for job in std::mem::take(&mut self.calls).into_iter().flatten() {
                let declared = self.declared(&job);
                let grouping = match self.grouping {
                    Grouping::AllUndeclared if declared != Declared::None => Grouping::ByTag,
                    grouping => grouping,
                };
                match job.group(grouping) {
                    Some(group) => routed.push(((group, job.is_asking), job)),
                    None => self.divert(job, Detour::Split(grouping)),
                }
            }
            routed.sort_by_key(|(route, _)| *route);
            let mut last_route = None;
            for (route, job) in routed {
                match self.calls.last_mut() {
                    Some(call) if last_route == Some(route) => call.push(job),
                    _ => self.calls.push(vec![job]),
                }
                last_route = Some(route);
            }
        }
        if let [jobs] = self.calls.as_mut_slice()
            && let Some(plain) = take_plain_charges(jobs)
        {
            self.calls.insert(0, plain);
            self.calls.retain(|jobs| !jobs.is_empty());
        }
    }

    fn declared(&self, job: &Job) -> Declared {
        match self.grouping {
            _ if job.is_asking => Declared::First,
            Grouping::AllUndeclared if !job.was_redirected => Declared::None,
            _ => Declared::All,
        }
    }

    fn commands(&self, batches: &[Planned], timing: Timing) -> Few<Cmd> {
        let mut commands = Few::new();
        for (index, (jobs, (batch, totals))) in self.calls.iter().zip(batches).enumerate() {
            let declared = jobs.first().map_or(Declared::All, |job| self.declared(job));
            let totals = totals.as_ref();
            let settings = &self.server.settings;
            let command = Command { declared, jobs, batch, totals, settings, timing };
            let with_source = has_source(index, self.script_misses);
            // If only one script were cached, a check could overtake an adjustment that needs the other.
            if with_source {
                commands.push(command.load_other_script());
            }
            if is_asking(jobs) {
                commands.push(redis::cmd("ASKING"));
            }
            commands.push(command.write(with_source));
        }
        commands
    }
}

/// Gives a reply for each command.
async fn send(
    connection: &mut MultiplexedConnection,
    commands: Few<Cmd>,
) -> RedisResult<Few<Value>> {
    if let [only] = commands.as_slice() {
        return Ok(smallvec![connection.send_packed_command(only).await?]);
    }
    let mut pipeline = Pipeline::with_capacity(commands.len());
    for command in commands {
        pipeline.add_command(command);
    }
    Ok(Box::pin(connection.send_packed_commands(&pipeline, 0, pipeline.len())).await?.into())
}

fn is_asking(jobs: &[Job]) -> bool {
    jobs.first().is_some_and(|job| job.is_asking)
}

/// Whether the call with this index carries the script's source. `EVAL` caches a script, so the
/// first call's source serves the others. A second miss shows that a proxy sends them to other
/// shards, and then all carry it.
fn has_source(call: usize, script_misses: u32) -> bool {
    match script_misses {
        0 => false,
        1 => call == 0,
        _ => true,
    }
}

fn plan(jobs: &[Job], timing: Timing) -> Planned {
    let batch = Batch::new(jobs, timing.expected);
    let is_plain = jobs.iter().all(|job| job.is_plain_charge);
    let totals = is_plain.then(|| Totals::new(&batch, jobs));
    (batch, totals)
}

/// Takes the plain charges out of a mixed call, if it has enough of them to pay for a call of their
/// own. That call goes first, so a charge stays behind if it would overtake a job on one of its
/// counters.
fn take_plain_charges(jobs: &mut Vec<Job>) -> Option<Vec<Job>> {
    let plain = jobs.iter().filter(|job| job.is_plain_charge).count();
    if plain < MIN_PLAIN_CHARGES || plain == jobs.len() {
        return None;
    }
    // Either call may have to be sent again, so an adjustment stays with the charges before it too.
    let adjustments = jobs.iter().filter(|job| !job.action.is_decision());
    let mut left_behind: HashSet<u64> = adjustments.flat_map(Job::counters).collect();
    let goes_first = |job: &mut Job| {
        let goes = job.is_plain_charge && job.counters().all(|it| !left_behind.contains(&it));
        if !goes {
            left_behind.extend(job.counters());
        }
        goes
    };
    Some(jobs.extract_if(.., goes_first).collect())
}
