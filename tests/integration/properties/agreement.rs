//! The Lua, `memory://` and the model give identical decisions.

use futures_util::future::join_all;
use proptest::{collection::vec, option, prelude::*, sample::select};
use tower_redis_rate_limit::{Algorithm::*, Check, Decision, Quota, RateLimiter, Rule, Source};

use super::{
    check_stores,
    model::{Charge, Model, Seen, Spec},
};
use crate::support::*;

const RULES: usize = 3;

/// For each rule that takes part, its key and cost.
type Request = [Option<(u32, u64)>; RULES];

#[derive(Clone, Debug)]
enum Step {
    Advance(u64),
    /// Requests made at once, each a check or else a peek.
    Batch(Vec<(bool, Request)>),
    /// Counted back from the latest decision that was charged.
    Refund(usize),
    Settle(usize, u64),
    Reset(usize, u32),
    Block(usize, u32, u64),
    Resize(usize, u64, u64),
}

fn spec() -> impl Strategy<Value = Spec> {
    let algorithm =
        select(&[FixedWindow, SlidingLog, SlidingWindow, TokenBucket, LeakyBucket, Concurrency]);
    let lockout = option::weighted(0.3, prop_oneof![Just(0), 1..60_u64]);
    let plain = (1..12_u64, 1..40_u64).prop_map(|(count, period)| Spec {
        algorithm: FixedWindow,
        count,
        burst: 1,
        period,
        lockout: None,
        shadow: false,
    });
    let any = (algorithm, 1..12_u64, 1..8_u64, 1..40_u64, lockout, prop::bool::weighted(0.15))
        .prop_map(|(algorithm, count, burst, period, lockout, shadow)| match algorithm {
            Concurrency => Spec {
                algorithm,
                count,
                burst,
                period: 1_000,
                lockout: lockout.and(Some(0)),
                shadow,
            },
            _ => Spec { algorithm, count, burst, period, lockout, shadow },
        });
    // A plain fixed window is charged by the short script, unless its decision has another rule or
    // a cost of 0. The general script does all else to the same counter.
    prop_oneof![2 => plain, 3 => any]
}

fn step() -> impl Strategy<Value = Step> {
    let part = || (0..2_u32, prop_oneof![6 => Just(1), 3 => 0..5_u64, 1 => 0..14_u64]);
    let request = move || {
        (0..RULES, part(), proptest::array::uniform3(option::weighted(0.25, part()))).prop_map(
            |(rule, part, mut request)| {
                request[rule] = Some(part);
                request
            },
        )
    };
    let requests =
        move |size| vec((prop::bool::weighted(0.9), request()), size).prop_map(Step::Batch);
    prop_oneof![
        20 => (0..6_u64).prop_map(Step::Advance),
        8 => (0..70_u64).prop_map(Step::Advance),
        1 => (300..2_500_u64).prop_map(Step::Advance),
        30 => requests(1..3),
        8 => requests(3..15),
        1 => requests(100..300),
        8 => (request(), 2..12_usize).prop_map(|(request, callers)| Step::Batch(vec![(true, request); callers])),
        12 => (0..5_usize).prop_map(Step::Refund),
        8 => (0..5_usize, 0..15_u64).prop_map(|(back, cost)| Step::Settle(back, cost)),
        2 => (0..RULES, 0..2_u32).prop_map(|(rule, key)| Step::Reset(rule, key)),
        2 => (0..RULES, 0..2_u32, 1..30_u64).prop_map(|(rule, key, span)| Step::Block(rule, key, span)),
        4 => (0..RULES, 0..12_u64, 1..8_u64).prop_map(|(rule, count, burst)| Step::Resize(rule, count, burst)),
    ]
}

fn build(index: usize, spec: &Spec) -> Rule {
    let quota =
        Quota::new(spec.count, ms(spec.period)).unwrap().with_algorithm(spec.algorithm).unwrap();
    let rule = Rule::new(index.to_string(), quota.with_burst(spec.burst).unwrap_or(quota));
    let rule = match spec.lockout {
        None => rule,
        Some(0) => rule.blockable().unwrap(),
        Some(lockout) => rule.with_lockout(ms(lockout)).unwrap(),
    };
    if spec.shadow { rule.shadow() } else { rule }
}

struct Run {
    limiters: [RateLimiter; 2],
    specs: [Spec; RULES],
    model: Model,
    now: u64,
    /// Each store's decision, and the model's charges that are not settled yet.
    charged: Vec<([Decision; 2], Vec<Charge>)>,
}

