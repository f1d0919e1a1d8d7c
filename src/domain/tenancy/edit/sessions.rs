//! Starts, renews and ends sessions, which are the tokens that people get by signing in.
//!
//! A session comes from an OpenID Connect provider, or from a sign-in link. A provider's session works for as long as
//! the provider keeps renewing it. A link's session works for as long as the token that created the link.

use std::time::Duration;

use jiff::Timestamp;

use super::{DirectoryEdit, DirectoryEditor};
use crate::{
    domain::{
        Error, Result,
        base::time,
        tenancy::{
            access::Caller,
            directory::{Directory, RefreshToken},
            external_identity::{CLOCK_SKEW_LEEWAY, ExternalIdentity},
        },
    },
    proto::{Session, SessionKind, Token},
};

/// The most sessions that a user can have. A further sign-in ends the oldest.
const MAX_SESSIONS_PER_USER: usize = 100;
const LINK_LIFETIME: Duration = Duration::from_secs(2 * 60);
/// The longest time between two renewals. If the provider is reachable, a deleted user loses a session within this
/// time.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(15 * 60);

/// A session that is about to be stored.
pub struct NewSession {
    /// The id of the session's token.
    pub id: String,
    pub kind: SessionKind,
    /// The longest that the session may last.
    pub lifetime: Duration,
    /// The address of the client that signs in, for the audit log.
    pub address: Option<core::net::IpAddr>,
}

/// What an OpenID Connect provider gave at a sign-in or a renewal.
#[derive(Clone)]
pub struct ProviderGrant {
    pub provider: String,
    /// The user in the ID token. A renewal need not come with an ID token.
    pub identity: Option<ExternalIdentity>,
    /// Until when the provider vouches for the user.
    pub expiry: Timestamp,
    /// The refresh token. A renewal without one leaves the earlier refresh token valid.
    pub refresh_token: Option<String>,
}

impl ProviderGrant {
    /// Sets how long the user keeps the provider's groups after this sign-in or renewal.
    pub fn with_session_lifetime(self, lifetime: Duration) -> Self {
        Self { identity: self.identity.map(|identity| identity.with_session_lifetime(lifetime)), ..self }
    }

    /// Builds the `Session` for this grant. Renewal is due after two thirds of the grant's lifetime, so that a failed
    /// renewal can be retried.
    fn verified_session(&self, kind: SessionKind, now: Timestamp) -> Session {
        let renewal_delay = (time::duration_until(self.expiry, now) / 3 * 2).min(MAX_RENEWAL_INTERVAL);
        Session {
            kind: kind.into(),
            provider: self.provider.clone(),
            parent_id: String::new(),
            verified_until: Some(time::to_proto(time::saturating_add(self.expiry, CLOCK_SKEW_LEEWAY))),
            renew_time: Some(time::to_proto(time::saturating_add(now, renewal_delay))),
        }
    }
}

/// The next renewal of a session that has a refresh token.
#[derive(PartialEq)]
pub struct SessionRenewal {
    pub token_id: String,
    pub provider: String,
    pub refresh_token: String,
    pub time: Timestamp,
    /// Whether the session reaches the end of its lifetime at `time`, so that it is removed and not renewed.
    pub is_removal: bool,
}

impl Directory {
    pub fn session_renewals(&self) -> Vec<SessionRenewal> {
        self.refresh_tokens.values_under(&[]).filter_map(|entry| self.next_renewal(&entry.token_id)).collect()
    }

    /// Whether the session of `renewal` has neither ended nor been renewed since `renewal` was read.
    pub fn is_current_renewal(&self, renewal: &SessionRenewal) -> bool {
        self.next_renewal(&renewal.token_id).as_ref() == Some(renewal)
    }

    fn next_renewal(&self, token_id: &str) -> Option<SessionRenewal> {
        let token = self.tokens.get(&[token_id])?;
        let session = token.session.as_ref()?;
        let renew_time = time::from_proto(session.renew_time)?;
        let expiry = time::from_proto(token.expire_time)?;
        Some(SessionRenewal {
            token_id: token_id.to_owned(),
            provider: session.provider.clone(),
            refresh_token: self.refresh_tokens.get(&[token_id])?.secret.clone(),
            time: renew_time.min(expiry),
            is_removal: expiry <= renew_time,
        })
    }

    /// Finds a sign-in link that can still be used.
    pub fn find_sign_in_link(&self, id: &str, now: Timestamp) -> Result<&Token> {
        let found = self.find_working_token(id, now).ok().map(|(token, _)| token);
        found
            .filter(|token| token.session_kind() == SessionKind::Link)
            .ok_or(Error::Unauthenticated("this link was used already, or has expired; run `yard dashboard` again"))
    }
}

