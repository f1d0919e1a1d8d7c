//! Asks a notebook, a TensorBoard or a shell whether it is there. None of this counts as use.

use async_trait::async_trait;
use axum::body::{Body, to_bytes};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Request, StatusCode, header::HOST};
use serde::Deserialize;

use super::Gateway;
use crate::{
    launcher::{
        ProbedActivity, ReplicaHandle, TaskProber,
        session::{SessionOutput, SessionPrivilege, SessionTarget},
    },
    proto::{Task, TaskKind},
};

const MAX_PROBE_RESPONSE_BYTES: usize = 1 << 20;

/// A kernel or a terminal, as Jupyter lists it.
#[derive(Deserialize)]
struct JupyterKernelOrTerminal {
    execution_state: Option<String>,
    last_activity: Option<String>,
}

impl Gateway {
    /// `None` if there is no such path.
    async fn fetch_probe_path(
        &self,
        task: &Task,
        replica: &ReplicaHandle,
        path: &str,
    ) -> Result<Option<Bytes>, String> {
        let request =
            Request::get(path).header(HOST, "localhost").body(Body::empty()).map_err(|error| error.to_string())?;
        let response =
            self.send_to_replica(task, replica, task.builtin_port().unwrap_or_default().number(), request).await?;
        let (status, body) =
            (response.status(), to_bytes(Body::new(response.into_body()), MAX_PROBE_RESPONSE_BYTES).await);
        match status {
            StatusCode::OK => body.map(Some).map_err(|error| format!("its answer to {path} broke off: {error}")),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(format!("it answered {path} with {status}")),
        }
    }

    async fn list_kernels_or_terminals(
        &self,
        task: &Task,
        replica: &ReplicaHandle,
        path: &str,
    ) -> Result<Option<Vec<JupyterKernelOrTerminal>>, String> {
        let listed = self.fetch_probe_path(task, replica, path).await?.map(|body| serde_json::from_slice(&body));
        listed.transpose().map_err(|_| format!("its answer to {path} is not Jupyter's"))
    }

    async fn probe_shell(&self, replica: &ReplicaHandle) -> Result<(), String> {
        let target = SessionTarget::Command { argv: ["/bin/sh", "-c", ":"].map(str::to_owned).into(), terminal: None };
        let run = async {
            self.launcher
                .open_session(replica, target, SessionPrivilege::ClusterAdmin, stream::empty().boxed())
                .await?
                .try_collect::<Vec<_>>()
                .await
        };
        match run.await.map_err(|error| error.to_string())?.last() {
            Some(SessionOutput::Exit(0)) => Ok(()),
            _ => Err("/bin/sh does not run".into()),
        }
    }
}

#[async_trait]
impl TaskProber for Gateway {
    async fn probe(&self, task: &Task, replica: &ReplicaHandle) -> Result<ProbedActivity, String> {
        match task.kind() {
            TaskKind::Notebook => {
                let mut workers =
                    self.list_kernels_or_terminals(task, replica, "/api/kernels").await?.ok_or("it is not Jupyter")?;
                // Terminals can be turned off.
                workers
                    .extend(self.list_kernels_or_terminals(task, replica, "/api/terminals").await?.unwrap_or_default());
                let busy = workers.iter().any(|worker| worker.execution_state.as_deref() == Some("busy"));
                let last_active = workers.into_iter().filter_map(|worker| worker.last_activity).max();
                return Ok(ProbedActivity { is_busy: busy, last_active: last_active.unwrap_or_default() });
            }
            TaskKind::Tensorboard => {
                self.fetch_probe_path(task, replica, "/data/environment").await?.ok_or("it is not TensorBoard")?;
            }
            _ => self.probe_shell(replica).await?,
        }
        Ok(ProbedActivity::default())
    }
}
