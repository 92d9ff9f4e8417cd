use http::uri::PathAndQuery;
use tonic::{
    Request, Response, Status, Streaming,
    body::Body,
    client::{Grpc, GrpcService},
    codegen::StdError,
    transport::Channel,
};
use tonic_prost::ProstCodec;

use super::greeter::{GreetReply, GreetRequest};

pub(crate) async fn channel(url: &str) -> Channel {
    Channel::from_shared(url.to_owned()).unwrap().connect().await.unwrap()
}

/// What a generated client's `greet` does, with the same bounds.
pub(crate) async fn greet<T>(transport: &T, api_key: &str) -> Result<Response<GreetReply>, Status>
where
    T: GrpcService<Body, Error: Into<StdError>> + Clone,
    T::ResponseBody:
        http_body::Body<Data = bytes::Bytes, Error: Into<StdError> + Send> + Send + 'static,
{
    let (mut client, mut request) =
        (Grpc::new(transport.clone()), Request::new(GreetRequest::default()));
    if !api_key.is_empty() {
        request.metadata_mut().insert("x-api-key", api_key.parse().unwrap());
    }
    client.ready().await.map_err(Into::into).unwrap();
    client
        .unary(request, PathAndQuery::from_static("/demo.Greeter/Greet"), ProstCodec::default())
        .await
}

pub(crate) async fn greet_each(
    channel: &Channel,
    count: usize,
) -> Result<Streaming<GreetReply>, Status> {
    let (mut client, names) = (
        Grpc::new(channel.clone()),
        futures_util::stream::iter(vec![GreetRequest::default(); count]),
    );
    client.ready().await.unwrap();
    let path = PathAndQuery::from_static("/demo.Greeter/GreetEach");
    client
        .streaming(Request::new(names), path, ProstCodec::default())
        .await
        .map(Response::into_inner)
}
