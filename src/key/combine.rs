use http::request::Parts;

use super::KeyExtractor;
use crate::{
    model::{Key, KeyShape},
    rejection::Rejection,
};

/// The extractor that [`KeyExtractor::and`] makes.
#[derive(Clone, Copy, Debug)]
pub struct And<A, B>(pub(super) A, pub(super) B);

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for And<A, B> {
    fn extract(&self, request: &Parts) -> Result<Key, Rejection> {
        Ok(self.0.extract(request)?.and(self.1.extract(request)?))
    }

    fn key_shape(&self) -> KeyShape {
        self.0.key_shape().and(&self.1.key_shape())
    }

    fn present_keys(&self, request: &Parts) -> Vec<Key> {
        let whole = self.extract(request).into_iter().collect();
        [whole, self.0.present_keys(request), self.1.present_keys(request)].concat()
    }
}

/// The extractor that [`KeyExtractor::or`] makes.
#[derive(Clone, Copy, Debug)]
pub struct Or<A, B>(pub(super) A, pub(super) B);

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for Or<A, B> {
    fn extract(&self, request: &Parts) -> Result<Key, Rejection> {
        match self.0.extract(request) {
            Err(absent) if !absent.is_ambiguous() => self.1.extract(request),
            result => result,
        }
    }

    fn key_shape(&self) -> KeyShape {
        self.0.key_shape().or(&self.1.key_shape())
    }

    fn present_keys(&self, request: &Parts) -> Vec<Key> {
        [self.0.present_keys(request), self.1.present_keys(request)].concat()
    }
}

/// The extractor that [`KeyExtractor::within`] makes.
#[derive(Clone, Copy, Debug)]
pub struct Within<A, B>(pub(super) A, pub(super) B);

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for Within<A, B> {
    fn extract(&self, request: &Parts) -> Result<Key, Rejection> {
        Ok(self.0.extract(request)?.within(self.1.extract(request)?))
    }

    fn key_shape(&self) -> KeyShape {
        self.0.key_shape().and(&self.1.key_shape())
    }

    fn present_keys(&self, request: &Parts) -> Vec<Key> {
        let whole = self.extract(request).into_iter().collect();
        [whole, self.0.present_keys(request), self.1.present_keys(request)].concat()
    }
}
