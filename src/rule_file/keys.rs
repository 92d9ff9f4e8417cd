//! A rule's `key`: who is calling.

use std::sync::Arc;

use http::request::Parts;

use super::{Application, paths::Pattern};
use crate::{
    key::{BearerToken, ForwardedIp, Global, Header, KeyExtractor, Route},
    model::{Error, Key},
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