impl DirectoryEdit {
    /// Starts a session for the user whom `grant` names. This checks no rights, because the provider has vouched for
    /// the user.
    pub fn start_provider_session(&mut self, grant: ProviderGrant, new: NewSession) -> Result<Token> {
        let identity = grant.identity.as_ref().ok_or_else(|| Error::internal("a sign-in has no identity"))?;
        self.enrol_external_user(identity)?;
        Caller::from_user_name(self.resulting_directory()?.into(), identity.user())?;

        let mut session = grant.verified_session(new.kind, self.now);
        let mut expiry = time::saturating_add(self.now, new.lifetime);
        if let Some(secret) = grant.refresh_token {
            self.put(RefreshToken { token_id: new.id.clone(), secret });
        } else {
            expiry = expiry.min(grant.expiry);
            session.renew_time = None;
        }
        Ok(self.put_session(new.id, identity.user(), session, expiry))
    }

    /// Records that the provider has renewed a session. Does nothing if the session has ended meanwhile.
    pub fn renew_session(&mut self, id: &str, grant: ProviderGrant) -> Result<()> {
        let Some(token) = self.directory.tokens.get(&[id]).cloned() else { return Ok(()) };
        if let Some(identity) = &grant.identity {
            if identity.user() != token.user {
                return Err(Error::refused("the identity provider now gives the user another name"));
            }
            self.enrol_external_user(identity)?;
        }
        self.put(Token { session: Some(grant.verified_session(token.session_kind(), self.now)), ..token });
        if let Some(secret) = grant.refresh_token {
            self.put(RefreshToken { token_id: id.to_owned(), secret });
        }
        Ok(())
    }

    /// Ends a session. This checks no rights, and is only for the server itself.
    pub fn end_session(&mut self, id: &str) {
        self.remove_tokens(self.directory.clone().tokens.get(&[id]));
    }

    /// Uses up a sign-in link, and starts a session for the user who created the link.
    pub fn redeem_sign_in_link(&mut self, link_id: &str, new: NewSession) -> Result<Token> {
        let directory = self.directory.clone();
        let link = directory.find_sign_in_link(link_id, self.now)?;
        Caller::from_user_name(directory.clone(), &link.user)?;
        let parent_id = link.session.as_ref().map(|session| session.parent_id.clone()).unwrap_or_default();

        // A link without a parent was created with credentials from another identity system, such as a certificate.
        let creator_expiries = match directory.tokens.get(&[&parent_id]) {
            Some(parent) => [parent.expire_time, None],
            None => [
                link.session.as_ref().and_then(|session| session.verified_until),
                directory.user(&link.user).and_then(|user| user.session_expire_time),
            ],
        };
        let longest_expiry = time::saturating_add(self.now, new.lifetime);
        let expiry = creator_expiries.into_iter().filter_map(time::from_proto).fold(longest_expiry, Timestamp::min);

        let session = Session { kind: new.kind.into(), parent_id, ..Session::default() };
        let token = self.put_session(new.id, &link.user, session, expiry);
        self.remove_tokens([link]);
        Ok(token)
    }

    /// Stores a session. Also removes the user's sessions that no longer work, and the oldest session if the user has
    /// too many.
    fn put_session(&mut self, id: String, user: &str, session: Session, expiry: Timestamp) -> Token {
        let directory = self.directory.clone();
        let has_ended =
            |token: &&Token| directory.find_working_token(&token.id, self.now).is_err_and(|error| error.is_refusal());
        let sessions = directory.tokens_by_user.values_under(&[user]).filter(|token| token.session.is_some());
        let (ended, working): (Vec<_>, Vec<_>) = sessions.partition(has_ended);
        let removable = working.iter().copied().filter(|token| token.id != session.parent_id);
        let oldest = removable.min_by_key(|token| time::from_proto(token.create_time));
        self.remove_tokens(ended.into_iter().chain(oldest.filter(|_| working.len() >= MAX_SESSIONS_PER_USER)));

        let note = match session.kind() {
            SessionKind::Browser => "a session of the dashboard",
            SessionKind::Link => "a link to the dashboard",
            SessionKind::Program | SessionKind::Unspecified => "a session of `yard login`",
        };
        self.put(Token {
            id,
            user: user.to_owned(),
            note: note.into(),
            create_time: self.timestamp(),
            expire_time: Some(time::to_proto(expiry)),
            unconfirmed: false,
            session: Some(session),
        })
    }
}

