//! The coordinator actor. It owns all that is global to a step: the order of the data, the count of
//! targets, the gradient's norm, and the one update decision that every stage obeys.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Instant;

use actix::{Actor, Context, Handler, Message};

use super::diagnose;
use super::recorder::Recorder;
use super::setup::Setup;
use crate::console::say;
use crate::data::{self, Dataset};
use crate::objective::Kind;
use crate::observe::{Delay, Metrics, RunMetrics};
use crate::plan::ScheduleKind;
use crate::problem::{Batch, BatchSpec};
use crate::run::{EvalRecord, Run, Standings, StepRecord};
use crate::runtime::{
    Command, Fingerprints, Inspector, LossScale, Order, OwnShares, Position, Reply, Saved, Shares,
    Start, Stop, Supervisor, Totals, TrainError, UpdateDecision, weight_named,
};
use crate::tensor::file::Tensors;

/// So many steps in a row with numbers that are not finite end the run.
const PATIENCE: u32 = 10;

pub struct Coordinator {
    setup: Setup,
    pipeline: Supervisor,
    order: data::Order,
    position: Position,
    /// The last step that the stages have been told to run, and the last whose batch they have.
    /// Only under `async` are these ever past `position`.
    commanded: u64,
    fed: u64,
    /// The batch after those, made while the stages were busy.
    prefetched: Option<Result<(BatchSpec, Batch)>>,
    /// When each such batch was made, after the last step that the stages had to get on with.
    prefetches: VecDeque<(u64, Range<Instant>)>,
    metrics: RunMetrics,
    last_step_ended: Instant,
    /// The first weight whose gradient had no finite norm in the last step.
    unmeasurable: Option<String>,
    /// How many times too large the last step's gradients were, by their sum and the loss scale.
    gradient_unit: f64,
    /// Weights that the starting checkpoint holds, but that this job leaves frozen.
    inherited: Tensors,
    began_at_checkpoint: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Finished,
    /// At the step asked for, with a checkpoint.
    Stopped,
    /// By this signal, with a checkpoint.
    Signalled(i32),
}

type Result<T> = std::result::Result<T, TrainError>;

impl Coordinator {
    pub fn new(setup: Setup, start: Start, metrics: &Metrics) -> Result<Self> {
        let (start, mut inherited) = (setup.fitted(start), Tensors::new());
        if let Some(checkpoint) = &start.checkpoint {
            let changed = setup.plan.changed();
            for name in
                checkpoint.names().filter(|n| weight_named(n).is_some_and(|w| !changed.contains(w)))
            {
                inherited.insert(name.to_owned(), checkpoint.tensor(name)?);
            }
        }
        let position = start.position;
        let began_at_checkpoint = start.checkpoint.is_some();
        let pipeline = Supervisor::start(&setup.deployment(), &setup.pipeline, start, metrics)?;
        let order = setup.problem.training.order(setup.seed, setup.problem.shuffle);
        let last_step_ended = Instant::now();
        Ok(Self {
            setup,
            pipeline,
            order,
            position,
            commanded: position.step,
            fed: position.step,
            prefetched: None,
            prefetches: VecDeque::new(),
            metrics: metrics.run(),
            last_step_ended,
            unmeasurable: None,
            gradient_unit: 1.0,
            inherited,
            began_at_checkpoint,
        })
    }

