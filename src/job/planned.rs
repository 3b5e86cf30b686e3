//! A resolved job with its plan for particular devices.

use std::num::NonZeroUsize;

use miette::{Result, bail};

use super::advice::with_advice;
use super::resolved::ResolvedJob;
use crate::plan::Placement;
use crate::train::{self, Setup};

/// All that is settled before a device is opened.
#[derive(Clone)]
pub struct PlannedJob {
    /// Its `train.micro_batch_size` is the one that the plan has chosen.
    pub job: ResolvedJob,
    pub setup: Setup,
}

impl ResolvedJob {
    /// Plans the job for `placement`. If it does not fit, the error says which changes would help.
    pub fn plan(mut self, placement: &Placement) -> Result<PlannedJob> {
        if let Some(figure) = self.checkpoint.best {
            train::check_figure(self.problem(), figure)?;
        }
        let setup = self.setup(placement).map_err(|error| with_advice(error, &self, placement))?;
        self.settings.train.micro_batch_size = NonZeroUsize::new(setup.micro_batch_size);
        Ok(PlannedJob { job: self, setup })
    }

    /// As [`Self::plan`], for a job that must train some weight.
    pub fn plan_training(self, placement: &Placement) -> Result<PlannedJob> {
        let planned = self.plan(placement)?;
        if planned.setup.plan.trained().is_empty() {
            let help = "check `model.freeze`, and that the loss depends smoothly on some weight";
            let model = planned.setup.problem.model.name();
            bail!(help = help, "no weight of {model} would be trained");
        }
        Ok(planned)
    }
}

impl PlannedJob {
    /// The job, for planning another split that computes the same: it keeps this plan's precision
    /// and micro-batch size, and times nothing.
    pub fn for_another_split(&self) -> ResolvedJob {
        let mut job = self.job.clone();
        job.settings.train.precision = self.setup.precision;
        job.settings.pipeline.measure = false;
        job
    }
}
