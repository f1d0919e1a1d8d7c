//! This module fuzzes every RPC of a test server with seeded requests.
//!
//! Each request starts out valid, and then has a field or two made huge, negative, empty, odd or deeply nested. The
//! server must answer each with a clear status. For example, INVALID_ARGUMENT must name the field, and INTERNAL is
//! never acceptable.

use std::collections::HashMap;

use fastrand::Rng;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MethodDescriptor, ReflectMessage, Value as Field};
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::{Client, Server, all_rpcs, next_message};

const CASES_PER_RPC: usize = 24;

/// Returns the seed from `YARD_SEED`, or a fixed default.
pub fn fuzz_seed() -> u64 {
    std::env::var("YARD_SEED").map_or(7, |seed| seed.parse().unwrap())
}

/// Joins up to three awkward fragments of text, and sometimes repeats the result to make it long.
pub fn random_text(rng: &mut Rng) -> String {
    const TEXT_FRAGMENTS: [&str; 44] = [
        "",
        " ",
        "\0",
        "\n",
        "\r\n",
        "\t",
        "x",
        "X",
        "default",
        "-",
        "-1",
        "0",
        "1",
        "1e999",
        "9223372036854775808",
        "NaN",
        "Gi",
        "d",
        "%",
        "_",
        "'",
        "\"",
        "\\",
        "/",
        "..",
        ".",
        ":",
        ",",
        ";",
        "=",
        "*",
        "{",
        "}",
        "[",
        "$(A)",
        "${x}",
        "é",
        "模",
        "\u{202e}",
        "\u{feff}",
        "\u{10ffff}",
        "s3://",
        "oidc:",
        "' OR 1=1 --",
    ];
    let joined = String::from_iter((0..rng.usize(1..4)).map(|_| TEXT_FRAGMENTS[rng.usize(..TEXT_FRAGMENTS.len())]));
    let repeats = if rng.u8(..8) == 0 { [70, 300, 10_000][rng.usize(..3)] } else { 1 };
    joined.repeat(repeats)
}

/// Returns an extreme value of the type `kind`, for a singular field or one item of a list or map.
fn random_single_value(rng: &mut Rng, kind: Kind) -> Field {
    let number = [i64::MIN, i32::MIN.into(), -1, 0, 1, 2, 65_536, i32::MAX.into(), 1 << 40, i64::MAX][rng.usize(..10)];
    let number_32 = number.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    match kind {
        Kind::String => Field::String(random_text(rng)),
        Kind::Bytes => Field::Bytes(random_text(rng).into()),
        Kind::Bool => Field::Bool(rng.bool()),
        Kind::Double => Field::F64([f64::NAN, f64::INFINITY, f64::MIN, -0.0, f64::MIN_POSITIVE][rng.usize(..5)]),
        Kind::Int32 => Field::I32(number_32),
        Kind::Uint32 => Field::U32(number_32 as u32),
        Kind::Int64 => Field::I64(number),
        Kind::Uint64 => Field::U64(number as u64),
        Kind::Enum(_) => Field::EnumNumber(number_32),
        Kind::Message(message) => {
            let mut message = DynamicMessage::new(message);
            mutate_random_field(rng, &mut message);
            Field::Message(message)
        }
        other => panic!("give {other:?} hostile values"),
    }
}

/// Returns an extreme value for the whole of `field`, which may be a map or a list.
fn random_field_value(rng: &mut Rng, field: &FieldDescriptor) -> Field {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            let key = if rng.bool() { "x".into() } else { random_text(rng) };
            let value = random_single_value(rng, entry.map_entry_value_field().kind());
            Field::Map(HashMap::from([(MapKey::String(key), value)]))
        }
        kind if field.is_list() => {
            let item = random_single_value(rng, kind);
            let is_short = item.as_str().is_some_and(|text| text.len() < 100);
            let length = [1, 1, 2, if is_short { 2000 } else { 0 }][rng.usize(..4)];
            Field::List(vec![item; length])
        }
        kind => random_single_value(rng, kind),
    }
}

/// Gives an extreme value to one field of `message`, or of a message nested in it.
fn mutate_random_field(rng: &mut Rng, message: &mut DynamicMessage) {
    // Most of a request's fields are in nested messages, so a nested message is weighted by its number of fields.
    let weight = |field: &FieldDescriptor| field.kind().as_message().map_or(1, |inner| inner.fields().len());
    let fields = Vec::from_iter(message.descriptor().fields().flat_map(|field| vec![field.clone(); weight(&field)]));
    let Some(field) = rng.choice(fields) else { return };

    match message.get_field_mut(&field) {
        Field::Message(inner) => mutate_random_field(rng, inner),
        Field::List(items) if matches!(items[..], [Field::Message(_)]) => {
            mutate_random_field(rng, items[0].as_message_mut().unwrap())
        }
        other => *other = random_field_value(rng, &field),
    }
}

