//! The facts about a run that stay the same for as long as a process trains it.

use std::sync::Arc;

use crate::plan::Plan;

/// What is being trained.
pub struct RunInfo {
    pub plan: Arc<Plan>,
    pub model: String,
    pub precision: String,
    pub decodes_images: bool,
    /// The step after which this process starts.
    pub first_step: u64,
    /// The job's last step.
    pub total_steps: u64,
    /// The peak rate of all the devices together, if it is known for each.
    pub peak_flops_per_second: Option<f64>,
}
