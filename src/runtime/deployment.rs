//! What every stage of a job is started with.

use std::sync::Arc;

use crate::cluster::Cluster;
use crate::device::{self, Device};
use crate::model::Model;
use crate::plan::Plan;

/// All that a stage needs to know of a job.
#[derive(Clone)]
pub struct Deployment {
    pub plan: Arc<Plan>,
    pub model: Arc<Model>,
    pub open_device: fn(&Plan, usize) -> device::Result<Box<dyn Device>>,
    /// `None` if all the stages are in this process.
    pub cluster: Option<Cluster>,
}

impl Deployment {
    pub fn rank(&self) -> usize {
        self.cluster.as_ref().map_or(0, Cluster::rank)
    }
}

pub fn open_device(plan: &Plan, stage: usize) -> device::Result<Box<dyn Device>> {
    let stage = &plan.stages[stage];
    let mut device = stage.processor.device.open(stage.processor.cpu_threads)?;
    if stage.deterministic {
        device.require_determinism();
    }
    Ok(device)
}
