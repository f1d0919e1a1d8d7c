//! The scheduler keeps nodes, virtual clusters (VCs) and tasks in vectors, and refers to each by its position there.
//! These aliases say which vector a position belongs to.

/// A node's position in `NodeIndex::nodes`, and in `SchedulingCycle::node_usage`.
pub type NodePosition = usize;

/// A GPU type's position in `NodeIndex::gpu_types`.
pub type GpuTypeIndex = usize;

/// A VC's position in `SchedulingCycle::vc_usage`. Position 0 stands for every VC that has no policy.
pub type VcIndex = usize;

/// A task's slot in `SchedulingCycle::admitted_tasks`.
pub type AdmittedTaskIndex = usize;

/// A reservation's position in `SchedulingCycle::node_reservations`.
pub type ReservationIndex = usize;

/// The slot in `SchedulingQueue::classes` of an equivalence class, which holds queued tasks with equal requests.
pub type ClassIndex = usize;
