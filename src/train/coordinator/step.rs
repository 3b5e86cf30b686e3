//! One step, as the coordinator sees it: feed a batch, wait for the stages' reports, and decide on
//! the update.

use std::time::Instant;

use super::{Coordinator, Result, StepDetails};
use crate::data::Dataset;
use crate::objective::{Figures, LOSS};
use crate::observe::Delay;
use crate::plan::ScheduleKind;
use crate::run::StepRecord;
use crate::runtime::{
    Batch, BatchSpec, LossScale, Position, ProcessCommand, RunStep, UpdateDecision,
};
use crate::train::inspection::summaries;
use crate::train::setup::Setup;

impl Coordinator {
    /// Takes the next step as far as its update decision. The stages may run on as far as the step `pause`.
    pub(super) fn step(&mut self, pause: u64) -> Result<StepRecord> {
        self.command_steps(pause)?;
        if self.prefetched.is_none() {
            let began = Instant::now();
            self.prefetched = Some(self.batch(self.position, self.fed + 1));
            self.prefetches.push_back((self.commanded, began..Instant::now()));
        }
        let first = self.position.rows;
        self.position.rows += self.setup.batch_size as u64;
        Ok(StepRecord { tokens: self.tokens(first), ..self.decide()? })
    }

    /// The same for a `batch` from outside, which leaves the job's own rows where they are.
    pub(super) fn step_on(&mut self, batch: &Dataset) -> Result<StepRecord> {
        let step = self.position.step + 1;
        self.prefetched = Some(self.batch_of(batch, (0..batch.rows()).collect(), 0, step));
        self.command_steps(step)?;
        let tokens = self.setup.problem.tokens_per_row.map(|length| (batch.rows() * length) as u64);
        Ok(StepRecord { tokens, ..self.decide()? })
    }

    /// Waits for the stages' reports on the next step, and gives them the update decision.
    fn decide(&mut self) -> Result<StepRecord> {
        let Position { step, updates, loss_scale, .. } = self.position;
        let lr_factor =
            self.setup.optimizer.schedule.factor(self.position.all_updates(), self.setup.steps);
        self.position.step += 1;

        let reports = self.stages.replies::<RunStep>()?;
        self.count_data_wait(step + 1);
        let loss = reports.iter().map(|report| &report.outputs.figures).sum::<Figures>().get(LOSS);
        let (loss, targets) = (loss.value(), loss.count);
        // In name order, so that the sum does not depend on the split.
        let mut squares: Vec<_> = reports.iter().flat_map(|x| &x.gradient_squares).collect();
        squares.sort_by_key(|(name, _)| name);
        // The gradients are those of the losses' sum, times any loss scale.
        let scaling = loss_scale.zip(self.setup.scale_divisor());
        let gradient_divisor =
            targets * scaling.map_or(1.0, |(scale, divisor)| f64::from(scale.next) / divisor);
        let grad_norm = squares.iter().map(|(_, sum)| sum).sum::<f64>().sqrt() / gradient_divisor;
        let overflowed_weight = squares.iter().find(|(_, sum)| !sum.is_finite());
        self.last_step = StepDetails {
            gradient_divisor,
            overflowed_weight: overflowed_weight.map(|(name, _)| name.clone()),
            summaries: summaries(&reports),
        };

        let is_finite = loss.is_finite() && grad_norm.is_finite();
        let skipped = !is_finite || self.stages.has_dropped_work();
        let overflowed = skipped && targets != 0.0;
        if skipped {
            self.position.bad_steps +=
                u32::from(overflowed && !loss_scale.is_some_and(LossScale::can_fall));
        } else {
            (self.position.bad_steps, self.position.updates) = (0, updates + 1);
        }
        self.position.loss_scale = loss_scale.map(|scale| scale.after(overflowed, self.is_async()));
        let coefficients = || {
            self.setup.optimizer.coefficients(updates + 1, lr_factor, gradient_divisor, grad_norm)
        };
        self.stages.announce(UpdateDecision {
            update: (!skipped).then(coefficients),
            loss_scale: self.position.loss_scale.map(|scale| scale.later),
            measures_weights: self.setup.entries.inspects(step + 1),
        });
        let began = std::mem::replace(&mut self.last_step_ended, Instant::now());
        let step_seconds = (self.last_step_ended - began).as_secs_f64();
        Ok(StepRecord {
            step: step + 1,
            loss,
            grad_norm,
            lr: self.setup.optimizer.lr * lr_factor,
            step_seconds,
            skipped,
            loss_scale: loss_scale.map(|scale| scale.next),
            rows: self.setup.batch_size as u64,
            tokens: None,
        })
    }

    /// The tokens of the step that starts at this position in the order. Padding does not count.
    fn tokens(&self, first: u64) -> Option<u64> {
        let Setup { problem, batch_size, .. } = &self.setup;
        let real =
            problem.training.real_tokens(&self.order.rows(first..first + *batch_size as u64));
        real.or(problem.tokens_per_row.map(|length| batch_size * length)).map(|n| n as u64)
    }

    /// Feeds and starts the next step. Under `async` it also starts the one after, up to `pause`.
    fn command_steps(&mut self, pause: u64) -> Result<()> {
        let next = self.position.step + 1;
        let last = if self.is_async() { pause } else { next };
        while self.commanded < last.min(next + 1) {
            self.commanded += 1;
            let (step, is_followed) = (self.commanded, self.commanded < last);
            while self.fed < step + u64::from(is_followed) {
                self.fed += 1;
                let made = self.prefetched.take();
                let (spec, batch) = made.unwrap_or_else(|| self.batch(self.position, self.fed))?;
                self.stages.tell_others(|| ProcessCommand::FeedBatch(spec));
                self.stages.feed(batch);
            }
            self.stages.send(RunStep { step, is_followed });
        }
        Ok(())
    }

    pub(super) fn is_async(&self) -> bool {
        self.setup.plan.schedule.kind == ScheduleKind::Async
    }

    /// The stages waited for data if a batch was still being made when all had answered for `step`.
    fn count_data_wait(&mut self, step: u64) {
        let answered = self.stages.answered_at;
        while let Some((_, making)) = self.prefetches.pop_front_if(|(last, _)| *last <= step) {
            if answered < making.end {
                self.metrics.delay(Delay::Data, making.end - making.start.max(answered));
            }
        }
    }

    /// The rows of `step`, which comes after `position`.
    pub(super) fn rows(&self, position: Position, step: u64) -> Vec<usize> {
        let size = self.setup.batch_size as u64;
        let first = position.rows + (step - 1 - position.step) * size;
        self.order.rows(first..first + size)
    }

    pub(super) fn batch(&self, position: Position, step: u64) -> Result<(BatchSpec, Batch)> {
        let rows = self.rows(position, step);
        let length = self.setup.length_for(&rows);
        self.batch_of(&self.setup.problem.training, rows, length, step)
    }

    /// These `rows`, at the length with this number. The other processes make their parts meanwhile.
    fn batch_of(
        &self,
        data: &Dataset,
        rows: Vec<usize>,
        length: usize,
        step: u64,
    ) -> Result<(BatchSpec, Batch)> {
        let spec = self.setup.spec(data, rows, length, step)?;
        self.stages.tell_others(|| ProcessCommand::PrepareBatch(spec.clone()));
        Ok(self.setup.batch(data, &spec).map(|batch| (spec, batch))?)
    }
}
