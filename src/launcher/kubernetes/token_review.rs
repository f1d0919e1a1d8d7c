//! Asks Kubernetes whose service-account token this is.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, api::PostParams};

use super::api::errors::describe_kube_error;
use crate::domain::{Error, Result};

const TOKEN_REVIEW_TIMEOUT: Duration = Duration::from_secs(5);

pub struct TokenReviewer(Api<TokenReview>);

impl TokenReviewer {
    pub async fn connect() -> Result<Self> {
        Ok(Self(Api::all(super::infer_client().await?)))
    }

    /// `NAMESPACE:NAME`, if it is an account's valid token for one of `audiences`; with none, for the API server.
    pub async fn service_account_for_token(&self, token: &str, audiences: &[String]) -> Result<Option<String>> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: Some(audiences.to_vec()) };
        let (options, review) = (PostParams::default(), TokenReview { spec, ..TokenReview::default() });
        let failed = |why| Error::IssuerUnavailable(format!("TokenReview failed: {why}"));
        let review = tokio::time::timeout(TOKEN_REVIEW_TIMEOUT, self.0.create(&options, &review)).await;
        let review =
            review.map_err(|_| failed("no answer".into()))?.map_err(|error| failed(describe_kube_error(&error)))?;
        let status = review.status.unwrap_or_default();
        let is_for_us = audiences.is_empty() || status.audiences.iter().flatten().any(|it| audiences.contains(it));
        let user =
            status.user.filter(|_| is_for_us && status.authenticated == Some(true)).and_then(|user| user.username);
        Ok(user.and_then(|name| name.strip_prefix("system:serviceaccount:").map(str::to_owned)))
    }
}
