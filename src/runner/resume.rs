//! Where a job starts: at its run's newest checkpoint, at another run's, or at step 0, and whether
//! it may start there. Nothing here writes to a folder, so a job that is refused leaves it as it was.

use miette::miette;

use super::error::Result;
use super::origin::{RunOrigin, Taken};
use crate::console::say;
use crate::job::{Job, Lineage, PlannedJob, require_same_model};
use crate::run::{Checkpoint, RunFolder, Standings};
use crate::runtime::{Start, Stop};

/// A job that asks to start a run or to carry one on.
#[derive(Clone, Copy)]
pub(super) struct CandidateJob<'a> {
    pub planned: &'a PlannedJob,
    pub on_change: OnChange,
}

/// What becomes of a job that differs from its run's.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnChange {
    /// The user may have meant a new run, so the job is refused, with the names of what differs.
    Refuse {
        help: &'static str,
    },
    Accept,
}

/// A run that has begun, whose job the candidate would replace.
#[derive(Clone, Copy)]
pub(super) struct ExistingRun<'a> {
    pub folder: &'a RunFolder,
    /// The run's newest sound checkpoint, if it has saved one.
    pub checkpoint: Option<&'a Checkpoint>,
}

/// What a job changes of the run that it carries on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Changed {
    Nothing,
    Training,
    /// The meaning of an evaluation's figures, and perhaps the training too.
    Evaluation,
}

