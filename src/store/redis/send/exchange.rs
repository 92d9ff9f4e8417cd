//! Sends jobs to one server until each is answered, or its deadline passes.

use std::{pin::pin, sync::Arc, time::Duration};

use redis::{Pipeline, ServerError, Value};
use tokio::time::Instant;

use super::{
    batch::Batch,
    command::{Command, Declared},
    job::Job,
    reply::ScriptReply,
};
use crate::{
    model::{Error, ErrorKind},
    store::redis::{
        connect::{
            connection::Connection,
            server::{Server, Timing},
            settings::GRACE_MS,
            sharding::Grouping,
        },
        deadline::{interval, wait_a_beat},
        errors,
    },
    telemetry,
};

pub(crate) struct Exchange<'a> {
    server: &'a Server,
    connection: &'a Arc<Connection>,
    /// Beats the clock that the jobs' deadlines are on, and gives its time.
    beat: &'a (dyn Fn() -> Duration + Sync),
    started: Duration,
    now: Duration,
    /// The jobs that are left, with one list for each script call.
    calls: Vec<Vec<Job>>,
    grouping: Grouping,
    /// How often the server has not had the script.
    script_misses: u32,
    leeway: u64,
    /// The event at which the calls were last sent, for the ledger.
    sent_event: u64,
    /// Jobs that have not run, and must go another way. Each has the time that it has left.
    pub(crate) detours: Vec<(Job, Detour)>,
    /// Errors that concern single jobs, which have been answered with them.
    pub(crate) faults: Vec<Error>,
}

pub(crate) enum Detour {
    /// Its checks cannot share a call.
    Split(Grouping),
    /// A Cluster node answered `MOVED`, `ASK` or `TRYAGAIN`.
    Redirected(ServerError),
    /// A Cluster node does not serve one of its undeclared keys.
    Elsewhere,
}

pub(crate) enum Interruption {
    /// These jobs fail, but the next may well succeed.
    Passing(Error),
    /// The server cannot be reached, or cannot serve.
    Outage(Error),
}

impl<'a> Exchange<'a> {
    pub(crate) fn new(
        server: &'a Server,
        connection: &'a Arc<Connection>,
        jobs: Vec<Job>,
        beat: &'a (dyn Fn() -> Duration + Sync),
    ) -> Self {
        let now = beat();
        Self {
            server,
            connection,
            beat,
            started: now,
            now,
            calls: vec![jobs],
            grouping: Grouping::All,
            script_misses: 0,
            leeway: 0,
            sent_event: 0,
            detours: Vec::new(),
            faults: Vec::new(),
        }
    }

    /// A job is sent again only after the server has said that it did not run. After an
    /// interruption, the caller must [`fail`](Self::fail) those that are left.
    pub(crate) async fn run(&mut self) -> Result<(), Interruption> {
        while !self.calls.is_empty() {
            let mut connection =
                self.wait_for(self.connection.get()).await?.map_err(Interruption::Outage)?;
            self.calls.iter_mut().for_each(|jobs| jobs.retain(Job::is_wanted));
            self.split_calls();
            if self.calls.is_empty() {
                break;
            }

            let (timing, sent) = (self.server.timing(self.leeway), Instant::now());
            let batches: Vec<Batch> =
                self.calls.iter().map(|jobs| Batch::new(jobs, timing.expected)).collect();
            self.sent_event = self.server.settings.ledger.next_event();
            let pipeline = self.pipeline(&batches, timing);
            self.calls.iter_mut().flatten().for_each(|job| job.may_have_run = true);
            let replies = self
                .wait_for(connection.send_packed_commands(&pipeline, 0, pipeline.len()))
                .await?;
            let mut replies = replies
                .map_err(|error| {
                    self.connection.discard();
                    Interruption::Passing(errors::from_client(error))
                })?
                .into_iter();
            self.now = (self.beat)();
            telemetry::answered(self.calls.iter().map(Vec::len).sum(), sent.elapsed());

            let is_miss = |reply: &Value| matches!(reply, Value::ServerError(error) if error.code() == "NOSCRIPT");
            self.script_misses += u32::from(replies.as_slice().iter().any(is_miss));
            let mut outage = None;
            for (jobs, batch) in std::mem::take(&mut self.calls).into_iter().zip(&batches) {
                let reply = replies.nth(is_asking(&jobs).into()).unwrap_or_default();
                outage = self.take_reply(jobs, batch, reply, timing).err().or(outage);
            }
            let outage = outage
                .or_else(|| self.faults.iter().find(|fault| errors::is_outage(fault)).cloned());
            if let Some(error) = outage {
                return Err(Interruption::Outage(error));
            }
        }
        Ok(())
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        self.calls.drain(..).flatten().for_each(|mut job| job.fail(error, self.now));
    }

