//! The service of greeter.proto, written out so that nothing needs `protoc`. Yours is generated.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use futures_util::{TryStreamExt, future::BoxFuture};
use tonic::{
    Request, Response, Status, Streaming,
    body::Body,
    server::{Grpc, NamedService},
};
use tonic_prost::ProstCodec;
use tower::{Service, service_fn};

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct GreetRequest {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct GreetReply {
    #[prost(string, tag = "1")]
    pub(crate) message: String,
}

fn greet(request: GreetRequest) -> GreetReply {
    let name = if request.name.is_empty() { "stranger" } else { &request.name };
    GreetReply { message: format!("Hello, {name}") }
}

#[derive(Clone)]
pub(crate) struct GreeterServer;

impl NamedService for GreeterServer {
    const NAME: &'static str = "demo.Greeter";
}

impl Service<http::Request<Body>> for GreeterServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: http::Request<Body>) -> Self::Future {
        let one =
            async |request: Request<GreetRequest>| Ok(Response::new(greet(request.into_inner())));
        let each = async |requests: Request<Streaming<GreetRequest>>| {
            Ok(Response::new(requests.into_inner().map_ok(greet)))
        };
        Box::pin(async move {
            let mut grpc = Grpc::new(ProstCodec::default());
            Ok(match call.uri().path() {
                "/demo.Greeter/Greet" => grpc.unary(service_fn(one), call).await,
                "/demo.Greeter/GreetEach" => grpc.streaming(service_fn(each), call).await,
                _ => Status::unimplemented("no such method").into_http(),
            })
        })
    }
}
