//! The meters that are open, and the task that charges what they count.

use std::{
    hash::BuildHasher,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

use super::{
    Meter, RuleList,
    decider::Decider,
    meter::{Count, Handle},
};
use crate::{
    model::{Decision, Error, HASHER, Source},
    tasks,
};

const CHARGE_PAUSE: Duration = Duration::from_secs(1);
const SHARDS: usize = 64;

/// By the id of the handle.
type Shard = Mutex<HashMap<(usize, usize), (Weak<Handle>, Arc<Count>)>>;

#[derive(Default)]
pub(super) struct Meters {
    /// A limiter that opens no meter has neither these nor the task.
    shards: OnceLock<Box<[Shard]>>,
    has_task: AtomicBool,
    /// The rules of the limiter's layers, and their names when they were last read.
    rule_lists: Mutex<Vec<Weak<RuleList>>>,
    names: RwLock<HashSet<String>>,
}

impl Decider {
    pub(super) fn meter(self: &Arc<Self>, decision: &Decision, name: &str) -> Result<Meter, Error> {
        let refuse = |fault: &str| Err(Error::invalid(format_args!("rule {name:?}: {fault}")));
        let outcomes = decision.outcomes().iter().enumerate();
        let named = outcomes.filter(|(_, outcome)| outcome.check.rule.name() == name);
        let indexes: Vec<usize> =
            named.clone().filter(|(_, it)| !it.check.takes_slot()).map(|(at, _)| at).collect();

        // An outage policy, or a plan with no limit, can leave a rule out of a decision.
        if indexes.is_empty() && named.count() > 0 {
            return refuse("a concurrency limit has no cost to meter");
        } else if indexes.is_empty()
            && decision.source() == Source::Store
            && !self.meters.is_listed(name)
        {
            return refuse("it was no part of the decision that is being metered");
        }

        let is_settled = indexes.iter().all(|index| decision.is_settled(*index));
        let handle = Arc::new(Handle::new(self, decision, indexes));
        let Some(id) = handle.id() else { return Ok(Meter(handle)) };
        let mut shard = self.meters.shard(id).lock();
        let open = shard.get(&id).and_then(|(open, _)| open.upgrade());
        if open.is_none() && !is_settled {
            shard.insert(id, (Arc::downgrade(&handle), handle.count.clone()));
        }
        drop(shard);

        if !self.meters.has_task.swap(true, Ordering::Relaxed) {
            tasks::spawn_in_background(charge_regularly(Arc::downgrade(self)));
        }
        match open {
            None if is_settled => refuse("its charge has been settled or refunded already"),
            open => Ok(Meter(open.unwrap_or(handle))),
        }
    }

    /// Charges what each open meter has counted beyond all that it has paid.
    pub(super) async fn charge_open_meters(&self) {
        for shard in self.meters.shards.get().into_iter().flatten() {
            let counts: Vec<Arc<Count>> = shard.lock().values().map(|(_, it)| it.clone()).collect();
            counts.iter().for_each(|count| count.charge_excess(self));
            if !counts.is_empty() {
                tokio::task::yield_now().await;
            }
        }
    }
}

impl Meters {
    pub(super) fn close(&self, handle: &Handle) {
        let Some(id) = handle.id() else { return };
        let mut shard = self.shard(id).lock();
        if shard.get(&id).is_some_and(|(_, count)| Arc::ptr_eq(count, &handle.count)) {
            shard.remove(&id);
        }
    }

    pub(super) fn list(&self, rules: Weak<RuleList>) {
        let mut lists = self.rule_lists.lock();
        lists.retain(|list| list.strong_count() > 0);
        lists.push(rules);
    }

    fn is_listed(&self, name: &str) -> bool {
        if self.names.read().contains(name) {
            return true;
        }
        let lists: Vec<_> = self.rule_lists.lock().iter().filter_map(Weak::upgrade).collect();
        let listed = lists.iter().flat_map(|list| list());
        let names: HashSet<String> = listed.map(|it| it.rule.name().to_owned()).collect();
        let is_listed = names.contains(name);
        *self.names.write() = names;
        is_listed
    }

    fn shard(&self, id: (usize, usize)) -> &Shard {
        let shards = self.shards.get_or_init(|| (0..SHARDS).map(|_| Shard::default()).collect());
        &shards[HASHER.hash_one(id) as usize % SHARDS]
    }
}

async fn charge_regularly(decider: Weak<Decider>) {
    loop {
        tokio::time::sleep(CHARGE_PAUSE).await;
        let Some(decider) = decider.upgrade() else { return };
        decider.charge_open_meters().await;
    }
}
