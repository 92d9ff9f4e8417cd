use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use pin_project::pin_project;

use super::settling::AtEnd;
use crate::model::Decision;

/// The body of a response from [`RedisRateLimit`](crate::RedisRateLimit): the service's, or the
/// layer's own. It holds the request's concurrency slots until it ends or is dropped.
#[pin_project]
#[derive(Debug)]
pub struct ResponseBody<B> {
    #[pin]
    inner: Option<B>,
    own: Bytes,
    slots: Option<Decision>,
    at_end: Option<Box<AtEnd>>,
}

impl<B> ResponseBody<B> {
    pub(super) fn inner(body: B, decision: Option<Decision>, at_end: Option<Box<AtEnd>>) -> Self {
        let slots = decision.filter(|decision| decision.slots().is_some());
        Self { inner: Some(body), own: Bytes::new(), slots, at_end }
    }

    pub(super) fn own(body: Bytes) -> Self {
        Self { inner: None, own: body, slots: None, at_end: None }
    }

    /// The service's own body, for one that is not an [`http_body::Body`]; or the bytes of the
    /// layer's answer. This gives back any concurrency slots.
    ///
    /// # Errors
    ///
    /// With those bytes, if the layer answered the request itself.
    pub fn into_inner(self) -> Result<B, Bytes> {
        self.inner.ok_or(self.own)
    }
}

/// An empty body.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::own(Bytes::new())
    }
}

impl<B> Body for ResponseBody<B>
where
    B: Body<Data: From<Bytes>>,
{
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        let Some(mut inner) = this.inner.as_pin_mut() else {
            let own = Some(std::mem::take(this.own)).filter(|own| !own.is_empty());
            return Poll::Ready(own.map(|own| Ok(Frame::data(own.into()))));
        };
        let frame = ready!(inner.as_mut().poll_frame(cx));
        if let (Some(at_end), Some(Ok(frame))) = (&this.at_end, &frame) {
            at_end.count_bytes(frame.data_ref().map_or(0, Buf::remaining));
        }
        let trailers = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref());
        if !matches!(frame, Some(Ok(_))) || trailers.is_some() || inner.is_end_stream() {
            if let Some(at_end) = this.at_end.take() {
                at_end.finish(trailers, matches!(frame, Some(Err(_))));
            }
            *this.slots = None;
        }
        Poll::Ready(frame)
    }

    // A gRPC rejection is one headers-only frame only if its empty body says so.
    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.own.is_empty(), B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map_or(SizeHint::with_exact(self.own.len() as u64), B::size_hint)
    }
}