impl DirectoryEditor<'_> {
    /// Stores a link that signs one browser in as the caller.
    pub fn create_sign_in_link(&mut self, id: String) -> Result<Token> {
        let parent_id = self.caller.token_id().to_owned();
        if self.directory.tokens.get(&[&parent_id]).is_some_and(|token| token.session_kind() == SessionKind::Browser) {
            return Err(Error::PermissionDenied("a browser's session cannot sign another browser in".into()));
        }
        // Credentials from another identity system are not stored, so the link records when they expire.
        let verified_until = self.caller.expiry().filter(|_| parent_id.is_empty()).map(time::to_proto);
        let session = Session { kind: SessionKind::Link.into(), parent_id, verified_until, ..Session::default() };
        Ok(self.edit.put_session(id, self.caller.user(), session, time::saturating_add(self.edit.now, LINK_LIFETIME)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::domain::{fixtures::DirectoryFixture, tenancy::external_identity::ClaimNames};

    const HOUR: Duration = Duration::from_secs(3600);

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + seconds).unwrap()
    }

    fn grant(user: &str, expiry: i64, refresh_token: Option<&str>) -> ProviderGrant {
        let claim_names = ClaimNames { user: "sub", groups: "groups" };
        ProviderGrant {
            provider: "corp".into(),
            identity: ExternalIdentity::from_oidc_claims("corp", &json!({"sub": user}), claim_names).ok(),
            expiry: at(expiry),
            refresh_token: refresh_token.map(String::from),
        }
    }

    fn apply<T>(
        directory: &mut Arc<Directory>,
        now: i64,
        rule: impl FnOnce(&mut DirectoryEdit) -> Result<T>,
    ) -> Result<T> {
        let mut edit = DirectoryEdit::new(directory.clone(), at(now));
        let outcome = rule(&mut edit)?;
        *directory = edit.finish()?.1.into();
        Ok(outcome)
    }

    fn start_session(directory: &mut Arc<Directory>, now: i64, id: &str, grant: ProviderGrant) {
        let session = NewSession { id: id.into(), kind: SessionKind::Program, lifetime: HOUR, address: None };
        apply(directory, now, |edit| edit.start_provider_session(grant, session)).unwrap();
    }

    fn outcome_of_call(directory: &Arc<Directory>, id: &str, now: i64) -> &'static str {
        Caller::from_token(directory.clone(), id, at(now)).map_or_else(|error| error.grpc_code_name(), |_| "OK")
    }

    #[test]
    fn a_session_works_while_it_is_renewed_for_the_same_user_and_until_its_lifetime_ends() {
        let mut directory = DirectoryFixture::default().directory;
        start_session(&mut directory, 0, "a", grant("ana", 60, Some("first")));
        assert_eq!(directory.session_renewals()[0].time, at(40));
        assert_eq!([89, 90].map(|now| outcome_of_call(&directory, "a", now)), ["OK", "UNAVAILABLE"]);

        assert!(apply(&mut directory, 100, |edit| edit.renew_session("a", grant("ben", 160, None))).is_err());
        apply(&mut directory, 3000, |edit| edit.renew_session("a", grant("ana", 9000, None))).unwrap();
        let renewal = &directory.session_renewals()[0];
        assert_eq!((renewal.refresh_token.as_str(), renewal.time, renewal.is_removal), ("first", at(3600), true));
        assert_eq!([3599, 3600].map(|now| outcome_of_call(&directory, "a", now)), ["OK", "UNAUTHENTICATED"]);
    }

    #[test]
    fn a_link_from_a_providers_token_gives_a_session_that_ends_with_that_token() {
        let mut directory = DirectoryFixture::default().directory;
        let identity = grant("ana", 60, None).identity.unwrap().with_expiry(Some(at(60)));
        apply(&mut directory, 0, |edit| edit.enrol_external_user(&identity)).unwrap();
        let caller = Caller::from_external_identity(directory.clone(), &identity, at(0)).unwrap();
        apply(&mut directory, 0, |edit| {
            DirectoryEditor::run(&caller, edit, |editor| editor.create_sign_in_link("link".into()))
        })
        .unwrap();

        let session = NewSession { id: "a".into(), kind: SessionKind::Browser, lifetime: HOUR, address: None };
        apply(&mut directory, 1, |edit| edit.redeem_sign_in_link("link", session)).unwrap();
        assert_eq!([59, 60].map(|now| outcome_of_call(&directory, "a", now)), ["OK", "UNAUTHENTICATED"]);
    }

    #[test]
    fn a_session_without_a_refresh_token_ends_with_its_id_token() {
        let mut directory = DirectoryFixture::default().directory;
        start_session(&mut directory, 0, "a", grant("ana", 60, None));
        assert!(directory.session_renewals().is_empty());
        assert_eq!([59, 60].map(|now| outcome_of_call(&directory, "a", now)), ["OK", "UNAUTHENTICATED"]);
    }

    #[test]
    fn one_session_too_many_ends_the_oldest_and_a_restore_ends_all_with_their_refresh_tokens() {
        let mut directory = DirectoryFixture::default().directory;
        for number in 0..=MAX_SESSIONS_PER_USER {
            start_session(&mut directory, number as i64, &number.to_string(), grant("ana", 3000, Some("secret")));
        }
        assert_eq!(["0", "1"].map(|id| outcome_of_call(&directory, id, 200)), ["UNAUTHENTICATED", "OK"]);
        assert_eq!(directory.refresh_tokens.values_under(&[]).count(), MAX_SESSIONS_PER_USER);

        apply(&mut directory, 200, |edit| edit.suspend_tokens(None)).unwrap();
        assert!(!directory.has_token("1") && directory.refresh_tokens.values_under(&[]).next().is_none());
    }
}
