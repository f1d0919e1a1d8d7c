//! Implements ClusterService: virtual clusters, storages, usage reports, nodes and the cluster's diagnosis.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response, submit::SubmissionRequest, task_queries::parse_timestamp},
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            text::check_single_line,
        },
        cluster::{node::ClusterCapacity, usage},
        tenancy::{access::Caller, audit::AuditEntry, edit::DirectoryEditor},
    },
    proto::{cluster_service_server::ClusterService, *},
    store::UsageQuery,
};

/// The most intervals that ListUsage divides a period into.
const MAX_USAGE_INTERVALS: i32 = 100;
const MAX_USAGE_LABEL_KEYS: usize = 10;
/// For how long after the server's start a call about nodes waits for the first list of nodes. If there is still no
/// list later, Kubernetes is not answering, and the call fails at once.
const NODE_LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// The handlers of ClusterService.
pub struct ClusterApi(pub Arc<Api>);

impl ClusterApi {
    /// Returns the cluster's nodes and their resources. The result has no nodes until the launcher has listed them.
    fn capacity(&self, caller: &Caller) -> ClusterCapacity {
        let nodes = self.0.launcher.capacity().borrow().clone().unwrap_or_default();
        nodes.with_restrictions(caller.directory().node_restrictions())
    }

    /// Waits until the launcher has listed the nodes, and returns them with their resources. Before that list, a node
    /// would seem not to exist.
    async fn wait_for_capacity(&self, caller: &Caller) -> Result<ClusterCapacity> {
        let mut capacity = self.0.launcher.capacity();
        let deadline = self.0.started_at + NODE_LIST_TIMEOUT;
        let is_listed =
            matches!(tokio::time::timeout_at(deadline, capacity.wait_for(Option::is_some)).await, Ok(Ok(_)));
        require(is_listed, || "the nodes have not been listed yet".into()).map_err(Error::LauncherFailed)?;
        Ok(self.capacity(caller))
    }

    /// Commits `edit`, which creates or changes a virtual cluster, once Kubernetes has accepted any new pod patch or
    /// priority class in a dry run.
    async fn edit_vc(
        &self,
        caller: &Caller,
        audit_entry: AuditEntry,
        edit: impl FnOnce(&mut DirectoryEditor) -> Result<VirtualCluster> + Clone + Send + 'static,
    ) -> Result<VirtualCluster> {
        let preview = edit.clone();
        let check = async {
            let (vc, after) = self.0.store.preview_directory_edit(caller, preview).await?;
            let pod_check = self.0.control.check_changed_pod_policy(caller.directory(), &after, &vc.name).await;
            pod_check.map_err(|error| error.under_field("virtual_cluster"))
        };
        self.0.audit_if_refused(audit_entry.clone(), check.await).await?;
        Ok(with_caller_level(caller, self.0.edit_directory(caller, audit_entry, edit).await?))
    }
}

fn parse_usage_query(request: &ListUsageRequest) -> Result<UsageQuery> {
    let ListUsageRequest { user, since, until, intervals, label_keys, include_tasks_without_gpus, .. } =
        request.clone();
    require((0..=MAX_USAGE_INTERVALS).contains(&intervals), || format!("must be from 0 to {MAX_USAGE_INTERVALS}"))
        .at_field("intervals")?;
    require(intervals == 0 || (since.is_some() && until.is_some()), || "needs `since` and `until`".into())
        .at_field("intervals")?;
    require(label_keys.len() <= MAX_USAGE_LABEL_KEYS, || format!("give at most {MAX_USAGE_LABEL_KEYS} labels"))
        .at_field("label_keys")?;
    check_single_line(&user, 256).at_field("user")?;
    let since = parse_timestamp(since).at_field("since")?.unwrap_or(Timestamp::MIN);
    let until = parse_timestamp(until).at_field("until")?.unwrap_or(Timestamp::MAX);
    require(since < until, || "must be later than `since`".into()).at_field("until")?;

    Ok(UsageQuery {
        user: Some(user).filter(|user| !user.is_empty()),
        since,
        until,
        intervals: intervals.into(),
        includes_tasks_without_gpus: include_tasks_without_gpus,
        label_keys,
    })
}

/// Returns `vc` with its field `caller_level` set to the caller's access level on that virtual cluster.
fn with_caller_level(caller: &Caller, vc: VirtualCluster) -> VirtualCluster {
    VirtualCluster { caller_level: caller.level_on(&vc.name).into(), ..vc }
}

fn vc_audit_entry(caller: &Caller, name: &str) -> AuditEntry {
    caller.audit_entry(format!("virtual cluster {name}")).in_vc(caller.directory().vc(name))
}

fn storage_audit_entry(caller: &Caller, vc: &str, name: &str) -> AuditEntry {
    caller.audit_entry_in_vc(vc, format!("storage {name}"))
}

