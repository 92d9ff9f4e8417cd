//! The store's time, which does not run backwards.

/// A longer step back is taken as a clock being put right. Both scripts have the same figure.
const MAX_STEP_BACK_MS: u64 = 60_000;

/// The time at which a store decides, in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub(crate) now: u64,
    /// How far the clock has stepped back and must run before `now` moves again.
    pub(crate) behind: u64,
}

impl Moment {
    /// The moment when the clock shows `time`, having shown `floor` before.
    pub(crate) fn new(time: u64, floor: u64) -> Self {
        let behind = Some(floor.saturating_sub(time)).filter(|step| *step <= MAX_STEP_BACK_MS);
        let behind = behind.unwrap_or(0);
        Self { now: time + behind, behind }
    }

    /// How long the clock takes to reach `time`.
    pub(crate) fn until(self, time: u64) -> u64 {
        match time.saturating_sub(self.now) {
            0 => 0,
            ahead => ahead.saturating_add(self.behind),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_stands_still_through_a_short_step_back_and_follows_a_long_one() {
        let short = Moment::new(40_000, 100_000);
        assert_eq!((short.now, short.until(100_005), short.until(100_000)), (100_000, 60_005, 0));
        assert_eq!(Moment::new(39_999, 100_000).now, 39_999);
    }
}
