//! Any RPC by its name and in JSON, as grpcurl would call it; and the teams that tests are set among.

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

    fn encode(&mut self, message: DynamicMessage, to: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(to).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for DynamicJsonCodec {
    type Item = Value;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Value>, Status> {
        Ok(Some(json!(DynamicMessage::decode(self.0.clone(), from).unwrap())))
    }
}

pub fn all_rpcs() -> Vec<MethodDescriptor> {
    services().flat_map(|service| service.methods().collect::<Vec<_>>()).collect()
}

/// The scope of an entry: `""` is the cluster, a task's id that task, and anything else a virtual cluster.
pub fn ace_scope(on: &str) -> Value {
    match on {
        "" => json!({"cluster": true}),
        id if id.parse::<uuid::Uuid>().is_ok() => json!({"taskId": id}),
        vc => json!({"virtualCluster": vc}),
    }
}

impl Client {
    pub async fn open_stream(&self, name: &str, request: Value) -> Result<Streaming<Value>, Status> {
        self.open_stream_with_requests(name, futures::stream::iter([request])).await
    }

    pub async fn open_stream_with_requests(
        &self,
        name: &str,
        requests: impl Stream<Item = Value> + Send + 'static,
    ) -> Result<Streaming<Value>, Status> {
        let rpc = all_rpcs().into_iter().find(|rpc| rpc.name() == name).unwrap_or_else(|| panic!("there is no {name}"));
        let input = rpc.input();
        self.send_dynamic_messages(
            &rpc,
            requests.map(move |request| DynamicMessage::deserialize(input.clone(), request).unwrap()),
        )
        .await
    }

    /// Also what JSON could not say.
    pub async fn send_dynamic_messages(
        &self,
        rpc: &MethodDescriptor,
        requests: impl Stream<Item = DynamicMessage> + Send + 'static,
    ) -> Result<Streaming<Value>, Status> {
        let (name, request) = (rpc.name(), Request::new(requests));
        let mut grpc = tonic::client::Grpc::new(InterceptedService::new(self.channel.clone(), self.bearer.clone()));
        grpc.ready().await.unwrap();
        let path = format!("/{}/{name}", rpc.parent_service().full_name()).parse().unwrap();
        Ok(grpc.streaming(request, path, DynamicJsonCodec(rpc.output())).await?.into_inner())
    }

    /// The reply, or a stream's first message.
    pub async fn try_call(&self, name: &str, request: Value) -> Result<Value, Status> {
        Ok(next_message(&mut self.open_stream(name, request).await?).await?.unwrap_or_default())
    }

    pub async fn call(&self, name: &str, request: Value) -> Value {
        self.try_call(name, request.clone()).await.unwrap_or_else(|status| panic!("{name} {request}: {status}"))
    }

    /// The code and the message of a call that must fail, as `NotFound: there is no…`.
    pub async fn call_expecting_error(&self, name: &str, request: Value) -> String {
        let status = self.try_call(name, request).await.expect_err(name);
        format!("{:?}: {}", status.code(), status.message())
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { channel: self.channel.clone(), bearer: BearerInterceptor(token.into()) }
    }

    pub fn token(&self) -> &str {
        &self.bearer.0
    }

    /// The client of a new user, who has no access yet.
    pub async fn add_user(&self, name: &str) -> Self {
        self.call("CreateUser", json!({"user": {"name": name}})).await;
        self.with_token(self.call("CreateToken", json!({"user": name})).await["secret"].as_str().unwrap())
    }

    /// `level` is such as `USER`, and `on` as for `scope`.
    pub async fn add_member(&self, name: &str, level: &str, on: &str) -> Self {
        let client = self.add_user(name).await;
        self.grant(name, level, on).await;
        client
    }

    pub async fn grant(&self, user: &str, level: &str, on: &str) {
        let ace = json!({"principal": {"user": user}, "scope": ace_scope(on), "level": format!("LEVEL_{level}")});
        self.call("SetAce", json!({"ace": ace})).await;
    }

    pub async fn revoke(&self, user: &str, on: &str) {
        self.call("DeleteAce", json!({"principal": {"user": user}, "scope": ace_scope(on)})).await;
    }

    pub async fn add_vc(&self, vc: Value) {
        self.call("CreateVirtualCluster", json!({"virtualCluster": vc})).await;
    }

    /// With no `mask`, of the fields that `vc` has.
    pub async fn update_vc(&self, vc: Value, mask: &str) {
        let mask = Some(mask).filter(|mask| !mask.is_empty());
        self.call("UpdateVirtualCluster", json!({"virtualCluster": vc, "updateMask": mask})).await;
    }

    pub async fn add_storage(&self, vc: &str, name: &str, url: &str) {
        self.call("CreateStorage", json!({"storage": {"name": name, "virtualCluster": vc, "url": url}})).await;
    }

    /// The ids of the first page.
    pub async fn list_task_ids(&self, filter: Value) -> Vec<String> {
        let page = self.call("ListTasks", json!({"filter": filter})).await;
        page["tasks"].as_array().into_iter().flatten().map(|task| task["id"].as_str().unwrap().to_owned()).collect()
    }

    /// Each record of the first page as `USER ACTION OUTCOME`, oldest first.
    pub async fn audit_lines(&self, request: Value) -> Vec<String> {
        let page = self.call("ListAuditRecords", request).await;
        let line = |record: &Value| ["user", "action", "outcome"].map(|key| record[key].as_str().unwrap()).join(" ");
        page["records"].as_array().into_iter().flatten().rev().map(line).collect()
    }
}
