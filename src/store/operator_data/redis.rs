//! The [`OperatorData`] in Redis. Its keys share one hash tag, and all reading is by plain commands.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use redis::{Cmd, FromRedisValue, cmd};
use tokio::time::{Instant, timeout};

use crate::{
    algorithm::{AnyUsage, Limit, Stored, StoredEntry},
    clock::TimeSource,
    model::{Check, Error, ErrorKind, Key, Lock, Outcome, PendingDecision},
    store::{
        Action,
        judge::{Reading, judge},
        operator_data::{
            CONTROLS, Change, LIFTED_MEMORY_MS, MAX_CONTROLS, OperatorData, ScoredMembers,
            ServerFacts, StoreFuture, Write, too_many_controls,
        },
        redis::{
            CONNECT_TIMEOUT, Redis, Servers,
            connect::sharding::Grouping,
            errors, names,
            send::node::{Node, Topology},
        },
        runtime_ended,
        time::Moment,
    },
    tasks,
};

const SET_WRITE: &str = include_str!("../../../lua/operator/write_set.lua");
const CONTROL_CHANGE: &str = include_str!("../../../lua/operator/merge_controls.lua");
/// A proxy does not pass on `TIME` itself.
const TIME: &str = "return redis.call('TIME')";
const ROUND_TRIPS: usize = 5;

impl Redis {
    fn operator_key(&self, set: &str) -> String {
        names::operator_key(&self.settings.prefix, set)
    }

    /// Runs `command` on the server that holds `tag`.
    async fn ask<T>(&self, tag: &Key, command: &Cmd) -> Result<T, Error>
    where
        T: FromRedisValue + Send + 'static,
    {
        let (servers, tag, command) = (self.servers.clone(), tag.clone(), command.clone());
        in_background(async move {
            let cluster = match servers {
                Servers::One(node) => return run(&node, &command).await,
                Servers::Cluster(cluster) => cluster,
            };
            let error = match run(&*cluster.owner(&tag).await?, &command).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            // The keys may have moved, or a replica may have taken over.
            cluster.clone().refresh().await;
            if !errors::is_redirection(&error) {
                return Err(error);
            }
            run(&*cluster.owner(&tag).await?, &command).await
        })
        .await
    }

    async fn ask_operator_keys<T>(&self, command: &Cmd) -> Result<T, Error>
    where
        T: FromRedisValue + Send + 'static,
    {
        self.ask(&Key::everyone(), command).await
    }

    /// Gives what `lua/operator/merge_controls.lua` returns.
    async fn run_change(&self, change: Change, only_if_new: bool) -> Result<i64, Error> {
        let keys = [CONTROLS, "index", "ends", "lifted"].map(|set| self.operator_key(set));
        let mut command = cmd("EVAL");
        command.arg(CONTROL_CHANGE).arg(keys.len()).arg(&keys);
        command.arg(change.now).arg(change.name).arg(change.record).arg(change.ends);
        command.arg(MAX_CONTROLS).arg(LIFTED_MEMORY_MS).arg(only_if_new);
        self.ask_operator_keys(&command).await
    }

    async fn numbers_at(&self, tag: &Key, name: &str) -> Result<Vec<u64>, Error> {
        let text: Option<String> = self.ask(tag, cmd("GET").arg(name)).await?;
        Ok(text.as_deref().map(numbers).unwrap_or_default())
    }

    async fn stored_set(&self, tag: &Key, name: &str, lowest: u64) -> Result<Stored, Error> {
        let lowest = lowest.to_string();
        let first = async |command: &str, bounds: [&str; 2]| {
            let mut command = cmd(command);
            command.arg(name).arg(&bounds).arg(&["WITHSCORES", "LIMIT", "0", "1"]);
            let mut found: Vec<(String, f64)> = self.ask(tag, &command).await?;
            let entry = |(member, score): (String, f64)| StoredEntry {
                numbers: numbers(&member),
                score: score as u64,
            };
            Ok::<_, Error>(found.pop().map(entry))
        };
        Ok(Stored {
            numbers: Vec::new(),
            entries: self.ask(tag, cmd("ZCOUNT").arg(name).arg(&lowest).arg("+inf")).await?,
            oldest: first("ZRANGEBYSCORE", [&lowest, "+inf"]).await?,
            newest: first("ZREVRANGEBYSCORE", ["+inf", &lowest]).await?,
        })
    }

    async fn time_at(&self, tag: &Key) -> Result<u64, Error> {
        let key = names::never_written(&self.settings.prefix, tag);
        let (seconds, micros): (u64, u64) =
            self.ask(tag, cmd("EVAL").arg(TIME).arg(1).arg(key)).await?;
        Ok(seconds * 1_000 + micros / 1_000)
    }

    async fn facts(&self, node: Arc<Node>, tag: Key) -> ServerFacts {
        let key = names::never_written(&self.settings.prefix, &tag);
        let round_trip = async {
            let mut times = Vec::new();
            for _ in 0..ROUND_TRIPS {
                let started = Instant::now();
                self.numbers_at(&tag, &key).await?;
                times.push(started.elapsed());
            }
            times.sort();
            Ok::<Duration, Error>(times[ROUND_TRIPS / 2])
        };
        let round_trip = round_trip.await;
        let (mut info, mut clock_offset_ms) = (None, None);
        if round_trip.is_ok() {
            let own = || self.settings.clock.now_ms();
            let time = self.time_at(&tag).await.ok();
            clock_offset_ms = time.map(|time| (time as i64).saturating_sub_unsigned(own()));
            info = self.ask(&tag, &cmd("INFO")).await.ok();
        }
        let is_sharded = node.server.known_grouping().is_some_and(|it| it != Grouping::All);
        ServerFacts { name: node.name.clone(), round_trip, info, clock_offset_ms, is_sharded }
    }
}