impl Run {
    async fn batch(&mut self, requests: &[(bool, Request)]) {
        let specs = self.specs;
        let parts = |request: &Request| -> Vec<_> {
            let parts = request.iter().enumerate();
            parts
                .filter_map(|(rule, part)| part.map(|(key, cost)| (specs[rule], (rule, key), cost)))
                .collect()
        };
        let ask = async |limiter: &RateLimiter, (spends, request): &(bool, Request)| {
            let checks = parts(request).into_iter();
            let checks = checks.map(|(spec, (rule, key), cost)| {
                Check::new(build(rule, &spec), key).with_cost(cost)
            });
            if *spends { limiter.check_all(checks).await } else { limiter.peek_all(checks).await }
                .unwrap()
        };
        // A check that takes a slot runs as a task, and so would not keep its place in a batch.
        let is_plain = |(_, request): &(bool, Request)| {
            parts(request).iter().all(|part| part.0.algorithm != Concurrency)
        };
        for together in requests.chunk_by(|a, b| is_plain(a) && is_plain(b)) {
            let in_memory =
                join_all(together.iter().map(|request| ask(&self.limiters[0], request))).await;
            let in_redis =
                join_all(together.iter().map(|request| ask(&self.limiters[1], request))).await;
            for (((spends, request), memory), redis) in together.iter().zip(in_memory).zip(in_redis)
            {
                let (expected, charges) = self.model.decide(&parts(request), *spends, self.now);
                assert_eq!(Seen::of(&memory), expected, "memory: {request:?}");
                assert_eq!(
                    (Seen::of(&redis), redis.source()),
                    (expected, Source::Store),
                    "Redis: {request:?}"
                );
                self.charged.extend((!charges.is_empty()).then_some(([memory, redis], charges)));
            }
        }
    }

    /// Refunds a whole decision, or with a `cost`, settles its first rule.
    async fn settle(&mut self, back: usize, cost: Option<u64>) {
        let Some((decisions, charges)) = self.charged.iter_mut().rev().nth(back) else { return };
        let chosen = match (cost, charges.first()) {
            (None, _) => std::mem::take(charges),
            (Some(_), Some(first)) if first.spec.algorithm != Concurrency => {
                vec![charges.remove(0)]
            }
            _ => return,
        };
        for (limiter, decision) in self.limiters.iter().zip(decisions) {
            match cost {
                Some(cost) => {
                    limiter
                        .settle(decision, &build(chosen[0].counter.0, &chosen[0].spec), cost)
                        .await
                }
                None => limiter.refund(decision).await,
            }
            .unwrap();
        }
        for charge in chosen {
            let (counter, cost) =
                (self.model.counters.entry(charge.counter).or_default(), cost.unwrap_or(0));
            if cost < charge.cost {
                counter.refund(&charge, charge.cost - cost, self.now);
            } else if cost > charge.cost {
                counter.spend(&charge.spec, cost - charge.cost, self.now, 0);
            }
        }
    }
}

#[test]
fn redis_memory_and_the_model_agree() {
    let cases = (proptest::array::uniform3(spec()), vec(step(), 1..80));
    check_stores(350, cases, async |limiters, clock, (specs, steps)| {
        let mut run =
            Run { limiters, specs, model: Model::default(), now: START, charged: Vec::new() };
        for step in steps {
            match step {
                Step::Advance(span) => {
                    run.now += span;
                    clock.advance(ms(span));
                    for _ in 0..2 {
                        // Held slots are renewed meanwhile.
                        settle_tasks().await;
                        left(&run.limiters[1], &rule("1/s"), "nobody").await;
                    }
                }
                Step::Batch(requests) => run.batch(&requests).await,
                Step::Refund(back) => run.settle(back, None).await,
                Step::Settle(back, cost) => run.settle(back, Some(cost)).await,
                Step::Resize(rule, count, burst) => {
                    run.specs[rule] = Spec { count, burst, ..run.specs[rule] }
                }
                // A slot that is still held comes back with its next renewal.
                Step::Reset(rule, key) if run.specs[rule].algorithm != Concurrency => {
                    run.model.counters.remove(&(rule, key));
                    for limiter in &run.limiters {
                        limiter.reset(build(rule, &run.specs[rule]), key).await.unwrap();
                    }
                }
                Step::Block(rule, key, span) if run.specs[rule].lockout.is_some() => {
                    let counter = run.model.counters.entry((rule, key)).or_default();
                    counter.blocked_until = counter.blocked_until.max(run.now + span);
                    for limiter in &run.limiters {
                        limiter.block(&build(rule, &run.specs[rule]), key, ms(span)).await.unwrap();
                    }
                }
                Step::Reset(..) | Step::Block(..) => {}
            }
        }
    });
}

/// Too large for the model. Lua's doubles must match the 128-bit integers of `memory://`.
#[test]
fn redis_and_memory_agree_up_to_the_limits() {
    let algorithm = select(&["fixed-window", "sliding-window", "token-bucket", "leaky-bucket"]);
    let steps = vec((0.0..0.7_f64, 0.0..0.7_f64, any::<bool>()), 1..30);
    let cases = (algorithm, 1..=Quota::MAX_COUNT, 1..=366 * 86_400_000_u64, steps);
    check_stores(100, cases, async |limiters, clock, (algorithm, count, period, steps)| {
        let rule = holding(count, &format!("{period}ms"), algorithm);
        for (time, cost, refunds) in steps {
            let cost = (count as f64 * cost) as u64;
            let decisions =
                join_all(limiters.iter().map(|limiter| spend(limiter, &rule, "alice", cost))).await;
            assert_eq!(Seen::of(&decisions[0]), Seen::of(&decisions[1]));
            clock.advance(ms((period as f64 * time * time) as u64));
            for (limiter, decision) in limiters.iter().zip(&decisions).filter(|_| refunds) {
                limiter.settle(decision, &rule, cost / 3).await.unwrap();
            }
        }
    });
}