    fn train(&mut self, recorder: &mut Recorder, stop: &Stop) -> Result<Outcome> {
        self.pipeline.stop = stop.clone();
        // Under `async`, even a step with no update moves the versions of the weights on.
        self.pipeline.may_drop_work = !self.is_async();
        self.pipeline.command(Command::BeginRun);
        self.pipeline.replies()?;
        self.last_step_ended = Instant::now();
        'run: loop {
            let (step, is_last) = (self.position.step, self.position.step >= self.setup.steps);
            let is_due = step > 0
                && self.setup.eval_every.is_some_and(|every| step.is_multiple_of(every.get()));
            let is_owed = (is_last || is_due) && !recorder.has_evaluated(step);
            if let Some(data) = self.setup.problem.evaluation.clone().filter(|_| is_owed) {
                let began = Instant::now();
                let record = match self.evaluate(&data, stop) {
                    Err(error @ TrainError::Data(_)) => return self.save_and_fail(recorder, error),
                    record => record?,
                };
                self.metrics.delay(Delay::Evaluation, began.elapsed());
                record.map(|record| recorder.evaluation(&record)).transpose()?;
            }

            let outcome = match stop.signal() {
                Some(signal) => Some(Outcome::Signalled(signal)),
                None if is_last || recorder.is_out_of_patience() => Some(Outcome::Finished),
                None => stop.is_reached(step).then_some(Outcome::Stopped),
            };
            if let Some(outcome) = outcome {
                recorder.join()?;
                recorder.last_checkpoint(self.position, &self.shares()?)?;
                if outcome == Outcome::Finished {
                    if self.position.loss_scale.is_some() && self.position.all_updates() == 0 {
                        say(
                            "warning: no step made an update, since the loss scale was still falling",
                        );
                    }
                    recorder.model(
                        &self.setup.problem.model,
                        self.setup.precision.dtype(),
                        step,
                    )?;
                }
                return Ok(outcome);
            }
            if let Some(Err(error)) = self.prefetched.take_if(|batch| batch.is_err()) {
                return self.save_and_fail(recorder, error);
            }
            // In a run of bad steps, the newest checkpoint stays the last good one.
            let is_due = self.position.bad_steps == 0 && recorder.is_checkpoint_due(step);
            // A run that starts from another's checkpoint must not depend on that one staying.
            let needs_copy = self.began_at_checkpoint && !recorder.has_checkpoint();
            if is_due || needs_copy || recorder.is_new_best(step) {
                let began = Instant::now();
                recorder.checkpoint(self.position, || self.shares())?;
                self.metrics.delay(Delay::Checkpoint, began.elapsed());
            }

            let mut before;
            loop {
                before = self.position;
                let record = self.step(self.next_pause(recorder, stop))?;
                if self.pipeline.has_dropped_work() {
                    say(format_args!(
                        "step {} is dropped, to save a checkpoint in time",
                        record.step
                    ));
                    self.position = before;
                    continue 'run;
                }
                recorder.step(&record)?;
                if self.fed == self.position.step {
                    break;
                }
            }
            let Position { step, updates, bad_steps: count, .. } = self.position;
            if self.setup.plan.stages[0].inspects(step) {
                self.pipeline.command(Command::Findings);
                let findings = self.pipeline.replies()?.into_iter().map(|reply| reply.findings);
                let taps = &self.setup.plan.taps[self.setup.length_for(&self.rows(before, step))];
                recorder.inspection(&Inspector::record(
                    findings,
                    taps,
                    step,
                    self.gradient_unit,
                ))?;
            }
            let was_in_vain = step == self.setup.steps && updates == 0;
            if count > before.bad_steps && (count >= PATIENCE || was_in_vain) {
                recorder.join()?;
                return Err(TrainError::Diverged { count, step, culprit: self.culprit(before) });
            }
        }
    }

    /// For data that cannot be read. The stages have seen none of it, so their state is sound.
    fn save_and_fail(&mut self, recorder: &mut Recorder, error: TrainError) -> Result<Outcome> {
        recorder.join()?;
        recorder.last_checkpoint(self.position, &self.shares()?)?;
        Err(error)
    }

    /// Those of the step that starts at this position in the order. Padding does not count.
    fn tokens(&self, first: u64) -> Option<u64> {
        let Setup { problem, batch_size, .. } = &self.setup;
        let real =
            problem.training.real_tokens(&self.order.rows(first..first + *batch_size as u64));
        real.or(problem.tokens_per_row.map(|length| batch_size * length)).map(|n| n as u64)
    }

    /// The step after which the stages must next stand still, for an evaluation, an inspection, a checkpoint or the
    /// end. It is never before a step that they have begun.
    fn next_pause(&self, recorder: &Recorder, stop: &Stop) -> u64 {
        let Position { step, bad_steps, .. } = self.position;
        let is_urgent = stop.signal().is_some() || recorder.is_overdue();
        let next = |every: NonZeroU64| (step + 1).next_multiple_of(every.get());
        let pauses = [
            Some(self.setup.steps),
            stop.after_step,
            self.setup.eval_every.map(next),
            self.setup.plan.stages[0].inspect_every.map(next),
            recorder.next_counted_checkpoint(step),
            Some(step + u64::from(PATIENCE.saturating_sub(bad_steps))),
            is_urgent.then_some(step),
        ];
        pauses.into_iter().flatten().fold(u64::MAX, u64::min).max(self.fed).max(step + 1)
    }

    /// Under `async`, tells the stages to run one step ahead of the next, as far as `pause`.
    fn command_steps(&mut self, pause: u64) -> Result<()> {
        let next = self.position.step + 1;
        let last = if self.is_async() { pause } else { next };
        while self.commanded < last.min(next + 1) {
            self.commanded += 1;
            let (step, followed) = (self.commanded, self.commanded < last);
            while self.fed < step + u64::from(followed) {
                self.fed += 1;
                let made = self.prefetched.take();
                let (spec, batch) = made.unwrap_or_else(|| self.batch(self.position, self.fed))?;
                self.pipeline.order(|| Order::Feed(spec));
                self.pipeline.feed(batch);
            }
            self.pipeline.command(Command::Train { step, followed });
        }
        Ok(())
    }

    fn is_async(&self) -> bool {
        self.setup.plan.schedule.kind == ScheduleKind::Async
    }

    /// The stages waited for data if a batch was still being made when all had answered for `step`.
    fn count_data_wait(&mut self, step: u64, replies: &[Reply]) {
        let answered = replies.iter().filter_map(|reply| reply.time).max().expect("it has stages");
        while let Some((_, making)) = self.prefetches.pop_front_if(|(last, _)| *last <= step) {
            if answered < making.end {
                self.metrics.delay(Delay::Data, making.end - making.start.max(answered));
            }
        }
    }

    /// What spoiled the step that followed `position`. This takes the stages' devices from them.
    fn culprit(&mut self, position: Position) -> String {
        if self.setup.cluster.is_some() {
            let advice = "resume in one process to have the layer at fault named";
            let Some(weight) = &self.unmeasurable else { return advice.into() };
            return format!("the gradient of `{weight}` has no finite norm; {advice}");
        }
        let found = self.shares().map_err(miette::Report::new).and_then(|shares| {
            self.pipeline.close();
            let start = Start { weights: shares.own.weights(), ..Start::default() };
            diagnose::find(
                &self.setup,
                start,
                position.step + 1,
                self.batch(position, position.step + 1)?.1,
                &self.pipeline.stop,
            )
        });
        match (found, &self.unmeasurable) {
            (Ok(Some(culprit)), _) => culprit,
            (Ok(None), Some(weight)) => format!(
                "every layer's values are finite, but the gradient of `{weight}` is too large to square"
            ),
            (Ok(None), None) => "every layer's values are finite, but the loss's sum is not".into(),
            (Err(error), _) => format!("the search for the layer at fault failed: {error}"),
        }
    }

    /// Sees the next step to its update decision. The stages may run on as far as the step `pause`.
    fn step(&mut self, pause: u64) -> Result<StepRecord> {
        self.command_steps(pause)?;
        if self.prefetched.is_none() {
            let began = Instant::now();
            self.prefetched = Some(self.batch(self.position, self.fed + 1));
            self.prefetches.push_back((self.commanded, began..Instant::now()));
        }
        let first = self.position.rows;
        self.position.rows += self.setup.batch_size as u64;
        Ok(StepRecord { tokens: self.tokens(first), ..self.judge()? })
    }

    /// The same for a `batch` from outside, which leaves the job's own rows where they are.
    fn step_on(&mut self, batch: &Dataset) -> Result<StepRecord> {
        let step = self.position.step + 1;
        self.prefetched = Some(self.batch_of(batch, (0..batch.rows()).collect(), 0, step));
        self.command_steps(step)?;
        let tokens = self.setup.problem.tokens_per_row.map(|length| (batch.rows() * length) as u64);
        Ok(StepRecord { tokens, ..self.judge()? })
    }

    /// Waits for the stages' reports on the next step, and gives them the update decision.
    fn judge(&mut self) -> Result<StepRecord> {
        let Position { step, updates, loss_scale, .. } = self.position;
        let pace =
            self.setup.optimizer.schedule.factor(self.position.all_updates(), self.setup.steps);
        self.position.step += 1;

        let replies = self.pipeline.replies()?;
        self.count_data_wait(step + 1, &replies);
        let [loss, targets, _] = totals(&replies);
        // In name order, so that the sum does not depend on the split.
        let mut squares: Vec<_> = replies.iter().flat_map(|reply| &reply.squares).collect();
        squares.sort_by_key(|(name, _)| name);
        let seed = loss_scale.zip(self.setup.scale_divisor());
        let unit = targets * seed.map_or(1.0, |(scale, divisor)| f64::from(scale.next) / divisor);
        let grad_norm = squares.iter().map(|(_, sum)| sum).sum::<f64>().sqrt() / unit;
        let loss = loss / targets;
        self.gradient_unit = unit;

        let is_finite = loss.is_finite() && grad_norm.is_finite();
        let skipped = !is_finite || self.pipeline.has_dropped_work();
        let overflowed = skipped && targets != 0.0;
        if skipped {
            self.position.bad_steps +=
                u32::from(overflowed && !loss_scale.is_some_and(LossScale::can_fall));
            let unmeasurable = squares.iter().find(|(_, sum)| !sum.is_finite());
            self.unmeasurable = unmeasurable.map(|(name, _)| name.clone());
        } else {
            (self.position.bad_steps, self.position.updates) = (0, updates + 1);
        }
        self.position.loss_scale = loss_scale.map(|scale| scale.after(overflowed, self.is_async()));
        let coefficients = || self.setup.optimizer.coefficients(updates + 1, pace, unit, grad_norm);
        self.pipeline.announce(UpdateDecision {
            update: (!skipped).then(coefficients),
            loss_scale: self.position.loss_scale.map(|scale| scale.later),
        });
        let began = std::mem::replace(&mut self.last_step_ended, Instant::now());
        let step_seconds = (self.last_step_ended - began).as_secs_f64();
        Ok(StepRecord {
            step: step + 1,
            loss,
            grad_norm,
            lr: self.setup.optimizer.lr * pace,
            step_seconds,
            skipped,
            loss_scale: loss_scale.map(|scale| scale.next),
            rows: self.setup.batch_size as u64,
            tokens: None,
        })
    }

    /// The rows of `step`, which comes after `position`.
    fn rows(&self, position: Position, step: u64) -> Vec<usize> {
        let size = self.setup.batch_size as u64;
        let first = position.rows + (step - 1 - position.step) * size;
        self.order.rows(first..first + size)
    }

    fn batch(&self, position: Position, step: u64) -> Result<(BatchSpec, Batch)> {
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
        self.pipeline.order(|| Order::Expect(spec.clone()));
        Ok(self.setup.batch(data, &spec).map(|batch| (spec, batch))?)
    }

    /// CountGraph every row once. `None` if a signal cut it short.
    fn evaluate(&mut self, data: &Dataset, stop: &Stop) -> Result<Option<EvalRecord>> {
        let mut replies = Vec::new();
        for spec in self.setup.evaluation_specs(data)? {
            if stop.signal().is_some() {
                return Ok(None);
            }
            self.pipeline.order(|| Order::Feed(spec.clone()));
            self.pipeline.feed(self.setup.batch(data, &spec)?);
            self.pipeline.command(Command::Evaluate { step: self.position.step });
            replies.extend(self.pipeline.replies()?);
        }
        if self.pipeline.has_dropped_work() {
            return Ok(None);
        }
        let ([loss, targets, correct], kind) = (totals(&replies), self.setup.problem.kind);
        Ok(Some(EvalRecord {
            step: self.position.step,
            loss: loss / targets,
            accuracy: kind.has_accuracy().then_some(correct / targets),
            perplexity: (kind == Kind::CausalLm).then(|| (loss / targets).exp()),
        }))
    }

    fn shares(&mut self) -> Result<Shares> {
        self.pipeline.command(Command::Snapshot { step: self.position.step });
        let replies = self.pipeline.replies()?.into_iter().enumerate();
        let snapshots = replies.filter_map(|(stage, reply)| Some((stage, reply.snapshot?)));
        Ok(Shares {
            own: OwnShares::new(snapshots.collect(), self.inherited.clone()),
            count: self.setup.plan.stages.len(),
            others: self.setup.cluster.clone(),
        })
    }
}

