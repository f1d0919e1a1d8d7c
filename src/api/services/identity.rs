//! Implements IdentityService: users, groups, tokens, personal secrets and SSH keys.

use std::sync::Arc;

use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response},
    auth,
    domain::{
        Error, Result,
        base::error::AtField,
        tenancy::{
            access::Caller,
            edit::DirectoryEditor,
            token::{is_token_id, short_token_id},
        },
    },
    proto::{identity_service_server::IdentityService, *},
};

/// The maximum number of tokens that the reply of ConfirmTokens lists. Its `count` includes the tokens left out.
const MAX_LISTED_TOKENS: usize = 1000;

/// The handlers of IdentityService.
pub struct IdentityApi(pub Arc<Api>);

impl IdentityApi {
    /// Sets a personal secret, or deletes it if `value` is `None`.
    ///
    /// The launcher keeps the secret's value, and the directory in the database keeps its name. The launcher is changed
    /// first, so that no task finds a new name without its value.
    ///
    /// Each server runs one change at a time, and finishes the change even if the call is cancelled. So only a failure
    /// of the database, or a race between servers, leaves a value without its name or a name without its value.
    /// Repeating the call repairs either case.
    async fn set_or_delete_secret(
        &self,
        caller: Caller,
        name: String,
        value: Option<String>,
    ) -> Result<Option<Secret>> {
        let api = self.0.clone();
        let change_guard = self.0.secret_change_lock.clone().lock_owned().await;
        let change = async move {
            let _change_guard = change_guard;
            let audit_entry = caller.audit_entry(format!("personal secret {name}"));
            let caller = caller.revalidate(api.store.directory().await?, jiff::Timestamp::now())?;
            let user = caller.user();

            let existing = caller.find_secret(&name).map(drop);
            let checked = match &value {
                Some(value) => caller.check_secret(&name, value),
                None => existing.clone(),
            };
            api.audit_if_refused(audit_entry.clone(), checked).await?;

            let stored = api.launcher.set_personal_secret(user, &name, value.as_deref()).await;
            stored.map_err(|error| Error::LauncherFailed(error.to_string()))?;

            let secret_name = name.clone();
            let edit = move |editor: &mut DirectoryEditor| match value {
                Some(_) => editor.record_secret_name(&secret_name).map(Some),
                None => editor.delete_secret(&secret_name).map(|()| None),
            };
            let outcome = api.edit_directory(&caller, audit_entry, edit).await;
            if outcome.as_ref().is_err_and(Error::is_refusal) && existing.is_err() {
                // The directory has refused a new name, so remove the value that was just stored.
                api.launcher
                    .set_personal_secret(user, &name, None)
                    .await
                    .map_err(|error| Error::LauncherFailed(error.to_string()))?;
            }
            outcome
        };
        tokio::spawn(change).await.map_err(Error::internal)?
    }
}

#[tonic::async_trait]
impl IdentityService for IdentityApi {
    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> RpcResult<WhoAmIResponse> {
        let (caller, _) = caller_and_message(request)?;
        ok_response(caller.who_am_i())
    }

    async fn create_user(&self, request: Request<CreateUserRequest>) -> RpcResult<CreateUserResponse> {
        let (caller, CreateUserRequest { user }) = caller_and_message(request)?;
        let user = user.unwrap_or_default();
        let audit_entry = caller.audit_entry(format!("user {}", user.name)).with_detail(&user);
        let provider_check = self.0.access.identity_sources.check_provider_name(&user.name);
        let edit = |editor: &mut DirectoryEditor| {
            let user = editor.create_user(user)?;
            provider_check.at_field("user.name")?;
            Ok(user)
        };
        ok_response(CreateUserResponse { user: Some(self.0.edit_directory(&caller, audit_entry, edit).await?) })
    }

