//! What to change in a job that does not fit. Each change is planned in full before it is offered,
//! since an estimate can be a few percent short.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::Arc;

use super::Job;
use crate::plan::{Placement, PlanError, ScheduleKind, micro_batch_sizes};
use crate::problem::Problem;
use crate::train::SetupError;

/// Rows shorter than this are no use to anyone.
const LEAST_TOKENS: usize = 16;

impl Job {
    /// Adds to an error that says that the job does not fit. Any other error stays as it is.
    pub(super) fn with_advice(
        &self,
        mut error: SetupError,
        problem: &Arc<Problem>,
        placement: &Placement,
    ) -> SetupError {
        if let SetupError::Plan(PlanError::DoesNotFit { micro_batch_size, changes, .. }) =
            &mut error
        {
            let mut job = self.clone();
            job.pipeline.measure = false;
            let trial = Trial { job, problem, placement: placement.afresh() };
            let found = [
                trial.recomputation(),
                trial.smaller_micro_batch(*micro_batch_size),
                trial.leaner_schedule(),
                trial.shorter_rows(),
                trial.more_gpus(),
            ];
            changes.splice(..0, found.into_iter().flatten());
        }
        error
    }
}

struct Trial<'a> {
    job: Job,
    problem: &'a Arc<Problem>,
    placement: Placement,
}

impl Trial<'_> {
    fn fits_on(&self, placement: &Placement) -> bool {
        self.job.planned(self.problem.clone(), placement).is_ok()
    }

    fn recomputation(&self) -> Option<String> {
        let placement = self.placement.recomputing()?;
        self.fits_on(&placement).then(|| "`pipeline.recompute = \"auto\"`".into())
    }

    fn smaller_micro_batch(&self, tried: usize) -> Option<String> {
        let mut sizes = micro_batch_sizes(self.job.train.batch_size.get());
        sizes.retain(|&rows| rows < tried);
        let fails = |&rows: &usize| {
            let mut job = self.job.clone();
            job.train.micro_batch_size = NonZeroUsize::new(rows);
            job.planned(self.problem.clone(), &self.placement).is_err()
        };
        let rows = sizes.get(sizes.partition_point(fails)).filter(|rows| !fails(rows))?;
        Some(format!("`train.micro_batch_size = {rows}`"))
    }

    fn leaner_schedule(&self) -> Option<String> {
        let lean = ScheduleKind::OneFOneB;
        let fits =
            self.job.pipeline.schedule != lean && self.fits_on(&self.placement.with_schedule(lean));
        fits.then(|| "`pipeline.schedule = \"1f1b\"`".into())
    }

    /// The data is read again at each length, since it may not allow one that drops too many rows.
    fn shorter_rows(&self) -> Option<String> {
        let mut job = self.job.clone();
        while let Some(tokens @ LEAST_TOKENS..) = job.data.sequence_length.map(|x| x.get() / 2) {
            job.data.sequence_length = NonZeroUsize::new(tokens);
            let problem = Arc::new(job.problem().ok()?);
            match job.planned(problem, &self.placement) {
                Ok(_) => return Some(format!("`data.sequence_length = {tokens}`")),
                Err(SetupError::Plan(PlanError::DoesNotFit { .. })) => {}
                Err(_) => break,
            }
        }
        None
    }

    fn more_gpus(&self) -> Option<String> {
        let have = BTreeSet::from_iter(self.placement.sites()).len();
        let mut counts = [2, 4, 8, 16].into_iter().map(|factor| factor * have);
        let count = counts.find(|&count| self.fits_on(&self.placement.with_gpus(count)))?;
        Some(format!("{count} GPUs with that much memory, and a stage on each"))
    }
}
