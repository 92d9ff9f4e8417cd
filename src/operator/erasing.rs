//! How an [`Operator`] erases usage and lockouts, and logs what they were.

use super::{
    Operator, Standing,
    lookup::{self, Located},
    standing,
};
use crate::{
    controls::{
        log,
        published::{self, LOCKOUTS, Sighting},
    },
    model::{Denial, Error},
};

/// A log entry names the usage of so many counters at most, those with the longest periods first.
const MAX_LOGGED_COUNTERS: usize = 20;

impl Operator {
    /// Those of `located` that have a lockout, whatever controls may hide it, each counter once.
    pub(super) async fn locked_out(
        &self,
        mut located: Vec<Located>,
        now: u64,
    ) -> Result<Vec<(Located, Standing)>, Error> {
        located.dedup_by_key(|it| it.check.counter_hash);
        let standings = standing::look(self.store(), &located, &[], now).await;
        let standings: Vec<Standing> = standings.into_iter().collect::<Result<_, _>>()?;
        Ok(located
            .into_iter()
            .zip(standings)
            .filter(|(_, it)| it.denial == Some(Denial::LockedOut))
            .collect())
    }

    pub(super) async fn unlock_among(
        &self,
        located: Vec<Located>,
        what: &str,
        reason: &str,
        now: u64,
    ) -> Result<Vec<Standing>, Error> {
        log::check_texts(&self.actor, reason)?;
        let (located, standings): (Vec<_>, Vec<_>) =
            self.locked_out(located, now).await?.into_iter().unzip();
        if !located.is_empty() {
            self.erase(&located, &standings, what, reason, now).await?;
            // They make room in the list for lockouts that it could not hold.
            let ended =
                located.iter().map(|it| (Sighting::write(&it.check.rule, &it.check.key), 0));
            self.store().write(published::sightings(LOCKOUTS, ended.collect())).await?;
        }
        Ok(standings)
    }

    /// Resets each of `located`. Their usage is logged even if some fail, since others may be gone.
    pub(super) async fn erase(
        &self,
        located: &[Located],
        before: &[Standing],
        what: &str,
        reason: &str,
        now: u64,
    ) -> Result<(), Error> {
        let mut result = Ok(());
        for some in located.chunks(lookup::READS_AT_ONCE) {
            let resets = some.iter().map(|it| self.limiter.reset_all([it.check.clone()]));
            result = futures_util::future::join_all(resets).await.into_iter().collect();
            if result.is_err() {
                break;
            }
        }
        let mut before: Vec<&Standing> = before.iter().collect();
        before.sort_by_key(|standing| std::cmp::Reverse(standing.rule.quota().period()));
        let mut usage: Vec<String> =
            before.iter().take(MAX_LOGGED_COUNTERS).map(|it| it.usage()).collect();
        if before.len() > usage.len() {
            usage.push(format!("and {} more", before.len() - usage.len()));
        }
        let what =
            if result.is_ok() { what.to_owned() } else { format!("{what}, which failed part way") };
        result.and(self.write_log(now, &what, reason, &usage.join("; ")).await)
    }
}
