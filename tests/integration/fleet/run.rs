//! Runs one script on real limiters, and keeps the model in step.

use std::time::UNIX_EPOCH;

use futures_util::future::join_all;
use tower_redis_rate_limit::{
    Algorithm::*, Check, Decision, Denial, ErrorKind, Key, Meter, Outcome, RateLimiter, Rule,
    Source, TestClock,
};

use super::{
    model::{Block, Charge, Delivery, Lockout, Model},
    script::*,
};
use crate::support::*;

/// An instance holds under 2% of a leased count, and a failing link can strand an order of 1%.
const MAX_LEASED: u64 = LEASED_COUNT / 50;
const MAX_ORDER: u64 = LEASED_COUNT / 100;
const RUSH: usize = 40;
const SMALL_CAP: usize = 24;

type Verdict = Result<(), String>;

pub(super) struct Servers {
    pub(super) ports: Vec<u16>,
    /// On a Cluster, each is on the shard of its own index.
    pub(super) callers: [String; CALLERS],
}

struct Member {
    limiter: RateLimiter,
    /// One for each server.
    links: Vec<(Proxy, Mode)>,
    admitted: Vec<Admission>,
    /// The counters with a refund that may not have arrived.
    refunding: Vec<Counter>,
    meters: Vec<OpenMeter>,
    /// It may have had to drop a flood's debts since it last flushed.
    was_flooded: bool,
}

struct OpenMeter {
    meter: Meter,
    counter: Counter,
    count: u64,
    /// The estimate and each excess since, as indexes in the model. A reset takes them out.
    charges: Vec<usize>,
    /// What it has charged, and how much of that a reset has erased.
    paid: u64,
    erased: u64,
}

struct Admission {
    decision: Decision,
    /// The charges that are not settled yet, as indexes in the model.
    charges: Vec<usize>,
}

struct Fleet<'a> {
    servers: &'a Servers,
    members: Vec<Member>,
    /// Reads Redis, with no proxy.
    auditor: RateLimiter,
    clock: TestClock,
    now: u64,
    rules: [Spec; RULES],
    lowest_counts: [u64; RULES],
    model: Model,
    lockouts: [[Lockout; CALLERS]; RULES],
    link_failures: u64,
    floods: usize,
    /// The counters on which Redis may hold more than the model, for a refund that is still to come.
    unsure: Vec<Counter>,
    /// Admissions that a reset has erased in part. They are never refunded, and keep their slots.
    retired: Vec<Admission>,
}

pub(super) async fn run(servers: &Servers, number: u32, setup: &Setup, steps: &[Step]) -> Verdict {
    let clock = clock();
    let mut builder = on(&clock).remember_denials(true).prefix(number.to_string());
    if setup.has_small_caps {
        builder = builder.max_local_keys(SMALL_CAP);
    }
    let scheme = if servers.ports.len() > 1 { "redis+cluster" } else { "redis" };
    let join = async |_| {
        let proxies = Proxy::to_each(&servers.ports).await;
        let url = proxies[0].url().replace("redis", scheme);
        let limiter = builder.clone().on_outage(setup.policy).connect(url).await.unwrap();
        let links = proxies.into_iter().map(|proxy| (proxy, Mode::Pass)).collect();
        Member {
            limiter,
            links,
            admitted: Vec::new(),
            refunding: Vec::new(),
            meters: Vec::new(),
            was_flooded: false,
        }
    };
    let direct = format!("{scheme}://127.0.0.1:{}", servers.ports[0]);
    let mut fleet = Fleet {
        servers,
        members: join_all((0..INSTANCES).map(join)).await,
        auditor: builder.connect(direct).await.unwrap(),
        clock,
        now: START,
        rules: setup.rules,
        lowest_counts: setup.rules.map(|spec| spec.count),
        model: Model::default(),
        lockouts: Default::default(),
        link_failures: 0,
        floods: 0,
        unsure: Vec::new(),
        retired: Vec::new(),
    };
    let verdict = async {
        for step in steps.iter().chain(&[Step::Audit]) {
            fleet.step(step).await?;
        }
        Ok(())
    };
    let verdict = verdict.await;
    // The last handle of a limiter waits for what is unsent, and the proxies need this thread for that.
    let Fleet { members, retired, .. } = fleet;
    tokio::task::spawn_blocking(move || drop((retired, members))).await.unwrap();
    verdict
}

