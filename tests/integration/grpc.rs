use axum::body::Body;
use futures_util::TryStreamExt;
use http::{Request, StatusCode};
use http_body::Body as _;
use tonic::{
    Code, Status,
    service::{InterceptorLayer, Routes},
    transport::{Server, server::TcpIncoming},
};
use tonic_types::StatusExt;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_redis_rate_limit::{
    Decision, OutagePolicy, RedisRateLimitLayer, Rejection,
    key::{Extension, Global, Header, KeyExtractor, PeerIp, Route},
};

use crate::support::{greeter::GreeterServer, *};

/// Serves a tonic router on loopback, and gives a channel to it.
macro_rules! served {
    ($router:expr) => {{
        let incoming =
            TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let url = format!("http://{}", incoming.local_addr().unwrap());
        tokio::spawn($router.serve_with_incoming(incoming));
        channel(&url).await
    }};
}

fn layer(quota: &str, key: impl KeyExtractor) -> RedisRateLimitLayer {
    RedisRateLimitLayer::new(memory(&clock()), rule(quota), key)
}

fn code<T>(result: Result<T, Status>) -> Code {
    result.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test]
async fn denial_is_resource_exhausted_with_pushback_and_details() {
    on_each_store(async |limiter, clock| {
        let layer = RedisRateLimitLayer::new(limiter, rule("1/minute"), PeerIp::new());
        let channel = served!(Server::builder().layer(layer).add_service(GreeterServer));
        clock.advance(ms(250));
        let reply = greet(&channel, "").await.unwrap();
        assert_eq!(reply.metadata().get("ratelimit").unwrap(), r#""api";r=0;t=60"#);
        assert_eq!(reply.into_inner().message, "Hello, stranger");

        let status = greet(&channel, "").await.unwrap_err();
        assert_eq!(
            (status.code(), status.message()),
            (Code::ResourceExhausted, "rate limit exceeded")
        );
        assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "59750");
        assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(ms(59_750)));
        assert_eq!(status.get_details_quota_failure().unwrap().violations[0].subject, "api");
    })
    .await;
}

#[tokio::test]
async fn each_method_is_limited_alone_and_a_stream_counts_once() {
    let outside = served!(Server::builder().layer(layer("1/s", Route)).add_service(GreeterServer));
    let around_one =
        served!(Server::builder().add_service(layer("1/s", Route).layer(GreeterServer)));
    for channel in [outside, around_one] {
        let replies: Vec<_> = greet_each(&channel, 5).await.unwrap().try_collect().await.unwrap();
        assert_eq!(
            (replies.len(), code(greet_each(&channel, 5).await)),
            (5, Code::ResourceExhausted)
        );
        assert_eq!(
            [code(greet(&channel, "").await), code(greet(&channel, "").await)],
            [Code::Ok, Code::ResourceExhausted]
        );
    }
}

#[tokio::test]
async fn one_port_answers_each_protocol_in_its_own_way() {
    let both =
        Routes::new(GreeterServer).into_axum_router().route("/", axum::routing::get(async || ""));
    let url = serve(both.layer(layer("2/s", PeerIp::new()))).await;
    let channel = channel(&url).await;
    for (status, grpc) in [(200, Code::Ok), (429, Code::ResourceExhausted)] {
        assert_eq!(client().get(&url).send().await.unwrap().status(), status);
        assert_eq!(code(greet(&channel, "").await), grpc);
    }
}

#[tokio::test]
async fn interceptors_name_the_caller_before_and_read_the_decision_behind() {
    let authenticate = |mut request: tonic::Request<()>| {
        let name = request.metadata().get("x-api-key").ok_or(Status::unauthenticated(""))?;
        let name = name.to_str().unwrap().to_owned();
        request.extensions_mut().insert(name);
        Ok(request)
    };
    let report = |request: tonic::Request<()>| -> Result<tonic::Request<()>, Status> {
        let outcome = &request.extensions().get::<Decision>().unwrap().outcomes()[0];
        Err(Status::aborted(format!("{} has {}", outcome.check().key(), outcome.remaining())))
    };
    let server = Server::builder().layer(InterceptorLayer::new(authenticate));
    let mut server = server
        .layer(layer("1/s", Extension::<String>::new("user")))
        .layer(InterceptorLayer::new(report));
    let channel = served!(server.add_service(GreeterServer));
    for (caller, message) in [
        ("", ""),
        ("al", "x.user:al has 0"),
        ("al", "rate limit exceeded"),
        ("bo", "x.user:bo has 0"),
    ] {
        assert_eq!(greet(&channel, caller).await.unwrap_err().message(), message);
    }
}

#[tokio::test]
async fn client_channel_is_limited_before_the_call_leaves() {
    let counted = memory(&clock());
    let count = RedisRateLimitLayer::new(&counted, rule("9/s"), Global);
    let channel = served!(Server::builder().layer(count).add_service(GreeterServer));
    let limited = ServiceBuilder::new().layer(layer("1/s", Route)).service(channel);
    assert_eq!(code(greet(&limited, "").await), Code::Ok);
    let status = greet(&limited, "").await.unwrap_err();
    assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(ms(1_000)));
    assert_eq!(
        (status.code(), left(&counted, &rule("9/s"), Global).await),
        (Code::ResourceExhausted, 8)
    );
}

