//! ClusterService.

use std::sync::Arc;

use jiff::Timestamp;
use tonic::Request;

use super::{Api, Reply, reads::moment, reply, split, submit::Launch};
use crate::{
    domain::{
        access::Caller,
        audit::Deed,
        error::{AtField, require},
        node::Capacity,
        spec::check_line,
        usage,
    },
    proto::{cluster_service_server::ClusterService, *},
};

pub struct Cluster(pub Arc<Api>);

impl Cluster {
    /// Without nodes until the launcher has heard of them.
    fn capacity(&self) -> Capacity {
        self.0.launcher.capacity().borrow().clone().unwrap_or_default()
    }
}

fn shown_to(caller: &Caller, vc: VirtualCluster) -> VirtualCluster {
    VirtualCluster { caller_level: caller.level(&vc.name).into(), ..vc }
}

fn on_vc(caller: &Caller, name: &str) -> Deed {
    caller.deed(format!("virtual cluster {name}")).within(caller.directory().vc(name))
}

fn on_storage(caller: &Caller, vc: &str, name: &str) -> Deed {
    caller.deed_in(vc, format!("storage {name}"))
}

#[tonic::async_trait]
impl ClusterService for Cluster {
    async fn create_virtual_cluster(
        &self,
        request: Request<CreateVirtualClusterRequest>,
    ) -> Reply<CreateVirtualClusterResponse> {
        let (caller, request) = split(request)?;
        let vc = request.virtual_cluster.unwrap_or_default();
        let deed = on_vc(&caller, &vc.name).within_new(&vc.name).with_detail(&vc);
        let vc = self.0.edit(&caller, deed, |editor| editor.create_vc(vc)).await?;
        reply(CreateVirtualClusterResponse { virtual_cluster: Some(shown_to(&caller, vc)) })
    }

    async fn get_virtual_cluster(
        &self,
        request: Request<GetVirtualClusterRequest>,
    ) -> Reply<GetVirtualClusterResponse> {
        let (caller, request) = split(request)?;
        let vc = caller.vc(&request.name)?;
        let permit = [caller.may_count(vc)?];
        let (holders, active) = tokio::try_join!(self.0.store.holders(&permit), self.0.store.active_tasks(&permit[0]))?;
        reply(GetVirtualClusterResponse {
            virtual_cluster: Some(shown_to(&caller, vc.message().clone())),
            usage: Some(usage::of(vc, caller.directory(), &self.capacity(), &holders, active)),
        })
    }

    async fn list_virtual_clusters(
        &self,
        request: Request<ListVirtualClustersRequest>,
    ) -> Reply<ListVirtualClustersResponse> {
        let (caller, request) = split(request)?;
        let vcs = caller.vcs().into_iter().map(|vc| vc.message());
        let (vcs, next_page_token) = self.0.page(vcs, request.page_size, &request.page_token)?;
        let virtual_clusters = vcs.into_iter().map(|vc| shown_to(&caller, vc)).collect();
        reply(ListVirtualClustersResponse { virtual_clusters, next_page_token })
    }

    async fn update_virtual_cluster(
        &self,
        request: Request<UpdateVirtualClusterRequest>,
    ) -> Reply<UpdateVirtualClusterResponse> {
        let (caller, request) = split(request)?;
        let vc = request.virtual_cluster.clone().unwrap_or_default();
        let deed = on_vc(&caller, &vc.name).with_detail(&request);
        let vc = self.0.edit(&caller, deed, move |editor| editor.update_vc(&vc, request.update_mask)).await?;
        reply(UpdateVirtualClusterResponse { virtual_cluster: Some(shown_to(&caller, vc)) })
    }

    async fn delete_virtual_cluster(
        &self,
        request: Request<DeleteVirtualClusterRequest>,
    ) -> Reply<DeleteVirtualClusterResponse> {
        let (caller, DeleteVirtualClusterRequest { name }) = split(request)?;
        self.0.edit(&caller, on_vc(&caller, &name), move |editor| editor.delete_vc(&name)).await?;
        reply(DeleteVirtualClusterResponse {})
    }

