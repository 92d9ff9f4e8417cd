//! The ways in which servers read a path. A limit applies if any of them matches.

use std::borrow::Cow;

use http::request::Parts;

use crate::key::spelling::{Segments, fold, resolve, whole_path};

/// Calls `visit` with the number and the folded segments of each reading, axum's own first.
pub(super) fn for_each_reading(request: &Parts, mut visit: impl FnMut(u8, &[Cow<'_, str>])) {
    let mut number = 0;
    let mut visit = |segments: &[Cow<'_, str>]| {
        visit(number, segments);
        number += 1;
    };
    // The path as the client sent it, and as a nested router sees it.
    let (whole, own) = (whole_path(request), request.uri.path());
    for path in [whole].into_iter().chain((own != whole).then_some(own)) {
        // As axum reads it, where `..` and `a%2Fb` can each be a parameter.
        let mut literal = Segments::new();
        path.split(['/']).skip(1).for_each(|segment| literal.push(fold(segment)));
        visit(&literal);
        if !literal.iter().any(|segment| is_odd(segment)) {
            continue;
        }
        // Behind something that trims slashes.
        literal.retain(|segment| !segment.is_empty());
        visit(&literal);
        // Behind something that resolves dot segments, and perhaps decodes slashes first.
        visit(&resolve(&literal, &[]));
        visit(&resolve(&literal, &['/', '\\']));
    }
}

fn is_odd(segment: &str) -> bool {
    matches!(segment, "" | "." | "..")
        || segment.bytes().any(|byte| matches!(byte, b'/' | b'\\' | b';'))
}