    async fn get_user(&self, request: Request<GetUserRequest>) -> RpcResult<GetUserResponse> {
        let (caller, request) = caller_and_message(request)?;
        let mut user = caller.find_user(&request.name)?.clone();
        self.0.store.fill_in_last_seen(std::slice::from_mut(&mut user)).await?;
        ok_response(GetUserResponse { user: Some(user) })
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> RpcResult<ListUsersResponse> {
        let (caller, request) = caller_and_message(request)?;
        let (mut users, next_page_token) =
            self.0.paginate(caller.list_users()?, request.page_size, &request.page_token)?;
        self.0.store.fill_in_last_seen(&mut users).await?;
        ok_response(ListUsersResponse { users, next_page_token })
    }

    async fn update_user(&self, request: Request<UpdateUserRequest>) -> RpcResult<UpdateUserResponse> {
        let (caller, request) = caller_and_message(request)?;
        let user = request.user.clone().unwrap_or_default();
        let audit_entry = caller.audit_entry(format!("user {}", user.name)).with_detail(&request);
        let user = self
            .0
            .edit_directory(&caller, audit_entry, move |editor| editor.update_user(&user, request.update_mask))
            .await?;
        ok_response(UpdateUserResponse {
            user: Some(user),
            running_jobs: self.0.running_jobs_of_removed_users(&caller).await?,
        })
    }

    async fn offboard_user(&self, request: Request<OffboardUserRequest>) -> RpcResult<OffboardUserResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(OffboardUserResponse { objects: self.0.offboard_user(&caller, request).await? })
    }

    async fn create_group(&self, request: Request<CreateGroupRequest>) -> RpcResult<CreateGroupResponse> {
        let (caller, CreateGroupRequest { group }) = caller_and_message(request)?;
        let group = group.unwrap_or_default();
        let audit_entry = caller.audit_entry(format!("group {}", group.name)).with_detail(&group);
        let group = self.0.edit_directory(&caller, audit_entry, |editor| editor.create_group(group)).await?;
        ok_response(CreateGroupResponse { group: Some(group) })
    }

