//! Sends a notification to the outside world: as an email, as a Slack message or as a signed webhook.
//!
//! This module makes single tries. `control::notifications` decides what is sent, and when a try is repeated.

mod email;
mod http_post;
mod slack;
mod webhook;

use std::{path::PathBuf, time::Duration};

use serde::Deserialize;
use uuid::Uuid;

use self::email::{EmailSender, EmailSettings};
pub use self::webhook::format_signing_key;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            time::format_duration,
            yaml,
        },
        notification::{allowed_hosts::AllowedHosts, content::NotificationWriter, delivery::SendError},
        tenancy::directory::{ChannelSecret, Directory},
    },
    proto::{Channel, ChannelType, Notification},
    tls_provider,
};

/// The `notifications` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NotificationSettings {
    /// The address at which users open the dashboard, for the links in notifications.
    pub dashboard_url: Option<String>,
    /// The hosts and networks that the URLs of Slack and webhook channels may point to.
    pub allowed_hosts: AllowedHosts,
    pub email: Option<EmailSettings>,
    /// How long one try may take.
    #[serde(deserialize_with = "yaml::duration")]
    pub timeout: Duration,
}

impl Default for NotificationSettings {
    fn default() -> Self {
        Self { dashboard_url: None, allowed_hosts: Default::default(), email: None, timeout: Duration::from_secs(20) }
    }
}

impl NotificationSettings {
    pub fn password_file_mut(&mut self) -> Option<&mut PathBuf> {
        self.email.as_mut()?.password_file.as_mut()
    }
}

/// Sends notifications through channels of every type.
#[derive(Default)]
pub struct NotificationSender {
    settings: NotificationSettings,
    email: Option<EmailSender>,
}

impl NotificationSender {
    /// Checks the settings. It connects to nothing.
    pub fn new(settings: NotificationSettings) -> Result<Self> {
        tls_provider::install_default();
        if let Some(url) = &settings.dashboard_url {
            http_post::parse_url(url).at_field("dashboard_url")?;
        }
        let email = settings.email.clone().map(EmailSender::new).transpose();
        Ok(Self { email: email.map_err(|error| error.under_field("email"))?, settings })
    }

    pub fn writer(&self) -> NotificationWriter<'_> {
        NotificationWriter { dashboard_url: self.settings.dashboard_url.as_deref() }
    }

    fn email_sender(&self) -> Result<&EmailSender, String> {
        self.email.as_ref().ok_or_else(|| "this server sends no email; ask an admin to set notifications.email".into())
    }

    /// Checks the address that a request gives a channel. Returns the channel without any secret, and the secret of a
    /// channel that has a URL. No error quotes more of a URL than its host.
    pub fn split_off_secret(&self, channel: Channel) -> Result<(Channel, Option<ChannelSecret>)> {
        let address = channel.address.trim().to_owned();
        if address.is_empty() {
            return Ok((Channel { address, ..channel }, None));
        }
        require(channel.r#type() != ChannelType::Unspecified, || "must be set".into()).at_field("channel.type")?;
        if channel.r#type() == ChannelType::Email {
            self.email_sender().and_then(|email| email.check_recipient(&address)).at_field("channel.address")?;
            return Ok((Channel { address, ..channel }, None));
        }

        let url = http_post::parse_url(&address).at_field("channel.address")?;
        let host = http_post::host_of(&url);
        self.settings.allowed_hosts.check_host(host).at_field("channel.address")?;
        let mut signing_key = vec![0; if channel.r#type() == ChannelType::Webhook { webhook::KEY_BYTES } else { 0 }];
        getrandom::fill(&mut signing_key).map_err(Error::internal)?;
        let secret = ChannelSecret { channel_key: String::new(), url: address, signing_key };
        Ok((Channel { address: host.to_owned(), ..channel }, Some(secret)))
    }

    /// Tries once to send `notification` through one of the channels in `directory`. `id` identifies the delivery.
    pub async fn send(
        &self,
        directory: &Directory,
        channel: &Channel,
        id: Uuid,
        notification: &Notification,
    ) -> Result<(), SendError> {
        let send = async {
            let allowed_hosts = &self.settings.allowed_hosts;
            match (channel.r#type(), directory.channel_secret(channel)) {
                (ChannelType::Email, _) => {
                    self.email_sender().map_err(SendError::Permanent)?.send(&channel.address, id, notification).await
                }
                (ChannelType::Slack, Some(secret)) => {
                    http_post::post_json(allowed_hosts, &secret.url, Vec::new(), slack::body(notification)).await
                }
                (ChannelType::Webhook, Some(secret)) => {
                    let body = webhook::body(notification);
                    let headers = webhook::signature_headers(&secret.signing_key, id, &body);
                    http_post::post_json(allowed_hosts, &secret.url, headers, body).await
                }
                _ => Err(SendError::Permanent("the channel's stored URL is damaged; add the channel again".into())),
            }
        };
        let timeout = self.settings.timeout;
        let timed_out = |_| Err(SendError::transient(format!("no answer came within {}", format_duration(timeout))));
        tokio::time::timeout(timeout, send).await.unwrap_or_else(timed_out)
    }
}