#[tokio::test]
async fn other_rejections_get_the_matching_codes() {
    let down = patient()
        .on_outage(OutagePolicy::refuse())
        .connect_lazy(format!("redis://127.0.0.1:{}", free_port()));
    let refusing = |status| {
        RedisRateLimitLayer::with_policy(memory(&clock()), move |_| async move {
            Err(Rejection::new(status, "nö\n100%"))
        })
    };
    for (layer, expected, message) in [
        (layer("1/s", Header::new("x-api-key").unwrap()), Code::InvalidArgument, "x-api-key"),
        (layer("1/s", Extension::<u8>::new("user")), Code::Internal, "log"),
        (
            RedisRateLimitLayer::new(down.unwrap(), rule("1/s"), Global),
            Code::Unavailable,
            "unavailable",
        ),
        (refusing(StatusCode::UNAUTHORIZED), Code::Unauthenticated, "nö\n100%"),
        (refusing(StatusCode::FORBIDDEN), Code::PermissionDenied, "nö\n100%"),
    ] {
        let status = greet(&served!(Server::builder().layer(layer).add_service(GreeterServer)), "")
            .await
            .unwrap_err();
        assert!(status.code() == expected && status.message().contains(message), "{status}");
    }
}

#[tokio::test]
async fn rejection_is_headers_only_in_grpc_and_grpc_web() {
    for sent in [
        "application/grpc+proto",
        "Application/GRPC-Web+proto",
        "application/grpc-web-text; charset=utf-8",
    ] {
        let request = Request::post("/").header("content-type", sent).body(Body::empty()).unwrap();
        let response = app(layer("0/s", Global)).oneshot(request).await.unwrap();
        let headers = ["content-type", "grpc-status", "grpc-retry-pushback-ms"]
            .map(|name| &response.headers()[name]);
        assert_eq!(headers, [sent, "8", "-1"]);
        assert!(response.status() == 200 && response.body().is_end_stream());
    }
    let app = app(layer("1/366d sliding-log", Global));
    let call = |content_type| send(&app, Request::post("/").header("content-type", content_type));
    call("text/plain").await;
    assert_eq!(call("application/grpc").await.header("grpc-retry-pushback-ms"), "-1");
    assert_eq!(call("application/grpcish").await.status, 429);
}

#[tokio::test]
async fn decision_rejection_and_error_each_become_the_layers_status() {
    use tower_redis_rate_limit::{Quota, Rejection};
    let denied = burst(&memory(&clock()), &rule("1/minute"), "alice", 2).await.remove(1);
    let status = tonic::Status::from(denied);
    assert_eq!(
        (status.code(), status.get_details_retry_info().unwrap().retry_delay),
        (Code::ResourceExhausted, Some(ms(60_000)))
    );
    assert_eq!(status.get_details_quota_failure().unwrap().violations[0].subject, "api");
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "60000");

    assert_eq!(
        tonic::Status::from(Rejection::new(http::StatusCode::UNAUTHORIZED, "who?")).code(),
        Code::Unauthenticated
    );
    let status = tonic::Status::from("nonsense".parse::<Quota>().unwrap_err());
    assert!(status.code() == Code::Internal && !status.message().contains("nonsense"));
}

#[tokio::test]
async fn answer_repeats_the_subtype_and_only_a_post_is_grpc() {
    let app = app(RedisRateLimitLayer::new(
        memory(&clock()),
        rule("0/s"),
        tower_redis_rate_limit::key::Global,
    ));
    let call = |method| get("/").method(method).header("content-type", "application/grpc+json");
    let denied = send(&app, call("POST")).await;
    assert_eq!(
        (denied.header("content-type"), denied.header("grpc-status")),
        ("application/grpc+json", "8")
    );
    assert_eq!(send(&app, call("GET")).await.status, 429);
}

#[tokio::test]
async fn each_message_of_a_stream_can_be_limited() {
    use futures_util::TryStreamExt;
    use greeter::GreetRequest;
    let limiter = memory(&clock());
    let echo = move |call: http::Request<axum::body::Body>| async move {
        let each =
            tower::service_fn(move |requests: tonic::Request<tonic::Streaming<GreetRequest>>| {
                let limiter = limiter.clone();
                let limited = requests.into_inner().and_then(move |message| {
                    let limiter = limiter.clone();
                    async move {
                        let decision = limiter.check(rule("3/hour"), "alice").await?;
                        if decision.is_allowed() { Ok(message) } else { Err(decision.into()) }
                    }
                });
                std::future::ready(Ok(tonic::Response::new(limited)))
            });
        tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).streaming(each, call).await
    };
    let url = serve(axum::Router::new().fallback(echo)).await;
    let mut replies = greet_each(&channel(&url).await, 5).await.unwrap();
    for _ in 0..3 {
        assert!(replies.message().await.unwrap().is_some());
    }
    let status = replies.message().await.unwrap_err();
    assert!(status.code() == Code::ResourceExhausted && status.get_details_retry_info().is_some());
}
