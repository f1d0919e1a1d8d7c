//! Implements `yard notify`, which manages the channels through which a user or a virtual cluster is told about tasks.

use std::process::ExitCode;

use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        input::secret_input::read_secret_input,
        output::print::{FULL_TIME_FORMAT, format_local_time, format_table, sanitize_for_terminal},
    },
    domain::spec::notify_field::NotifiedEvent,
    proto::*,
};

/// The subcommands of `yard notify`.
#[derive(clap::Subcommand)]
pub enum NotifyCommand {
    /// Add a channel, or replace the channel of the same name
    Add(AddChannelArgs),
    /// Choose the events that a channel is told about when a task's spec has no `notify`
    On {
        /// The channel's name
        name: String,
        /// The events, such as failed,stalled, or none
        #[arg(required = true, value_delimiter = ',')]
        events: Vec<String>,
        #[command(flatten)]
        owner: ChannelOwnerArgs,
    },
    /// List the channels, without their URLs
    List(ChannelOwnerArgs),
    /// Send a test message through a channel
    Test {
        /// The channel's name
        name: String,
        #[command(flatten)]
        owner: ChannelOwnerArgs,
    },
    /// List the messages of the last seven days, newest first, and say why any has not arrived
    Deliveries {
        /// List only the messages whose last try has failed
        #[arg(long)]
        failed: bool,
        /// The most messages to list
        #[arg(long, default_value = "50", value_parser = clap::value_parser!(i32).range(1..))]
        limit: i32,
        #[command(flatten)]
        owner: ChannelOwnerArgs,
    },
    /// Delete a channel
    Delete {
        /// The channel's name
        name: String,
        #[command(flatten)]
        owner: ChannelOwnerArgs,
    },
}

/// The flag that selects a virtual cluster's channels in place of the user's own.
#[derive(clap::Args)]
pub struct ChannelOwnerArgs {
    /// Use the channels of this virtual cluster, which are told about all of its tasks [default: your own channels]
    #[arg(long, default_value = "", hide_default_value = true)]
    vc: String,
}

/// The arguments of `yard notify add`.
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("type").required(true)))]
pub struct AddChannelArgs {
    /// The channel's name, by which a spec's `notify.to` refers to it
    name: String,
    /// Send email to this address
    #[arg(long, value_name = "ADDRESS", group = "type")]
    email: Option<String>,
    /// Post to one of Slack's incoming webhooks, whose URL is read from standard input or a prompt
    #[arg(long, group = "type")]
    slack: bool,
    /// Post signed JSON to a URL that is read from standard input or a prompt. Prints the signing key once
    #[arg(long, group = "type")]
    webhook: bool,
    /// The events to be told about: awaiting_approval, started, stalled, retried, preempted, idle, succeeded, failed,
    /// killed, node_quarantined, or none [default: failed, stalled and idle, and node_quarantined for a cluster admin.
    /// With --vc: awaiting_approval. A channel that is replaced keeps its events]
    #[arg(long, value_name = "EVENTS", value_delimiter = ',')]
    on: Vec<String>,
    /// Catches a URL given on the command line, so that no error message repeats it
    #[arg(hide = true)]
    stray: Vec<String>,
    #[command(flatten)]
    owner: ChannelOwnerArgs,
}

