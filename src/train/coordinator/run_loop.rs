//! A whole run: its steps, with evaluations, checkpoints and inspections between them.

use std::num::NonZeroU64;
use std::time::Instant;

use super::{Coordinator, Result};
use crate::console::say;
use crate::observe::Delay;
use crate::run::Inspection;
use crate::runtime::{BeginRun, Outcome, Position, ReportWeights, Start, Stop, TrainError};
use crate::train::recorder::Recorder;
use crate::train::{inspection, nan_search};

/// So many steps in a row with numbers that are not finite end the run.
const MOST_BAD_STEPS: u32 = 10;

impl Coordinator {
    pub(super) fn train(&mut self, recorder: &mut Recorder, stop: &Stop) -> Result<Outcome> {
        self.stages.stop = stop.clone();
        // Under `async`, even a step with no update moves the versions of the weights on.
        self.stages.may_drop_work = !self.is_async();
        self.stages.ask(BeginRun {})?;
        self.last_step_ended = Instant::now();
        loop {
            self.evaluate_if_due(recorder, stop)?;
            if let Some(outcome) = self.outcome(recorder, stop) {
                self.save_at_rest(recorder)?;
                if outcome == Outcome::Finished {
                    self.write_model(recorder)?;
                }
                return Ok(outcome);
            }
            if let Some(Err(error)) = self.prefetched.take_if(|batch| batch.is_err()) {
                return self.save_and_fail(recorder, error);
            }
            self.checkpoint_if_due(recorder)?;
            if let Some(before) = self.step_to_rest(recorder, stop)? {
                if self.setup.entries.inspects(self.position.step) {
                    recorder.inspection(&self.inspection(before)?)?;
                }
                self.require_no_divergence(recorder, before)?;
            }
        }
    }

    fn is_at_end(&self) -> bool {
        self.position.step >= self.setup.steps
    }

    fn evaluate_if_due(&mut self, recorder: &mut Recorder, stop: &Stop) -> Result<()> {
        let step = self.position.step;
        let is_periodic =
            step > 0 && self.setup.eval_every.is_some_and(|every| step.is_multiple_of(every.get()));
        let is_due = (self.is_at_end() || is_periodic) && !recorder.has_evaluated(step);
        let Some(data) = self.setup.problem.evaluation.clone().filter(|_| is_due) else {
            return Ok(());
        };
        let began = Instant::now();
        let record = match self.evaluate(&data, stop) {
            Err(error @ TrainError::Data(_)) => return self.save_and_fail(recorder, error),
            record => record?,
        };
        self.metrics.delay(Delay::Evaluation, began.elapsed());
        record.map_or(Ok(()), |record| recorder.evaluation(&record))
    }

    /// How the run ends, if it ends at this step.
    fn outcome(&self, recorder: &Recorder, stop: &Stop) -> Option<Outcome> {
        match stop.signal() {
            Some(signal) => Some(Outcome::Signalled(signal)),
            None if self.is_at_end() || recorder.is_out_of_patience() => Some(Outcome::Finished),
            None => stop.is_reached(self.position.step).then_some(Outcome::Stopped),
        }
    }

    fn write_model(&self, recorder: &Recorder) -> Result<()> {
        if self.position.loss_scale.is_some() && self.position.all_updates() == 0 {
            say("warning: no step made an update, since the loss scale was still falling");
        }
        recorder.model(&self.setup.problem.model, self.setup.precision.dtype(), self.position.step)
    }

    fn checkpoint_if_due(&mut self, recorder: &mut Recorder) -> Result<()> {
        let step = self.position.step;
        // In a run of bad steps, the newest checkpoint stays the last good one.
        let is_due = self.position.bad_steps == 0 && recorder.is_checkpoint_due(step);
        // A run that starts from another's checkpoint must not depend on that one staying.
        let needs_copy = self.began_at_checkpoint && !recorder.has_checkpoint();
        if is_due || needs_copy || recorder.is_new_best(step) {
            let began = Instant::now();
            recorder.checkpoint(self.position, || self.shares())?;
            self.metrics.delay(Delay::Checkpoint, began.elapsed());
        }
        Ok(())
    }

