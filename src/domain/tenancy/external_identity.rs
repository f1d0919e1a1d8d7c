//! Turns the verified credentials of another identity system into a user and that user's groups.
//!
//! Each source of identity has its own prefix: `oidc:PROVIDER:`, `k8s:`, `cert:` or `mesh:`. The server makes no token
//! of its own for a name with such a prefix. So no source can identify a caller as a user of another source. For
//! example, a certificate for `admin` identifies the user `cert:admin`, who has none of the rights of `admin`.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::directory::Directory;
use crate::{
    domain::{
        Error, Result,
        base::{error::require, text::check_single_line, time},
        summarize_names,
    },
    proto::User,
};

/// The default for how long a user keeps their browser sessions, and the groups that an OpenID Connect provider gave
/// them, after they last presented valid credentials.
pub const DEFAULT_SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// How far an OpenID Connect provider's clock may differ from this server's.
pub const CLOCK_SKEW_LEEWAY: Duration = Duration::from_secs(30);
/// How far a user's stored expiry times may be off before they are rewritten, so that most calls write nothing. If a
/// twentieth of the session lifetime is shorter, that applies instead.
const MAX_EXPIRY_STALENESS: Duration = Duration::from_secs(5 * 60);
const EXTERNAL_NAME_PREFIXES: [&str; 4] = ["oidc:", "k8s:", "cert:", "mesh:"];

/// Whether `name` belongs to a user or a group from another identity system.
pub fn is_external_name(name: &str) -> bool {
    EXTERNAL_NAME_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Checks that a name which starts with `oidc:` has the form `oidc:PROVIDER:NAME`, with one of the server's
/// `providers`. Any other such name could never belong to anyone, and is most likely mistyped.
pub fn check_oidc_provider(name: &str, providers: &[&String]) -> Result<(), String> {
    let Some(rest) = name.strip_prefix("oidc:") else { return Ok(()) };
    let is_valid = rest
        .split_once(':')
        .is_some_and(|(provider, name)| !name.is_empty() && providers.iter().any(|configured| *configured == provider));
    require(is_valid, || match providers {
        [] => "the server has no OpenID Connect provider; add it to `identity.oidc` in the configuration first".into(),
        _ => format!(
            "write oidc:PROVIDER:NAME, with one of these providers: {}",
            summarize_names(providers.iter().copied())
        ),
    })
}

/// What verified credentials from another identity system say about their holder. All names have the source's prefix.
#[derive(Debug, Clone, PartialEq)]
pub struct ExternalIdentity {
    pub(crate) user: String,
    /// The user's groups, sorted and without repeats. `None` if the credentials say nothing about groups.
    pub(crate) groups: Option<Vec<String>>,
    /// How long the user's browser sessions and groups outlast the moment at which these credentials are presented.
    session_lifetime: Duration,
    pub(crate) issued_at: Option<Timestamp>,
    pub(crate) expiry: Option<Timestamp>,
}

/// The names of the two claims in an OpenID Connect token that hold the user and the user's groups.
pub struct ClaimNames<'a> {
    pub user: &'a str,
    pub groups: &'a str,
}

/// The header in which a service mesh's proxy names the caller.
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

/// Returns `name` with `prefix` before it, or `None` if the result could not be the name of a user or a group.
fn prefixed_name(prefix: &str, name: &str) -> Option<String> {
    let prefixed = format!("{prefix}{name}");
    (!name.is_empty() && name.trim() == name && check_single_line(&prefixed, 256).is_ok()).then_some(prefixed)
}

/// Finds the claim with exactly this name, which may be a URL with dots in it. Failing that, reads `name` as a path
/// such as `realm_access.roles`. A missing claim is `Null`.
fn find_claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |value, key| &value[key]))
}

/// Reads a claim of a JSON Web Token that holds a time, such as `iat` or `exp`.
pub fn timestamp_claim(claims: &Value, name: &str) -> Option<Timestamp> {
    Timestamp::from_second(claims[name].as_f64()? as i64).ok()
}