impl CandidateJob<'_> {
    /// Fails unless the job may carry `run` on or, with no run, begin one.
    pub fn admit(self, run: Option<ExistingRun>) -> Result<Changed> {
        let setup = &self.planned.setup;
        let changed = run.map_or(Ok(Changed::Nothing), |run| self.accepted_changes(run))?;
        // A run that has a checkpoint may always finish as it is.
        if run.and_then(|run| run.checkpoint).is_none() || changed != Changed::Nothing {
            setup.optimizer.schedule.check_length(setup.steps)?;
        }
        Ok(changed)
    }

    /// The run's own checkpoint, or else that of its `origin`, or else the model's own weights.
    pub fn starting_point(
        self,
        own: Option<&Checkpoint>,
        origin: Option<&RunOrigin>,
    ) -> Result<Start> {
        match (own, origin) {
            (Some(own), _) => Ok(Start::at(own)?),
            (None, Some(origin)) => self.start_from(origin),
            (None, None) => Ok(Start::default()),
        }
    }

    /// What a new run's weights have been trained on already. Fails if the job would evaluate on that.
    pub fn inherited_lineage(self, origin: Option<&RunOrigin>) -> Result<Lineage> {
        let job = &self.planned.job;
        let origin = origin.map(|origin| origin.run.folder.clone());
        let mut lineage = Lineage::default();
        for parent in origin.into_iter().chain(job.parent_runs()) {
            let inherited = Lineage::of_run(&parent, job)?;
            self.check_evaluation(&inherited, &parent)?;
            lineage.merge(inherited);
        }
        Ok(lineage)
    }

    /// What the run in `folder` has been trained on so far, if the job has `changed` it.
    pub fn own_lineage(self, folder: &RunFolder, changed: Changed) -> Result<Option<Lineage>> {
        if changed == Changed::Nothing {
            return Ok(None);
        }
        let lineage = Lineage::of_run(folder, &self.planned.job)?;
        if changed == Changed::Evaluation {
            self.check_evaluation(&lineage, folder)?;
        }
        Ok(Some(lineage))
    }

    /// Fails if the job ends before `start`. A run may be resumed at its last step, to write its
    /// model, but a new run must take a step.
    pub fn require_work_after(self, start: &Start, is_resumed: bool) -> Result<()> {
        let least_steps = start.position.step + u64::from(!is_resumed);
        let steps = self.planned.setup.steps;
        if let Some(checkpoint) = &start.checkpoint
            && least_steps > steps
        {
            let path = checkpoint.path().display();
            let help = "steps go on counting from the checkpoint's: make the run longer, or start a new \
                        one at step 0 with `--weights-from`";
            let what =
                format!("the job ends at step {steps}, which leaves nothing to do after {path}");
            return Err(miette!(help = help, "{what}").into());
        }
        Ok(())
    }

    /// The step of the run in `folder`, if it has come as far as the job and `stop` would take it.
    /// This takes no lock, so running a finished job again changes nothing, and works in a read-only
    /// folder.
    pub fn already_reached(self, folder: &RunFolder, stop: &Stop) -> Result<Option<u64>> {
        let (Ok(newest), Ok(earlier)) = (folder.open(None), Job::of_run(folder)) else {
            return Ok(None);
        };
        let PlannedJob { job, setup } = self.planned;
        let step = newest.step();
        let has_same_end = earlier.train.steps(&setup.problem).is_ok_and(|end| end == setup.steps)
            && earlier.train.patience == job.train.patience
            && earlier.checkpoint.best == job.checkpoint.best
            && earlier.output == job.output;
        let is_early = step < setup.steps && has_stopped_early(folder, job, step)?;
        let is_reached = match step < setup.steps && !is_early {
            true => stop.is_reached(step),
            false => step <= setup.steps && has_same_end && folder.model().is_some(),
        };
        if !is_reached || newest.verify().is_err() {
            return Ok(None);
        }
        let changed = self.accepted_changes(ExistingRun { folder, checkpoint: Some(&newest) })?;
        let regains_patience = is_early && changed == Changed::Evaluation;
        Ok((!regains_patience).then_some(step))
    }

    fn accepted_changes(self, ExistingRun { folder, checkpoint }: ExistingRun) -> Result<Changed> {
        let Some(changes) = self.planned.changes_to_run(folder, checkpoint)? else {
            return Ok(Changed::Nothing);
        };
        if let OnChange::Refuse { help } = self.on_change {
            return Err(miette!(help = help, "{changes}").into());
        }
        // Data that is corrected in place leaves the run's length as it was.
        let PlannedJob { job, setup } = self.planned;
        let has_same_length =
            folder.read_status().is_ok_and(|last| last.total_steps == setup.steps);
        if let Some(checkpoint) = checkpoint.filter(|_| !has_same_length) {
            job.require_known_length(checkpoint, Some(&Job::of_run(folder)?))?;
        }
        Ok(if changes.alter_evaluation() { Changed::Evaluation } else { Changed::Training })
    }

    /// The start of a new run at another's checkpoint, if the job can do with it what it says.
    fn start_from(self, origin: &RunOrigin) -> Result<Start> {
        let PlannedJob { job, setup } = self.planned;
        let checkpoint = origin.run.open()?;
        let earlier = Job::of_run(&origin.run.folder).ok();
        require_same_model(&checkpoint, &setup.problem.model)?;
        if origin.taken == Taken::Everything {
            job.require_known_length(&checkpoint, earlier.as_ref())?;
        }
        let mut start = origin.taken.start_at(&checkpoint)?;
        start.position.bad_steps = 0;
        Ok(start)
    }

    /// Fails if the job would evaluate on data in the `lineage` of `run`. Where changes are accepted,
    /// it only warns.
    fn check_evaluation(self, lineage: &Lineage, run: &RunFolder) -> Result<()> {
        match lineage.require_unseen_evaluation(&self.planned.job, run) {
            Ok(0) => {}
            Ok(duplicates) => say(format_args!(
                "note: `data.eval` shares {duplicates} of its rows with the data that {} was \
                 trained on, which is few enough to be chance",
                run.path().display()
            )),
            Err(leak) if self.on_change == OnChange::Accept => say(format_args!("warning: {leak}")),
            Err(leak) => return Err(leak.into()),
        }
        Ok(())
    }
}

/// Whether the evaluations in `folder` up to `step` exhaust the job's patience.
pub(super) fn has_stopped_early(folder: &RunFolder, job: &Job, step: u64) -> Result<bool> {
    Ok(Standings::read(folder, job.checkpoint.best, step)?.exhaust(job.train.patience))
}
