//! Writes the file that a pod's startup gate is waiting for, through an exec session in the gate. A startup gate is an
//! init container that holds the program back, for example until its code has arrived.

use futures::TryStreamExt;

use crate::launcher::{
    AwaitedDelivery, LaunchError, ReplicaHandle,
    kubernetes::{api::ClusterClient, pod::startup_gates::receive_file_command},
    session::{SessionInputStream, SessionOutput, SessionTarget},
};

impl ClusterClient {
    /// Writes `contents`, which must be `size` bytes long, to the file that the replica's gate is waiting for.
    pub async fn deliver_to_gate(
        &self,
        replica: &ReplicaHandle,
        delivery: AwaitedDelivery,
        size: u64,
        contents: SessionInputStream,
    ) -> Result<(), LaunchError> {
        let target = SessionTarget::Command { argv: receive_file_command(delivery, size), terminal: None };
        let mut outputs = self.open_session(replica, delivery.container_name(), target, contents).await?;

        let mut first_error = String::new();
        while let Some(output) = outputs.try_next().await? {
            match output {
                SessionOutput::Exit(0) => return Ok(()),
                SessionOutput::Stderr(text) if first_error.is_empty() => {
                    first_error = String::from_utf8_lossy(&text).into_owned()
                }
                _ => {}
            }
        }
        Err(LaunchError::Transient(format!("the pod did not receive the whole file. {}", first_error.trim())))
    }
}
