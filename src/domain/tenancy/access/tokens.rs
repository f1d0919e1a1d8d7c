//! Decides whether a stored token works now, and until when.

use jiff::Timestamp;

use crate::{
    domain::{Error, Result, base::time, tenancy::directory::Directory},
    proto::{SessionKind, Token},
};

impl Token {
    /// The kind of session that the token is, or `Unspecified` for a token from CreateToken.
    pub fn session_kind(&self) -> SessionKind {
        self.session.as_ref().map_or(SessionKind::Unspecified, |session| session.kind())
    }
}

impl Directory {
    /// Finds the token with this id. Returns it with the time at which it stops working unless it is renewed.
    ///
    /// Fails if the token is unknown, has expired, or is suspended since the database was restored from a backup. A
    /// session also fails if the token that started it does, or if its provider has not vouched for it in time.
    pub(crate) fn find_working_token(&self, id: &str, now: Timestamp) -> Result<(&Token, Option<Timestamp>)> {
        let unknown = Error::Unauthenticated("this server does not know that token, or it was revoked");
        let token = self.tokens.get(&[id]).ok_or(unknown)?;
        let expiry = time::from_proto(token.expire_time);
        if expiry.is_some_and(|expiry| expiry <= now) {
            return Err(Error::Unauthenticated(match token.session {
                Some(_) => "that session has expired; sign in again",
                None => "that token has expired; ask an admin for a new token",
            }));
        }
        if token.unconfirmed {
            return Err(Error::Unauthenticated(
                "the database was restored, so that token is refused until an admin runs `yard token confirm`",
            ));
        }

        let Some(session) = &token.session else { return Ok((token, expiry)) };
        let verified_until = time::from_proto(session.verified_until);
        if verified_until.is_some_and(|verified_until| verified_until <= now) {
            return Err(Error::IssuerUnavailable(format!("a session was not renewed at {}", session.provider)));
        }
        let parent_expiry = match session.parent_id.as_str() {
            "" => None,
            parent_id => self.find_working_token(parent_id, now)?.1,
        };
        Ok((token, [expiry, verified_until, parent_expiry].into_iter().flatten().min()))
    }
}
