//! The coordinator actor. It owns all that is global to a step: the order of the data, the count of
//! targets, the gradient's norm, and the one update decision that every stage follows.

mod run_loop;
mod step;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use actix::{Actor, Context, Handler};

use super::checkpoint_writer::CheckpointWriter;
use super::recorder::Recorder;
use super::setup::Setup;
use crate::data::{self, Dataset};
use crate::graph::ReadingId;
use crate::objective::{ACCURACY, Figures, Kind, LOSS};
use crate::observe::{Metrics, RunMetrics};
use crate::plan::Summary;
use crate::run::{EvalRecord, StepRecord};
use crate::runtime::{
    Batch, BatchSpec, Evaluate, Outcome, OwnShares, Position, ProcessCommand, RunForward, Save,
    Shares, Start, StepOn, Steps, Stop, Supervisor, TakeSnapshot, Train, TrainError, Weights,
    weight_named,
};
use crate::tensor::file::Tensors;

pub struct Coordinator {
    setup: Setup,
    stages: Supervisor,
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
    last_step: StepDetails,
    /// Weights that the starting checkpoint holds, but that this job leaves frozen.
    inherited: Tensors,
    began_at_checkpoint: bool,
}

/// What an inspection or a search for a NaN needs of a step, beyond its record.
#[derive(Default)]
struct StepDetails {
    /// How many times too large its gradients were, by their sum and the loss scale.
    gradient_divisor: f64,
    /// The first weight whose gradient had no finite norm.
    overflowed_weight: Option<String>,
    summaries: BTreeMap<ReadingId, Summary>,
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
        let stages = Supervisor::start(&setup.deployment(), &setup.pipeline, start, metrics)?;
        let order = setup.problem.training.order(setup.seed, setup.problem.shuffle);
        let last_step_ended = Instant::now();
        Ok(Self {
            setup,
            stages,
            order,
            position,
            commanded: position.step,
            fed: position.step,
            prefetched: None,
            prefetches: VecDeque::new(),
            metrics: metrics.run(),
            last_step_ended,
            last_step: StepDetails::default(),
            inherited,
            began_at_checkpoint,
        })
    }

    /// Evaluates every row once. `None` if a signal cut it short.
    fn evaluate(&mut self, data: &Dataset, stop: &Stop) -> Result<Option<EvalRecord>> {
        let mut outputs = Vec::new();
        for spec in self.setup.evaluation_specs(data)? {
            if stop.signal().is_some() {
                return Ok(None);
            }
            self.stages.tell_others(|| ProcessCommand::FeedBatch(spec.clone()));
            self.stages.feed(self.setup.batch(data, &spec)?);
            outputs.extend(self.stages.ask(RunForward { step: self.position.step })?);
        }
        if self.stages.has_dropped_work() {
            return Ok(None);
        }
        let figures: Figures = outputs.iter().map(|outputs| &outputs.figures).sum();
        let (loss, kind) = (figures.get(LOSS).value(), self.setup.problem.kind);
        Ok(Some(EvalRecord {
            step: self.position.step,
            loss,
            accuracy: kind.has_accuracy().then(|| figures.get(ACCURACY).value()),
            perplexity: (kind == Kind::CausalLm).then(|| loss.exp()),
        }))
    }

    fn shares(&mut self) -> Result<Shares> {
        let replies =
            self.stages.ask(TakeSnapshot { step: self.position.step })?.into_iter().enumerate();
        let snapshots = replies.filter_map(|(stage, reply)| Some((stage, reply.0?)));
        Ok(Shares {
            own: OwnShares::new(snapshots.collect(), self.inherited.clone()),
            count: self.setup.plan.stages.len(),
            others: self.setup.cluster.clone(),
            are_lent: self.setup.plan.lends_snapshots(),
        })
    }
}

impl Actor for Coordinator {
    type Context = Context<Self>;
}

impl Handler<Steps> for Coordinator {
    type Result = Result<Vec<StepRecord>>;

    fn handle(&mut self, Steps(count): Steps, _: &mut Self::Context) -> Self::Result {
        let pause = self.position.step + count;
        (0..count).map(|_| self.step(pause)).collect()
    }
}

impl Handler<StepOn> for Coordinator {
    type Result = Result<StepRecord>;

    fn handle(&mut self, StepOn(batch): StepOn, _: &mut Self::Context) -> Self::Result {
        self.step_on(&batch)
    }
}

impl Handler<Evaluate> for Coordinator {
    type Result = Result<EvalRecord>;

    fn handle(&mut self, Evaluate(data): Evaluate, _: &mut Self::Context) -> Self::Result {
        Ok(self.evaluate(&data, &Stop::default())?.expect("nothing can stop it"))
    }
}

impl Handler<Save<CheckpointWriter>> for Coordinator {
    type Result = Result<()>;

    fn handle(&mut self, message: Save<CheckpointWriter>, _: &mut Self::Context) -> Self::Result {
        let Save(mut writer) = message;
        writer.write_at_rest(self.position, &self.shares()?)
    }
}

impl Handler<Weights> for Coordinator {
    type Result = Result<Tensors>;

    fn handle(&mut self, _: Weights, _: &mut Self::Context) -> Self::Result {
        Ok(self.shares()?.own.weights())
    }
}

impl Handler<Train<Recorder>> for Coordinator {
    type Result = Result<Outcome>;

    fn handle(&mut self, message: Train<Recorder>, _: &mut Self::Context) -> Self::Result {
        let Train(mut recorder, stop) = message;
        self.train(&mut recorder, &stop)
    }
}
