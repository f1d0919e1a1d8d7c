//! Users whom another system vouches for. Each source has a prefix of its own, and no token of ours is made for a name
//! that has one, so no source can speak for another's users.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::directory::Directory;
use crate::{
    domain::{
        Error, Result,
        base::{error::require, time},
        spec::check_single_line,
        summarize_names,
    },
    proto::User,
};

/// How long browser sessions and a provider's groups outlast a user's last valid credentials, by default.
pub const DEFAULT_SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// A stored expiry is rewritten only when it is off by more than this or a twentieth of the lifetime, whichever is
/// less, so most calls write nothing.
const MAX_EXPIRY_STALENESS: Duration = Duration::from_secs(5 * 60);
const EXTERNAL_NAME_PREFIXES: [&str; 4] = ["oidc:", "k8s:", "cert:", "mesh:"];

pub fn is_external_name(name: &str) -> bool {
    EXTERNAL_NAME_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// A name of a provider that the server lacks would be nobody's, and is most likely mistyped.
pub fn check_oidc_provider(name: &str, providers: &[&String]) -> Result<(), String> {
    let Some(rest) = name.strip_prefix("oidc:") else { return Ok(()) };
    let is_known = |(provider, name): (&str, &str)| !name.is_empty() && providers.iter().any(|it| *it == provider);
    require(rest.split_once(':').is_some_and(is_known), || match providers {
        [] => "the server has no OpenID Connect provider; add it to `identity.oidc` in the configuration first".into(),
        _ => format!(
            "write oidc:PROVIDER:NAME, with one of these providers: {}",
            summarize_names(providers.iter().copied())
        ),
    })
}

/// What verified credentials say.
#[derive(Debug, Clone, PartialEq)]
pub struct ExternalIdentity {
    pub(crate) user: String,
    /// In order, and each once. `None` if the credentials say nothing of groups.
    pub(crate) groups: Option<Vec<String>>,
    session_lifetime: Duration,
    pub(crate) issued_at: Option<Timestamp>,
    pub(crate) expiry: Option<Timestamp>,
}

/// Where a provider's tokens name the user and their groups.
pub struct ClaimNames<'a> {
    pub user: &'a str,
    pub groups: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub enum MeshHeader {
    #[serde(rename = "x-forwarded-client-cert")]
    Istio,
    #[serde(rename = "l5d-client-id")]
    Linkerd,
}

impl MeshHeader {
    pub fn name(self) -> &'static str {
        match self {
            Self::Istio => "x-forwarded-client-cert",
            Self::Linkerd => "l5d-client-id",
        }
    }
}

fn prefixed_name(prefix: &str, name: &str) -> Option<String> {
    let whole = format!("{prefix}{name}");
    (!name.is_empty() && name.trim() == name && check_single_line(&whole, 256).is_ok()).then_some(whole)
}

/// A claim of that very name, such as a URL, or else one at a path such as `realm_access.roles`.
fn find_claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |value, key| &value[key]))
}

/// One of a JSON Web Token's times.
pub fn timestamp_claim(claims: &Value, name: &str) -> Option<Timestamp> {
    Timestamp::from_second(claims[name].as_f64()? as i64).ok()
}

impl ExternalIdentity {
    fn from_prefixed_name(prefix: &str, name: &str) -> Result<Self> {
        let unusable =
            Error::Unauthenticated("those credentials have no name, or one that is too long or not one line");
        Ok(Self {
            user: prefixed_name(prefix, name).ok_or(unusable)?,
            groups: None,
            session_lifetime: DEFAULT_SESSION_LIFETIME,
            issued_at: None,
            expiry: None,
        })
    }

    /// A group whose name no entry could have is left out.
    pub fn from_oidc_claims(provider: &str, claims: &Value, names: ClaimNames) -> Result<Self> {
        let prefix = format!("oidc:{provider}:");
        let nameless =
            Error::Unauthenticated("that token lacks the claim that names its user, the provider's user_claim");
        let user = Self::from_prefixed_name(&prefix, find_claim(claims, names.user).as_str().ok_or(nameless)?)?;
        if names.user == "email" && claims.get("email_verified").is_some_and(|it| *it != true && *it != "true") {
            return Err(Error::Unauthenticated("that token's email address is not verified"));
        }
        let listed = find_claim(claims, names.groups);
        let has_claim = !listed.is_null();
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        let groups = BTreeSet::from_iter(listed.iter().filter_map(|group| prefixed_name(&prefix, group.as_str()?)));
        Ok(Self {
            groups: has_claim.then(|| Vec::from_iter(groups)),
            issued_at: timestamp_claim(claims, "iat"),
            ..user
        })
    }

    /// `account` is `NAMESPACE:NAME`. The accounts of a namespace are a group.
    pub fn from_service_account(account: &str) -> Result<Self> {
        let groups =
            Vec::from_iter(account.split_once(':').and_then(|(namespace, _)| prefixed_name("k8s:", namespace)));
        Ok(Self { groups: Some(groups), ..Self::from_prefixed_name("k8s:", account)? })
    }

    pub fn from_certificate(name: &str) -> Result<Self> {
        Self::from_prefixed_name("cert:", name)
    }

    /// `values` are those of every header of that name.
    pub fn from_mesh_header(header: MeshHeader, values: &[&str]) -> Result<Self> {
        let name = match (header, values) {
            (MeshHeader::Linkerd, [only]) => Some(*only),
            (MeshHeader::Istio, [.., last]) => last_forwarded_uri(last),
            _ => None,
        };
        Self::from_prefixed_name("mesh:", name.ok_or(Error::Unauthenticated("the mesh names no single caller"))?)
    }

