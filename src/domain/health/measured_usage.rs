//! Adds up and describes what replicas were measured to use.

use crate::proto::{MeasuredUsage, Task};

const BYTES_PER_GIB: f64 = (1u64 << 30) as f64;

impl MeasuredUsage {
    /// The usage of a single GPU, whose `utilization` is from 0 to 100.
    pub fn of_gpu(utilization: f64, memory_bytes: i64) -> Self {
        Self { gpus: 1, gpu_utilization: utilization, gpu_memory_bytes: memory_bytes, ..Self::default() }
    }

    /// Adds the usage of other GPUs or other replicas.
    pub fn add(&mut self, other: &Self) {
        let sum = |a: Option<i64>, b: Option<i64>| a.into_iter().chain(b).reduce(i64::saturating_add);
        let total_utilization = self.gpu_utilization * self.gpus as f64 + other.gpu_utilization * other.gpus as f64;
        self.gpus += other.gpus;
        self.gpu_utilization = total_utilization / self.gpus.max(1) as f64;
        self.gpu_memory_bytes = self.gpu_memory_bytes.saturating_add(other.gpu_memory_bytes);
        self.cpu_millicores = sum(self.cpu_millicores, other.cpu_millicores);
        self.memory_bytes = sum(self.memory_bytes, other.memory_bytes);
    }

    /// Formats the GPUs' utilization, the GPUs' memory, the CPU cores and the memory. Each is empty if it is unknown.
    pub fn formatted_columns(&self) -> [String; 4] {
        let gibibytes = |bytes: i64| format!("{:.1}Gi", bytes as f64 / BYTES_PER_GIB);
        let has_gpus = self.gpus > 0;
        [
            has_gpus.then(|| format!("{:.0}%", self.gpu_utilization)),
            has_gpus.then(|| gibibytes(self.gpu_memory_bytes)),
            self.cpu_millicores.map(|millicores| format!("{:.2}", millicores as f64 / 1000.0)),
            self.memory_bytes.map(gibibytes),
        ]
        .map(Option::unwrap_or_default)
    }
}

impl Task {
    /// What the replicas of the latest attempt use together, or `None` if none of them has its `usage` filled in.
    pub fn measured_usage(&self) -> Option<MeasuredUsage> {
        let mut total = None::<MeasuredUsage>;
        for usage in self.attempts.last()?.replicas.iter().filter_map(|replica| replica.usage.as_ref()) {
            total.get_or_insert_default().add(usage);
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utilization_is_averaged_by_gpu_and_unknown_amounts_stay_unknown() {
        let mut total = MeasuredUsage { cpu_millicores: Some(1500), ..MeasuredUsage::default() };
        assert_eq!(total.formatted_columns(), ["", "", "1.50", ""]);
        total.add(&MeasuredUsage { gpus: 3, ..MeasuredUsage::of_gpu(100.0, 3 << 30) });
        total.add(&MeasuredUsage::of_gpu(0.0, 1 << 29));
        assert_eq!(total.formatted_columns(), ["75%", "3.5Gi", "1.50", ""]);
    }
}
