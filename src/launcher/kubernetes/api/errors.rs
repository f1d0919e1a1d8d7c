//! Classifies the Kubernetes API's errors: whether trying again can help, and who has to fix the problem.

use kube::{Error as KubeError, core::Status};

use crate::{
    domain::{Result, lifecycle::Cause},
    launcher::LaunchError,
    proto::Reason,
};

/// The words with which the API refuses a pod whose service account does not exist.
const MISSING_SERVICE_ACCOUNT_MESSAGE: &str = "error looking up service account";

/// Discards the result of a call, and counts "not found" as success.
pub fn ignore_not_found<T>(outcome: kube::Result<T>) -> Result<(), LaunchError> {
    match outcome {
        Err(KubeError::Api(status)) if status.is_not_found() => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

impl From<KubeError> for LaunchError {
    fn from(error: KubeError) -> Self {
        let description = describe_kube_error(&error);
        let message = if description.contains(MISSING_SERVICE_ACCOUNT_MESSAGE) {
            format!(
                "its service account is missing. Create the account, or change the virtual cluster's \
                 `pod.service_account`: {description}"
            )
        } else {
            format!("the Kubernetes API failed: {description}")
        };
        if matches!(error, KubeError::Api(status) if status.code == 403) {
            Self::Forbidden(message)
        } else {
            Self::Transient(message)
        }
    }
}

/// Describes an error in one line: the API's message and status code, or else the innermost cause.
pub fn describe_kube_error(error: &KubeError) -> String {
    match error {
        KubeError::Api(status) => format!("{} ({})", status.message, status.code),
        other => {
            let causes = std::iter::successors(Some(other as &dyn std::error::Error), |error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}

/// Returns why a pod or another object will not be created however often the server asks, or `None` if a later try may
/// succeed.
pub fn permanent_refusal(error: &KubeError) -> Option<Cause> {
    let internal_fault = |detail: &str| {
        Cause::new(
            Reason::Internal,
            format!("could not be created because of a fault in Marshalyard; please report it: {detail}"),
        )
    };
    let status: &Status = match error {
        KubeError::Api(status) => status,
        KubeError::BuildRequest(_) | KubeError::HttpError(_) => {
            return Some(internal_fault(&describe_kube_error(error)));
        }
        _ => return None,
    };

    let message = &status.message;
    let mentions = |words: &str| message.contains(words);
    let mut fields = status.details.iter().flat_map(|details| &details.causes).map(|cause| &cause.field);
    let is_about_volumes = fields.any(|field| field.starts_with("spec.volumes") || field.contains(".volumeMounts"));

    Some(match status.code {
        // A new namespace gets its service account and its quota's status a moment after it is created.
        403 if mentions(MISSING_SERVICE_ACCOUNT_MESSAGE) || mentions("status unknown for quota") => return None,
        403 if mentions("exceeded quota") => {
            Cause::new(Reason::NamespaceQuota, format!("did not fit the namespace's ResourceQuota: {message}"))
        }
        403 if mentions("violates PodSecurity") => {
            let advice = "An admin can give its virtual cluster `pod.restricted=true`. Kubernetes says";
            Cause::new(Reason::ApiRefused, format!("was refused by the Kubernetes API. {advice}: {message}"))
        }
        403 | 422 if is_about_volumes || mentions("persistentvolumeclaim") => {
            Cause::new(Reason::VolumeProblem, format!("has a volume problem: {message}"))
        }
        400 | 405 | 406 | 415 if !mentions("admission webhook") => internal_fault(message),
        401 | 408 | 429 => return None,
        409 if !status.is_already_exists() => return None,
        400..500 => Cause::new(Reason::ApiRefused, format!("was refused by the Kubernetes API: {message}")),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_says_whose_problem_it_is() {
        let reason = |code: u16, message: &str, field: &str| {
            let status = json!({"code": code, "message": message, "details": {"causes": [{"field": field}]}});
            permanent_refusal(&KubeError::Api(serde_json::from_value(status).unwrap())).map(|cause| cause.reason)
        };
        assert_eq!(reason(403, "violates PodSecurity", ""), Some(Reason::ApiRefused));
        assert_eq!(reason(400, "admission webhook \"x\" denied the request", ""), Some(Reason::ApiRefused));
        assert_eq!(reason(404, "namespaces \"x\" not found", ""), Some(Reason::ApiRefused));
        assert_eq!(reason(403, "exceeded quota: gpus", ""), Some(Reason::NamespaceQuota));
        assert_eq!(
            reason(422, "Pod is invalid", "spec.containers[0].volumeMounts[1].name"),
            Some(Reason::VolumeProblem)
        );
        assert_eq!(reason(400, "cannot be handled as a Pod", ""), Some(Reason::Internal));
        for code in [401, 408, 409, 429, 500, 503, 504] {
            assert_eq!(reason(code, "try later", ""), None, "{code}");
        }
        assert_eq!(reason(403, "error looking up service account x/default", ""), None);
    }

    #[test]
    fn a_missing_service_account_is_not_called_an_outage() {
        let status = json!({"code": 403, "message": "forbidden: error looking up service account x/trainer"});
        let error = LaunchError::from(KubeError::Api(serde_json::from_value(status).unwrap())).to_string();
        assert!(error.contains("`pod.service_account`") && error.contains("x/trainer"), "{error}");
    }
}
