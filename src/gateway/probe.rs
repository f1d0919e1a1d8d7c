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
        Handle, Prober, Signs,
        session::{Outflow, Privilege, Target},
    },
    proto::{Task, TaskKind},
};

const MAX_ANSWER_BYTES: usize = 1 << 20;

/// A kernel or a terminal, as Jupyter lists it.
#[derive(Deserialize)]
struct Worker {
    execution_state: Option<String>,
    last_activity: Option<String>,
}

impl Gateway {
    /// `None` if there is no such path.
    async fn fetch(&self, task: &Task, replica: &Handle, path: &str) -> Result<Option<Bytes>, String> {
        let request =
            Request::get(path).header(HOST, "localhost").body(Body::empty()).map_err(|error| error.to_string())?;
        let response = self.send(task, replica, task.own_port().unwrap_or_default().number(), request).await?;
        let (status, body) = (response.status(), to_bytes(Body::new(response.into_body()), MAX_ANSWER_BYTES).await);
        match status {
            StatusCode::OK => body.map(Some).map_err(|error| format!("its answer to {path} broke off: {error}")),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(format!("it answered {path} with {status}")),
        }
    }

    async fn workers(&self, task: &Task, replica: &Handle, path: &str) -> Result<Option<Vec<Worker>>, String> {
        let listed = self.fetch(task, replica, path).await?.map(|body| serde_json::from_slice(&body));
        listed.transpose().map_err(|_| format!("its answer to {path} is not Jupyter's"))
    }

    async fn try_shell(&self, replica: &Handle) -> Result<(), String> {
        let target = Target::Command { argv: ["/bin/sh", "-c", ":"].map(str::to_owned).into(), terminal: None };
        let run = async {
            self.launcher
                .open(replica, target, Privilege::ClusterAdmin, stream::empty().boxed())
                .await?
                .try_collect::<Vec<_>>()
                .await
        };
        match run.await.map_err(|error| error.to_string())?.last() {
            Some(Outflow::Exit(0)) => Ok(()),
            _ => Err("/bin/sh does not run".into()),
        }
    }
}

#[async_trait]
impl Prober for Gateway {
    async fn probe(&self, task: &Task, replica: &Handle) -> Result<Signs, String> {
        match task.kind() {
            TaskKind::Notebook => {
                let mut workers = self.workers(task, replica, "/api/kernels").await?.ok_or("it is not Jupyter")?;
                // Terminals can be turned off.
                workers.extend(self.workers(task, replica, "/api/terminals").await?.unwrap_or_default());
                let busy = workers.iter().any(|worker| worker.execution_state.as_deref() == Some("busy"));
                let last_active = workers.into_iter().filter_map(|worker| worker.last_activity).max();
                return Ok(Signs { busy, last_active: last_active.unwrap_or_default() });
            }
            TaskKind::Tensorboard => {
                self.fetch(task, replica, "/data/environment").await?.ok_or("it is not TensorBoard")?;
            }
            _ => self.try_shell(replica).await?,
        }
        Ok(Signs::default())
    }
}
