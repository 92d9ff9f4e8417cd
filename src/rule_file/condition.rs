//! One entry of a rule's `when`. It brings a limit, so it matches generously.

use http::{HeaderName, request::Parts};
use ipnet::IpNet;

use crate::{
    key::{
        Cookie, ForwardedIp, Query,
        spelling::{canonical, lower_case},
    },
    model::{Error, parse_range, unmapped},
};

/// It holds if any value of the request matches any of its own.
pub(super) enum Condition {
    Header(HeaderName, Vec<Glob>),
    Query(Query, Vec<Glob>),
    Cookie(Cookie, Vec<Glob>),
    Addresses(Vec<IpNet>),
}

/// A text in lower case, in which `*` stands for anything.
pub(super) struct Glob(Box<str>);

impl Condition {
    pub(super) fn parse(subject: &str, values: &[&str]) -> Result<Self, Error> {
        let globs = || values.iter().map(|value| Glob(lower_case(value).into())).collect();
        let (kind, name) = subject.split_once(':').unwrap_or((subject, ""));
        Ok(match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
            ("header", name) => {
                let invalid = |_| Error::invalid(format_args!("{name:?} is not a header's name"));
                Self::Header(name.parse().map_err(invalid)?, globs())
            }
            ("query", name) => Self::Query(Query::new(name)?, globs()),
            ("cookie", name) => Self::Cookie(Cookie::new(name)?, globs()),
            ("addresses" | "address" | "ip", "") => Self::Addresses(
                values.iter().map(|range| parse_range(range)).collect::<Result<_, _>>()?,
            ),
            _ => {
                return Err(Error::invalid(format_args!(
                    "{subject:?} is no condition; write \"header:NAME\", \"query:NAME\", \"cookie:NAME\" or addresses"
                )));
            }
        })
    }

    pub(super) fn holds(&self, request: &Parts, client: &ForwardedIp) -> bool {
        match self {
            Self::Header(name, globs) => request.headers.get_all(name).into_iter().any(|line| {
                let line = String::from_utf8_lossy(line.as_bytes());
                // A proxy may have joined several lines into one.
                any_matches(globs, &line)
                    || (line.contains(',') && line.split(',').any(|item| any_matches(globs, item)))
            }),
            Self::Query(query, globs) => query.values(request).any(|value| {
                let spelling = canonical(&value);
                any_matches(globs, &value)
                    || globs.iter().any(|glob| canonical(&glob.0) == spelling)
            }),
            Self::Cookie(cookie, globs) => cookie
                .values(request)
                .any(|value| any_matches(globs, &String::from_utf8_lossy(&value))),
            // A request with no address at all could be from anywhere.
            Self::Addresses(ranges) => client
                .address(request)
                .ok()
                .map(unmapped)
                .is_none_or(|address| ranges.iter().any(|range| range.contains(&address))),
        }
    }
}

fn any_matches(globs: &[Glob], value: &str) -> bool {
    let value = lower_case(value.trim());
    globs.iter().any(|glob| glob.matches(&value))
}

impl Glob {
    fn matches(&self, text: &str) -> bool {
        let Some((start, rest)) = self.0.split_once('*') else { return *self.0 == *text };
        let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
        let inside = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
        inside
            .and_then(|inside| {
                middle.split('*').try_fold(inside, |left, part| Some(left.split_once(part)?.1))
            })
            .is_some()
    }
}
