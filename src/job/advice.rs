//! What to change in a job that does not fit. Each change is planned in full before it is offered,
//! since an estimate can be a few percent short.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use super::resolved::ResolvedJob;
use crate::plan::{Placement, PlanError, ScheduleKind, micro_batch_sizes};
use crate::train::SetupError;

/// Rows shorter than this are no use to anyone.
const LEAST_TOKENS: usize = 16;

/// Adds advice to an error that says that `job` does not fit. Any other error stays as it is.
pub(super) fn with_advice(
    mut error: SetupError,
    job: &ResolvedJob,
    placement: &Placement,
) -> SetupError {
    if let SetupError::Plan(PlanError::DoesNotFit { micro_batch_size, changes, .. }) = &mut error {
        let mut job = job.clone();
        job.settings.pipeline.measure = false;
        let trial = Trial { job, placement: placement.afresh() };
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

/// A job that does not fit. Each method tries one kind of change, and words the one that fits.
struct Trial {
    job: ResolvedJob,
    placement: Placement,
}

impl Trial {
    fn fits_on(&self, placement: &Placement) -> bool {
        self.job.setup(placement).is_ok()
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
            job.settings.train.micro_batch_size = NonZeroUsize::new(rows);
            job.setup(&self.placement).is_err()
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
            let mut shorter = job.settings;
            shorter.data.sequence_length = NonZeroUsize::new(tokens);
            job = shorter.resolve().ok()?;
            match job.setup(&self.placement) {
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
