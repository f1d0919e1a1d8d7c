//! Implements NotificationService: the channels through which users and virtual clusters are told about tasks, and the
//! deliveries to those channels.

use std::sync::Arc;

use tonic::Request;
use uuid::Uuid;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response},
    clock,
    domain::{
        Error,
        base::{error::AtField, id::parse_cursor, time},
        notification::recipients::check_channel_user,
        tenancy::{access::Caller, audit::AuditEntry},
    },
    messaging::format_signing_key,
    proto::{notification_service_server::NotificationService, *},
};

/// The handlers of NotificationService.
pub struct NotificationApi(pub Arc<Api>);

fn channel_audit_entry(caller: &Caller, vc: &str, name: &str) -> AuditEntry {
    caller.audit_entry(format!("channel {name}")).in_vc(caller.directory().vc(vc))
}

#[tonic::async_trait]
impl NotificationService for NotificationApi {
    async fn put_channel(&self, request: Request<PutChannelRequest>) -> RpcResult<PutChannelResponse> {
        let (caller, request) = caller_and_message(request)?;
        let channel = request.channel.unwrap_or_default();
        let audit_entry = channel_audit_entry(&caller, &channel.virtual_cluster, &channel.name);
        let checked = (caller.list_channels(&channel.virtual_cluster))
            .and_then(|_| self.0.control.sender.split_off_secret(channel));
        let (channel, secret) = self.0.audit_if_refused(audit_entry.clone(), checked).await?;

        let signing_key = secret.as_ref().map(|secret| &secret.signing_key).filter(|key| !key.is_empty());
        let signing_key = signing_key.map(|key| format_signing_key(key)).unwrap_or_default();
        let audit_entry = audit_entry.with_detail(&channel);
        let channel = self.0.edit_directory(&caller, audit_entry, |editor| editor.put_channel(channel, secret)).await?;
        ok_response(PutChannelResponse { channel: Some(channel), signing_key })
    }

    async fn list_channels(&self, request: Request<ListChannelsRequest>) -> RpcResult<ListChannelsResponse> {
        let (caller, ListChannelsRequest { page_size, page_token, virtual_cluster }) = caller_and_message(request)?;
        let (channels, next_page_token) =
            self.0.paginate(&caller.list_channels(&virtual_cluster)?, page_size, &page_token)?;
        ok_response(ListChannelsResponse { channels, next_page_token })
    }

    async fn delete_channel(&self, request: Request<DeleteChannelRequest>) -> RpcResult<DeleteChannelResponse> {
        let (caller, DeleteChannelRequest { name, virtual_cluster }) = caller_and_message(request)?;
        let audit_entry = channel_audit_entry(&caller, &virtual_cluster, &name);
        self.0
            .edit_directory(&caller, audit_entry, move |editor| editor.delete_channel(&virtual_cluster, &name))
            .await?;
        ok_response(DeleteChannelResponse {})
    }

    async fn test_channel(&self, request: Request<TestChannelRequest>) -> RpcResult<TestChannelResponse> {
        let (caller, TestChannelRequest { name, virtual_cluster }) = caller_and_message(request)?;
        let audit_entry = channel_audit_entry(&caller, &virtual_cluster, &name);
        let channel =
            self.0.audit_if_refused(audit_entry.clone(), caller.find_channel(&virtual_cluster, &name)).await?;
        self.0.store.record_audit_entry(audit_entry, None).await?;

        check_channel_user(caller.directory(), &channel)?;
        let sender = &self.0.control.sender;
        let message = sender.writer().test_message(caller.user(), time::to_proto(clock::now()));
        let sent = sender.send(caller.directory(), &channel, Uuid::new_v4(), &message).await;
        sent.map_err(|error| Error::refused(format!("the test message was not delivered: {error}")))?;
        ok_response(TestChannelResponse {})
    }

    async fn list_deliveries(&self, request: Request<ListDeliveriesRequest>) -> RpcResult<ListDeliveriesResponse> {
        let (caller, ListDeliveriesRequest { page_size, page_token, virtual_cluster, failed }) =
            caller_and_message(request)?;
        let before = parse_cursor(&page_token).at_field("page_token")?;
        let max_rows = self.0.effective_page_size(page_size)?;
        let permit = caller.authorize_delivery_list(&virtual_cluster)?;
        let (deliveries, next_before) = self.0.store.list_deliveries(&permit, failed, before, max_rows).await?;
        let next_page_token = next_before.map(|before| before.to_string()).unwrap_or_default();
        ok_response(ListDeliveriesResponse { deliveries, next_page_token })
    }
}
