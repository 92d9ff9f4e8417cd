//! A steady refill up to the burst.

use super::{
    Charge, Counter, Definition, Limit, Numbers, Script, Stored, Usage, Windows, divide_up,
    multiply,
};
use crate::model::Receipt;

/// How many tokens were missing at time `at`.
///
/// `level` is in tokens times the period. It thus falls by exactly `count` each millisecond, and no
/// refill is ever rounded.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TokenBucket {
    at: u64,
    level: u128,
    /// After a change of the rule, this is the faster of the two counts until the next charge.
    count: u64,
}

impl TokenBucket {
    pub(super) fn level(&self) -> u128 {
        self.level
    }

    /// What the level would be, had nothing been spent since `charge`.
    pub(super) fn level_left_by(&self, charge: &Charge) -> u128 {
        let refill = multiply(self.at.saturating_sub(charge.receipt.at), self.count);
        charge.receipt.level.saturating_sub(refill)
    }
}

impl Definition for TokenBucket {
    type Usage = Self;
    type Counter = Self;

    const SCRIPT: Script = Script {
        source: include_str!("../../lua/general/token_bucket.lua"),
        windows: Windows::Unused,
        weight: 1,
        refund_weight: 1,
    };

    fn read_stored(stored: &Stored, limit: &Limit, now: u64) -> Self {
        let found = Self::read_reply(&mut stored.numbers.iter().copied(), limit);
        found.unwrap_or_default().read(limit, now)
    }

    fn read_reply(numbers: &mut Numbers<'_>, limit: &Limit) -> Option<Self> {
        let (at, whole, part) = (numbers.next()?, numbers.next()?, numbers.next()?);
        let level = multiply(whole, limit.period) + u128::from(part);
        Some(Self { at, level, count: numbers.next()? })
    }
}

impl Usage for TokenBucket {
    fn used(&self, limit: &Limit, _: u64) -> u64 {
        divide_up(self.level, limit.period)
    }

    fn add(&mut self, limit: &Limit, _: u64, amount: u64) {
        self.level += multiply(amount, limit.period);
        self.count = limit.count;
    }

    fn falls_to(&self, most: u64, limit: &Limit, _: u64) -> u64 {
        let excess = self.level.saturating_sub(multiply(most, limit.period));
        self.at.saturating_add(divide_up(excess, self.count))
    }

    fn clears_at(&self, limit: &Limit) -> u64 {
        if self.level == 0 { 0 } else { self.falls_to(0, limit, self.at) }
    }

    fn receipt(&self, _: &Limit, now: u64) -> Receipt {
        Receipt { level: self.level, ..Receipt::at(now.max(self.at)) }
    }
}

impl Counter for TokenBucket {
    type Usage = Self;

    fn learn(&mut self, usage: &Self, _: &Limit, _: u64) {
        *self = *usage;
    }

    fn read(&mut self, limit: &Limit, now: u64) -> Self {
        let count = self.count.max(limit.count);
        let refill = multiply(now.saturating_sub(self.at), count);
        Self { at: now.max(self.at), level: self.level.saturating_sub(refill), count }
    }

    fn spend(&mut self, limit: &Limit, now: u64, amount: u64) {
        *self = self.read(limit, now);
        self.add(limit, now, amount);
    }

    /// What the refill has already made good is not given a second time.
    fn refund(&mut self, limit: &Limit, now: u64, charge: &Charge) {
        let present = self.read(limit, now);
        let refund = present.level_left_by(charge).min(multiply(limit.cost, limit.period));
        if refund > 0 {
            let level = present.level.saturating_sub(refund);
            *self = Self { level, count: limit.count, ..present };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refills_of_a_third_of_a_token_add_up_without_drift() {
        let limit = Limit::parse("1/3ms token-bucket burst=1000", 0);
        let mut bucket = TokenBucket::default();
        bucket.spend(&limit, 0, 1_000);
        for now in 1..=2_997 {
            bucket.spend(&limit, now, 0);
        }
        assert_eq!((bucket.used(&limit, 2_997), bucket.clears_at(&limit)), (1, 3_000));
    }
}