#[tonic::async_trait]
impl ClusterService for ClusterApi {
    async fn create_virtual_cluster(
        &self,
        request: Request<CreateVirtualClusterRequest>,
    ) -> RpcResult<CreateVirtualClusterResponse> {
        let (caller, request) = caller_and_message(request)?;
        let vc = request.virtual_cluster.unwrap_or_default();
        let audit_entry = vc_audit_entry(&caller, &vc.name).in_new_vc(&vc.name).with_detail(&vc);
        let vc = self.edit_vc(&caller, audit_entry, |editor| editor.create_vc(vc)).await?;
        ok_response(CreateVirtualClusterResponse { virtual_cluster: Some(vc) })
    }

    async fn get_virtual_cluster(
        &self,
        request: Request<GetVirtualClusterRequest>,
    ) -> RpcResult<GetVirtualClusterResponse> {
        let (caller, request) = caller_and_message(request)?;
        let vc = caller.resolve_vc(&request.name)?;
        let permit = [caller.authorize_vc_usage(vc)?];
        let (gpu_tasks, active_count) =
            tokio::try_join!(self.0.store.live_gpu_tasks(&permit), self.0.store.count_active_tasks(&permit[0]))?;
        let mut usage =
            usage::summarize_vc_usage(vc, caller.directory(), &self.capacity(&caller), &gpu_tasks, active_count);
        usage::add_measured_usage(&mut usage.nodes, &mut usage.users, &self.0.store.measured_replicas(&permit).await?);
        ok_response(GetVirtualClusterResponse {
            virtual_cluster: Some(with_caller_level(&caller, vc.message().clone())),
            usage: Some(usage),
        })
    }

    async fn list_virtual_clusters(
        &self,
        request: Request<ListVirtualClustersRequest>,
    ) -> RpcResult<ListVirtualClustersResponse> {
        let (caller, request) = caller_and_message(request)?;
        let vcs = caller.usable_vcs().into_iter().map(|vc| vc.message());
        let (vcs, next_page_token) = self.0.paginate(vcs, request.page_size, &request.page_token)?;
        let virtual_clusters = vcs.into_iter().map(|vc| with_caller_level(&caller, vc)).collect();
        ok_response(ListVirtualClustersResponse { virtual_clusters, next_page_token })
    }

    async fn update_virtual_cluster(
        &self,
        request: Request<UpdateVirtualClusterRequest>,
    ) -> RpcResult<UpdateVirtualClusterResponse> {
        let (caller, request) = caller_and_message(request)?;
        let vc = request.virtual_cluster.clone().unwrap_or_default();
        let audit_entry = vc_audit_entry(&caller, &vc.name).with_detail(&request);
        let vc = self.edit_vc(&caller, audit_entry, move |editor| editor.update_vc(&vc, request.update_mask)).await?;
        ok_response(UpdateVirtualClusterResponse { virtual_cluster: Some(vc) })
    }

    async fn delete_virtual_cluster(
        &self,
        request: Request<DeleteVirtualClusterRequest>,
    ) -> RpcResult<DeleteVirtualClusterResponse> {
        let (caller, DeleteVirtualClusterRequest { name }) = caller_and_message(request)?;
        self.0.edit_directory(&caller, vc_audit_entry(&caller, &name), move |editor| editor.delete_vc(&name)).await?;
        ok_response(DeleteVirtualClusterResponse {})
    }

    async fn create_storage(&self, request: Request<CreateStorageRequest>) -> RpcResult<CreateStorageResponse> {
        let (caller, request) = caller_and_message(request)?;
        let storage = request.storage.unwrap_or_default();
        let audit_entry = storage_audit_entry(&caller, &storage.virtual_cluster, &storage.name)
            .with_detail(&storage.redacted_for_audit());
        let storage = self.0.edit_directory(&caller, audit_entry, |editor| editor.create_storage(storage)).await?;
        ok_response(CreateStorageResponse { storage: Some(storage) })
    }

