//! Implements SignInService, whose calls need no credentials.

use std::sync::Arc;

use tonic::{Request, Response};

use crate::{
    api::{Api, RpcResult, ok_response},
    auth::ClientAddress,
    domain::Error,
    proto::{sign_in_service_server::SignInService, *},
};

/// The handlers of SignInService.
pub struct SignInApi(pub Arc<Api>);

#[tonic::async_trait]
impl SignInService for SignInApi {
    async fn list_sign_in_providers(
        &self,
        _: Request<ListSignInProvidersRequest>,
    ) -> RpcResult<ListSignInProvidersResponse> {
        ok_response(ListSignInProvidersResponse { providers: self.0.access.identity_sources.sign_in_providers() })
    }

    async fn start_sign_in(&self, request: Request<StartSignInRequest>) -> RpcResult<StartSignInResponse> {
        ok_response(self.0.access.start_sign_in(request.into_inner()).await?)
    }

    async fn finish_sign_in(&self, request: Request<FinishSignInRequest>) -> RpcResult<FinishSignInResponse> {
        let (metadata, extensions, request) = request.into_parts();
        let address = extensions.get().map(|&ClientAddress(address)| address);
        let finished = self.0.access.finish_sign_in(request, &metadata.into_headers(), address).await?;

        let mut response = Response::new(finished.reply);
        if let Some(cookie) = finished.set_cookie {
            response.metadata_mut().insert("set-cookie", cookie.parse().map_err(Error::internal)?);
        }
        Ok(response)
    }
}
