//! Path patterns, and the two ways in which they match: generously for limits, strictly for
//! exemptions.

use std::borrow::Cow;

use foldhash::HashMap;
use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use crate::model::Error;

pub(super) const MAX_SEGMENTS: usize = 32;

/// A path such as `/users/{id}/*`.
#[derive(Clone)]
pub(super) struct Pattern {
    pub(super) text: String,
    /// As written. `None` is a parameter.
    segments: Vec<Option<String>>,
    /// It ends in `*`, and matches itself and everything under it.
    is_prefix: bool,
}

impl Pattern {
    pub(super) fn everything() -> Self {
        Self { text: "/*".to_owned(), segments: Vec::new(), is_prefix: true }
    }

    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let refuse = |fix: &str| Err(Error::invalid(format_args!("the path {text:?} {fix}")));
        let Some(rest) = text.strip_prefix('/') else { return refuse("must start with /") };
        let (mut segments, mut is_prefix) = (Vec::new(), false);
        for segment in rest.split('/') {
            let in_braces = segment.strip_prefix('{').and_then(|name| name.strip_suffix('}'));
            let in_braces = in_braces.filter(|name| !name.contains(['{', '}']));
            if is_prefix {
                return refuse(
                    "has a * before its end; for one segment, write a parameter such as {id}",
                );
            } else if matches!(segment, "*" | "**")
                || in_braces.is_some_and(|name| name.starts_with('*'))
            {
                is_prefix = true;
            } else if in_braces.is_some() || segment.starts_with(':') {
                segments.push(None);
            } else if segment.contains(['*', '{', '}']) {
                return refuse(
                    "has a * or a parameter inside a segment; each stands alone, as in /users/{id}/*",
                );
            } else if segment.contains(['?', '#']) || matches!(segment, "." | "..") {
                return refuse("has a query, a fragment or a dot segment; write the plain path");
            } else {
                segments.push(Some(segment.to_owned()));
            }
        }
        if segments.len() > MAX_SEGMENTS {
            return refuse(&format!("has over {MAX_SEGMENTS} segments; end it sooner, with /*"));
        }
        Ok(Self { text: text.to_owned(), segments, is_prefix })
    }

    pub(super) fn is_everything(&self) -> bool {
        self.is_prefix && self.segments.is_empty()
    }

    /// To the letter. A parameter or `*` matches nothing that a server might read as another path.
    pub(super) fn matches_strictly(&self, path: &str) -> bool {
        let is_plain = |segment: &str| {
            !matches!(segment, "" | "." | "..") && !segment.contains(['%', '\\', ';'])
        };
        let mut segments = path.split('/').skip(1);
        let matches = |expected: &Option<String>| {
            segments.next().is_some_and(|segment| {
                expected.as_ref().map_or_else(|| is_plain(segment), |text| text == segment)
            })
        };
        self.segments.iter().all(matches)
            && segments.all(|segment| self.is_prefix && is_plain(segment))
    }
}

pub(super) type Segments<'a> = SmallVec<[Cow<'a, str>; 8]>;

/// Calls `visit` with each list of segments that some router might take `path` for.
pub(super) fn for_each_reading(path: &str, mut visit: impl FnMut(&[Cow<'_, str>])) {
    // As axum reads it, where `..` and `a%2Fb` can each be a parameter.
    let mut literal: Segments<'_> = path.split('/').skip(1).map(fold).collect();
    visit(&literal);
    let is_odd = |segment: &Cow<'_, str>| {
        matches!(&**segment, "" | "." | "..") || segment.contains(['/', '\\', ';'])
    };
    if !literal.iter().any(is_odd) {
        return;
    }
    // Behind something that trims slashes.
    literal.retain(|segment| !segment.is_empty());
    visit(&literal);
    // Behind something that resolves dot segments, and perhaps decodes slashes first.
    for separators in [&[][..], &['/', '\\']] {
        let mut resolved = Segments::new();
        for segment in literal.iter().flat_map(|segment| segment.split(separators)) {
            match segment.split(';').next().unwrap_or(segment) {
                "" | "." => {}
                ".." => drop(resolved.pop()),
                segment => resolved.push(segment.into()),
            }
        }
        visit(&resolved);
    }
}

/// Decoded, and in lower case.
fn fold(segment: &str) -> Cow<'_, str> {
    if segment.bytes().all(|byte| byte.is_ascii() && byte != b'%' && !byte.is_ascii_uppercase()) {
        return segment.into();
    }
    percent_decode_str(segment).decode_utf8_lossy().to_lowercase().into()
}

/// Finds the patterns that match a path, in time that does not depend on how many there are.
pub(super) struct Tree<T> {
    pub(super) literals: HashMap<String, Self>,
    pub(super) parameter: Option<Box<Self>>,
    /// Patterns that end here.
    pub(super) exact: Vec<T>,
    /// Patterns that end here in `*`.
    pub(super) prefixes: Vec<T>,
}

impl<T> Default for Tree<T> {
    fn default() -> Self {
        Self {
            literals: HashMap::default(),
            parameter: None,
            exact: Vec::new(),
            prefixes: Vec::new(),
        }
    }
}

impl<T: Copy> Tree<T> {
    /// The branch for a segment, or for any segment.
    pub(super) fn branch(&mut self, segment: Option<&str>) -> &mut Self {
        match segment {
            Some(text) => self.literals.entry(fold(text).into_owned()).or_default(),
            None => self.parameter.get_or_insert_default(),
        }
    }

    pub(super) fn insert(&mut self, pattern: &Pattern, value: T) {
        let segments =
            pattern.segments.iter().map(Option::as_deref).filter(|segment| *segment != Some(""));
        let end = segments.fold(self, Self::branch);
        if pattern.is_prefix { end.prefixes.push(value) } else { end.exact.push(value) }
    }

    pub(super) fn find(&self, segments: &[Cow<'_, str>], found: &mut impl FnMut(T)) {
        self.prefixes.iter().copied().for_each(&mut *found);
        let Some((first, rest)) = segments.split_first() else {
            return self.exact.iter().copied().for_each(found);
        };
        for branch in self.literals.get(&**first).into_iter().chain(self.parameter.as_deref()) {
            branch.find(rest, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, path: &str) -> (bool, bool) {
        let (pattern, mut tree, mut is_found) =
            (Pattern::parse(pattern).unwrap(), Tree::default(), false);
        tree.insert(&pattern, ());
        for_each_reading(path, |segments| tree.find(segments, &mut |()| is_found = true));
        (is_found, pattern.matches_strictly(path))
    }

    #[test]
    fn limit_matches_every_spelling_and_an_exemption_only_its_own() {
        assert_eq!(matches("/v1/search", "/v1/search"), (true, true));
        assert_eq!(matches("/", "/"), (true, true));
        for path in [
            "/v1/search/",
            "//v1//search",
            "/V1/Search",
            "/v1/%73earch",
            "/v1/./x/../search",
            "/v1%2Fsearch",
            "/v1/search;a=b",
            "/x/%2e%2e/v1/search",
        ] {
            assert_eq!(matches("/v1/search", path), (true, false), "{path}");
        }
    }

    #[test]
    fn prefix_goes_by_whole_segments_and_cannot_be_climbed_out_of() {
        assert_eq!([matches("/a/*", "/a"), matches("/a/*", "/a/b/c")], [(true, true); 2]);
        assert_eq!(matches("/a/*", "/ab"), (false, false));
        assert_eq!(
            [
                matches("/a/*", "/a/../b"),
                matches("/a/{id}", "/a/.."),
                matches("/a/{id}", "/a/b%2Fc")
            ],
            [(true, false); 3]
        );
    }
}
