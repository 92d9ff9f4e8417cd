//! Which rules a caller can be under, going by what each is keyed by.

use ipnet::IpNet;

use super::{Target, catalog::Catalog, target::Kind};
use crate::model::{IPV6_PREFIX, Key, KeyShape};

/// How a caller relates to the keys of the rules with one name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reach {
    /// The rule's name.
    pub rule: String,
    /// What it is keyed by, in a rules file's words, such as `bearer or ip + route`. The word `custom`
    /// stands for a key that the application makes.
    pub keyed_by: String,
    /// What the caller is to it.
    pub relation: Relation,
    /// Whether it is only a shadow, which refuses nobody.
    pub is_shadow: bool,
    /// Whether an instance that has it runs a release that lacks some of this one's controls. Release
    /// 0.2 knows only bans and plain overrides.
    pub has_older_instance: bool,
}

/// What a caller is to a rule. Closer is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Relation {
    /// The rule has no such key, so no control of this caller affects it.
    Unrelated,
    /// The application makes the rule's keys, so only it can tell.
    Unknown,
    /// A part of its keys, or a range that holds some. Bans and exemptions apply, and overrides do not.
    Part,
    /// It can be one of the rule's keys.
    Key,
}

pub(super) fn of(catalog: &Catalog, target: &Target) -> Vec<Reach> {
    let named = catalog.0.chunk_by(|one, other| one.rule().name() == other.rule().name());
    named
        .map(|entries| {
            let mut shapes: Vec<String> =
                entries.iter().map(|it| it.listed.shape.to_string()).collect();
            shapes.sort();
            shapes.dedup();
            let relations = entries.iter().map(|entry| relation(&entry.listed.shape, target));
            Reach {
                rule: entries[0].rule().name().to_owned(),
                keyed_by: shapes.join(" or "),
                relation: relations.max().unwrap_or(Relation::Unrelated),
                is_shadow: entries.iter().all(|entry| entry.rule().is_shadow()),
                has_older_instance: entries.iter().any(|entry| entry.is_outdated),
            }
        })
        .collect()
}

pub(super) fn relation(shape: &KeyShape, target: &Target) -> Relation {
    let of_choice = |words: Vec<&str>| {
        let closest = words.iter().map(|word| relation_to_word(word, target)).max();
        match (&target.0, closest.unwrap_or(Relation::Unrelated)) {
            (_, closest) if words.len() == 1 => closest,
            (Kind::Caller(key), _) if key.is_composite() => relation_of_parts(&words, key),
            (_, closest) => closest.min(Relation::Part),
        }
    };
    shape.choices().map(of_choice).max().unwrap_or(Relation::Unrelated)
}

/// What a key of several parts is to keys that are made of `words`.
fn relation_of_parts(words: &[&str], key: &Key) -> Relation {
    let mut parts: Vec<Target> = Vec::new();
    key.any_part(|part| {
        parts.extend(part.parse::<Key>().ok().filter(|it| !it.is_composite()).map(Target::from));
        false
    });
    let fits = |word: &str, part: &Target| relation_to_word(word, part) != Relation::Unrelated;
    if !parts.iter().all(|part| words.iter().any(|word| fits(word, part))) {
        return Relation::Unrelated;
    }
    // Hashing, a partition or a key of the application's can each hide the order of the parts.
    let spelling = key.to_string();
    if spelling.contains("p#") || spelling.contains('>') || words.contains(&KeyShape::CUSTOM) {
        return Relation::Key;
    }
    let is_in_order = |run: &[&str]| run.iter().zip(&parts).all(|(word, part)| fits(word, part));
    match words.windows(parts.len().max(1)).any(is_in_order) {
        true if parts.len() == words.len() => Relation::Key,
        true => Relation::Part,
        false => Relation::Unrelated,
    }
}

/// The keys of `shape` that stand for a network around `target`, such as its /48.
pub(super) fn wider_keys(shape: &KeyShape, target: &Target) -> Vec<Key> {
    let wider = |words: Vec<&str>| {
        let ([word], Some(own)) = (words.as_slice(), target.addresses()) else { return None };
        let bits = prefix_length(word, own).filter(|bits| *bits < own.prefix_len())?;
        Some(Key::network(own.addr(), bits))
    };
    shape.choices().filter_map(wider).collect()
}

fn relation_to_word(word: &str, target: &Target) -> Relation {
    if word == KeyShape::CUSTOM {
        return Relation::Unknown;
    }
    if let Some(own) = target.addresses() {
        return match prefix_length(word, own) {
            Some(bits) if bits == own.prefix_len() => Relation::Key,
            Some(bits) if bits > own.prefix_len() => Relation::Part,
            _ => Relation::Unrelated,
        };
    }
    let kind = match word.split(':').next().unwrap_or(word) {
        "header" | "cookie" | "param" | "query" | "path" => "h",
        "bearer" => "b",
        "route" => "r",
        "global" => "all",
        extension => extension,
    };
    if target.to_string().split([':', '#']).next() == Some(kind) {
        Relation::Key
    } else {
        Relation::Unrelated
    }
}

/// How many bits of an address like `own` the keys of `word` keep, if they are addresses.
fn prefix_length(word: &str, own: IpNet) -> Option<u8> {
    match (word.split_once(':').unwrap_or((word, "")), own) {
        (("ip", _), IpNet::V4(_)) => Some(32),
        (("ip", bits), IpNet::V6(_)) => Some(bits.parse().unwrap_or(IPV6_PREFIX)),
        (("subnet", bits), IpNet::V4(_)) => bits.split_once(',')?.0.parse().ok(),
        (("subnet", bits), IpNet::V6(_)) => bits.split_once(',')?.1.parse().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Relation::*, *};

    #[test]
    fn caller_relates_to_a_rule_by_the_kind_of_its_key() {
        for (shape, target, expected) in [
            ("ip", "203.0.113.9", Key),
            ("ip", "203.0.113.0/24", Part),
            ("ip", "2001:db8:1::5/128", Unrelated),
            ("ip:128", "2001:db8:1::5/128", Key),
            ("ip:48", "2001:db8:1::5", Unrelated),
            ("ip + route", "203.0.113.9", Part),
            ("ip + route", "(ip:203.0.113.9,r:/a)", Key),
            ("ip + route", "(t:acme,r:/a)", Unrelated),
            ("header:x-api-key", "k-1", Unrelated),
            ("bearer or ip", "203.0.113.9", Key),
            ("x.user", "x.user:7", Key),
            ("x.user", "7", Unrelated),
            ("custom + route", "acme", Unknown),
            ("global", "all", Key),
        ] {
            let found = relation(&KeyShape::new(shape), &target.parse().unwrap());
            assert_eq!(found, expected, "{target} under {shape}");
        }
    }
}
