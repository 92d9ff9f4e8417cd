//! A rule's `key`: who is calling.

use std::sync::Arc;

use http::request::Parts;

use super::{Application, paths::Pattern};
use crate::{
    key::{BearerToken, ForwardedIp, Global, Header, KeyExtractor, Route},
    model::{Error, Key, KeyShape},
    rejection::Rejection,
};

/// Keys that count together, as in `ip + route`.
pub(super) struct CompositeKey(Vec<Part>);

enum Part {
    Extractor(Arc<dyn KeyExtractor>),
    Route,
}

impl CompositeKey {
    pub(super) fn parse(
        text: &str,
        address: &ForwardedIp,
        application: &Application,
    ) -> Result<Self, Error> {
        let part = |word: &str| {
            let word = word.trim().to_lowercase();
            Ok(Part::Extractor(match (application.keys.get(&word), word.split_once(':'), &*word) {
                (Some(own), ..) => own.clone(),
                (_, Some((kind, name)), _) if kind.trim() == "header" => {
                    Arc::new(Header::new(name)?)
                }
                (.., "ip") => Arc::new(address.clone()),
                (.., "bearer") => Arc::new(BearerToken),
                (.., "global") => Arc::new(Global),
                (.., "route") => return Ok(Part::Route),
                _ => {
                    let own: String =
                        application.keys.keys().map(|name| format!(", {name}")).collect();
                    return Err(Error::invalid(format_args!(
                        "the key {word:?} is unknown; write one of ip, header:NAME, bearer, route, global{own}, or have the application register it"
                    )));
                }
            }))
        };
        text.split('+').map(part).collect::<Result<_, _>>().map(Self)
    }

    fn shape(&self) -> Option<KeyShape> {
        let shape = |part: &Part| match part {
            Part::Extractor(extractor) => extractor.key_shape(),
            Part::Route => Route.key_shape(),
        };
        self.0.iter().map(shape).reduce(|earlier, next| earlier.and(&next))
    }

    fn extract(&self, request: &Parts, matched: &Pattern) -> Result<Key, Rejection> {
        let mut together: Option<Key> = None;
        for part in &self.0 {
            let key = match part {
                Part::Extractor(extractor) => extractor.extract(request)?,
                Part::Route if has_template(request) => Route.extract(request)?,
                // Never the request's own path, which a caller can spell in endless ways.
                Part::Route => Route.key_of(&matched.text),
            };
            together = Some(match together {
                Some(earlier) => earlier.and(key),
                None => key,
            });
        }
        together.ok_or_else(no_key)
    }
}

/// The first of `choices` that the request has, as [`KeyExtractor::or`] picks it.
pub(super) fn first_present(
    choices: &[CompositeKey],
    request: &Parts,
    matched: &Pattern,
) -> Result<Key, Rejection> {
    let mut last_absent = None;
    for choice in choices {
        match choice.extract(request, matched) {
            Err(absent) if !absent.is_ambiguous() => last_absent = Some(absent),
            result => return result,
        }
    }
    Err(last_absent.unwrap_or_else(no_key))
}

/// Every key that the request has under `choices`, whether or not it is the first.
pub(super) fn all_present(
    choices: &[CompositeKey],
    request: &Parts,
    matched: &Pattern,
) -> Vec<Key> {
    let parts = choices.iter().flat_map(|choice| &choice.0).flat_map(|part| match part {
        Part::Extractor(extractor) => extractor.present_keys(request),
        Part::Route => Vec::new(),
    });
    choices.iter().filter_map(|choice| choice.extract(request, matched).ok()).chain(parts).collect()
}

pub(super) fn shape(choices: &[CompositeKey]) -> KeyShape {
    let shapes = choices.iter().filter_map(CompositeKey::shape);
    shapes.reduce(|earlier, next| earlier.or(&next)).unwrap_or_else(KeyShape::custom)
}

fn no_key() -> Rejection {
    Rejection::internal("the rule names no key")
}

#[cfg(feature = "axum")]
fn has_template(request: &Parts) -> bool {
    request.extensions.get::<axum::extract::MatchedPath>().is_some()
}

#[cfg(not(feature = "axum"))]
fn has_template(_: &Parts) -> bool {
    false
}