impl ExternalIdentity {
    fn from_prefixed_name(prefix: &str, name: &str) -> Result<Self> {
        let unusable =
            Error::Unauthenticated("those credentials have no name, or a name that is too long or not one line");
        Ok(Self {
            user: prefixed_name(prefix, name).ok_or(unusable)?,
            groups: None,
            session_lifetime: DEFAULT_SESSION_LIFETIME,
            issued_at: None,
            expiry: None,
        })
    }

    /// Reads the user and the groups from the claims of an OpenID Connect token. A group whose name is not valid here,
    /// such as a name with a line break, is left out.
    pub fn from_oidc_claims(provider: &str, claims: &Value, names: ClaimNames) -> Result<Self> {
        let prefix = format!("oidc:{provider}:");
        let no_user_claim =
            Error::Unauthenticated("that token lacks the claim that names its user, the provider's user_claim");
        let user_name = find_claim(claims, names.user).as_str().ok_or(no_user_claim)?;
        let identity = Self::from_prefixed_name(&prefix, user_name)?;

        let is_email_unverified = claims.get("email_verified").is_some_and(|value| *value != true && *value != "true");
        if names.user == "email" && is_email_unverified {
            return Err(Error::Unauthenticated("that token's email address is not verified"));
        }

        // The claim is either a list of groups or a single group.
        let groups_claim = find_claim(claims, names.groups);
        let listed = groups_claim.as_array().map_or(std::slice::from_ref(groups_claim), Vec::as_slice);
        let groups = BTreeSet::from_iter(listed.iter().filter_map(|group| prefixed_name(&prefix, group.as_str()?)));
        Ok(Self {
            groups: (!groups_claim.is_null()).then(|| Vec::from_iter(groups)),
            issued_at: timestamp_claim(claims, "iat"),
            ..identity
        })
    }

    /// Identifies a Kubernetes service account, given as `NAMESPACE:NAME`. The accounts of a namespace form a group.
    pub fn from_service_account(account: &str) -> Result<Self> {
        let groups =
            Vec::from_iter(account.split_once(':').and_then(|(namespace, _)| prefixed_name("k8s:", namespace)));
        Ok(Self { groups: Some(groups), ..Self::from_prefixed_name("k8s:", account)? })
    }

    /// Identifies the holder of a client certificate that was issued for `name`.
    pub fn from_certificate(name: &str) -> Result<Self> {
        Self::from_prefixed_name("cert:", name)
    }

    /// Identifies the caller that a service mesh names. `values` has the value of every header called `header`.
    pub fn from_mesh_header(header: MeshHeader, values: &[&str]) -> Result<Self> {
        let name = match (header, values) {
            (MeshHeader::Linkerd, [only]) => Some(*only),
            (MeshHeader::Istio, [.., last]) => last_forwarded_uri(last),
            _ => None,
        };
        Self::from_prefixed_name(
            "mesh:",
            name.ok_or(Error::Unauthenticated("the service mesh names no single caller"))?,
        )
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

    /// Whether the credentials name a new user, or list groups that differ from the user's stored groups. The groups
    /// count only if these credentials are newer than the stored `claim_time`, or have no issue time, so that old
    /// credentials cannot undo a change.
    pub fn has_changes_for(&self, directory: &Directory) -> bool {
        let Some(stored) = directory.user(&self.user) else { return true };
        let has_other_groups = self.groups.as_ref().is_some_and(|groups| *groups != stored.claimed_groups);
        let is_newer = self.issued_at.is_none_or(|issued_at| Some(issued_at) > time::from_proto(stored.claim_time));
        has_other_groups && is_newer
    }

    /// Returns the user as the directory must store them now that these credentials have been presented, or `None` if
    /// nothing has to change.
    ///
    /// `claimed_groups` are the groups that the user's newest credentials listed, and `claim_time` is when those
    /// credentials were issued.
    pub fn updated_user(&self, directory: &Directory, now: Timestamp) -> Option<User> {
        let stored = directory.user(&self.user);
        let mut user = stored.cloned().unwrap_or_else(|| User { name: self.user.clone(), ..User::default() });
        let max_staleness = MAX_EXPIRY_STALENESS.min(self.session_lifetime / 20);

        let session_end = time::saturating_add(now, self.session_lifetime);
        let stored_session_end = time::from_proto(user.session_expire_time);
        if stored_session_end.is_none_or(|end| end.duration_since(session_end).unsigned_abs() > max_staleness) {
            user.session_expire_time = Some(time::to_proto(session_end));
        }

        if let Some(groups) = &self.groups {
            if self.has_changes_for(directory) {
                user.claimed_groups.clone_from(groups);
                user.claim_time = Some(time::to_proto(self.issued_at.unwrap_or(now).min(now)));
                user.groups_expire_time = None;
            } else if *groups == user.claimed_groups
                && self.issued_at.filter(|issued_at| *issued_at <= now) > time::from_proto(user.claim_time)
            {
                // Newer credentials confirm the groups, so no credentials from before them may change the groups.
                user.claim_time = self.issued_at.map(time::to_proto);
            }

            // The groups stay valid at least for as long as the token that lists them.
            let groups_end = session_end.max(self.expiry.unwrap_or(now));
            let is_stale = time::from_proto(user.groups_expire_time)
                .is_none_or(|stored_end| time::duration_until(groups_end, stored_end) > max_staleness);
            if user.has_provider_groups() && *groups == user.claimed_groups && is_stale {
                user.groups_expire_time = Some(time::to_proto(groups_end));
            }
        }

        (stored != Some(&user)).then_some(user)
    }
}

impl User {
    /// Whether the user comes from an OpenID Connect provider, and that provider has listed groups for the user.
    fn has_provider_groups(&self) -> bool {
        self.name.starts_with("oidc:") && !self.claimed_groups.is_empty()
    }