    async fn get_group(&self, request: Request<GetGroupRequest>) -> RpcResult<GetGroupResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(GetGroupResponse { group: Some(caller.find_group(&request.name)?.clone()) })
    }

    async fn list_groups(&self, request: Request<ListGroupsRequest>) -> RpcResult<ListGroupsResponse> {
        let (caller, request) = caller_and_message(request)?;
        let (groups, next_page_token) =
            self.0.paginate(caller.list_groups()?, request.page_size, &request.page_token)?;
        ok_response(ListGroupsResponse { groups, next_page_token })
    }

    async fn change_group_members(
        &self,
        request: Request<ChangeGroupMembersRequest>,
    ) -> RpcResult<ChangeGroupMembersResponse> {
        let (caller, mut request) = caller_and_message(request)?;
        for names in [&mut request.add, &mut request.remove] {
            names.sort();
            names.dedup();
        }
        let audit_entry = caller.audit_entry(format!("group {}", request.name)).with_detail(&request);
        let ChangeGroupMembersRequest { name, add, remove } = request;
        let group = self
            .0
            .edit_directory(&caller, audit_entry, move |editor| editor.change_members(&name, &add, &remove))
            .await?;
        ok_response(ChangeGroupMembersResponse {
            group: Some(group),
            running_jobs: self.0.running_jobs_of_removed_users(&caller).await?,
        })
    }

    async fn delete_group(&self, request: Request<DeleteGroupRequest>) -> RpcResult<DeleteGroupResponse> {
        let (caller, DeleteGroupRequest { name }) = caller_and_message(request)?;
        let audit_entry = caller.audit_entry(format!("group {name}"));
        self.0.edit_directory(&caller, audit_entry, move |editor| editor.delete_group(&name)).await?;
        ok_response(DeleteGroupResponse { running_jobs: self.0.running_jobs_of_removed_users(&caller).await? })
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> RpcResult<CreateTokenResponse> {
        let (caller, request) = caller_and_message(request)?;
        let secret = auth::new_token()?;
        let id = auth::token_id(&secret);
        let user = if request.user.is_empty() { caller.user() } else { &request.user };
        let audit_entry =
            caller.audit_entry(format!("token {} of user {user}", short_token_id(&id))).with_detail(&request);
        let token =
            self.0.edit_directory(&caller, audit_entry, move |editor| editor.create_token(&request, id)).await?;
        ok_response(CreateTokenResponse { token: Some(token), secret })
    }

    async fn create_sign_in_link(
        &self,
        request: Request<CreateSignInLinkRequest>,
    ) -> RpcResult<CreateSignInLinkResponse> {
        let (caller, _) = caller_and_message(request)?;
        let secret = auth::new_secret()?;
        let id = auth::token_id(&secret);
        let audit_entry = caller.audit_entry(format!("sign-in link {}", short_token_id(&id)));
        let link = self.0.edit_directory(&caller, audit_entry, move |editor| editor.create_sign_in_link(id)).await?;
        ok_response(CreateSignInLinkResponse { secret, expire_time: link.expire_time })
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> RpcResult<ListTokensResponse> {
        let (caller, request) = caller_and_message(request)?;
        let (tokens, next_page_token) =
            self.0.paginate(caller.list_tokens(&request.user)?, request.page_size, &request.page_token)?;
        ok_response(ListTokensResponse { tokens, next_page_token })
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> RpcResult<RevokeTokenResponse> {
        let (caller, RevokeTokenRequest { id }) = caller_and_message(request)?;
        // A value that is not a token's id may be the token's secret, which must stay out of the audit log.
        let audit_entry = caller.audit_entry(if is_token_id(id.trim()) {
            format!("token {}", short_token_id(id.trim()))
        } else {
            "a token".into()
        });
        let token = self.0.edit_directory(&caller, audit_entry, move |editor| editor.revoke_token(&id)).await?;
        ok_response(RevokeTokenResponse { token: Some(token) })
    }

    /// Makes the server accept again the tokens that it has refused since the database was restored from a backup.
    async fn confirm_tokens(&self, request: Request<ConfirmTokensRequest>) -> RpcResult<ConfirmTokensResponse> {
        let (caller, ConfirmTokensRequest { validate_only }) = caller_and_message(request)?;
        let mut tokens = if validate_only {
            caller.tokens_to_confirm()?
        } else {
            let audit_entry = caller.audit_entry("the restored tokens".into());
            self.0.edit_directory(&caller, audit_entry, |editor| editor.confirm_tokens()).await?
        };
        let count = tokens.len() as i32;
        tokens.truncate(MAX_LISTED_TOKENS);
        ok_response(ConfirmTokensResponse { count, tokens })
    }

    async fn set_secret(&self, request: Request<SetSecretRequest>) -> RpcResult<SetSecretResponse> {
        let (caller, SetSecretRequest { name, value }) = caller_and_message(request)?;
        ok_response(SetSecretResponse { secret: self.set_or_delete_secret(caller, name, Some(value)).await? })
    }

    async fn list_secrets(&self, request: Request<ListSecretsRequest>) -> RpcResult<ListSecretsResponse> {
        let (caller, request) = caller_and_message(request)?;
        let (secrets, next_page_token) =
            self.0.paginate(caller.list_secrets(), request.page_size, &request.page_token)?;
        ok_response(ListSecretsResponse { secrets, next_page_token })
    }

    async fn add_ssh_key(&self, request: Request<AddSshKeyRequest>) -> RpcResult<AddSshKeyResponse> {
        let (caller, AddSshKeyRequest { public_key }) = caller_and_message(request)?;
        let audit_entry = caller.audit_entry("an SSH key".into());
        let key = self.0.edit_directory(&caller, audit_entry, move |editor| editor.add_ssh_key(&public_key)).await?;
        ok_response(AddSshKeyResponse { ssh_key: Some(key) })
    }

    async fn list_ssh_keys(&self, request: Request<ListSshKeysRequest>) -> RpcResult<ListSshKeysResponse> {
        let (caller, _) = caller_and_message(request)?;
        let ssh_keys = caller.list_ssh_keys().cloned().collect();
        ok_response(ListSshKeysResponse { ssh_keys, host_key: self.0.gateway.public_host_key() })
    }

    async fn delete_ssh_key(&self, request: Request<DeleteSshKeyRequest>) -> RpcResult<DeleteSshKeyResponse> {
        let (caller, DeleteSshKeyRequest { fingerprint }) = caller_and_message(request)?;
        let audit_entry = caller.audit_entry("an SSH key".into());
        self.0.edit_directory(&caller, audit_entry, move |editor| editor.delete_ssh_key(&fingerprint)).await?;
        ok_response(DeleteSshKeyResponse {})
    }

    async fn delete_secret(&self, request: Request<DeleteSecretRequest>) -> RpcResult<DeleteSecretResponse> {
        let (caller, DeleteSecretRequest { name }) = caller_and_message(request)?;
        self.set_or_delete_secret(caller, name, None).await?;
        ok_response(DeleteSecretResponse {})
    }
}
