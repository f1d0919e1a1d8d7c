//! Asks Kubernetes which service account a token belongs to.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, api::PostParams};

use super::api::errors::describe_kube_error;
use crate::domain::{Error, Result};

const TOKEN_REVIEW_TIMEOUT: Duration = Duration::from_secs(5);

/// A client of the TokenReview API.
pub struct TokenReviewer(Api<TokenReview>);

impl TokenReviewer {
    /// Connects to the cluster that the kubeconfig or the server's service account names.
    pub async fn connect() -> Result<Self> {
        Ok(Self(Api::all(super::infer_client().await?)))
    }

    /// Returns `NAMESPACE:NAME` if `token` is a valid token of a service account for one of `audiences`. If `audiences`
    /// is empty, the token must be valid for the API server.
    pub async fn service_account_for_token(&self, token: &str, audiences: &[String]) -> Result<Option<String>> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: Some(audiences.to_vec()) };
        let request = TokenReview { spec, ..TokenReview::default() };
        let unavailable = |why| Error::IssuerUnavailable(format!("TokenReview failed: {why}"));
        let review = tokio::time::timeout(TOKEN_REVIEW_TIMEOUT, self.0.create(&PostParams::default(), &request))
            .await
            .map_err(|_| unavailable("no answer".into()))?
            .map_err(|error| unavailable(describe_kube_error(&error)))?;

        let status = review.status.unwrap_or_default();
        let has_right_audience =
            audiences.is_empty() || status.audiences.iter().flatten().any(|audience| audiences.contains(audience));
        if !has_right_audience || status.authenticated != Some(true) {
            return Ok(None);
        }
        let username = status.user.and_then(|user| user.username);
        Ok(username.and_then(|name| name.strip_prefix("system:serviceaccount:").map(str::to_owned)))
    }
}
