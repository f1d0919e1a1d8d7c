//! IdentityService.

use std::sync::Arc;

use tonic::Request;

use super::{Api, Reply, reply, split};
use crate::{
    auth,
    domain::{
        Error, Result,
        access::Caller,
        edit::Editor,
        error::AtField,
        token::{is_token_id, short_id},
    },
    proto::{identity_service_server::IdentityService, *},
};

const MAX_LISTED_TOKENS: usize = 1000;

pub struct Identity(pub Arc<Api>);

impl Identity {
    /// Sets a personal secret, or with no `value` deletes it. The launcher goes first, so that no task finds a name
    /// without its value. On each server one change runs at a time, and to its end. So only a failure of the database,
    /// or a race between servers, leaves a value without its name or the reverse, and repeating the call mends that.
    async fn change_secret(&self, caller: Caller, name: String, value: Option<String>) -> Result<Option<Secret>> {
        let (api, turn) = (self.0.clone(), self.0.secrets.clone().lock_owned().await);
        let change = async move {
            let (_turn, deed) = (turn, caller.deed(format!("personal secret {name}")));
            let caller = caller.renewed(api.store.directory().await?, jiff::Timestamp::now())?;
            let (known, user) = (caller.secret(&name).map(drop), caller.user());
            api.audited(deed.clone(), value.as_ref().map_or(known.clone(), |value| caller.check_secret(&name, value)))
                .await?;
            let kept = api.launcher.keep_secret(user, &name, value.as_deref()).await;
            kept.map_err(|error| Error::Launcher(error.to_string()))?;

            let named = name.clone();
            let rule = move |editor: &mut Editor| match value {
                Some(_) => editor.name_secret(&named).map(Some),
                None => editor.delete_secret(&named).map(|()| None),
            };
            let outcome = api.edit(&caller, deed, rule).await;
            if outcome.as_ref().is_err_and(Error::is_refusal) && known.is_err() {
                api.launcher
                    .keep_secret(user, &name, None)
                    .await
                    .map_err(|error| Error::Launcher(error.to_string()))?;
            }
            outcome
        };
        tokio::spawn(change).await.map_err(Error::internal)?
    }
}

#[tonic::async_trait]
impl IdentityService for Identity {
    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> Reply<WhoAmIResponse> {
        reply(split(request)?.0.introduce())
    }

    async fn create_user(&self, request: Request<CreateUserRequest>) -> Reply<CreateUserResponse> {
        let (caller, CreateUserRequest { user }) = split(request)?;
        let user = user.unwrap_or_default();
        let deed = caller.deed(format!("user {}", user.name)).with_detail(&user);
        let known = self.0.access.sources.check_provider(&user.name);
        let rule = |editor: &mut Editor| editor.create_user(user).and_then(|user| known.map(|()| user).at("user.name"));
        reply(CreateUserResponse { user: Some(self.0.edit(&caller, deed, rule).await?) })
    }