    /// Waits for `future`, failing each job as its deadline passes, until the last one's does.
    async fn wait_for<F: Future>(&mut self, future: F) -> Result<F::Output, Interruption> {
        let (mut future, timeout) = (pin!(future), self.server.settings.timeout);
        loop {
            let waiting = self.calls.iter().flatten().filter(|job| !job.is_answered());
            let (first, last) = waiting
                .fold((Duration::MAX, Duration::ZERO), |(first, last), job| {
                    (first.min(job.deadline), last.max(job.deadline))
                });
            if first > self.now {
                match wait_a_beat(&mut future, (first - self.now).min(interval(timeout))).await {
                    Some(output) => return Ok(output),
                    None => self.now = (self.beat)(),
                }
                continue;
            }
            // If Redis has been answering, or was asked only just now, the time went in the queue.
            if (self.now - self.started).min(self.server.silence()) >= timeout / 2 {
                return Err(Interruption::Outage(self.connection.explain_silence(timeout)));
            }
            let message = format!(
                "so many checks were waiting for Redis that this one took over {timeout:?}"
            );
            let error = Error::new(ErrorKind::Timeout, message);
            if last <= self.now {
                return Err(Interruption::Passing(error));
            }
            let late = self.calls.iter_mut().flatten().filter(|job| job.deadline <= self.now);
            late.for_each(|job| job.fail(&error, self.now));
            self.faults.push(error);
        }
    }

    /// Makes one call for each group of jobs that may share one. Jobs keep their order.
    fn split_calls(&mut self) {
        self.grouping = self.server.grouping();
        let is_usual =
            |job: &Job| self.grouping == Grouping::All || self.declared(job) == Declared::None;
        if !self.calls.iter().flatten().all(is_usual) {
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
                match self.calls.last_mut().filter(|_| last_route == Some(route)) {
                    Some(call) => call.push(job),
                    None => self.calls.push(vec![job]),
                }
                last_route = Some(route);
            }
        }
        self.calls.retain(|jobs| !jobs.is_empty());
    }

    fn declared(&self, job: &Job) -> Declared {
        match self.grouping {
            _ if job.is_asking => Declared::First,
            Grouping::AllUndeclared if !job.was_redirected => Declared::None,
            _ => Declared::All,
        }
    }

    fn pipeline(&self, batches: &[Batch], timing: Timing) -> Pipeline {
        let mut pipeline = Pipeline::with_capacity(batches.len());
        for (index, (jobs, batch)) in self.calls.iter().zip(batches).enumerate() {
            if is_asking(jobs) {
                pipeline.cmd("ASKING");
            }
            // `EVAL` caches the script, so the first call's source serves the others, unless a
            // proxy sends them to other shards.
            let with_source = self.script_misses > u32::from(index > 0);
            let declared = jobs.first().map_or(Declared::All, |job| self.declared(job));
            let command =
                Command { declared, jobs, batch, settings: &self.server.settings, timing };
            pipeline.add_command(command.write(with_source));
        }
        pipeline
    }

    /// Answers the jobs of one call, or keeps them for another try. An error is an outage.
    fn take_reply(
        &mut self,
        mut jobs: Vec<Job>,
        batch: &Batch,
        reply: Value,
        timing: Timing,
    ) -> Result<(), Error> {
        let Value::ServerError(refusal) = reply else {
            let reply = match ScriptReply::parse(&reply) {
                Ok(reply) => reply,
                Err(error) => return self.keep(jobs, Err(error)),
            };
            let moment = self.server.observe(reply.time, timing);
            if reply.has_run() {
                let ledger = (&*self.server.settings.ledger, self.sent_event);
                for (job, error) in reply.deliver(batch, jobs, moment, ledger, self.now) {
                    self.take_failed_step(job, error);
                }
                return Ok(());
            }
            // The window turned on the way. A second try may be late, or a period shorter than the
            // round trip could never be met.
            self.leeway = GRACE_MS / 2;
            jobs.iter_mut().for_each(|job| job.may_have_run = false);
            return self.keep(jobs, Ok(()));
        };

        let error = errors::from_server(&refusal);
        jobs.iter_mut().for_each(|job| job.may_have_run = errors::may_have_run(&error));
        match refusal.code() {
            "MOVED" | "ASK" | "TRYAGAIN" => {
                jobs.into_iter()
                    .for_each(|job| self.divert(job, Detour::Redirected(refusal.clone())));
                Ok(())
            }
            "NOSCRIPT" => self.keep(jobs, Ok(())),
            _ if jobs.iter().all(|job| self.is_elsewhere(job, &error)) => {
                jobs.into_iter().for_each(|job| self.divert(job, Detour::Elsewhere));
                Ok(())
            }
            _ => self.keep(jobs, Err(error)),
        }
    }

    /// A primary that has become a replica names its successor only to a call that declares its keys.
    /// To any other it says that it is read-only.
    fn is_elsewhere(&self, job: &Job, error: &Error) -> bool {
        (errors::is_elsewhere(error) && !job.is_asking)
            || (errors::is_read_only(error) && self.declared(job) == Declared::None)
    }

    fn take_failed_step(&mut self, mut job: Job, error: Error) {
        job.may_have_run = errors::may_have_run(&error);
        if self.is_elsewhere(&job, &error) {
            return self.divert(job, Detour::Elsewhere);
        }
        job.fail(&error, self.now);
        if !errors::is_out_of_order(&error) {
            self.faults.push(error);
        }
    }

    fn divert(&mut self, mut job: Job, detour: Detour) {
        if job.is_wanted() {
            job.deadline = job.deadline.saturating_sub(self.now);
            self.detours.push((job, detour));
        }
    }

    fn keep(&mut self, jobs: Vec<Job>, result: Result<(), Error>) -> Result<(), Error> {
        self.calls.push(jobs);
        result
    }
}

fn is_asking(jobs: &[Job]) -> bool {
    jobs.first().is_some_and(|job| job.is_asking)
}
