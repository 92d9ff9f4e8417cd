//! The checks that wait for one server, in a lane for each set of rules.
//!
//! Lanes take turns (fair queueing), so a flood on one set of rules delays no other. A login has a
//! lane of its own even if it also meets the rule that is being flooded.

use std::{collections::VecDeque, time::Duration};

use smallvec::SmallVec;

use super::job::Job;

/// While so many sets of rules are busy, further ones share their lanes.
const MAX_LANES: usize = 64;
/// A lane is *light* while it has at most so many checks, waiting and in flight together. Light
/// lanes need no room in the flow, so a flood on other rules cannot hold them back.
pub(super) const LIGHT_CHECKS: usize = 32;
/// An idle lane keeps the memory for so many checks.
const IDLE_CAPACITY: usize = 512;

#[derive(Default)]
pub(super) struct Lanes {
    lanes: Vec<Lane>,
    last_turn: usize,
}

#[derive(Default)]
struct Lane {
    id: u64,
    /// Sorted by deadline, so the checks that expire first are at the front.
    waiting: VecDeque<Job>,
    in_flight: usize,
}

/// Which checks a batch draws.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// In the order of arrival, whatever the lane.
    Arrival,
    /// The oldest of each light lane in turn.
    OnlyLight,
    OldestInTurns,
    NewestInTurns,
}

/// For each lane that a batch has drawn on, its index and how many checks it gave.
pub(super) type Drawn = SmallVec<[(usize, usize); 2]>;

impl Lane {
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.in_flight == 0
    }

    fn is_light(&self) -> bool {
        self.waiting.len() + self.in_flight <= LIGHT_CHECKS
    }
}

impl Lanes {
    #[inline]
    pub(super) fn push(&mut self, job: Job) {
        let index = self.index_for(job.lane());
        let waiting = &mut self.lanes[index].waiting;
        if waiting.back().is_none_or(|last| last.deadline <= job.deadline) {
            waiting.push_back(job);
        } else {
            waiting.insert(waiting.partition_point(|other| other.deadline <= job.deadline), job);
        }
    }

    fn index_for(&mut self, id: u64) -> usize {
        if let Some(index) = self.lanes.iter().position(|lane| lane.id == id) {
            return index;
        }
        let index = match self.lanes.iter().position(Lane::is_idle) {
            Some(idle) => idle,
            None if self.lanes.len() == MAX_LANES => return id as usize % MAX_LANES,
            None => {
                self.lanes.push(Lane::default());
                self.lanes.len() - 1
            }
        };
        self.lanes[index].id = id;
        index
    }

    /// The checks that wait in light lanes.
    pub(super) fn light(&self) -> impl Iterator<Item = &Job> {
        self.lanes.iter().filter(|lane| lane.is_light()).flat_map(|lane| &lane.waiting)
    }

    /// Hands checks to `add`, until it returns `false` or none is left. They count as in flight until
    /// they are [released](Self::release).
    pub(super) fn draw(&mut self, order: Order, mut add: impl FnMut(Job) -> bool) -> Drawn {
        let may_give = |lane: &Lane| {
            !lane.waiting.is_empty() && (order != Order::OnlyLight || lane.is_light())
        };
        let lanes = self.lanes.iter().enumerate().filter(|(_, lane)| may_give(lane));
        let mut drawn: Drawn = lanes.map(|(index, _)| (index, 0)).collect();
        while let Some(place) = self.next_to_give(&drawn, order) {
            let (index, count) = &mut drawn[place];
            let lane = &mut self.lanes[*index];
            let job = match order {
                Order::NewestInTurns => lane.waiting.pop_back(),
                _ => lane.waiting.pop_front(),
            };
            lane.in_flight += 1;
            *count += 1;
            if !job.is_some_and(&mut add) {
                break;
            }
        }
        drawn
    }

    /// The place in `drawn` of the lane that gives the next check.
    fn next_to_give(&mut self, drawn: &Drawn, order: Order) -> Option<usize> {
        let oldest = |place: usize| self.lanes[drawn[place].0].waiting.front();
        if drawn.len() == 1 {
            return oldest(0).map(|_| 0);
        }
        if order == Order::Arrival {
            let arrivals =
                (0..drawn.len()).filter_map(|place| Some((oldest(place)?.arrival, place)));
            return arrivals.min().map(|(_, place)| place);
        }
        let mut places = (1..=drawn.len()).map(|step| (self.last_turn + step) % drawn.len());
        self.last_turn = places.find(|place| oldest(*place).is_some())?;
        Some(self.last_turn)
    }

    pub(super) fn release(&mut self, drawn: &Drawn) {
        for (index, count) in drawn {
            let lane = &mut self.lanes[*index];
            lane.in_flight -= count;
            if lane.is_idle() {
                lane.waiting.shrink_to(IDLE_CAPACITY);
            }
        }
    }

    /// Takes the newest check of the lane that has the most waiting.
    pub(super) fn pop_longest(&mut self) -> Option<Job> {
        self.lanes.iter_mut().max_by_key(|lane| lane.waiting.len())?.waiting.pop_back()
    }

    /// Moves the checks whose deadline is no later than `time` to `expired`.
    pub(super) fn expire(&mut self, time: Duration, expired: &mut Vec<Job>) {
        for lane in &mut self.lanes {
            while lane.waiting.front().is_some_and(|job| job.deadline <= time) {
                expired.extend(lane.waiting.pop_front());
            }
        }
    }
}
