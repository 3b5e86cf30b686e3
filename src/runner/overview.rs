//! A run's plan.json, which `troupe plan --json` prints too.

use std::fs;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::PlannedJob;
use crate::plan::{Choice, Report};
use crate::run::{OnDisk, RunFolder};
use crate::train::Precision;

/// The plan, with what the job adds to it.
#[derive(Serialize)]
pub struct Overview {
    #[serde(flatten)]
    pub report: Report,
    /// Pairs of an embedding table and the exporter's transposed copy of it, which train apart.
    untied: Vec<(String, String)>,
    precision: Precision,
    pub micro_batch_size: usize,
    pub steps: u64,
    /// The most that the run folder takes at once.
    pub disk_bytes: u64,
    /// A hash of what the plan was made for, from [`Job::plan_basis`](crate::job::Job::plan_basis).
    basis: String,
}

impl Overview {
    pub fn new(planned: &PlannedJob, basis: String) -> Self {
        let setup = &planned.setup;
        Self {
            report: setup.plan.report(),
            untied: setup.problem.model.untied(),
            precision: setup.precision,
            micro_batch_size: setup.micro_batch_size,
            steps: setup.steps,
            disk_bytes: disk_bytes(planned, 0, OnDisk::default()),
            basis,
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it holds only names and numbers")
    }
}

/// The choices of the plan in `folder`, if that was made for the same job and devices.
pub(super) fn stored_choice(folder: &RunFolder, basis: &str) -> Option<Choice> {
    #[derive(Deserialize)]
    struct Keys {
        basis: String,
        choice: Choice,
    }
    read::<Keys>(folder).filter(|stored| stored.basis == basis).map(|stored| stored.choice)
}

/// The precision that the run in `folder` trained in, which its job may have left to the devices.
pub(super) fn stored_precision(folder: &RunFolder) -> Option<Precision> {
    #[derive(Deserialize)]
    struct Keys {
        precision: Precision,
    }
    read::<Keys>(folder).map(|stored| stored.precision)
}

/// Some keys of a run's plan.json. Each reader names only its own, since an old run may lack others.
fn read<Keys: DeserializeOwned>(folder: &RunFolder) -> Option<Keys> {
    serde_json::from_slice(&fs::read(folder.plan()).ok()?).ok()
}

/// The most that a run folder grows by, from `step` on.
pub(super) fn disk_bytes(
    PlannedJob { job, setup }: &PlannedJob,
    step: u64,
    on_disk: OnDisk,
) -> u64 {
    /// How many times longer than its estimate a step may take, on an old or a busy device.
    const SLACK: f64 = 10.0;
    let checkpoints =
        job.checkpoint.most_added(step..setup.steps, on_disk, SLACK * setup.plan.step_seconds);
    setup.problem.model.written_bytes(setup.precision.dtype())
        + checkpoints * setup.plan.checkpoint_bytes()
}
