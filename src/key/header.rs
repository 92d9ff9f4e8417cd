use std::fmt;

use http::{HeaderName, header::AUTHORIZATION, request::Parts};

use super::KeyExtractor;
use crate::{
    model::{Error, Key, KeyShape},
    rejection::Rejection,
};

/// Keys by a header's value, such as an API key. The value is hashed, so it shows in no Redis key
/// or log.
///
/// A client can send any value, and each new one has a fresh quota. Authenticate before this layer,
/// or limit by address as well.
///
/// ```
/// use tower_redis_rate_limit::key::Header;
///
/// let key = Header::new("x-api-key")?;
/// assert!(!key.key_of("sk-12345").to_string().contains("12345"));
/// # Ok::<(), tower_redis_rate_limit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Header(HeaderName);

impl Header {
    /// Keys by the header called `name`, in any case.
    ///
    /// # Errors
    ///
    /// If `name` is not a header's name.
    pub fn new(name: impl AsRef<str>) -> Result<Self, Error> {
        parse_name(name.as_ref()).map(Self)
    }

    /// The key of a request that sends `value`, to peek at or reset.
    pub fn key_of(&self, value: impl AsRef<[u8]>) -> Key {
        Key::hashed("h", &[self.0.as_str().as_bytes(), b":", value.as_ref()])
    }
}

impl KeyExtractor for Header {
    fn extract(&self, request: &Parts) -> Result<Key, Rejection> {
        value(request, &self.0).map(|value| self.key_of(value))
    }

    fn key_shape(&self) -> KeyShape {
        KeyShape::new(format!("header:{}", self.0))
    }

    fn present_keys(&self, request: &Parts) -> Vec<Key> {
        values(request, &self.0).map(|value| self.key_of(value)).collect()
    }
}

/// Keys by the token in `Authorization: Bearer …`, hashed. As with [`Header`], it does not check
/// that the token is valid.
#[derive(Clone, Copy, Debug, Default)]
pub struct BearerToken;

impl BearerToken {
    /// The key of a request that sends `token`, to peek at or reset.
    pub fn key_of(&self, token: impl AsRef<[u8]>) -> Key {
        Key::hashed("b", &[token.as_ref()])
    }
}

impl KeyExtractor for BearerToken {
    fn extract(&self, request: &Parts) -> Result<Key, Rejection> {
        let missing = || Rejection::missing_key("the authorization header has no bearer token");
        token(value(request, &AUTHORIZATION)?).map(|token| self.key_of(token)).ok_or_else(missing)
    }

    fn key_shape(&self) -> KeyShape {
        KeyShape::new("bearer")
    }

    fn present_keys(&self, request: &Parts) -> Vec<Key> {
        values(request, &AUTHORIZATION).filter_map(token).map(|token| self.key_of(token)).collect()
    }
}

fn token(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, token) =
        authorization.split_at(authorization.iter().position(u8::is_ascii_whitespace)?);
    scheme.eq_ignore_ascii_case(b"bearer").then(|| token.trim_ascii())
}

fn values<'a>(request: &'a Parts, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    request.headers.get_all(name).into_iter().map(|value| value.as_bytes().trim_ascii())
}

fn value<'a>(request: &'a Parts, name: &HeaderName) -> Result<&'a [u8], Rejection> {
    only_value(values(request, name), format_args!("the {name} header"))
}

/// Two different values are refused, or a client could authenticate by one and be counted by the
/// other.
pub(super) fn only_value<T: AsRef<[u8]> + PartialEq>(
    mut values: impl Iterator<Item = T>,
    what: impl fmt::Display,
) -> Result<T, Rejection> {
    let first = values.next();
    if values.any(|other| Some(other) != first) {
        return Err(Rejection::ambiguous(format!("{what} is given more than once")));
    }
    first
        .filter(|first| !first.as_ref().is_empty())
        .ok_or_else(|| Rejection::missing_key(format!("{what} is missing")))
}

pub(super) fn parse_name(name: &str) -> Result<HeaderName, Error> {
    name.trim().parse().map_err(|_| {
        Error::invalid(format_args!("{name:?} is not a header's name; write one such as x-api-key"))
    })
}