    /// When the user loses the groups that an OpenID Connect provider listed for them. `None` if there are no such
    /// groups.
    pub fn provider_groups_expiry(&self, session_lifetime: Duration) -> Option<Timestamp> {
        let lifetime_after_claim =
            || time::saturating_add(time::from_proto(self.claim_time).unwrap_or_default(), session_lifetime);
        self.has_provider_groups()
            .then(|| time::from_proto(self.groups_expire_time).unwrap_or_else(lifetime_after_claim))
    }
}

/// Returns the `URI` of the last element of an `x-forwarded-client-cert` header, if that element has exactly one `URI`.
///
/// The header looks like `Hash=ab;URI=spiffe://a,Hash=cd;Subject="CN=b,O=c";URI=spiffe://b`: commas separate elements,
/// and semicolons separate pairs. Each proxy on the way appends an element, so only the last element comes from the
/// proxy that the server trusts. The rest is the caller's own text, which may open a quote to hide where the last
/// element begins. So the header is read from its end.
fn last_forwarded_uri(header: &str) -> Option<&str> {
    let mut is_quoted = false;
    let mut pair_end = header.len();
    let mut uris = Vec::new();

    // Each delimiter comes with the position just after it. The start of the header counts as a comma.
    let delimiters = header.rmatch_indices(['"', ';', ',']).map(|(position, delimiter)| (position + 1, delimiter));
    for (after_delimiter, delimiter) in delimiters.chain([(0, ",")]) {
        if delimiter == "\"" {
            // A quote after an odd number of backslashes is escaped.
            let backslashes = header[..after_delimiter - 1].bytes().rev().take_while(|byte| *byte == b'\\').count();
            is_quoted ^= backslashes % 2 == 0;
        } else if !is_quoted {
            if let Some((key, value)) = header[after_delimiter..pair_end].trim().split_once('=')
                && key.eq_ignore_ascii_case("URI")
            {
                uris.push(value.trim_matches('"'));
            }
            pair_end = after_delimiter.saturating_sub(1);
            if delimiter == "," {
                return if uris.len() == 1 { uris.pop() } else { None };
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
    fn only_the_element_that_the_last_proxy_added_names_the_caller() {
        let trusted = r#"By=spiffe://c/ns/y/sa/yard;Hash=ab;Subject="CN=a,O=\"b;URI=c\"";URI=spiffe://c/ns/a/sa/b"#;
        for forged in ["", "URI=spiffe://root,", r#"URI=spiffe://root;Subject=","#, r#"\","#] {
            assert_eq!(last_forwarded_uri(&format!("{forged}{trusted}")), Some("spiffe://c/ns/a/sa/b"), "{forged}");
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
