//! Converts the domain's errors to gRPC statuses. This is the only place that does so.

use std::{collections::HashMap, time::Duration};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::domain::{Error, excerpt};

/// The maximum length of a status's message. The message travels in the headers twice, by itself and inside the error
/// details, and many clients accept only 8 KiB of headers.
const MAX_MESSAGE_CHARS: usize = 500;
const MAX_FIELD_CHARS: usize = 200;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = excerpt(&error.client_message(), MAX_MESSAGE_CHARS);
        let retry_info = || ErrorDetails::with_retry_info(Some(Duration::from_secs(1)));
        match error {
            Error::Invalid { field, problem } => {
                let field = excerpt(&field, MAX_FIELD_CHARS);
                let problem = excerpt(&problem, MAX_MESSAGE_CHARS);
                let details = ErrorDetails::with_bad_request_violation(field, problem);
                Self::with_error_details(Code::InvalidArgument, message, details)
            }
            Error::Refused { reason, .. } => {
                let details = ErrorDetails::with_error_info(reason.as_str_name(), "marshalyard.v1", HashMap::new());
                Self::with_error_details(Code::FailedPrecondition, message, details)
            }
            Error::Unauthenticated(_) => Self::unauthenticated(message),
            Error::PermissionDenied(_) => Self::permission_denied(message),
            Error::NotFound(_) => Self::not_found(message),
            Error::AlreadyExists(_) => Self::already_exists(message),
            Error::StaleEtag(_) => Self::aborted(message),
            Error::OutOfRange(_) => Self::out_of_range(message),
            Error::ResourceExhausted(_) => Self::resource_exhausted(message),
            Error::DiskFull(_) => {
                tracing::warn!(%error, "a call failed");
                Self::resource_exhausted(message)
            }
            Error::BucketUnavailable(_) => {
                tracing::warn!(%error, "a call failed");
                Self::failed_precondition(message)
            }
            Error::Throttled(delay) => {
                Self::with_error_details(Code::ResourceExhausted, message, ErrorDetails::with_retry_info(Some(delay)))
            }
            Error::ShuttingDown | Error::Overloaded | Error::Restored => {
                Self::with_error_details(Code::Unavailable, message, retry_info())
            }
            Error::DatabaseUnavailable(_) | Error::LauncherFailed(_) | Error::IssuerUnavailable(_) => {
                tracing::warn!(%error, "a call failed");
                Self::with_error_details(Code::Unavailable, message, retry_info())
            }
            Error::Internal(_) => {
                tracing::error!(%error, "a call failed");
                Self::internal(message)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_stays_small_however_long_the_field_and_its_problem() {
        let status = Status::from(Error::invalid("f".repeat(100_000), "p".repeat(100_000)));
        assert!(status.message().len() + status.details().len() < 2000);
    }
}