    async fn get_storage(&self, request: Request<GetStorageRequest>) -> RpcResult<GetStorageResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(GetStorageResponse {
            storage: Some(caller.find_storage(&request.virtual_cluster, &request.name)?.clone()),
        })
    }

    async fn list_storages(&self, request: Request<ListStoragesRequest>) -> RpcResult<ListStoragesResponse> {
        let (caller, ListStoragesRequest { page_size, page_token, virtual_cluster }) = caller_and_message(request)?;
        let (storages, next_page_token) =
            self.0.paginate(caller.list_storages(&virtual_cluster)?, page_size, &page_token)?;
        ok_response(ListStoragesResponse { storages, next_page_token })
    }

    async fn update_storage(&self, request: Request<UpdateStorageRequest>) -> RpcResult<UpdateStorageResponse> {
        let (caller, UpdateStorageRequest { storage, update_mask }) = caller_and_message(request)?;
        let storage = storage.unwrap_or_default();
        let detail =
            UpdateStorageRequest { storage: Some(storage.redacted_for_audit()), update_mask: update_mask.clone() };
        let audit_entry = storage_audit_entry(&caller, &storage.virtual_cluster, &storage.name).with_detail(&detail);
        let storage = self
            .0
            .edit_directory(&caller, audit_entry, move |editor| editor.update_storage(&storage, update_mask))
            .await?;
        ok_response(UpdateStorageResponse { storage: Some(storage) })
    }

    async fn delete_storage(&self, request: Request<DeleteStorageRequest>) -> RpcResult<DeleteStorageResponse> {
        let (caller, DeleteStorageRequest { name, virtual_cluster }) = caller_and_message(request)?;
        let audit_entry = storage_audit_entry(&caller, &virtual_cluster, &name);
        self.0
            .edit_directory(&caller, audit_entry, move |editor| editor.delete_storage(&virtual_cluster, &name))
            .await?;
        ok_response(DeleteStorageResponse {})
    }

    /// Submits an ordinary job that tests whether the storage works, and returns that job.
    async fn probe_storage(&self, request: Request<ProbeStorageRequest>) -> RpcResult<ProbeStorageResponse> {
        let (caller, ProbeStorageRequest { name, virtual_cluster }) = caller_and_message(request)?;
        let spec = caller.storage_probe_spec(&virtual_cluster, &name, &self.0.images);
        let spec = self.0.audit_if_refused(storage_audit_entry(&caller, &virtual_cluster, &name), spec).await?;
        let submission = SubmissionRequest::new(TaskKind::Job, Some(spec), String::new(), false);
        let task = self.0.submit_task(&caller, &submission).await?;
        ok_response(ProbeStorageResponse { task: Some(task) })
    }

    async fn list_usage(&self, request: Request<ListUsageRequest>) -> RpcResult<ListUsageResponse> {
        let (caller, request) = caller_and_message(request)?;
        let query = parse_usage_query(&request)?;
        let permit = caller.authorize_usage_report(&request.virtual_cluster)?;
        let all_records = self.0.store.usage_records(&permit, &query).await?;
        let (mut records, next_page_token) = self.0.paginate(&all_records, request.page_size, &request.page_token)?;
        for record in &mut records {
            record.cost = self.0.prices.as_ref().and_then(|prices| prices.cost_of(record));
        }
        ok_response(ListUsageResponse { records, next_page_token, has_prices: self.0.prices.is_some() })
    }

    async fn diagnose(&self, request: Request<DiagnoseRequest>) -> RpcResult<DiagnoseResponse> {
        let (caller, _) = caller_and_message(request)?;
        let permit = caller.authorize_diagnosis()?;
        ok_response(DiagnoseResponse { checks: self.0.control.diagnose(&permit).await? })
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> RpcResult<ListNodesResponse> {
        let (caller, request) = caller_and_message(request)?;
        let permits = caller.authorize_list_nodes()?;
        let gpu_tasks = self.0.store.live_gpu_tasks(&permits).await?;
        let all_gpu_tasks = self.0.store.live_gpu_tasks(&caller.authorize_free_gpu_count()?).await?;
        let capacity = self.wait_for_capacity(&caller).await?;
        let mut nodes = usage::describe_nodes_with_free_gpus(capacity.nodes(), &gpu_tasks, &all_gpu_tasks);
        usage::add_measured_usage(&mut nodes, &mut [], &self.0.store.measured_replicas(&permits).await?);
        for node in &mut nodes {
            node.restriction = caller.find_node_restriction(&node.name).cloned();
        }
        let (nodes, next_page_token) = self.0.paginate(&nodes, request.page_size, &request.page_token)?;
        ok_response(ListNodesResponse { nodes, next_page_token })
    }

    async fn cordon_node(&self, request: Request<CordonNodeRequest>) -> RpcResult<CordonNodeResponse> {
        let (caller, request) = caller_and_message(request)?;
        let audit_entry = caller.audit_entry(format!("node {}", request.name)).with_detail(&request);
        let nodes = self.wait_for_capacity(&caller).await?.node_names();
        let restriction = self
            .0
            .edit_directory(&caller, audit_entry, move |editor| {
                editor.cordon_node(&nodes, request.name, request.reason)
            })
            .await?;
        ok_response(CordonNodeResponse { restriction: Some(restriction) })
    }

    async fn release_node(&self, request: Request<ReleaseNodeRequest>) -> RpcResult<ReleaseNodeResponse> {
        let (caller, ReleaseNodeRequest { name }) = caller_and_message(request)?;
        let audit_entry = caller.audit_entry(format!("node {name}"));
        let capacity = self.capacity(&caller);
        self.0
            .edit_directory(&caller, audit_entry, move |editor| {
                editor.release_node(&name)?.then_some(()).ok_or_else(|| capacity.nothing_to_release_error(&name))
            })
            .await?;
        ok_response(ReleaseNodeResponse {})
    }
}
