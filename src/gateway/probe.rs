//! Probes whether a notebook, TensorBoard or shell responds. A probe does not count as use of the task, so it does not
//! postpone the task's idle timeout.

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
    /// Fetches `path` from the task's built-in server, which is Jupyter or TensorBoard. Returns `None` if the server
    /// answers 404.
    async fn fetch_probe_path(
        &self,
        task: &Task,
        replica: &ReplicaHandle,
        path: &str,
    ) -> Result<Option<Bytes>, String> {
        let request =
            Request::get(path).header(HOST, "localhost").body(Body::empty()).map_err(|error| error.to_string())?;
        let port = task.builtin_port().unwrap_or_default().number();
        let response = self.send_to_replica(task, replica, port, request).await?;

        let status = response.status();
        let body = to_bytes(Body::new(response.into_body()), MAX_PROBE_RESPONSE_BYTES).await;
        match status {
            StatusCode::OK => body.map(Some).map_err(|error| format!("its answer to {path} broke off: {error}")),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(format!("it answered {path} with {status}")),
        }
    }

    /// Fetches and parses the list that Jupyter serves at `path`. Returns `None` if the server answers 404.
    async fn list_kernels_or_terminals(
        &self,
        task: &Task,
        replica: &ReplicaHandle,
        path: &str,
    ) -> Result<Option<Vec<JupyterKernelOrTerminal>>, String> {
        let listed = self.fetch_probe_path(task, replica, path).await?.map(|body| serde_json::from_slice(&body));
        listed.transpose().map_err(|_| format!("its answer to {path} is not Jupyter's"))
    }

    /// Checks that `/bin/sh` can run in the replica.
    async fn probe_shell(&self, replica: &ReplicaHandle) -> Result<(), String> {
        let target = SessionTarget::Command { argv: ["/bin/sh", "-c", ":"].map(str::to_owned).into(), terminal: None };
        let run = async {
            let outputs = self
                .launcher
                .open_session(replica, target, SessionPrivilege::ClusterAdmin, stream::empty().boxed())
                .await?;
            outputs.try_collect::<Vec<_>>().await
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
                let mut sessions = self
                    .list_kernels_or_terminals(task, replica, "/api/kernels")
                    .await?
                    .ok_or("the program on its port is not Jupyter")?;
                // Jupyter's terminals can be turned off, so a 404 here is not an error.
                let terminals = self.list_kernels_or_terminals(task, replica, "/api/terminals").await?;
                sessions.extend(terminals.unwrap_or_default());

                let is_busy = sessions.iter().any(|session| session.execution_state.as_deref() == Some("busy"));
                let last_active = sessions.into_iter().filter_map(|session| session.last_activity).max();
                return Ok(ProbedActivity { is_busy, last_active: last_active.unwrap_or_default() });
            }
            TaskKind::Tensorboard => {
                self.fetch_probe_path(task, replica, "/data/environment")
                    .await?
                    .ok_or("the program on its port is not TensorBoard")?;
            }
            _ => self.probe_shell(replica).await?,
        }
        Ok(ProbedActivity::default())
    }
}
