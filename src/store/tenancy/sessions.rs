//! Commits the start, the renewal and the end of sessions, which are the tokens that people get by signing in.

use crate::{
    clock,
    domain::{
        Result,
        tenancy::{
            audit::AuditEntry,
            edit::{DirectoryEdit, NewSession, ProviderGrant},
            token::short_token_id,
        },
    },
    proto::Token,
    store::{Store, SystemStore},
};

fn sign_in_audit_entry(user: &str, session: &NewSession) -> AuditEntry {
    AuditEntry::new(user, "FinishSignIn", format!("session {}", short_token_id(&session.id)))
        .with_address(session.address)
}

impl Store {
    pub async fn start_provider_session(&self, grant: ProviderGrant, session: NewSession) -> Result<Token> {
        let audit_entry = grant.identity.as_ref().map(|identity| sign_in_audit_entry(identity.user(), &session));
        self.run_directory_edit(audit_entry, move |edit| edit.start_provider_session(grant, session)).await
    }

    /// Exchanges a sign-in link for a session. If several callers try the same link, only one succeeds.
    pub async fn redeem_sign_in_link(&self, link_id: String, session: NewSession) -> Result<Token> {
        // The link is looked up first, so that a wrong guess at a secret does not take the write lock.
        let directory = self.directory_for_call().await?;
        let audit_entry = sign_in_audit_entry(&directory.find_sign_in_link(&link_id, clock::now())?.user, &session);
        self.run_directory_edit(Some(audit_entry), move |edit| edit.redeem_sign_in_link(&link_id, session)).await
    }
}

impl SystemStore {
    pub async fn renew_session(&self, id: String, grant: ProviderGrant) -> Result<()> {
        self.store.run_directory_edit(None, move |edit| edit.renew_session(&id, grant)).await
    }

    /// Ends a session. If its provider has refused to renew it, `refusal` says why, and goes into the audit log.
    pub async fn end_session(&self, id: String, refusal: Option<String>) -> Result<()> {
        let directory = self.directory().await?;
        let audit_entry = refusal.zip(directory.tokens.get(&[&id])).map(|(refusal, token)| {
            AuditEntry::new(&token.user, "EndSession", format!("session {}, because {refusal}", short_token_id(&id)))
        });
        let end_session = move |edit: &mut DirectoryEdit| {
            edit.end_session(&id);
            Ok(())
        };
        self.store.run_directory_edit(audit_entry, end_session).await
    }
}
