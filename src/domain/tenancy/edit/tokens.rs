//! Creates and revokes bearer tokens, and suspends them after the database has been restored from a backup.

use std::time::Duration;

use super::{DirectoryEdit, DirectoryEditor, check_below_limit};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            text::check_single_line,
            time,
        },
        quoted,
        tenancy::{
            access::Caller,
            external_identity::is_external_name,
            token::{is_token_id, short_token_id},
        },
    },
    proto::{CreateTokenRequest, Level, Token},
};

const MAX_TOKENS_PER_USER: usize = 1000;

/// Refuses a token for a user from another identity system. The token would still work after that system had stopped
/// vouching for the user.
pub(super) fn check_user_is_internal(user: &str) -> Result<()> {
    let problem = || format!("{} gets credentials from another system, and can have no token here", quoted(user));
    require(!is_external_name(user), problem).at_field("user")
}

impl DirectoryEdit {
    /// Suspends every token except `admin_token_id` until an admin confirms the tokens, because a token may have been
    /// revoked after the restored backup was made. Sessions end instead, because people can sign in again.
    /// This checks no rights, and is only for the server itself.
    pub fn suspend_tokens(&mut self, admin_token_id: Option<&str>) -> Result<()> {
        let directory = self.directory.clone();
        for token in directory.tokens.values_under(&[]).filter(|token| Some(token.id.as_str()) != admin_token_id) {
            if token.session.is_some() {
                self.remove_tokens([token]);
            } else {
                self.put(Token { unconfirmed: true, ..token.clone() });
            }
        }
        Ok(())
    }
}

impl Caller {
    /// The tokens that a restore has suspended, and that the RPC ConfirmTokens would make valid again.
    pub fn tokens_to_confirm(&self) -> Result<Vec<Token>> {
        self.require_cluster_admin("confirm tokens")?;
        Ok(self.directory().unconfirmed_tokens().cloned().collect())
    }
}

impl DirectoryEditor<'_> {
    /// Makes the tokens that a restore has suspended valid again, and returns them.
    pub fn confirm_tokens(&mut self) -> Result<Vec<Token>> {
        let tokens = self.caller.tokens_to_confirm()?.into_iter();
        Ok(tokens.map(|token| self.edit.put(Token { unconfirmed: false, ..token })).collect())
    }

    /// Stores a new token with this id, and deletes its user's expired tokens.
    pub fn create_token(&mut self, request: &CreateTokenRequest, id: String) -> Result<Token> {
        let user = self.caller.require_self_or_admin(&request.user, "make tokens for others")?;
        check_user_is_internal(user)?;
        check_single_line(&request.note, 256).at_field("note")?;
        let lifetime = Some(request.lifetime.as_str()).filter(|text| !text.is_empty());
        let lifetime = lifetime.map(time::parse_duration).transpose().at_field("lifetime")?;
        require(lifetime != Some(Duration::ZERO), || {
            "must be more than 0; leave it out for a token that never expires".into()
        })
        .at_field("lifetime")?;

        // A token for the caller expires no later than the caller's credentials. Otherwise a user could extend their
        // own access by making a new token.
        let now = self.edit.now;
        let requested_expiry = lifetime.map(|lifetime| time::saturating_add(now, lifetime));
        let latest_expiry = self.caller.expiry().filter(|_| user == self.caller.user());
        let expiry = requested_expiry.into_iter().chain(latest_expiry).min();

        let has_expired = |token: &&Token| time::from_proto(token.expire_time).is_some_and(|expiry| expiry <= now);
        let (expired, valid): (Vec<_>, Vec<_>) = self.caller.list_tokens(user)?.partition(has_expired);
        check_below_limit(valid.len(), MAX_TOKENS_PER_USER, "tokens for one user")?;
        self.edit.remove_tokens(expired);

        Ok(self.edit.put(Token {
            id,
            user: user.to_owned(),
            note: request.note.clone(),
            create_time: self.edit.timestamp(),
            expire_time: expiry.map(time::to_proto),
            ..Token::default()
        }))
    }

    /// Deletes the only token whose id starts with `id`. Only a cluster admin can find another user's token.
    pub fn revoke_token(&mut self, id: &str) -> Result<Token> {
        let prefix = id.trim().to_lowercase();
        // The message does not repeat the text, which may be a token itself.
        require(is_token_id(&prefix), || "is not a token's id; `yard token list` shows the ids".into())
            .at_field("id")?;

        let is_admin = self.caller.level_on("") == Level::Admin;
        let may_revoke = |token: &&Token| is_admin || token.user == self.caller.user();
        let mut matches = self.directory.tokens.values_with_prefix(prefix.clone()).filter(may_revoke);
        let token = matches.next().ok_or_else(|| Error::not_found("token", short_token_id(&prefix)))?;
        require(matches.next().is_none(), || format!("several tokens start with {prefix}; give more of the id"))
            .at_field("id")?;

        self.edit.remove_tokens([token]);
        self.edit.audit_target = Some(format!("token {} of user {}", short_token_id(&token.id), token.user));
        Ok(token.clone())
    }
}
