//! Gets all of a pod's output to the server, with no byte lost or repeated.
//!
//! The kubelet's log cannot promise that. The kubelet serves only the newest of the files that it rotates, the
//! container runtime drops what it has not read when a container exits, and a line without its newline is held back. So
//! each pod keeps its own copy of its output, the spool, in a sidecar container:
//!
//! ```text
//! container `main`                     container `log-spool`
//! program --> pipe `output` ---------> sidecar.sh --> segments on an emptyDir <-- reader.sh <-- exec <-- server
//! kubectl logs <-- supervisor.sh <---- pipe `echo`
//! ```
//!
//! The spool is a series of files, called segments, each named after the offset of its first byte. The server stores
//! the output together with the offset that it has reached, and always continues from that offset. For example, if the
//! server has stored 5 MiB and restarts, it starts a new `reader.sh` at 5 MiB, whatever the old reader had already
//! sent. The server also sends the stored offset to the reader, which removes the segments that lie wholly before that
//! offset.
//!
//! The sidecar outlives the program, even a program that was killed for lack of memory. The sidecar exits only when the
//! server releases it, which means that the server has stored the end of the output and tells the sidecar to exit.
//!
//! This module is the server's half, which reads the spool. `pod::spool_sidecar` builds the pod's half.

mod frames;
mod reader;

pub use reader::{SpoolReader, StoredSpoolPositions};
