//! This module defines the one error type that modules return to each other. `api::status` turns it into a gRPC
//! status.

use std::{fmt::Display, time::Duration};

use crate::{domain::quoted, proto::Reason};

/// A result whose error type is [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each variant has one gRPC status code; see [`Error::grpc_code_name`].
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// A field of the request has a bad value. `field` is a path such as `resources.memory` or `tolerations[0].effect`.
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    #[error("{0}")]
    Unauthenticated(&'static str),
    #[error("{0}")]
    PermissionDenied(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    AlreadyExists(String),
    /// The request is valid, but the current state of the task or other object does not allow it.
    #[error("{message}")]
    Refused { reason: Reason, message: String },
    /// The request has an etag, and the object has changed since the client read that etag.
    #[error("{0} has changed since you read it; read it again, and repeat your change")]
    StaleEtag(String),
    /// The request asks for a position that a stream does not have, such as a cursor whose events have expired.
    #[error("{0}")]
    OutOfRange(String),
    #[error("{0}")]
    ResourceExhausted(String),
    /// The caller is over the rate limit. The duration is the time until the next call is accepted.
    #[error("you call more often than this server allows; call again in {} ms", .0.as_millis())]
    Throttled(Duration),
    #[error("the server has too many calls at once; call again")]
    Overloaded,
    /// A token's issuer could not be reached. The detail is for the log, not for clients.
    #[error("cannot check credentials: {0}")]
    IssuerUnavailable(String),
    #[error("the server is shutting down; call again")]
    ShuttingDown,
    /// A call to the launcher, which runs tasks as pods or as local processes, failed. The detail is for the log, not
    /// for clients.
    #[error("the launcher failed: {0}")]
    LauncherFailed(String),
    /// The database could not be used. The detail is for the log, not for clients.
    #[error("the database is unavailable: {0}")]
    DatabaseUnavailable(String),
    /// The bucket that holds the logs of ended attempts could not be used. The detail is for the log, not for clients.
    #[error("the bucket for logs is unavailable: {0}")]
    BucketUnavailable(String),
    /// The store has noticed that the database went back in time, as it does when a backup is restored. The store must
    /// be opened again.
    #[error("the database was restored, and the server is starting again; call again")]
    Restored,
    /// The database has no space left. The detail is for the log and `yard doctor`, not for other clients.
    #[error("the database's disk is full: {0}")]
    DiskFull(String),
    /// The server itself failed. The detail is for the log, not for clients.
    #[error("{0}")]
    Internal(String),
}

impl Error {
    pub fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: field.into(), problem: problem.into() }
    }

    pub fn internal(detail: impl Display) -> Self {
        Self::Internal(detail.to_string())
    }

    pub fn task_not_found(id: impl Display) -> Self {
        Self::NotFound(format!("there is no task {id}"))
    }

    pub fn user_not_found(name: &str) -> Self {
        Self::NotFound(format!(
            "there is no user {}; `yard user list` shows the users, and `yard user create` adds one",
            quoted(name)
        ))
    }

    pub fn vc_not_found(name: &str) -> Self {
        Self::NotFound(format!("there is no virtual cluster {}; `yard vc list` shows the names", quoted(name)))
    }

    /// Returns the error for a missing object. `noun` is the kind of object, such as `storage`.
    pub fn not_found(noun: &str, name: &str) -> Self {
        Self::NotFound(format!("there is no {noun} {}", quoted(name)))
    }

    pub fn not_found_in_vc(noun: &str, name: &str, vc: &str) -> Self {
        Self::NotFound(format!("there is no {noun} {} in virtual cluster {vc}", quoted(name)))
    }

    /// Returns an [`Error::Refused`] that has no machine-readable reason.
    pub fn refused(message: impl Into<String>) -> Self {
        Self::Refused { reason: Reason::Unspecified, message: message.into() }
    }

    /// Returns the name of this error's gRPC status code.
    pub fn grpc_code_name(&self) -> &'static str {
        match self {
            Self::Invalid { .. } => "INVALID_ARGUMENT",
            Self::Unauthenticated(_) => "UNAUTHENTICATED",
            Self::PermissionDenied(_) => "PERMISSION_DENIED",
            Self::NotFound(_) => "NOT_FOUND",
            Self::AlreadyExists(_) => "ALREADY_EXISTS",
            // Clients resume a stream by themselves after UNAVAILABLE, and so would never show that the bucket is down.
            Self::Refused { .. } | Self::BucketUnavailable(_) => "FAILED_PRECONDITION",
            Self::StaleEtag(_) => "ABORTED",
            Self::OutOfRange(_) => "OUT_OF_RANGE",
            Self::ResourceExhausted(_) | Self::Throttled(_) | Self::DiskFull(_) => "RESOURCE_EXHAUSTED",
            Self::ShuttingDown
            | Self::Overloaded
            | Self::Restored
            | Self::IssuerUnavailable(_)
            | Self::LauncherFailed(_)
            | Self::DatabaseUnavailable(_) => "UNAVAILABLE",
            Self::Internal(_) => "INTERNAL",
        }
    }

    /// Whether the server decided against the request, as opposed to being unable to answer it.
    pub fn is_refusal(&self) -> bool {
        !matches!(self.grpc_code_name(), "UNAVAILABLE" | "INTERNAL")
            && !matches!(self, Self::DiskFull(_) | Self::BucketUnavailable(_))
    }

    /// Returns the message for a client, without the detail that is only for the log.
    pub fn client_message(&self) -> String {
        match self {
            Self::LauncherFailed(_) => {
                "the launcher is unavailable, or its request was refused; the server's log has the details".into()
            }
            Self::DatabaseUnavailable(_) => "the database is unavailable; call again".into(),
            Self::BucketUnavailable(_) => {
                "this log is in a bucket that the server cannot read now; try again later, or tell an admin".into()
            }
            Self::IssuerUnavailable(_) => {
                "the identity provider is out of reach; the server's log has the details".into()
            }
            Self::DiskFull(_) => {
                "the database's disk is full; delete ended tasks, or ask an admin to free space".into()
            }
            Self::Internal(_) => "the server failed; its log has the details".into(),
            other => other.to_string(),
        }
    }

    /// Puts `parent` in front of the path of an invalid field, so that `memory` becomes `resources.memory`. Other
    /// errors are unchanged.
    pub fn under_field(self, parent: &str) -> Self {
        match self {
            Self::Invalid { field, problem } => Self::invalid(format!("{parent}.{field}"), problem),
            other => other,
        }
    }
}

/// Turns a problem with a value into an [`Error::Invalid`] that names the value's field.
pub trait AtField<T> {
    fn at_field(self, field: impl Display) -> Result<T>;
}

impl<T> AtField<T> for Result<T, String> {
    fn at_field(self, field: impl Display) -> Result<T> {
        self.map_err(|problem| Error::invalid(field.to_string(), problem))
    }
}

/// Returns `Ok` if `condition` is true, and otherwise an error with the text that `problem` builds.
pub fn require(condition: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if condition { Ok(()) } else { Err(problem()) }
}