    async fn create_storage(&self, request: Request<CreateStorageRequest>) -> Reply<CreateStorageResponse> {
        let (caller, request) = split(request)?;
        let storage = request.storage.unwrap_or_default();
        let deed = on_storage(&caller, &storage.virtual_cluster, &storage.name).with_detail(&storage.for_the_log());
        let storage = self.0.edit(&caller, deed, |editor| editor.create_storage(storage)).await?;
        reply(CreateStorageResponse { storage: Some(storage) })
    }

    async fn get_storage(&self, request: Request<GetStorageRequest>) -> Reply<GetStorageResponse> {
        let (caller, request) = split(request)?;
        reply(GetStorageResponse { storage: Some(caller.storage(&request.virtual_cluster, &request.name)?.clone()) })
    }

    async fn list_storages(&self, request: Request<ListStoragesRequest>) -> Reply<ListStoragesResponse> {
        let (caller, ListStoragesRequest { page_size, page_token, virtual_cluster }) = split(request)?;
        let (storages, next_page_token) = self.0.page(caller.storages(&virtual_cluster)?, page_size, &page_token)?;
        reply(ListStoragesResponse { storages, next_page_token })
    }

    async fn update_storage(&self, request: Request<UpdateStorageRequest>) -> Reply<UpdateStorageResponse> {
        let (caller, UpdateStorageRequest { storage, update_mask }) = split(request)?;
        let storage = storage.unwrap_or_default();
        let detail = UpdateStorageRequest { storage: Some(storage.for_the_log()), update_mask: update_mask.clone() };
        let deed = on_storage(&caller, &storage.virtual_cluster, &storage.name).with_detail(&detail);
        let storage = self.0.edit(&caller, deed, move |editor| editor.update_storage(&storage, update_mask)).await?;
        reply(UpdateStorageResponse { storage: Some(storage) })
    }

    async fn delete_storage(&self, request: Request<DeleteStorageRequest>) -> Reply<DeleteStorageResponse> {
        let (caller, DeleteStorageRequest { name, virtual_cluster }) = split(request)?;
        let deed = on_storage(&caller, &virtual_cluster, &name);
        self.0.edit(&caller, deed, move |editor| editor.delete_storage(&virtual_cluster, &name)).await?;
        reply(DeleteStorageResponse {})
    }

    async fn probe_storage(&self, request: Request<ProbeStorageRequest>) -> Reply<ProbeStorageResponse> {
        let (caller, ProbeStorageRequest { name, virtual_cluster }) = split(request)?;
        let spec = caller.probe(&virtual_cluster, &name, &self.0.images);
        let spec = self.0.audited(on_storage(&caller, &virtual_cluster, &name), spec).await?;
        reply(ProbeStorageResponse {
            task: Some(self.0.launch(&caller, Launch::new(TaskKind::Job, Some(spec), String::new(), false)).await?),
        })
    }

    async fn list_usage(&self, request: Request<ListUsageRequest>) -> Reply<ListUsageResponse> {
        let (caller, ListUsageRequest { page_size, page_token, virtual_cluster, user, since, until }) = split(request)?;
        check_line(&user, 256).at("user")?;
        let (since, until) = (
            moment(since).at("since")?.unwrap_or(Timestamp::MIN),
            moment(until).at("until")?.unwrap_or(Timestamp::MAX),
        );
        require(since < until, || "must be later than `since`".into()).at("until")?;
        let all = self.0.store.gpu_hours(&caller.may_account(&virtual_cluster)?, &user, since, until).await?;
        let (records, next_page_token) = self.0.page(&all, page_size, &page_token)?;
        reply(ListUsageResponse { records, next_page_token })
    }

    async fn diagnose(&self, request: Request<DiagnoseRequest>) -> Reply<DiagnoseResponse> {
        reply(DiagnoseResponse { checks: self.0.control.diagnose(&split(request)?.0.may_diagnose()?).await? })
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        let (caller, request) = split(request)?;
        let holders = self.0.store.holders(&caller.may_see_nodes()?).await?;
        let nodes = usage::nodes(self.capacity().nodes(), &holders);
        let (nodes, next_page_token) = self.0.page(&nodes, request.page_size, &request.page_token)?;
        reply(ListNodesResponse { nodes, next_page_token })
    }
}