    /// Takes one step or, under `async`, as many as it takes the stages to drain. Returns the position
    /// before the last of them, or `None` if a signal had that step dropped.
    fn step_to_rest(&mut self, recorder: &mut Recorder, stop: &Stop) -> Result<Option<Position>> {
        loop {
            let before = self.position;
            let record = self.step(self.next_pause(recorder, stop))?;
            if self.stages.has_dropped_work() {
                say(format_args!("step {} is dropped, to save a checkpoint in time", record.step));
                self.position = before;
                return Ok(None);
            }
            recorder.step(&record)?;
            if self.fed == self.position.step {
                return Ok(Some(before));
            }
        }
    }

    /// Fails if the step that followed `before` was one bad step too many.
    fn require_no_divergence(&mut self, recorder: &mut Recorder, before: Position) -> Result<()> {
        let Position { step, updates, bad_steps: count, .. } = self.position;
        let ended_without_update = step == self.setup.steps && updates == 0;
        if count > before.bad_steps && (count >= MOST_BAD_STEPS || ended_without_update) {
            recorder.join()?;
            return Err(TrainError::Diverged { count, step, cause: self.find_cause(before) });
        }
        Ok(())
    }

    /// Saves the checkpoint that the run stops at. Any earlier one is finished first, so that memory never
    /// holds two snapshots.
    fn save_at_rest(&mut self, recorder: &mut Recorder) -> Result<()> {
        recorder.join()?;
        recorder.last_checkpoint(self.position, &self.shares()?)
    }

    /// For data that cannot be read. The stages have seen none of it, so their state is sound.
    fn save_and_fail<T>(&mut self, recorder: &mut Recorder, error: TrainError) -> Result<T> {
        self.save_at_rest(recorder)?;
        Err(error)
    }

    /// The step after which the stages must next stand still, for an evaluation, an inspection,
    /// a checkpoint or the end. It is never before a step that they have begun.
    fn next_pause(&self, recorder: &Recorder, stop: &Stop) -> u64 {
        let Position { step, bad_steps, .. } = self.position;
        let is_urgent = stop.signal().is_some() || recorder.is_overdue();
        let next = |every: NonZeroU64| (step + 1).next_multiple_of(every.get());
        let pauses = [
            Some(self.setup.steps),
            stop.after_step,
            self.setup.eval_every.map(next),
            self.setup.entries.inspect_every.map(next),
            recorder.next_counted_checkpoint(step),
            Some(step + u64::from(MOST_BAD_STEPS.saturating_sub(bad_steps))),
            is_urgent.then_some(step),
        ];
        pauses.into_iter().flatten().fold(u64::MAX, u64::min).max(self.fed).max(step + 1)
    }

    /// The record of the step that followed `before`, which has just ended.
    fn inspection(&mut self, before: Position) -> Result<Inspection> {
        let step = self.position.step;
        let weights = self.stages.ask(ReportWeights {})?;
        let length = self.setup.length_for(&self.rows(before, step));
        let taps = &self.setup.plan.entries[self.setup.entries.for_step(step, length).0].taps;
        let last = &self.last_step;
        Ok(inspection::record(step, taps, &last.summaries, weights, last.gradient_divisor))
    }

    /// What spoiled the step that followed `position`. This takes the stages' devices from them.
    fn find_cause(&mut self, position: Position) -> String {
        if self.setup.cluster.is_some() {
            let advice = "resume in one process to have the layer at fault named";
            let Some(weight) = &self.last_step.overflowed_weight else { return advice.into() };
            return format!("the gradient of `{weight}` has no finite norm; {advice}");
        }
        let found = self.shares().map_err(miette::Report::new).and_then(|shares| {
            self.stages.close();
            let start = Start { weights: shares.own.weights(), ..Start::default() };
            let step = position.step + 1;
            let (spec, batch) = self.batch(position, step)?;
            nan_search::find(&self.setup, start, step, &spec, batch, &self.stages.stop)
        });
        match (found, &self.last_step.overflowed_weight) {
            (Ok(Some(cause)), _) => cause,
            (Ok(None), Some(weight)) => format!(
                "every layer's values are finite, but the gradient of `{weight}` is too large to square"
            ),
            (Ok(None), None) => "every layer's values are finite, but the loss's sum is not".into(),
            (Err(error), _) => format!("the search for the layer at fault failed: {error}"),
        }
    }
}
