//! A pretend model provider. It streams one token on each line.

use std::{convert::Infallible, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::Query,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http::{StatusCode, header::RETRY_AFTER};
use serde::Deserialize;

const CHUNKS: usize = 20;
const MAX_TOKENS: usize = 2_000_000;

#[derive(Deserialize)]
struct Prompt {
    tokens: Option<usize>,
    /// Milliseconds before each chunk but the first.
    pause: Option<u64>,
    /// Makes it refuse, with this `Retry-After`.
    retry_after: Option<String>,
}

async fn complete(Query(prompt): Query<Prompt>) -> Response {
    if let Some(retry_after) = prompt.retry_after {
        return (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, retry_after)]).into_response();
    }
    let tokens = prompt.tokens.unwrap_or(500).min(MAX_TOKENS);
    let (pause, size) = (prompt.pause.unwrap_or(2), tokens.div_ceil(CHUNKS).max(1));
    let chunks = stream::iter((0..tokens).step_by(size)).then(move |sent| async move {
        if sent > 0 {
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        Ok::<_, Infallible>("la\n".repeat(size.min(tokens - sent)))
    });
    Body::from_stream(chunks).into_response()
}

/// Serves on loopback, and gives its URL.
pub(crate) async fn start() -> std::io::Result<String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().fallback(complete)).into_future());
    Ok(url)
}