impl OperatorData for Redis {
    fn now(&self) -> StoreFuture<'_, u64> {
        Box::pin(async {
            if self.settings.time_source == TimeSource::Instance {
                return Ok(self.settings.clock.now_ms());
            }
            match self.time_at(&Key::everyone()).await {
                // A user that may only read cannot run a script.
                Err(error) if error.kind() == ErrorKind::Authentication => {
                    Ok(self.settings.clock.now_ms())
                }
                time => time,
            }
        })
    }

    fn read<'a>(
        &'a self,
        set: &'a str,
        lowest: u64,
        most: usize,
    ) -> StoreFuture<'a, ScoredMembers> {
        Box::pin(async move {
            let mut command = cmd("ZRANGEBYSCORE");
            command.arg(self.operator_key(set)).arg(lowest);
            command.arg(&["+inf", "WITHSCORES", "LIMIT", "0"]).arg(most);
            let entries: Vec<(String, f64)> = self.ask_operator_keys(&command).await?;
            Ok(entries.into_iter().map(|(member, score)| (member, score as u64)).collect())
        })
    }

    fn write(&self, write: Write) -> StoreFuture<'_, ()> {
        let mut command = cmd("EVAL");
        command.arg(SET_WRITE).arg(1).arg(self.operator_key(&write.set));
        command.arg(if write.adds_up { "ZINCRBY" } else { "ZADD" });
        command.arg(write.keep).arg(write.lifetime_ms);
        for (member, score) in write.entries {
            command.arg(score).arg(member);
        }
        Box::pin(async move { self.ask_operator_keys(&command).await })
    }

    fn change(&self, change: Change) -> StoreFuture<'_, bool> {
        Box::pin(async move {
            match self.run_change(change, false).await? {
                -1 => Err(too_many_controls()),
                was_in_force => Ok(was_in_force == 1),
            }
        })
    }

    fn restore(&self, change: Change) -> StoreFuture<'_, bool> {
        Box::pin(async move { Ok(self.run_change(change, true).await? == 0) })
    }

    fn look(&self, check: Check, now: u64) -> StoreFuture<'_, Outcome> {
        Box::pin(async move {
            let (limit, tag, mut keys) = (Limit::of(&check, now), &check.key, Vec::new());
            let keep = |name: &str| keys.push(name.to_owned());
            names::each_key(
                &mut String::new(),
                &self.settings.prefix,
                &check,
                limit.window,
                None,
                keep,
            );
            let stored = match AnyUsage::lowest_live_score(&limit, now) {
                Some(lowest) => self.stored_set(tag, &keys[0], lowest).await?,
                None => {
                    Stored { numbers: self.numbers_at(tag, &keys[0]).await?, ..Stored::default() }
                }
            };
            let mut lock = Lock::default();
            if let Some(name) = keys.get(1)
                && let [blocked_until, locked_until] = self.numbers_at(tag, name).await?[..]
            {
                lock = Lock { blocked_until, locked_until };
            }
            let usage = AnyUsage::read_stored(&stored, &limit, now);
            let mut pending = PendingDecision::from(check.clone());
            let mut readings = [Some(Reading { limit, usage, lock })];
            judge(Action::Peek, &mut pending, &mut readings, Moment::new(now, 0));
            Ok(pending.outcomes_mut().pop().unwrap_or_else(|| Outcome::blank(check)))
        })
    }

    fn servers(&self) -> StoreFuture<'_, Vec<ServerFacts>> {
        Box::pin(async {
            let nodes = self.nodes(CONNECT_TIMEOUT).await?;
            Ok(join_all(nodes.into_iter().map(|(node, tag)| self.facts(node, tag))).await)
        })
    }
}

/// A plain connection serves every runtime, so it lives on the one that never stops.
async fn in_background<T: Send + 'static>(
    future: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let runtime = tasks::background().ok_or_else(runtime_ended)?;
    runtime.spawn(future).await.unwrap_or_else(|_| Err(runtime_ended()))
}

async fn run<T: FromRedisValue>(node: &Node, command: &Cmd) -> Result<T, Error> {
    let asking = async {
        command.query_async(&mut node.plain.get().await?).await.map_err(errors::from_client)
    };
    let silence = |_| Err(node.plain.explain_silence(CONNECT_TIMEOUT));
    timeout(CONNECT_TIMEOUT, asking).await.unwrap_or_else(silence).map_err(|error| {
        let is_broken = matches!(error.kind(), ErrorKind::Connection | ErrorKind::Timeout);
        if is_broken || errors::is_outage(&error) {
            node.plain.discard();
        }
        if node.topology.is_none() && errors::is_redirection(&error) {
            return errors::not_a_cluster();
        }
        error.about(&node.name)
    })
}

fn numbers(text: &str) -> Vec<u64> {
    text.split(':').map_while(|number| number.parse().ok()).collect()
}
