use std::{fmt::Debug, net::SocketAddr};

use axum::{Router, body::Body, extract::ConnectInfo};
use http::{HeaderMap, Request, Response, request};
use http_body_util::BodyExt;
use tower::{Service, ServiceExt};
use tower_redis_rate_limit::RedisRateLimitLayer;

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Answer {
    /// The header's value, or the empty string.
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

pub(crate) fn app(layer: RedisRateLimitLayer) -> Router {
    Router::new().fallback(async || "hello").layer(layer)
}

/// A request from 198.51.100.7.
pub(crate) fn get(path: &str) -> request::Builder {
    Request::get(path).extension(ConnectInfo(SocketAddr::from(([198, 51, 100, 7], 4_000))))
}

pub(crate) fn head(request: request::Builder) -> request::Parts {
    request.body(()).unwrap().into_parts().0
}

pub(crate) async fn send<S, B>(service: &S, request: request::Builder) -> Answer
where
    S: Service<Request<Body>, Response = Response<B>, Error: Debug> + Clone,
    B: http_body::Body<Error: Debug>,
{
    let response = service.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    let (head, body) = response.into_parts();
    let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
    Answer { status: head.status.as_u16(), headers: head.headers, body }
}

/// Serves `app` on loopback until the test ends, and gives its URL.
pub(crate) async fn serve(app: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    url
}

pub(crate) fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}