impl Fleet<'_> {
    async fn step(&mut self, step: &Step) -> Verdict {
        match *step {
            Step::Advance(span) => {
                self.now += span;
                self.clock.advance(ms(span));
            }
            Step::Resize { rule, .. } if self.rules[rule].is_leased => {}
            Step::Resize { rule, count } => {
                self.rules[rule].count = count;
                let earlier = self.model.charges.iter_mut().filter(|it| it.counter.rule == rule);
                earlier.for_each(|charge| charge.may_round = true);
                self.lowest_counts[rule] = self.lowest_counts[rule].min(count);
            }
            Step::Audit => return self.audit().await,
            Step::AuditServer { caller } => return self.audit_server(self.server(caller)).await,
            Step::On(at, Operation::Cut { caller }) => self.cut(at, self.server(caller)).await,
            Step::On(at, Operation::LoseReply { caller }) => {
                let server = self.server(caller);
                if self.members[at].links[server].1 == Mode::Pass {
                    self.set_link(at, server, Mode::LoseReplies);
                }
            }
            Step::On(at, Operation::Mend { flushes }) => self.mend(at, flushes).await?,
            Step::On(at, ref operation) => {
                self.operate(at, operation).await?;
                for server in 0..self.servers.ports.len() {
                    if self.members[at].links[server].1 == Mode::LoseReplies {
                        self.cut(at, server).await;
                    }
                }
            }
        }
        Ok(())
    }

    async fn operate(&mut self, at: usize, operation: &Operation) -> Verdict {
        let limiter = self.members[at].limiter.clone();
        match *operation {
            Operation::Check(ref parts) => return self.check(at, parts).await,
            Operation::Rush(counter) if self.rules[counter.rule].is_leased => {
                for _ in 0..RUSH {
                    self.check(at, &[(counter, 1)]).await?;
                }
            }
            Operation::Peek(counter) => drop(limiter.peek_all([self.check_of(counter)]).await),
            Operation::Refund { back } => return self.settle(at, back, None).await,
            Operation::Settle { back, cost } => return self.settle(at, back, Some(cost)).await,
            Operation::OpenMeter { back } => self.open_meter(at, back),
            Operation::Count { back, amount } => self.count(at, back, amount).await,
            Operation::CloseMeter { back, cost } => self.close_meter(at, back, cost).await,
            Operation::Flood { caller } => self.flood(at, caller).await,
            Operation::Block(counter, span) if self.rules[counter.rule].lockout.is_some() => {
                let check = self.check_of(counter);
                drop(limiter.block(check.rule(), check.key(), ms(span)).await);
                let (until, delivery) = (self.now + span, self.delivery(at, counter));
                self.model.blocks.push(Block {
                    instance: at,
                    counter: self.stored(counter),
                    until,
                    is_sure: true,
                    delivery,
                });
            }
            Operation::Reset(counter) => self.reset(at, self.stored(counter)).await,
            _ => {}
        }
        Ok(())
    }

    async fn check(&mut self, at: usize, parts: &[(Counter, u64)]) -> Verdict {
        let limiter = self.members[at].limiter.clone();
        let checks = parts.iter().map(|(counter, cost)| self.check_of(*counter).with_cost(*cost));
        let decision = limiter.check_all(checks).await.unwrap();
        let mut charges = Vec::new();
        for &(counter, cost) in parts {
            let (counter, spec) = (self.stored(counter), self.rules[counter.rule]);
            let cost = if spec.algorithm == Concurrency { 1 } else { cost };
            // `allow()` admits without counting, and leaves the rule out of the decision.
            let is_this = |it: &Outcome| it.check().rule().name() == counter.rule.to_string();
            let is_counted = decision.is_allowed() && decision.outcomes().iter().any(is_this);
            let delivery = match decision.source() {
                Source::Store => Delivery::Arrived,
                _ => self.delivery(at, counter),
            };
            let was_in_flight = delivery == Delivery::OnItsWay;
            if !is_counted && !was_in_flight {
                continue;
            }
            // A slot that is taken locally reaches Redis only with its first renewal.
            let most =
                if spec.algorithm == Concurrency && delivery == Delivery::Held { 0 } else { cost };
            let least = if was_in_flight { 0 } else { most };
            let known = if is_counted { least } else { 0 };
            let charge = Charge {
                instance: at,
                counter,
                at: self.now,
                cost,
                least,
                most,
                known,
                delivery,
                may_round: delivery != Delivery::Arrived,
            };
            charges.extend(is_counted.then_some(self.model.charges.len()));
            self.add(charge);

            let own = |it: &Charge| if it.instance == at { it.known } else { 0 };
            let own_usage = self.model.used(counter, &spec, self.now, own);
            if is_counted && cost > 0 && own_usage > spec.count {
                return Err(format!("instance {at} alone admitted {own_usage} on {counter:?}"));
            }
            // A sliding log's lockout is not started on a guess about when entries expire.
            let may_guess = spec.algorithm == SlidingLog && decision.source() != Source::Store;
            if known > 0 && own_usage == spec.count && !may_guess {
                let lockout = &mut self.lockouts[counter.rule][counter.caller];
                lockout.sure_until = self.now + spec.lockout.unwrap_or(0);
            }
        }
        // A denial earns a lockout too. So may a check in flight, whatever the policy made of it.
        for &(counter, cost) in parts {
            let (counter, spec) = (self.stored(counter), self.rules[counter.rule]);
            let used = self.model.used(counter, &spec, self.now, |charge| charge.cost);
            let may_be_denied = !decision.is_allowed() || decision.source() != Source::Store;
            if may_be_denied && used + cost > self.lowest_counts[counter.rule] {
                self.lockouts[counter.rule][counter.caller].earned_until =
                    self.now + spec.lockout.unwrap_or(0);
            }
        }
        if decision.is_allowed() {
            self.members[at].admitted.push(Admission { decision, charges });
        } else if parts.len() > 1 {
            // One shard may have been charged and refunded. A peek comes after that refund.
            for (counter, _) in parts {
                drop(limiter.peek_all([self.check_of(*counter)]).await);
                self.lockouts[counter.rule][counter.caller].may_be_lifted = true;
                self.unsure.push(self.stored(*counter));
            }
        }
        Ok(())
    }

    fn add(&mut self, charge: Charge) {
        let (counter, spec) = (charge.counter, self.rules[charge.counter.rule]);
        self.model.charges.push(charge);
        // A late charge is judged on what its instance last heard. Otherwise Redis judges, on all it holds.
        let is_late = |it: &Charge| it.counter == counter && it.delivery != Delivery::Arrived;
        let is_sure = !self.unsure.contains(&counter) && !self.model.charges.iter().any(is_late);
        let amount = |it: &Charge| if is_sure { it.most } else { it.cost };
        if self.model.used(counter, &spec, self.now, amount) >= self.lowest_counts[counter.rule] {
            let lockout = &mut self.lockouts[counter.rule][counter.caller];
            lockout.earned_until = self.now + spec.lockout.unwrap_or(0);
        }
    }

    /// Refunds a whole admission, or with a `cost`, settles its first rule.
    async fn settle(&mut self, at: usize, back: usize, cost: Option<u64>) -> Verdict {
        let member = &mut self.members[at];
        let Some(Admission { decision, charges }) = member.admitted.iter_mut().rev().nth(back)
        else {
            return Ok(());
        };
        let first_rule = charges.first().map(|index| self.model.charges[*index].counter.rule);
        let (result, settled) = match (cost, first_rule) {
            (None, _) => (member.limiter.refund(decision).await, std::mem::take(charges)),
            (Some(cost), Some(rule)) if self.rules[rule].algorithm != Concurrency => {
                let rule = self.rules[rule].rule(rule);
                (member.limiter.settle(decision, &rule, cost).await, vec![charges.remove(0)])
            }
            _ => return Ok(()),
        };
        for index in settled {
            self.note_settlement(at, index, cost.unwrap_or(0));
        }
        result.map_err(|error| format!("a settlement failed: {error}"))
    }

    /// Meters the first rule of an admission.
    fn open_meter(&mut self, at: usize, back: usize) {
        let member = &mut self.members[at];
        let Some(Admission { decision, charges }) = member.admitted.iter_mut().rev().nth(back)
        else {
            return;
        };
        let Some(&index) = charges.first() else { return };
        let Charge { counter, cost: paid, .. } = self.model.charges[index];
        let Ok(meter) = member.limiter.meter(decision, &counter.rule.to_string()) else {
            return assert_eq!(self.rules[counter.rule].algorithm, Concurrency);
        };
        meter.set(0);
        let charges = vec![charges.remove(0)];
        member.meters.push(OpenMeter { meter, counter, count: 0, charges, paid, erased: 0 });
    }

    async fn count(&mut self, at: usize, back: usize, amount: u64) {
        let member = &mut self.members[at];
        let Some(open) = member.meters.iter_mut().rev().nth(back) else { return };
        open.meter.add(amount);
        open.count += amount;
        let (counter, excess) = (open.counter, open.count.saturating_sub(open.paid));
        if excess > 0 {
            open.paid = open.count;
            open.charges.push(self.model.charges.len());
            self.note_debit(at, counter, excess);
        }
        // This books the excess, and the peek comes after it.
        let limiter = self.members[at].limiter.clone();
        drop(limiter.flush(ms(0)).await);
        drop(limiter.peek_all([self.check_of(counter)]).await);
    }

    async fn close_meter(&mut self, at: usize, back: usize, cost: u64) {
        let meters = &mut self.members[at].meters;
        let Some(place) = meters.len().checked_sub(back + 1) else { return };
        let OpenMeter { meter, counter, charges, paid, erased, .. } = meters.remove(place);
        let cost = cost.max(erased);
        meter.set(cost);
        drop(meter);
        // Nothing awaits a meter's settlement, but a peek comes after it.
        let limiter = self.members[at].limiter.clone();
        drop(limiter.peek_all([self.check_of(counter)]).await);

        if cost > paid {
            self.note_debit(at, counter, cost - paid);
        }
        let mut surplus = paid.saturating_sub(cost);
        for index in charges.into_iter().rev() {
            let charged = self.model.charges[index].cost;
            let refund = surplus.min(charged);
            surplus -= refund;
            if refund > 0 {
                self.note_settlement(at, index, charged - refund);
            }
        }
    }

    async fn flood(&mut self, at: usize, caller: usize) {
        let rule = Rule::new("flood", "1/300d".parse().unwrap());
        let keys = self.floods * 2 * SMALL_CAP..(self.floods + 1) * 2 * SMALL_CAP;
        let key = |number: usize| Key::from(number).within(&self.servers.callers[caller]);
        let member = &mut self.members[at];
        join_all(keys.map(|number| member.limiter.check(&rule, key(number)))).await;
        member.was_flooded = true;
        self.floods += 1;
    }

    fn note_debit(&mut self, at: usize, counter: Counter, cost: u64) {
        let delivery = self.delivery(at, counter);
        self.add(Charge {
            instance: at,
            counter,
            at: self.now,
            cost,
            least: cost,
            most: cost,
            known: cost,
            delivery,
            may_round: delivery != Delivery::Arrived,
        });
    }

    fn note_settlement(&mut self, at: usize, index: usize, real: u64) {
        let Charge { counter, cost, least, most, .. } = self.model.charges[index];
        let (delivery, spec) = (self.delivery(at, counter), self.rules[counter.rule]);
        if real > cost {
            return self.note_debit(at, counter, real - cost);
        }
        if delivery != Delivery::Arrived {
            self.unsure.push(counter);
        }
        let (charge, refund) = (&mut self.model.charges[index], cost - real);
        charge.least = least.saturating_sub(refund);
        charge.known = charge.known.saturating_sub(refund);
        // A check that was in flight may never be refunded, nor a place inside a queue.
        if least == most && spec.algorithm != LeakyBucket {
            // A refund that is still on its way can arrive after more time or another count.
            let may_round =
                delivery != Delivery::Arrived || (charge.may_round && charge.at < self.now);
            let is_rounded = spec.algorithm == TokenBucket && may_round;
            charge.most = most.min(charge.least + u64::from(is_rounded));
        }
        self.lockouts[counter.rule][counter.caller].may_be_lifted = true;
        self.members[at].refunding.push(counter);
    }

    async fn reset(&mut self, at: usize, counter: Counter) {
        // These outlive a reset by design: slots that are held, permits, and refunds still to come.
        let spec = self.rules[counter.rule];
        let is_refunding = self.members.iter().any(|member| member.refunding.contains(&counter));
        let is_in_flight = self.delivery(at, counter) == Delivery::OnItsWay;
        if spec.algorithm == Concurrency || spec.is_leased || is_refunding || is_in_flight {
            return;
        }
        let result = self.members[at].limiter.reset_all([self.check_of(counter)]).await;
        self.model.reset(at, counter, result.is_ok());
        self.lockouts[counter.rule][counter.caller].may_be_lifted = true;
        let is_erased = |index: &usize| self.model.charges[*index].counter == counter;
        for member in &mut self.members {
            self.retired
                .extend(member.admitted.extract_if(.., |it| it.charges.iter().any(is_erased)));
            for open in member.meters.iter_mut().filter(|open| open.counter == counter) {
                open.charges.clear();
                open.erased = open.paid;
            }
        }
    }

    async fn cut(&mut self, at: usize, server: usize) {
        self.set_link(at, server, Mode::Cut);
        let limiter = &self.members[at].limiter;
        eventually("the outage", async || limiter.health().await.is_err()).await;
    }

    async fn mend(&mut self, at: usize, flushes: bool) -> Verdict {
        (0..self.servers.ports.len()).for_each(|server| self.set_link(at, server, Mode::Pass));
        let member = &mut self.members[at];
        eventually("health", async || member.limiter.health().await.is_ok()).await;
        let delivery = if flushes { Delivery::Arrived } else { Delivery::OnItsWay };
        self.model.deliver(at, delivery, |_| true);
        if flushes {
            member.refunding.clear();
            let mut flushed = member.limiter.flush(ms(60_000)).await;
            let has_dropped = flushed.as_ref().is_err_and(|it| it.kind() == ErrorKind::Overloaded);
            if std::mem::take(&mut member.was_flooded) && has_dropped {
                flushed = member.limiter.flush(ms(60_000)).await;
            }
            flushed.map_err(|error| format!("flush: {error}"))?;
        }
        Ok(())
    }

    fn set_link(&mut self, at: usize, server: usize, mode: Mode) {
        let (proxy, current) = &mut self.members[at].links[server];
        proxy.set(mode);
        *current = mode;
        self.link_failures += u64::from(mode == Mode::LoseReplies || mode == Mode::Cut);
    }

    async fn audit(&mut self) -> Verdict {
        for at in 0..INSTANCES {
            (0..self.servers.ports.len()).for_each(|server| self.set_link(at, server, Mode::Pass));
        }
        for at in 0..INSTANCES {
            self.mend(at, true).await?;
        }
        for counter in self.counters() {
            self.audit_counter(counter).await?;
        }
        Ok(())
    }

    async fn audit_server(&mut self, server: usize) -> Verdict {
        let mut counters = self.counters();
        counters.retain(|counter| self.server(counter.caller) == server);
        for at in 0..INSTANCES {
            self.set_link(at, server, Mode::Pass);
        }
        for at in 0..INSTANCES {
            // A flush would wait for the servers that are down. A peek comes after its counter's debts.
            for counter in &counters {
                let peek = || self.members[at].limiter.peek_all([self.check_of(*counter)]);
                eventually("the server", async || peek().await.unwrap().source() == Source::Store)
                    .await;
            }
            self.model.deliver(at, Delivery::Arrived, |counter| counters.contains(&counter));
        }
        for counter in counters {
            self.audit_counter(counter).await?;
        }
        Ok(())
    }

    fn counters(&self) -> Vec<Counter> {
        let pairs = (0..RULES).flat_map(|rule| (0..CALLERS).map(move |caller| (rule, caller)));
        let anchored = |(rule, caller)| ANCHORS.map(|anchor| Counter { rule, caller, anchor });
        pairs.flat_map(anchored).filter(|counter| self.stored(*counter) == *counter).collect()
    }

    async fn audit_counter(&self, counter: Counter) -> Verdict {
        let (spec, now) = (self.rules[counter.rule], self.now);
        // With a count that nobody has reached, only a lockout or a block can deny.
        let roomy = Spec { count: 1_000, ..spec }.rule(counter.rule);
        let read =
            async |check| self.auditor.peek_all([check]).await.unwrap().outcomes()[0].clone();
        let used = read(self.check_of(counter)).await.used();
        let lock = read(Check::new(roomy, &self.servers.callers[counter.caller])).await;

        let least = self.model.used(counter, &spec, now, |charge| charge.least);
        let mut most = self.model.used(counter, &spec, now, |charge| charge.most);
        // An order that is placed at the end of one window can be paid for in the next.
        if spec.is_leased && self.model.charges.iter().any(|charge| charge.counter == counter) {
            most += INSTANCES as u64 * MAX_LEASED + self.link_failures * MAX_ORDER;
        }
        if !(least..=most).contains(&used) {
            return Err(format!("Redis holds {used} on {counter:?}, not {least} to {most}"));
        }
        if spec.lockout.is_none() {
            return Ok(());
        }

        let lockout = self.lockouts[counter.rule][counter.caller];
        let sure_lockout = if lockout.may_be_lifted { 0 } else { lockout.sure_until };
        let (sure_block, possible_block) = self.model.blocked_until(counter);
        let ends = now + lock.retry_after().map_or(0, |wait| wait.as_millis() as u64);
        let (earliest, latest) =
            (sure_block.max(sure_lockout), possible_block.max(lockout.earned_until).max(now));
        let is_blocked = lock.denial() == Some(Denial::Blocked);
        let has_right_cause = if is_blocked { possible_block > now } else { sure_block <= now };
        if !(earliest..=latest).contains(&ends) || !has_right_cause {
            let [ends, earliest, latest] =
                [ends, earliest, latest].map(|it| it.saturating_sub(now));
            return Err(format!(
                "{counter:?} is {:?} for {ends} ms; the model has {earliest} to {latest} ms, with \
                 a block of {} ms at most",
                lock.denial(),
                possible_block.saturating_sub(now)
            ));
        }
        Ok(())
    }

    /// What becomes of something that the instance sends for `counter` now.
    fn delivery(&self, at: usize, counter: Counter) -> Delivery {
        match self.members[at].links[self.server(counter.caller)].1 {
            Mode::Pass => Delivery::Arrived,
            Mode::Cut => Delivery::Held,
            _ => Delivery::OnItsWay,
        }
    }

    fn server(&self, caller: usize) -> usize {
        caller % self.servers.ports.len()
    }

    /// Only a fixed window has an anchor.
    fn stored(&self, counter: Counter) -> Counter {
        match self.rules[counter.rule].algorithm {
            FixedWindow => counter,
            _ => Counter { anchor: 0, ..counter },
        }
    }

    fn check_of(&self, counter: Counter) -> Check {
        let Counter { rule, caller, anchor } = self.stored(counter);
        let check = Check::new(self.rules[rule].rule(rule), &self.servers.callers[caller]);
        if anchor == 0 { check } else { check.with_anchor(UNIX_EPOCH + ms(anchor)) }
    }
}
