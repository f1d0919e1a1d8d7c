//! Defines the protobuf messages in which a task's status is stored.
//!
//! These messages are separate from the API's `Task`, `Attempt` and `Replica`, so that the API can gain a field without
//! changing what is stored. Each conversion names every field of the API's message. So a new field does not compile
//! until it is listed here, as stored or as not stored.
//!
//! The field numbers are a part of the stored format. Never change or reuse one.

use std::collections::BTreeMap;

use prost_types::{Duration, Timestamp};

use crate::proto::{
    Assignment, Attempt, InputFolder, LogFolder, Port, Replica, Resources, Task, TimeSpent, TopologyDomains,
};

/// Defines a stored message, and its conversions from and to a message of the API.
///
/// The first group of fields is in both messages. The conversions leave out the other two groups: the fields that only
/// the stored message has, and those that only the API's message has.
macro_rules! stored_message {
    (
        $(#[$doc:meta])* $stored:ident for $api:ident { $(#[$encoding:meta] $field:ident: $type:ty,)* }
        only_stored { $($(#[$own_attribute:meta])* $own_field:ident: $own_type:ty,)* }
        only_in_api { $($api_field:ident),* }
    ) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $stored {
            $(#[$encoding] $field: $type,)*
            $($(#[$own_attribute])* pub $own_field: $own_type,)*
        }

        impl From<&$api> for $stored {
            fn from($api { $($field,)* $($api_field: _,)* }: &$api) -> Self {
                Self { $($field: $field.clone(),)* ..Self::default() }
            }
        }

        impl From<$stored> for $api {
            fn from(stored: $stored) -> Self {
                Self { $($field: stored.$field,)* ..Self::default() }
            }
        }
    };
}

stored_message! {
    /// The `status` column of a task. The task's version and its two specs have columns of their own.
    StoredTask for Task {
        #[prost(string, tag = "1")] id: String,
        #[prost(int32, tag = "2")] kind: i32,
        #[prost(string, tag = "3")] name: String,
        #[prost(string, tag = "4")] owner: String,
        #[prost(int32, tag = "5")] state: i32,
        #[prost(int32, tag = "6")] next_state: i32,
        #[prost(int32, tag = "7")] reason: i32,
        #[prost(string, tag = "8")] message: String,
        #[prost(bool, tag = "9")] ready: bool,
        #[prost(int32, optional, tag = "10")] exit_code: Option<i32>,
        #[prost(int32, tag = "13")] retries: i32,
        #[prost(int32, tag = "14")] faults: i32,
        #[prost(message, optional, tag = "15")] create_time: Option<Timestamp>,
        #[prost(message, optional, tag = "16")] start_time: Option<Timestamp>,
        #[prost(message, optional, tag = "17")] end_time: Option<Timestamp>,
        #[prost(message, optional, tag = "18")] retry_time: Option<Timestamp>,
        #[prost(string, tag = "20")] virtual_cluster: String,
        #[prost(int32, tag = "21")] priority: i32,
        #[prost(string, tag = "22")] parent_id: String,
        #[prost(string, tag = "23")] tensorboard_id: String,
        #[prost(message, repeated, tag = "24")] log_folders: Vec<LogFolder>,
        #[prost(message, repeated, tag = "25")] added_ports: Vec<Port>,
        #[prost(message, optional, tag = "26")] idle_stop_time: Option<Timestamp>,
        #[prost(string, repeated, tag = "27")] notices: Vec<String>,
        #[prost(string, tag = "28")] ssh_public_key: String,
        #[prost(string, tag = "29")] sweep_id: String,
        #[prost(string, repeated, tag = "30")] awaited: Vec<String>,
        #[prost(message, optional, tag = "31")] assignment: Option<Assignment>,
        #[prost(int32, tag = "34")] requeues: i32,
        #[prost(string, tag = "35")] rerun_of: String,
        #[prost(bool, tag = "36")] continues: bool,
        #[prost(string, tag = "37")] inherited_code_folder: String,
        #[prost(btree_map = "string, string", tag = "38")] parameters: BTreeMap<String, String>,
        #[prost(message, optional, tag = "39")] earlier_run_time: Option<Duration>,
        #[prost(message, repeated, tag = "40")] input_folders: Vec<InputFolder>,
        #[prost(int32, tag = "41")] stalls: i32,
        #[prost(message, optional, tag = "42")] time_spent: Option<TimeSpent>,
        #[prost(message, optional, tag = "43")] gpu_idle_time: Option<Timestamp>,
        #[prost(uint32, repeated, tag = "44")] removed_ports: Vec<u32>,
    }
    only_stored {
        #[prost(message, optional, tag = "12")] latest_attempt: Option<StoredAttempt>,
    }
    only_in_api { spec, submitted_spec, attempts, version, explanation }
}

stored_message! {
    /// A task's latest attempt.
    StoredAttempt for Attempt {
        #[prost(int32, tag = "1")] number: i32,
        #[prost(string, tag = "2")] launcher: String,
        #[prost(string, tag = "3")] namespace: String,
        #[prost(int32, tag = "5")] reason: i32,
        #[prost(string, tag = "6")] message: String,
        #[prost(message, optional, tag = "7")] create_time: Option<Timestamp>,
        #[prost(message, optional, tag = "8")] start_time: Option<Timestamp>,
        #[prost(message, optional, tag = "9")] end_time: Option<Timestamp>,
        #[prost(string, tag = "10")] gpu_type: String,
        #[prost(int32, tag = "11")] port: i32,
        #[prost(message, optional, tag = "12")] ready_time: Option<Timestamp>,
        #[prost(string, tag = "13")] failed_node: String,
        #[prost(string, optional, tag = "14")] latest_checkpoint: Option<String>,
        #[prost(string, tag = "15")] avoided_node: String,
        #[prost(bool, tag = "16")] pinned: bool,
        #[prost(bool, tag = "17")] announced_disruption: bool,
        #[prost(string, tag = "18")] failed_replica: String,
        #[prost(int32, optional, tag = "19")] kept_exit_code: Option<i32>,
        #[prost(message, optional, tag = "20")] domains: Option<TopologyDomains>,
        #[prost(message, optional, tag = "21")] stop_time: Option<Timestamp>,
        #[prost(message, optional, tag = "22")] lost_time: Option<Duration>,
    }
    only_stored {
        /// The replicas, or none if they are stored as rows of their own. `replicas.rs` says when they are.
        #[prost(message, repeated, tag = "4")] inline_replicas: Vec<StoredReplica>,
    }
    only_in_api { replicas }
}

stored_message! {
    /// One replica of a task's latest attempt. Its launch details are stored once, in the attempt's `intent`, and its
    /// activity and usage are in the log database.
    StoredReplica for Replica {
        #[prost(string, tag = "1")] name: String,
        #[prost(string, tag = "2")] role: String,
        #[prost(int32, tag = "3")] index: i32,
        #[prost(int32, tag = "4")] state: i32,
        #[prost(string, tag = "5")] node: String,
        #[prost(int32, optional, tag = "6")] exit_code: Option<i32>,
        #[prost(int32, tag = "7")] reason: i32,
        #[prost(string, tag = "8")] message: String,
        #[prost(string, repeated, tag = "9")] warnings: Vec<String>,
        #[prost(message, optional, tag = "10")] start_time: Option<Timestamp>,
        #[prost(string, tag = "12")] id: String,
        #[prost(message, optional, tag = "13")] resources: Option<Resources>,
        #[prost(string, tag = "17")] assigned_node: String,
        #[prost(string, tag = "21")] stacks: String,
    }
    only_stored {
        /// The replica's position in its attempt. It is set only in a replica's own row.
        #[prost(int32, tag = "100")] position: i32,
    }
    only_in_api { definition, node_selector, affinity, tolerations, last_output_time, last_step_time, last_step, usage }
}
