//! This module calls any RPC by its name with JSON messages, as grpcurl would. It also has shortcuts for the calls that
//! set up users, access and virtual clusters. A virtual cluster (`vc`) is one team's share of the cluster.

use futures::{Stream, StreamExt};
use marshalyard::proto::services;
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, MethodDescriptor};
use serde_json::{Value, json};
use tonic::{
    Request, Status, Streaming,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    service::interceptor::InterceptedService,
};

use super::{Client, client::BearerInterceptor, next_message};

/// A gRPC codec that sends dynamic messages, and decodes each reply to JSON with the descriptor of the reply's type.
#[derive(Clone)]
struct DynamicJsonCodec(MessageDescriptor);

impl Codec for DynamicJsonCodec {
    type Encode = DynamicMessage;
    type Decode = Value;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for DynamicJsonCodec {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for DynamicJsonCodec {
    type Item = Value;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Value>, Status> {
        Ok(Some(json!(DynamicMessage::decode(self.0.clone(), buffer).unwrap())))
    }
}

/// Returns the descriptor of every RPC in Marshalyard's services.
pub fn all_rpcs() -> Vec<MethodDescriptor> {
    services().flat_map(|service| service.methods().collect::<Vec<_>>()).collect()
}

/// Returns the scope of an access-control entry (ACE) as JSON. A `scope` of `""` means the whole cluster, a task's id
/// means that task, and any other text names a virtual cluster.
pub fn ace_scope(scope: &str) -> Value {
    match scope {
        "" => json!({"cluster": true}),
        id if id.parse::<uuid::Uuid>().is_ok() => json!({"taskId": id}),
        vc => json!({"virtualCluster": vc}),
    }
}

impl Client {
    /// Calls the RPC `name` with one request, and returns the stream of replies. A unary RPC has one reply.
    pub async fn open_stream(&self, name: &str, request: Value) -> Result<Streaming<Value>, Status> {
        self.open_stream_with_requests(name, futures::stream::iter([request])).await
    }

    /// Calls the RPC `name` with a stream of requests, and returns the stream of replies.
    pub async fn open_stream_with_requests(
        &self,
        name: &str,
        requests: impl Stream<Item = Value> + Send + 'static,
    ) -> Result<Streaming<Value>, Status> {
        let rpc = all_rpcs().into_iter().find(|rpc| rpc.name() == name).unwrap_or_else(|| panic!("there is no {name}"));
        let input = rpc.input();
        let messages = requests.map(move |request| DynamicMessage::deserialize(input.clone(), request).unwrap());
        self.send_dynamic_messages(&rpc, messages).await
    }

    /// Calls `rpc` with dynamic messages, which can hold values that JSON cannot express.
    pub async fn send_dynamic_messages(
        &self,
        rpc: &MethodDescriptor,
        requests: impl Stream<Item = DynamicMessage> + Send + 'static,
    ) -> Result<Streaming<Value>, Status> {
        let name = rpc.name();
        let request = Request::new(requests);
        let mut grpc = tonic::client::Grpc::new(InterceptedService::new(self.channel.clone(), self.bearer.clone()));
        grpc.ready().await.unwrap();

        let path = format!("/{}/{name}", rpc.parent_service().full_name()).parse().unwrap();
        Ok(grpc.streaming(request, path, DynamicJsonCodec(rpc.output())).await?.into_inner())
    }

    /// Calls the RPC `name`, and returns its reply or the first message of its stream.
    pub async fn try_call(&self, name: &str, request: Value) -> Result<Value, Status> {
        Ok(next_message(&mut self.open_stream(name, request).await?).await?.unwrap_or_default())
    }

    /// Calls the RPC `name` as `try_call` does, and panics if the call fails.
    pub async fn call(&self, name: &str, request: Value) -> Value {
        self.try_call(name, request.clone()).await.unwrap_or_else(|status| panic!("{name} {request}: {status}"))
    }

    /// Makes a call that must fail, and returns its code and message, such as `NotFound: there is no…`.
    pub async fn call_expecting_error(&self, name: &str, request: Value) -> String {
        let status = self.try_call(name, request).await.expect_err(name);
        format!("{:?}: {}", status.code(), status.message())
    }

    /// Returns a client that shares this client's connection and authenticates with `token`.
    pub fn with_token(&self, token: &str) -> Self {
        Self { channel: self.channel.clone(), bearer: BearerInterceptor(token.into()) }
    }

    pub fn token(&self) -> &str {
        &self.bearer.0
    }

    /// Creates a user who has no access yet, and returns a client that calls as that user.
    pub async fn add_user(&self, name: &str) -> Self {
        self.call("CreateUser", json!({"user": {"name": name}})).await;
        self.with_token(self.call("CreateToken", json!({"user": name})).await["secret"].as_str().unwrap())
    }

    /// Creates a user, gives them access as `grant` does, and returns a client that calls as that user.
    pub async fn add_member(&self, name: &str, level: &str, scope: &str) -> Self {
        let client = self.add_user(name).await;
        self.grant(name, level, scope).await;
        client
    }

    /// Gives `user` an access level such as `USER` on `scope`, which is written as for `ace_scope`.
    pub async fn grant(&self, user: &str, level: &str, scope: &str) {
        let ace = json!({"principal": {"user": user}, "scope": ace_scope(scope), "level": format!("LEVEL_{level}")});
        self.call("SetAce", json!({"ace": ace})).await;
    }

    /// Deletes the ACL entry of `user` on `scope`, which is written as for `ace_scope`.
    pub async fn revoke(&self, user: &str, scope: &str) {
        self.call("DeleteAce", json!({"principal": {"user": user}, "scope": ace_scope(scope)})).await;
    }

    /// Creates the virtual cluster whose settings `vc` gives as JSON.
    pub async fn add_vc(&self, vc: Value) {
        self.call("CreateVirtualCluster", json!({"virtualCluster": vc})).await;
    }

    /// Updates the fields of a virtual cluster that `mask` names. An empty `mask` updates the fields that `vc` sets.
    pub async fn update_vc(&self, vc: Value, mask: &str) {
        let mask = Some(mask).filter(|mask| !mask.is_empty());
        self.call("UpdateVirtualCluster", json!({"virtualCluster": vc, "updateMask": mask})).await;
    }

    /// Gives the virtual cluster `vc` a storage, which is a named folder, volume or bucket that its tasks may use.
    pub async fn add_storage(&self, vc: &str, name: &str, url: &str) {
        self.call("CreateStorage", json!({"storage": {"name": name, "virtualCluster": vc, "url": url}})).await;
    }

    /// Returns the ids on the first page of the tasks that match `filter`.
    pub async fn list_task_ids(&self, filter: Value) -> Vec<String> {
        let page = self.call("ListTasks", json!({"filter": filter})).await;
        page["tasks"].as_array().into_iter().flatten().map(|task| task["id"].as_str().unwrap().to_owned()).collect()
    }

    /// Returns each audit record on the first page as `USER ACTION OUTCOME`, oldest first.
    pub async fn audit_lines(&self, request: Value) -> Vec<String> {
        let page = self.call("ListAuditRecords", request).await;
        let line = |record: &Value| ["user", "action", "outcome"].map(|key| record[key].as_str().unwrap()).join(" ");
        page["records"].as_array().into_iter().flatten().rev().map(line).collect()
    }
}
