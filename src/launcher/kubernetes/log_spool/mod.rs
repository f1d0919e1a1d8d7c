//! Gets all of a pod's output to the server, with no byte lost or repeated.
//!
//! The kubelet's log cannot promise that. The kubelet serves only the newest of the files that it rotates, the
//! container runtime drops what it has not read when a container exits, and a line that has no end yet is held back. So
//! each pod keeps its own copy of its output, the spool, in a sidecar container:
//!
//! ```text
//! container `main`                     container `log-spool`
//! program --> pipe `output` ---------> sidecar.sh --> segments on an emptyDir <-- reader.sh <-- exec <-- server
//! kubectl logs <-- supervisor.sh <---- pipe `echo`
//! ```
//!
//! The spool is a series of files, called segments, each named after the offset of its first byte. The server stores
//! the offset that it has reached together with the output, and always reads on from there. For example, if the server
//! has stored 5 MiB and restarts, it starts a new `reader.sh` at 5 MiB, whatever the old reader had already sent. The
//! server also tells the reader what is stored, and the reader removes the segments that lie wholly before that offset.
//!
//! The sidecar outlives the program, even a program that was killed for lack of memory. It exits only when the server
//! has stored the end of the output and releases it.
//!
//! This module is the server's half, which reads the spool. `pod::spool_sidecar` builds the pod's half.

mod frames;
mod reader;

pub use reader::{SpoolReader, StoredSpoolPositions};