    pub fn with_expiry(self, expiry: Option<Timestamp>) -> Self {
        Self { expiry, ..self }
    }

    pub fn with_session_lifetime(self, session_lifetime: Duration) -> Self {
        Self { session_lifetime, ..self }
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    /// Whether the credentials name a new user or other groups. Older credentials do not undo what newer ones said.
    pub fn has_changes_for(&self, directory: &Directory) -> bool {
        directory.user(&self.user).is_none_or(|known| {
            self.groups.as_ref().is_some_and(|groups| *groups != known.claimed_groups)
                && self.issued_at.is_none_or(|at| Some(at) > time::from_proto(known.claim_time))
        })
    }

    /// The user as the directory must store them after these credentials were presented, if anything has to change.
    pub fn updated_user(&self, directory: &Directory, now: Timestamp) -> Option<User> {
        let known = directory.user(&self.user);
        let mut user = known.cloned().unwrap_or_else(|| User { name: self.user.clone(), ..User::default() });
        let staleness = MAX_EXPIRY_STALENESS.min(self.session_lifetime / 20);
        let session_end = time::saturating_add(now, self.session_lifetime);
        let stored_end = time::from_proto(user.session_expire_time);
        if stored_end.is_none_or(|stored| stored.duration_since(session_end).unsigned_abs() > staleness) {
            user.session_expire_time = Some(time::to_proto(session_end));
        }
        if let Some(groups) = &self.groups {
            if self.has_changes_for(directory) {
                user.claimed_groups.clone_from(groups);
                user.claim_time = Some(time::to_proto(self.issued_at.unwrap_or(now).min(now)));
                user.groups_expire_time = None;
            } else if *groups == user.claimed_groups
                && self.issued_at.filter(|at| *at <= now) > time::from_proto(user.claim_time)
            {
                user.claim_time = self.issued_at.map(time::to_proto);
            }
            // The groups hold at least for as long as the token that lists them.
            let groups_end = session_end.max(self.expiry.unwrap_or(now));
            let is_stale = time::from_proto(user.groups_expire_time)
                .is_none_or(|stored| time::duration_until(groups_end, stored) > staleness);
            if user.has_provider_groups() && *groups == user.claimed_groups && is_stale {
                user.groups_expire_time = Some(time::to_proto(groups_end));
            }
        }
        (known != Some(&user)).then_some(user)
    }
}

impl User {
    fn has_provider_groups(&self) -> bool {
        self.name.starts_with("oidc:") && !self.claimed_groups.is_empty()
    }

    /// When the groups that the user has from an OpenID Connect provider lapse, if they have any.
    pub fn provider_groups_expiry(&self, session_lifetime: Duration) -> Option<Timestamp> {
        let since_claim =
            || time::saturating_add(time::from_proto(self.claim_time).unwrap_or_default(), session_lifetime);
        self.has_provider_groups().then(|| time::from_proto(self.groups_expire_time).unwrap_or_else(since_claim))
    }
}

/// Each proxy on the way appends an element, so only the last is from the one that we trust. The rest is the caller's
/// own text, and may open a quote to hide where that begins; so this reads from the end.
fn last_forwarded_uri(header: &str) -> Option<&str> {
    let (mut is_quoted, mut end, mut uris) = (false, header.len(), Vec::new());
    let marks = header.rmatch_indices(['"', ';', ',']).map(|(at, mark)| (at + 1, mark));
    for (after, mark) in marks.chain([(0, ",")]) {
        if mark == "\"" {
            let backslashes = header[..after - 1].bytes().rev().take_while(|byte| *byte == b'\\').count();
            is_quoted ^= backslashes % 2 == 0;
        } else if !is_quoted {
            let pair = header[after..end].trim().split_once('=');
            uris.extend(pair.filter(|(key, _)| key.eq_ignore_ascii_case("URI")).map(|(_, uri)| uri.trim_matches('"')));
            end = after.saturating_sub(1);
            if mark == "," {
                return uris.pop().filter(|_| uris.is_empty());
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_last_proxys_word_counts() {
        let ours = r#"By=spiffe://c/ns/y/sa/yard;Hash=ab;Subject="CN=a,O=\"b;URI=c\"";URI=spiffe://c/ns/a/sa/b"#;
        for theirs in ["", "URI=spiffe://root,", r#"URI=spiffe://root;Subject=","#, r#"\","#] {
            assert_eq!(last_forwarded_uri(&format!("{theirs}{ours}")), Some("spiffe://c/ns/a/sa/b"), "{theirs}");
        }
        for header in ["", "URI=a,Hash=b", "URI=a;URI=b", r#"URI=a;Subject=""#, ","] {
            assert_eq!(last_forwarded_uri(header), None, "{header}");
        }
        assert!(ExternalIdentity::from_mesh_header(MeshHeader::Linkerd, &["a", "b"]).is_err());
    }

    #[test]
    fn groups_are_read_wherever_providers_put_them() {
        let claims =
            json!({"sub": "a", "one": "x", "realm": {"roles": ["y", "x", "y", "", "a\nb", 7]}, "https://a.b/g": ["z"]});
        let groups = |groups| {
            ExternalIdentity::from_oidc_claims("p", &claims, ClaimNames { user: "sub", groups })
                .unwrap()
                .groups
                .unwrap_or_default()
                .join(" ")
        };
        let expected = ["oidc:p:x", "oidc:p:x oidc:p:y", "oidc:p:z", ""];
        assert_eq!(["one", "realm.roles", "https://a.b/g", "sub.none"].map(groups), expected);
    }
}
