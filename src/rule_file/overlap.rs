//! Makes sure that no plain request meets more rules than a decision holds.
//!
//! It walks through every kind of path that the patterns tell apart, one segment at a time. It knows
//! only hosts, methods and paths.

use std::hash::BuildHasher;

use foldhash::HashMap;
use http::Method;

use super::{
    compiled_rule::CompiledRule,
    hosts::domains,
    pattern::{Pattern, Segment, is_between},
};
use crate::{
    key::spelling::fold,
    model::{HASHER, Rules},
};

/// Parameters can make the number of different paths grow exponentially, so the search has an end.
const MAX_STEPS: usize = 2_500_000;

pub(super) enum Overlap {
    /// The indexes of entries that one request can meet.
    TooMany(Vec<usize>),
    TooTangled,
}

/// An index in `Search::paths`, and how many bytes of that pattern have been matched.
#[derive(Clone, Copy)]
struct Cursor {
    path: u32,
    offset: u32,
}

struct Search<'a> {
    entries: &'a [CompiledRule],
    /// Each with the index of its entry.
    paths: Vec<(usize, &'a Pattern)>,
    methods: Vec<&'a Method>,
    steps: usize,
}

/// Looks at those of `entries` that `is_included` picks.
pub(super) fn check(
    entries: &[CompiledRule],
    is_included: fn(&CompiledRule) -> bool,
) -> Result<(), Overlap> {
    let included = entries.iter().enumerate().filter(|(_, entry)| is_included(entry));
    let paths: Vec<_> =
        included.flat_map(|(index, entry)| entry.paths.iter().map(move |it| (index, it))).collect();
    let listed = entries
        .iter()
        .flat_map(|it| &it.methods)
        .chain(paths.iter().flat_map(|(_, it)| &it.method));
    let methods: HashMap<&str, &Method> =
        listed.chain([&Method::HEAD]).map(|it| (it.as_str(), it)).collect();

    let cursors = (0..paths.len() as u32).map(|path| Cursor { path, offset: 0 }).collect();
    Search { entries, paths, methods: methods.into_values().collect(), steps: 0 }.visit(
        cursors,
        &mut Vec::new(),
        0,
    )
}

impl<'a> Search<'a> {
    /// Looks at every path that has led to just these `cursors`. The patterns in `met` end in `*`
    /// and have matched already; one request meets up to `most` of their entries.
    fn visit(
        &mut self,
        cursors: Vec<Cursor>,
        met: &mut Vec<u32>,
        mut most: usize,
    ) -> Result<(), Overlap> {
        if cursors.len() + most <= Rules::MAX {
            return Ok(());
        }
        let (above, mut ending) = (met.len(), Vec::new());
        let (mut literals, mut partials, mut parameters) = (Vec::new(), Vec::new(), Vec::new());
        for cursor in cursors {
            let (segment, next) = self.advance(cursor);
            self.spend(1 + (next.offset - cursor.offset) as usize / 16)?;
            match segment {
                None => ending.push(cursor.path),
                Some(Segment::Rest(_)) => met.push(cursor.path),
                Some(Segment::Parameter(_)) => parameters.push(next),
                Some(Segment::Literal(text)) => {
                    literals.push((HASHER.hash_one(fold(text)), cursor))
                }
                Some(Segment::Partial(start, end)) => {
                    partials.push(((fold(start), fold(end)), next))
                }
            }
        }
        most += met.len() - above;
        if most > Rules::MAX {
            most = self.count(met)?;
        }
        if most + ending.len() > Rules::MAX {
            ending.extend_from_slice(met);
            self.count(&ending)?;
        }

        let of_partials: usize =
            partials.iter().map(|((start, end), _)| 1 + (start.len() + end.len()) / 64).sum();
        literals.sort_unstable_by_key(|(hash, cursor)| (*hash, cursor.path));
        for same in literals.chunk_by(|one, other| one.0 == other.0) {
            let Some(Segment::Literal(text)) = self.advance(same[0].1).0 else { continue };
            let text = fold(text);
            let mut next: Vec<Cursor> =
                same.iter().map(|(_, cursor)| self.advance(*cursor).1).collect();
            next.extend(
                partials
                    .iter()
                    .filter(|((start, end), _)| is_between(&text, start, end))
                    .map(|(_, next)| *next),
            );
            next.extend_from_slice(&parameters);
            self.spend(of_partials + next.len())?;
            self.visit(next, met, most)?;
        }
        for (segment, _) in &partials {
            let same = partials.iter().filter(|(other, _)| other == segment).map(|(_, next)| *next);
            self.spend(of_partials + parameters.len())?;
            self.visit(same.chain(parameters.iter().copied()).collect(), met, most)?;
        }
        if !parameters.is_empty() {
            self.visit(parameters, met, most)?;
        }
        met.truncate(above);
        Ok(())
    }

    /// The cursor's next segment that is not empty, and the cursor after it.
    fn advance(&self, cursor: Cursor) -> (Option<Segment<'a>>, Cursor) {
        let path = &self.paths[cursor.path as usize].1.path;
        let rest = path[cursor.offset as usize..].trim_start_matches('/');
        let text = rest.split('/').next().unwrap_or_default();
        let offset = (path.len() - rest.len() + text.len()) as u32;
        ((!text.is_empty()).then(|| Segment::of(text)), Cursor { offset, ..cursor })
    }

    /// Counts the entries of `paths`, which all match one path, for each method and host. Gives the most.
    fn count(&mut self, paths: &[u32]) -> Result<usize, Overlap> {
        let mut most = 0;
        for method in self.methods.clone() {
            let paths = paths.iter().map(|path| self.paths[*path as usize]);
            let taking = paths
                .clone()
                .filter(|(entry, pattern)| self.entries[*entry].takes(pattern, method));
            let mut everywhere = Vec::new();
            let [mut by_name, mut by_domain]: [HashMap<&str, Vec<usize>>; 2] = Default::default();
            let mut steps = paths.len();
            for entry in distinct(taking.map(|(entry, _)| entry).collect()) {
                let hosts = &self.entries[entry].hosts;
                everywhere.extend(hosts.is_empty().then_some(entry));
                for host in hosts {
                    match host.strip_prefix('*') {
                        Some(domain) => by_domain.entry(domain).or_default().push(entry),
                        None => by_name.entry(host).or_default().push(entry),
                    }
                }
                steps += 2 * hosts.len();
            }
            self.spend(steps)?;

            for host in by_name.keys().chain(by_domain.keys()).copied().chain([""]) {
                let wider = domains(host)
                    .filter(|_| !by_domain.is_empty())
                    .filter_map(|domain| by_domain.get(domain));
                let met = wider.chain(by_name.get(host)).chain([&everywhere]).flatten();
                most = met.clone().count().clamp(most, Rules::MAX);
                if met.clone().count() > Rules::MAX {
                    let met: Vec<usize> = met.copied().collect();
                    self.spend(met.len())?;
                    let met = distinct(met);
                    if met.len() > Rules::MAX {
                        return Err(Overlap::TooMany(met));
                    }
                }
            }
        }
        Ok(most)
    }

    fn spend(&mut self, steps: usize) -> Result<(), Overlap> {
        self.steps += steps;
        if self.steps > MAX_STEPS { Err(Overlap::TooTangled) } else { Ok(()) }
    }
}

fn distinct(mut entries: Vec<usize>) -> Vec<usize> {
    entries.sort_unstable();
    entries.dedup();
    entries
}
