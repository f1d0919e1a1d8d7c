//! Tokens.

use std::time::Duration;

use super::{DirectoryEdit, DirectoryEditor, check_below_limit};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            time,
        },
        quoted,
        spec::check_single_line,
        tenancy::{
            access::Caller,
            external_identity::is_external_name,
            token::{is_token_id, short_token_id},
        },
    },
    proto::{CreateTokenRequest, Level, Token},
};

const MAX_TOKENS_PER_USER: usize = 1000;

/// A token of ours would outlast what the other system says of them.
pub(super) fn check_user_is_internal(user: &str) -> Result<()> {
    let problem = || format!("{} gets credentials from another system, and no token here", quoted(user));
    require(!is_external_name(user), problem).at_field("user")
}

impl DirectoryEdit {
    /// For the server, after a restore: a token may have been revoked since the backup was made.
    pub fn suspend_tokens(&mut self, admin_token_id: Option<&str>) -> Result<()> {
        for token in
            self.directory.clone().tokens.values_under(&[]).filter(|token| Some(token.id.as_str()) != admin_token_id)
        {
            self.put(Token { unconfirmed: true, ..token.clone() });
        }
        Ok(())
    }
}

impl Caller {
    /// The tokens that ConfirmTokens would accept again.
    pub fn tokens_to_confirm(&self) -> Result<Vec<Token>> {
        self.require_cluster_admin("confirm tokens")?;
        Ok(self.directory().unconfirmed_tokens().cloned().collect())
    }
}

impl DirectoryEditor<'_> {
    /// Accepts again the tokens that a restore has suspended, and returns them.
    pub fn confirm_tokens(&mut self) -> Result<Vec<Token>> {
        let tokens = self.caller.tokens_to_confirm()?.into_iter();
        Ok(tokens.map(|token| self.edit.put(Token { unconfirmed: false, ..token })).collect())
    }

    /// Also forgets the user's expired tokens.
    pub fn create_token(&mut self, request: &CreateTokenRequest, id: String) -> Result<Token> {
        let (user, now) = (self.caller.require_self_or_admin(&request.user, "make tokens for others")?, self.edit.now);
        check_user_is_internal(user)?;
        check_single_line(&request.note, 256).at_field("note")?;
        let lifetime = Some(request.lifetime.as_str()).filter(|text| !text.is_empty());
        let lifetime = lifetime.map(time::parse_duration).transpose().at_field("lifetime")?;
        require(lifetime != Some(Duration::ZERO), || "must be more than 0; leave it out for no end".into())
            .at_field("lifetime")?;
        // Otherwise whoever holds a token could outlast its expiry.
        let latest = self.caller.expiry().filter(|_| user == self.caller.user());
        let end = lifetime.map(|lifetime| time::saturating_add(now, lifetime)).into_iter().chain(latest).min();

        let has_expired = |token: &&Token| time::from_proto(token.expire_time).is_some_and(|end| end <= now);
        let (expired, valid): (Vec<_>, Vec<_>) = self.caller.list_tokens(user)?.partition(has_expired);
        check_below_limit(valid.len(), MAX_TOKENS_PER_USER, "tokens for one user")?;
        self.edit.remove(expired);
        let (user, note, create_time) = (user.to_owned(), request.note.clone(), self.edit.timestamp());
        Ok(self.edit.put(Token {
            id,
            user,
            note,
            create_time,
            expire_time: end.map(time::to_proto),
            unconfirmed: false,
        }))
    }

    pub fn revoke_token(&mut self, id: &str) -> Result<Token> {
        let prefix = id.trim().to_lowercase();
        // The text is not repeated, since it may be a token itself.
        require(is_token_id(&prefix), || "is not a token's id; `yard token list` shows those".into()).at_field("id")?;
        let is_admin = self.caller.level_on("") == Level::Admin;
        let mut found = self.directory.tokens.values_with_prefix(prefix.clone());
        let mut next = || found.find(|token| is_admin || token.user == self.caller.user());
        let token = next().ok_or_else(|| Error::not_found("token", short_token_id(&prefix)))?;
        require(next().is_none(), || format!("several tokens start with {prefix}; give more of the id"))
            .at_field("id")?;
        self.edit.remove([token]);
        self.edit.audit_target = Some(format!("token {} of user {}", short_token_id(&token.id), token.user));
        Ok(token.clone())
    }
}
