//! Assigns the machine's GPUs to local replicas.

use std::io;

use super::LocalLauncher;
use crate::launcher::ReplicaHandle;

impl LocalLauncher {
    /// Assigns `count` free GPUs to `replica`, in place of any GPUs that the replica had, and returns their names.
    pub(super) fn assign_gpus(&self, replica: &ReplicaHandle, count: usize) -> io::Result<Vec<String>> {
        let mut assigned = self.0.assigned_gpus.lock();
        assigned.remove(replica);

        let free =
            self.0.gpu_devices.iter().filter(|device| !assigned.values().flatten().any(|taken| taken == *device));
        let devices: Vec<_> = free.take(count).cloned().collect();
        if devices.len() < count {
            return Err(io::Error::other(format!("too few GPUs are free ({} free, {count} needed)", devices.len())));
        }

        assigned.insert(replica.clone(), devices.clone());
        Ok(devices)
    }
}

/// Returns the first `count` of the GPUs that the server itself may use. `visible` is the server's value of
/// `CUDA_VISIBLE_DEVICES`, if that is set.
pub fn usable_gpus(count: u16, visible: Option<String>) -> io::Result<Vec<String>> {
    let Some(visible) = visible else { return Ok((0..count).map(|index| index.to_string()).collect()) };
    let named = visible.split(',').map(str::trim).filter(|device| !device.is_empty());
    let devices: Vec<_> = named.take(count.into()).map(str::to_owned).collect();
    if devices.len() < count.into() {
        return Err(io::Error::other(format!(
            "--local-gpus is {count}, but CUDA_VISIBLE_DEVICES names {}; lower --local-gpus, or name more GPUs",
            devices.len()
        )));
    }
    Ok(devices)
}

#[cfg(test)]
mod tests {
    use super::usable_gpus;

    #[test]
    fn only_devices_that_the_server_may_use_are_handed_out() {
        assert_eq!(usable_gpus(2, None).unwrap(), ["0", "1"]);
        assert_eq!(usable_gpus(2, Some("3, 5,7".into())).unwrap(), ["3", "5"]);
        assert!(usable_gpus(1, Some(String::new())).unwrap_err().to_string().contains("names 0"));
    }
}