/// Builds a plausible request for `rpc`. It takes from a fixed list of sample fields every field that the request type
/// accepts.
fn valid_request(rpc: &MethodDescriptor, task_id: &str) -> DynamicMessage {
    let spec = match rpc.parent_service().name() {
        "JobService" => json!({"script": "true"}),
        "TensorboardService" => json!({"tensorboard": {"sources": [{"path": "s3://x"}]}}),
        _ => json!({}),
    };
    let named = json!({"name": "x"});
    let storage = json!({"name": "x", "virtual_cluster": "default", "url": "/x"});
    let sample_fields = json!({
        "id": task_id, "task_id": task_id, "ids": [task_id], "priorities": [{"id": task_id, "priority": 150}],
        "name": "x", "value": "x",
        "spec": spec, "specs": [spec], "user": named, "group": named, "virtual_cluster": named, "template": named,
        "storage": storage, "command": ["true"], "port": {"name": "x", "port": 1}, "path": ".",
        "principal": {"user": "x"},
        "ace": {"principal": {"user": "x"}, "scope": {"cluster": true}, "level": "LEVEL_USER"},
        "scope": {"cluster": true}, "report": {"step": 1, "metrics": {"x": 1}},
    });

    let parse = |fields: Value| DynamicMessage::deserialize(rpc.input(), fields);
    let candidates = sample_fields.as_object().unwrap().clone();
    let accepted = candidates.into_iter().filter(|(name, value)| parse(json!({name: value})).is_ok());
    parse(Value::Object(accepted.collect())).unwrap()
}

/// Starts a server that accepts tasks but can run none, because its Kubernetes API address is a closed port.
pub async fn start_fuzz_server(database_url: Option<&str>) -> (Server, Client) {
    let mut server = Server::new(json!({"launcher": "kubernetes", "database_url": database_url.unwrap_or_default()}));
    server.config["grpc"]["heartbeat"] = json!("20ms");
    server.config["limits"]["jobs_per_sweep"] = json!(20);
    server.use_kubernetes_at(&format!("http://{}", server.address_with_port(1)));
    let client = server.start().await;
    (server, client)
}

/// Fuzzes every RPC with `fuzz_rpc`, and returns one line for each call, with its request and its status.
pub async fn fuzz_all_rpcs((server, admin): (Server, Client)) -> Vec<String> {
    let mut rng = Rng::with_seed(fuzz_seed());
    let mut lines = Vec::new();
    let mut rpcs = all_rpcs();

    // Creations go first and deletions last, so that the other RPCs find something to act on.
    rpcs.sort_by_key(|rpc| (!rpc.name().starts_with("Create"), rpc.name().starts_with("Delete")));

    for rpc in rpcs {
        let task_id = match rpc.parent_service().name().strip_suffix("Service").unwrap() {
            "Tensorboard" => {
                admin.launch("Tensorboard", json!({"tensorboard": {"sources": [{"path": "s3://x"}]}})).await
            }
            kind @ ("Notebook" | "Shell") => admin.launch(kind, json!({})).await,
            _ => admin.submit(json!({"script": "true"})).await,
        };
        lines.extend(fuzz_rpc(&admin, &rpc, &task_id, &mut rng).await);
    }

    assert!(!server.log().contains("panicked"));
    lines
}

/// Fuzzes one RPC, and panics on any answer that is not a clear status. Returns a line for each call, with the request,
/// the status code and the field that the server blamed.
pub async fn fuzz_rpc(client: &Client, rpc: &MethodDescriptor, task_id: &str, rng: &mut Rng) -> Vec<String> {
    // A request with one of these large messages has many more fields to cover.
    let large_fields = ["spec", "specs", "virtual_cluster", "template", "report"];
    let has_many_fields = rpc.input().fields().any(|field| large_fields.contains(&field.name()));
    let cases = CASES_PER_RPC * if has_many_fields { 4 } else { 1 };

    let mut lines = Vec::new();
    for case in 0..cases {
        // The first case is left valid. The others get one or two mutations.
        let mut request = valid_request(rpc, task_id);
        for _ in 0..case.min(1 + case % 2) {
            mutate_random_field(rng, &mut request);
        }
        let request_text = marshalyard::domain::excerpt(&request.to_string().replace(task_id, "ID"), 300);

        let call = async {
            next_message(&mut client.send_dynamic_messages(rpc, futures::stream::iter([request])).await?).await
        };
        let status = call.await.err().unwrap_or(Status::ok("fine"));
        let blamed_field = status.get_details_bad_request().map(|details| details.field_violations[0].field.clone());
        let line = format!("{} {request_text}: {:?} {blamed_field:?}", rpc.name(), status.code());

        let is_clear = match status.code() {
            Code::InvalidArgument => blamed_field.is_some(),
            Code::Unavailable => status.message().starts_with("the launcher"),
            Code::Internal | Code::Unknown | Code::DeadlineExceeded | Code::Cancelled => false,
            _ => !status.message().is_empty(),
        };
        assert!(is_clear, "with YARD_SEED={}, {line}: {}", fuzz_seed(), status.message());
        lines.push(line);
    }
    lines
}
