//! Holds the generated messages, clients and servers of `marshalyard.v1`, and their descriptors.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions, ServiceDescriptor};

tonic::include_proto!("marshalyard.v1");

/// The encoded descriptors with their comments, which gRPC reflection serves.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The same descriptors without the comments, which make up most of their size.
const DESCRIPTORS_WITHOUT_COMMENTS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bare.bin"));

static DESCRIPTOR_POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS_WITHOUT_COMMENTS).expect("build.rs wrote valid descriptors"));

/// Returns the protobuf descriptor of the message type `M`.
pub fn descriptor<M: prost::Name>() -> MessageDescriptor {
    DESCRIPTOR_POOL.get_message_by_name(&M::full_name()).expect("every generated message has a descriptor")
}

/// Yields the protobuf descriptor of each gRPC service.
pub fn services() -> impl Iterator<Item = ServiceDescriptor> {
    DESCRIPTOR_POOL.services()
}

/// Converts a message to its canonical proto JSON form.
pub fn to_json<M: prost::Name>(message: &M, options: &SerializeOptions) -> serde_json::Result<serde_json::Value> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).map_err(serde::ser::Error::custom)?;
    dynamic.serialize_with_options(serde_json::value::Serializer, options)
}
