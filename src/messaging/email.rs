//! Sends notifications as plain-text email through an SMTP relay.

use std::path::PathBuf;

use lettre::{
    Address, AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor,
    message::{
        Mailbox,
        header::{ContentType, HeaderName, HeaderValue},
    },
};
use serde::Deserialize;
use uuid::Uuid;

use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            yaml,
        },
        notification::delivery::SendError,
        quoted,
    },
    proto::Notification,
    text_file,
};

/// The `notifications.email` section of the configuration.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EmailSettings {
    host: String,
    /// The relay's port. With 0, it is the usual port for `tls`.
    #[serde(deserialize_with = "yaml::count")]
    port: u16,
    tls: SmtpTls,
    /// The sender, such as `Marshalyard <yard@example.com>`.
    from: String,
    username: Option<String>,
    #[serde(deserialize_with = "yaml::some_path")]
    pub(super) password_file: Option<PathBuf>,
    /// The domains that users may have email sent to, where `*` is any domain. The default is the sender's domain.
    allowed_domains: Vec<String>,
}

/// How the connection to the relay is encrypted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SmtpTls {
    /// The connection must be upgraded with STARTTLS before anything is sent.
    #[default]
    Starttls,
    /// The connection starts with TLS.
    Implicit,
    None,
}

pub struct EmailSender {
    transport: AsyncSmtpTransport<Tokio1Executor>,
    from: Mailbox,
    allowed_domains: Vec<String>,
}

impl EmailSender {
    pub fn new(settings: EmailSettings) -> Result<Self> {
        let EmailSettings { host, port, tls, from, username, password_file, mut allowed_domains } = settings;
        require(!host.is_empty() && !host.contains(['/', ' ']), || "must be the name of an SMTP server".into())
            .at_field("host")?;
        require(!host.contains(':') || host.parse::<std::net::Ipv6Addr>().is_ok(), || {
            "must not have a port; put that in `port`".into()
        })
        .at_field("host")?;
        for domain in allowed_domains.iter().filter(|domain| *domain != "*") {
            let not_a_domain = |_| format!("{} is not a domain; write it like example.com", quoted(domain));
            Address::new("user", domain).map_err(not_a_domain).at_field("allowed_domains")?;
        }
        require(!from.is_empty(), || "is missing; write the sender's address".into()).at_field("from")?;
        let not_an_address = |_| format!("{} is not an address; write it like yard@example.com", quoted(&from));
        let from: Mailbox = from.parse().map_err(not_an_address).at_field("from")?;
        if allowed_domains.is_empty() {
            allowed_domains.push(from.email.domain().to_owned());
        }

        let builder = match tls {
            SmtpTls::Starttls => AsyncSmtpTransport::<Tokio1Executor>::starttls_relay(&host),
            SmtpTls::Implicit => AsyncSmtpTransport::<Tokio1Executor>::relay(&host),
            SmtpTls::None => Ok(AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(&host)),
        };
        let mut builder = builder.map_err(|error| error.to_string()).at_field("host")?;
        if port != 0 {
            builder = builder.port(port);
        }
        require(username.is_some() == password_file.is_some(), || "goes together with `password_file`".into())
            .at_field("username")?;
        if let Some((username, file)) = username.zip(password_file) {
            require(tls != SmtpTls::None, || "is `none`, so the password would be sent in the clear".into())
                .at_field("tls")?;
            let password = text_file::read(&file).at_field("password_file")?;
            builder = builder.credentials((username, password.trim_end_matches(['\r', '\n']).to_owned()).into());
        }
        Ok(Self { transport: builder.build(), from, allowed_domains })
    }

    /// Parses an address that a user has given. The domains are limited, so that the server is no relay for spam.
    pub fn check_recipient(&self, text: &str) -> Result<Address, String> {
        let address: Address = text.parse().map_err(|_| format!("{} is not an email address", quoted(text)))?;
        let is_allowed = |domain: &String| domain == "*" || domain.eq_ignore_ascii_case(address.domain());
        require(self.allowed_domains.iter().any(is_allowed), || {
            format!("this server sends email only to {}; ask an admin", self.allowed_domains.join(", "))
        })?;
        Ok(address)
    }

    pub async fn send(&self, recipient: &str, id: Uuid, notification: &Notification) -> Result<(), SendError> {
        let Notification { subject, message, log_tail, url, .. } = notification;
        let mut body = format!("{subject}.\n\n{message}\n");
        if !url.is_empty() {
            body += &format!("\n{url}\n");
        }
        if !log_tail.is_empty() {
            body += &format!("\nThe log ends with:\n\n    {}\n", log_tail.replace('\n', "\n    "));
        }

        // A mail reader would decode a name such as `=?utf-8?q?...?=`. The invisible word joiner prevents that.
        let subject = subject.replace(char::is_control, " ").replace("=?", "=\u{2060}?");
        let email = Message::builder()
            .from(self.from.clone())
            .to(self.check_recipient(recipient).map_err(SendError::Permanent)?.into())
            .subject(format!("[Marshalyard] {subject}"))
            .message_id(Some(format!("<{id}@{}>", self.from.email.domain())))
            .header(ContentType::TEXT_PLAIN)
            // This header tells out-of-office responders not to answer.
            .raw_header(HeaderValue::new(HeaderName::new_from_ascii_str("Auto-Submitted"), "auto-generated".into()))
            .body(body)
            .map_err(|error| SendError::Permanent(error.to_string()))?;

        self.transport.send(email).await.map(drop).map_err(|error| {
            // The client itself gives up if the SMTP server lacks STARTTLS, or a way to log in that the client knows.
            let hint =
                if error.is_client() { "; check the settings in notifications.email, such as `tls`" } else { "" };
            let message = format!("the SMTP server did not take the email: {error}{hint}");
            // The codes 53x refuse the server's own credentials, which an admin can repair while the email waits.
            let is_refused_login = error.status().is_some_and(|code| u16::from(code) / 10 == 53);
            if error.is_permanent() && !is_refused_login {
                SendError::Permanent(message)
            } else {
                SendError::transient(message)
            }
        })
    }
}
