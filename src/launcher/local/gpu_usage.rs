//! Measures the machine's GPUs with NVML, which is the library behind `nvidia-smi`.

use std::{collections::HashMap, sync::LazyLock};

use nvml_wrapper::{Nvml, error::NvmlError};

use super::LocalLauncher;
use crate::{launcher::ReplicaHandle, proto::MeasuredUsage};

/// The library, or `None` on a machine that has no NVIDIA driver.
static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| {
    Nvml::init().inspect_err(|error| tracing::info!(%error, "cannot load NVML, so the GPUs are not measured")).ok()
});

impl LocalLauncher {
    /// Measures the GPUs of each replica that has any. This method blocks.
    pub(super) fn measure_gpus(&self) -> HashMap<ReplicaHandle, MeasuredUsage> {
        let assigned = self.0.assigned_gpus.lock().clone();
        let mut measured = HashMap::<_, MeasuredUsage>::new();
        for (replica, devices) in assigned {
            for usage in devices.iter().filter_map(|device| measure_gpu(NVML.as_ref()?, device).ok()) {
                measured.entry(replica.clone()).or_default().add(&usage);
            }
        }
        measured
    }
}

/// Measures the GPU that CUDA knows as `name`, which is an index or a UUID.
fn measure_gpu(nvml: &Nvml, name: &str) -> Result<MeasuredUsage, NvmlError> {
    let device = match name.parse() {
        Ok(index) if has_same_indexes_as_cuda(nvml)? => nvml.device_by_index(index)?,
        Ok(_) => return Err(NvmlError::NotSupported),
        Err(_) => nvml.device_by_uuid(name)?,
    };
    Ok(MeasuredUsage::of_gpu(device.utilization_rates()?.gpu.into(), device.memory_info()?.used as i64))
}

/// Whether an index means the same GPU to NVML as to CUDA. NVML counts in the order of the PCI bus, and CUDA puts the
/// fastest GPUs first, so the two agree if all the GPUs are of one model.
fn has_same_indexes_as_cuda(nvml: &Nvml) -> Result<bool, NvmlError> {
    let names = (0..nvml.device_count()?).map(|index| nvml.device_by_index(index)?.name());
    Ok(names.collect::<Result<Vec<_>, _>>()?.windows(2).all(|pair| pair[0] == pair[1]))
}