impl AddChannelArgs {
    async fn into_channel(self, client: &ApiClient) -> Result<Channel> {
        if !self.stray.is_empty() || self.name.contains("://") {
            let problem =
                "give only the channel's name, and pass a URL on standard input: others can see a command line";
            return Err(CliError::Message(problem.into()));
        }
        let (channel_type, address) = match self.email {
            Some(address) => (ChannelType::Email, address),
            None if self.slack => (ChannelType::Slack, read_secret_input("URL")?),
            None => (ChannelType::Webhook, read_secret_input("URL")?),
        };
        let on = if self.on.is_empty() { default_events(client, &self.owner.vc, &self.name).await? } else { self.on };
        let virtual_cluster = self.owner.vc;
        Ok(Channel { name: self.name, virtual_cluster, r#type: channel_type.into(), address, on, ..Channel::default() })
    }
}

/// Returns the events of the stored channel `name`, or else the usual events for a new channel.
async fn default_events(client: &ApiClient, vc: &str, name: &str) -> Result<Vec<String>> {
    let request = ListChannelsRequest { virtual_cluster: vc.to_owned(), ..ListChannelsRequest::default() };
    let channels = client.check_reply(client.notifications().list_channels(request).await)?.channels;
    if let Some(stored) = channels.into_iter().find(|channel| channel.name == name && channel.create_time.is_some()) {
        return Ok(stored.on);
    }

    let mut events = vec![NotifiedEvent::AwaitingApproval];
    if vc.is_empty() {
        events = vec![NotifiedEvent::Failed, NotifiedEvent::Stalled, NotifiedEvent::Idle];
        let aces = client.check_reply(client.identity().who_am_i(WhoAmIRequest {}).await)?.aces;
        let is_cluster_admin = aces.iter().any(|ace| ace.level() == Level::Admin && ace.vc_and_task() == ["", ""]);
        events.extend(is_cluster_admin.then_some(NotifiedEvent::NodeQuarantined));
    }
    Ok(events.into_iter().map(|event| event.as_str().to_owned()).collect())
}

fn channels_table<'a>(channels: impl IntoIterator<Item = &'a Channel>) -> String {
    let row = |channel: &Channel| {
        let channel_type = channel.r#type().as_str_name().trim_start_matches("CHANNEL_TYPE_").to_lowercase();
        let events = if channel.on.is_empty() { "none".into() } else { channel.on.join(",") };
        [channel.name.clone(), channel_type, channel.address.clone(), events, channel.user.clone()]
    };
    format_table(["NAME", "TYPE", "TO", "ON", "USER"], channels.into_iter().map(row))
}

fn delivery_row(delivery: &Delivery) -> [String; 7] {
    [
        format_local_time(delivery.create_time, FULL_TIME_FORMAT),
        delivery.channel.clone(),
        delivery.state().as_str_name().trim_start_matches("DELIVERY_STATE_").to_owned(),
        delivery.tries.to_string(),
        format_local_time(delivery.next_try_time, "%T"),
        delivery.subject.clone(),
        delivery.error.clone(),
    ]
}

async fn put_channel(client: &ApiClient, global_flags: &GlobalFlags, channel: Channel) -> Result<ExitCode> {
    let reply = client.notifications().put_channel(PutChannelRequest { channel: Some(channel) }).await;
    global_flags.print_reply(&client.check_reply(reply)?, |reply| match reply.signing_key.as_str() {
        "" => channels_table(&reply.channel),
        key => format!("{}\n\nThe signing key is shown only this once:\n{key}", channels_table(&reply.channel)),
    })
}

impl ExecutableSubcommand for NotifyCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut service = client.notifications();
        match self {
            Self::Add(args) => put_channel(client, global_flags, args.into_channel(client).await?).await,
            Self::On { name, events, owner } => {
                let channel = Channel { name, virtual_cluster: owner.vc, on: events, ..Channel::default() };
                put_channel(client, global_flags, channel).await
            }
            Self::List(owner) => {
                let reply = all_pages!(
                    client,
                    service.list_channels(ListChannelsRequest { virtual_cluster: owner.vc }),
                    channels
                );
                global_flags.print_reply(&reply, |reply| channels_table(&reply.channels))
            }
            Self::Test { name, owner } => {
                let summary = sanitize_for_terminal(&format!("Channel {name} has accepted a test message."));
                let reply = service.test_channel(TestChannelRequest { name, virtual_cluster: owner.vc }).await;
                global_flags.print_reply(&client.check_reply(reply)?, |_| summary)
            }
            Self::Deliveries { failed, limit, owner } => {
                let reply = all_pages!(
                    client,
                    service.list_deliveries(ListDeliveriesRequest { virtual_cluster: owner.vc, failed: failed }),
                    deliveries,
                    limit
                );
                let header = ["QUEUED", "CHANNEL", "STATE", "TRIES", "NEXT TRY", "SUBJECT", "ERROR"];
                global_flags
                    .print_reply(&reply, |reply| format_table(header, reply.deliveries.iter().map(delivery_row)))
            }
            Self::Delete { name, owner } => {
                let request = DeleteChannelRequest { name: name.clone(), virtual_cluster: owner.vc };
                global_flags.print_deleted(
                    &client.check_reply(service.delete_channel(request).await)?,
                    "channel",
                    &name,
                )
            }
        }
    }
}