    async fn get_user(&self, request: Request<GetUserRequest>) -> Reply<GetUserResponse> {
        let (caller, request) = split(request)?;
        reply(GetUserResponse { user: Some(caller.find_user(&request.name)?.clone()) })
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<ListUsersResponse> {
        let (caller, request) = split(request)?;
        let (users, next_page_token) = self.0.page(caller.users()?, request.page_size, &request.page_token)?;
        reply(ListUsersResponse { users, next_page_token })
    }

    async fn update_user(&self, request: Request<UpdateUserRequest>) -> Reply<UpdateUserResponse> {
        let (caller, request) = split(request)?;
        let user = request.user.clone().unwrap_or_default();
        let deed = caller.deed(format!("user {}", user.name)).with_detail(&request);
        let user = self.0.edit(&caller, deed, move |editor| editor.update_user(&user, request.update_mask)).await?;
        reply(UpdateUserResponse {
            user: Some(user),
            running_jobs: self.0.running_jobs_of_removed_users(&caller).await?,
        })
    }

    async fn create_group(&self, request: Request<CreateGroupRequest>) -> Reply<CreateGroupResponse> {
        let (caller, CreateGroupRequest { group }) = split(request)?;
        let group = group.unwrap_or_default();
        let deed = caller.deed(format!("group {}", group.name)).with_detail(&group);
        reply(CreateGroupResponse {
            group: Some(self.0.edit(&caller, deed, |editor| editor.create_group(group)).await?),
        })
    }

    async fn get_group(&self, request: Request<GetGroupRequest>) -> Reply<GetGroupResponse> {
        let (caller, request) = split(request)?;
        reply(GetGroupResponse { group: Some(caller.group(&request.name)?.clone()) })
    }

    async fn list_groups(&self, request: Request<ListGroupsRequest>) -> Reply<ListGroupsResponse> {
        let (caller, request) = split(request)?;
        let (groups, next_page_token) = self.0.page(caller.groups()?, request.page_size, &request.page_token)?;
        reply(ListGroupsResponse { groups, next_page_token })
    }

    async fn change_group_members(
        &self,
        request: Request<ChangeGroupMembersRequest>,
    ) -> Reply<ChangeGroupMembersResponse> {
        let (caller, mut request) = split(request)?;
        for names in [&mut request.add, &mut request.remove] {
            names.sort();
            names.dedup();
        }
        let deed = caller.deed(format!("group {}", request.name)).with_detail(&request);
        let ChangeGroupMembersRequest { name, add, remove } = request;
        let group = self.0.edit(&caller, deed, move |editor| editor.change_members(&name, &add, &remove)).await?;
        reply(ChangeGroupMembersResponse {
            group: Some(group),
            running_jobs: self.0.running_jobs_of_removed_users(&caller).await?,
        })
    }

    async fn delete_group(&self, request: Request<DeleteGroupRequest>) -> Reply<DeleteGroupResponse> {
        let (caller, DeleteGroupRequest { name }) = split(request)?;
        self.0.edit(&caller, caller.deed(format!("group {name}")), move |editor| editor.delete_group(&name)).await?;
        reply(DeleteGroupResponse { running_jobs: self.0.running_jobs_of_removed_users(&caller).await? })
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (caller, request) = split(request)?;
        let secret = auth::new_token()?;
        let (id, user) = (auth::token_id(&secret), if request.user.is_empty() { caller.user() } else { &request.user });
        let deed = caller.deed(format!("token {} of user {user}", short_id(&id))).with_detail(&request);
        let token = self.0.edit(&caller, deed, move |editor| editor.create_token(&request, id)).await?;
        reply(CreateTokenResponse { token: Some(token), secret })
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let (caller, request) = split(request)?;
        let (tokens, next_page_token) =
            self.0.page(caller.tokens(&request.user)?, request.page_size, &request.page_token)?;
        reply(ListTokensResponse { tokens, next_page_token })
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<RevokeTokenResponse> {
        let (caller, RevokeTokenRequest { id }) = split(request)?;
        // What is not an id may be a token itself.
        let deed = caller.deed(if is_token_id(id.trim()) {
            format!("token {}", short_id(id.trim()))
        } else {
            "a token".into()
        });
        reply(RevokeTokenResponse {
            token: Some(self.0.edit(&caller, deed, move |editor| editor.revoke_token(&id)).await?),
        })
    }

    async fn confirm_tokens(&self, request: Request<ConfirmTokensRequest>) -> Reply<ConfirmTokensResponse> {
        let (caller, ConfirmTokensRequest { validate_only }) = split(request)?;
        let mut tokens = if validate_only {
            caller.tokens_to_confirm()?
        } else {
            self.0.edit(&caller, caller.deed("the restored tokens".into()), |editor| editor.confirm_tokens()).await?
        };
        let count = tokens.len() as i32;
        tokens.truncate(MAX_LISTED_TOKENS);
        reply(ConfirmTokensResponse { count, tokens })
    }

    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<SetSecretResponse> {
        let (caller, SetSecretRequest { name, value }) = split(request)?;
        reply(SetSecretResponse { secret: self.change_secret(caller, name, Some(value)).await? })
    }

    async fn list_secrets(&self, request: Request<ListSecretsRequest>) -> Reply<ListSecretsResponse> {
        let (caller, request) = split(request)?;
        let (secrets, next_page_token) = self.0.page(caller.secrets(), request.page_size, &request.page_token)?;
        reply(ListSecretsResponse { secrets, next_page_token })
    }

    async fn add_ssh_key(&self, request: Request<AddSshKeyRequest>) -> Reply<AddSshKeyResponse> {
        let (caller, AddSshKeyRequest { public_key }) = split(request)?;
        let key = self.0.edit(&caller, caller.deed("an SSH key".into()), move |editor| editor.add_ssh_key(&public_key));
        reply(AddSshKeyResponse { ssh_key: Some(key.await?) })
    }

    async fn list_ssh_keys(&self, request: Request<ListSshKeysRequest>) -> Reply<ListSshKeysResponse> {
        let ssh_keys = split(request)?.0.ssh_keys().cloned().collect();
        reply(ListSshKeysResponse { ssh_keys, host_key: self.0.gateway.public_host_key() })
    }

    async fn delete_ssh_key(&self, request: Request<DeleteSshKeyRequest>) -> Reply<DeleteSshKeyResponse> {
        let (caller, DeleteSshKeyRequest { fingerprint }) = split(request)?;
        self.0
            .edit(&caller, caller.deed("an SSH key".into()), move |editor| editor.delete_ssh_key(&fingerprint))
            .await?;
        reply(DeleteSshKeyResponse {})
    }

    async fn delete_secret(&self, request: Request<DeleteSecretRequest>) -> Reply<DeleteSecretResponse> {
        let (caller, DeleteSecretRequest { name }) = split(request)?;
        self.change_secret(caller, name, None).await?;
        reply(DeleteSecretResponse {})
    }
}
