//! Formats and signs a notification as the Standard Webhooks specification says.

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use prost_reflect::SerializeOptions;
use serde_json::json;
use sha2::Sha256;
use uuid::Uuid;

use crate::{
    clock,
    proto::{Notification, to_json},
};

/// The length of a signing key.
pub const KEY_BYTES: usize = 32;

/// Writes a signing key in the form that the specification's libraries take.
pub fn format_signing_key(key: &[u8]) -> String {
    format!("whsec_{}", STANDARD.encode(key))
}

pub fn body(notification: &Notification) -> String {
    let data = to_json(notification, &SerializeOptions::new().use_proto_field_name(true)).unwrap_or_default();
    json!({"type": notification.event, "timestamp": data["time"], "data": data}).to_string()
}

/// Returns the headers that identify the delivery `id`, and that sign `body` for a try that is made now.
pub fn signature_headers(key: &[u8], id: Uuid, body: &str) -> Vec<(&'static str, String)> {
    let timestamp = clock::now().as_second();
    let mut signer = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    signer.update(format!("{id}.{timestamp}.{body}").as_bytes());
    vec![
        ("webhook-id", id.to_string()),
        ("webhook-timestamp", timestamp.to_string()),
        ("webhook-signature", format!("v1,{}", STANDARD.encode(signer.finalize().into_bytes()))),
    ]
}