fn totals(replies: &[Reply]) -> Totals {
    std::array::from_fn(|index| replies.iter().map(|reply| reply.totals[index]).sum())
}

impl Actor for Coordinator {
    type Context = Context<Self>;
}

pub struct Steps(pub u64);
pub struct StepOn(pub Dataset);
pub struct Evaluate(pub Dataset);
pub struct Save(pub Run, pub Fingerprints);
pub struct Weights;
pub struct Train {
    pub recorder: Recorder,
    pub stop: Stop,
}

/// Makes `$message` a message whose answer, `$answer`, is what `$body` gives.
macro_rules! handle {
    ($message:ty => $answer:ty, |$coordinator:ident, $argument:pat_param| $body:expr) => {
        impl Message for $message {
            type Result = Result<$answer>;
        }

        impl Handler<$message> for Coordinator {
            type Result = Result<$answer>;

            fn handle(&mut self, $argument: $message, _: &mut Self::Context) -> Self::Result {
                let $coordinator = self;
                $body
            }
        }
    };
}

handle!(Steps => Vec<StepRecord>, |coordinator, Steps(count)| {
    let pause = coordinator.position.step + count;
    (0..count).map(|_| coordinator.step(pause)).collect()
});
handle!(Train => Outcome, |coordinator, mut train| coordinator.train(&mut train.recorder, &train.stop));
handle!(StepOn => StepRecord, |coordinator, StepOn(batch)| coordinator.step_on(&batch));
handle!(Save => bool, |coordinator, Save(run, fingerprints)| {
    let (position, shares) = (coordinator.position, coordinator.shares()?);
    shares.require_finite(position.step)?;
    let standing = Standings::read(run.folder(), None, position.step)?.latest();
    shares.write(&run, &Saved { position, fingerprints }, standing)?;
    Ok(!position.is_in_doubt())
});
handle!(Evaluate => EvalRecord, |coordinator, Evaluate(data)| {
    Ok(coordinator.evaluate(&data, &Stop::default())?.expect("nothing can stop it"))
});
handle!(Weights => Tensors, |coordinator, _| Ok(coordinator.shares()?.own.weights()));
