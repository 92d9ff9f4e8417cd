use http::{HeaderMap, header::CONTENT_TYPE};

/// What a request speaks, by its content type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http,
    /// With the content type of an answer.
    Grpc(&'static str),
}

impl Protocol {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let Some(content_type) = headers.get(CONTENT_TYPE) else { return Self::Http };
        let mut parts = content_type.as_bytes().split(|byte| matches!(byte, b'+' | b';'));
        let essence = parts.next().unwrap_or_default().trim_ascii();
        ["application/grpc", "application/grpc-web", "application/grpc-web-text"]
            .into_iter()
            .find(|known| essence.eq_ignore_ascii_case(known.as_bytes()))
            .map_or(Self::Http, Self::Grpc)
    }
}
