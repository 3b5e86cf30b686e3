//! The stage actor: it owns one device, and runs its share of each step on its own thread.
//!
//! A handler holds that thread until it is done, so whatever it waits for comes by a channel: its
//! batch, parcels from other stages, the coordinator's verdict, and cancellation.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use actix::{Actor, Context, Handler};

use super::executor::Worker;
use super::inspect::Inspector;
use super::io::{Channels, Post};
use crate::compile::Pass;
use crate::device;
use crate::graph::Mode;
use crate::observe::StageMetrics;
use crate::panics::catch_panic;
use crate::plan::{Action, Cargo, Routine, StagePlan, Transfer};
use crate::problem::Batch;
use crate::runtime::deployment::Deployment;
use crate::runtime::error::TrainError;
use crate::runtime::link::End;
use crate::runtime::protocol::{Activity, Command, Event, Party, Reply, Turn};
use crate::runtime::state::Start;
use crate::tensor::file::Tensors;

pub struct Stage {
    deployment: Deployment,
    /// Until it is loaded.
    start: Start,
    /// `None` until it is loaded.
    worker: Option<Worker>,
    ends: Vec<End>,
    post: Post,
    /// The batch of the next step, if that has begun.
    next_batch: Option<Arc<Batch>>,
    /// The steps that it has reported, and whose verdicts it has yet to obey.
    unsettled: VecDeque<u64>,
    inspector: Inspector,
    /// After a failure its state is unknown, so it ignores what is left in its mailbox.
    has_failed: bool,
}

pub type Result<T = ()> = std::result::Result<T, TrainError>;

impl Actor for Stage {
    type Context = Context<Self>;
}

impl Handler<Command> for Stage {
    type Result = ();

    fn handle(&mut self, command: Command, _: &mut Self::Context) {
        if self.has_failed {
            return;
        }
        let is_step = matches!(command, Command::Train { .. });
        let outcome = catch_panic(|| -> Result {
            self.obey(command)?;
            if is_step { Ok(()) } else { self.count_time() }
        });
        self.has_failed = !matches!(outcome, Ok(Ok(())));
        let stage = || format!("{} on {}", self.plan().name, self.plan().processor.device);
        let activity = || self.post.activity.to_string();
        self.post.tell(Event::Failed(match outcome {
            Ok(Ok(()) | Err(TrainError::Cancelled)) => return,
            Ok(Err(error)) => TrainError::Stage {
                stage: stage(),
                activity: activity(),
                cause: error.to_string(),
                advice: miette::Diagnostic::help(&error).map(|help| help.to_string()),
            },
            Err(message) => TrainError::Panicked { stage: stage(), activity: activity(), message },
        }));
    }
}

impl Stage {
    pub fn new(
        index: usize,
        deployment: Deployment,
        start: Start,
        ends: Vec<End>,
        channels: Channels,
        metrics: StageMetrics,
    ) -> Self {
        Self {
            deployment,
            start,
            worker: None,
            ends,
            post: Post { index, channels, metrics, activity: Activity::Loading },
            next_batch: None,
            unsettled: VecDeque::new(),
            inspector: Inspector::default(),
            has_failed: false,
        }
    }

    fn obey(&mut self, command: Command) -> Result {
        match command {
            Command::Load => self.load(),
            Command::Train { step, followed } => self.train(step, followed),
            Command::Evaluate { step } => self.evaluate(step),
            Command::Findings => {
                let findings = std::mem::take(&mut self.inspector);
                self.reply(Reply { findings, ..Reply::default() })
            }
            Command::BeginRun => {
                self.worker().vault.prepare();
                self.worker().timesheet.start_now();
                self.reply(Reply::default())
            }
            Command::Snapshot { step } => self.snapshot(step),
        }
    }

    fn load(&mut self) -> Result {
        self.post.begin(Activity::Loading)?;
        let worker = self.worker.insert(Worker::open(&self.deployment, self.post.index)?);
        let start = std::mem::take(&mut self.start);
        worker.load(&start, &self.deployment.model, || self.post.report(None))?;
        let memory = worker.memory();
        self.post.metrics.set_memory(memory);
        self.reply(Reply { memory, ..Reply::default() })
    }

    fn train(&mut self, step: u64, followed: bool) -> Result {
        let (plan, begun) = (self.deployment.plan.clone(), self.next_batch.is_some());
        let batch = self.next_batch.take().map_or_else(|| self.batch(), Ok)?;
        let next_batch = followed.then(|| self.batch()).transpose()?;
        let (own, mut readings) = (&plan.stages[self.post.index], Vec::new());
        for (ahead, action) in plan.schedule.stretch(own.name.stage, begun, followed) {
            let batch = next_batch.as_ref().filter(|_| ahead > 0).unwrap_or(&batch);
            let turn =
                Turn { mode: Mode::Training, step: step + ahead, length: batch.length, action };
            // The update from two steps ago makes the weights that this one runs at.
            self.settle(turn.step.saturating_sub(2))?;
            let Some(inputs) = self.inputs(batch, action) else { continue };
            self.pass(turn, inputs)?;
            if !plan.probes.is_empty() {
                readings.extend(self.worker().read_probes(turn)?);
            }
        }
        self.next_batch = next_batch;

        self.post.begin(Activity::Reducing { step })?;
        self.send(Cargo::WeightGradients, Turn::ending(step))?;
        self.receive(Cargo::WeightGradients, Turn::ending(step))?;
        self.exchange(&own.exchange.reduction, step)?;
        self.count_time()?;
        let (squares, totals) = (self.worker().squared_norms(step)?, self.worker().take_totals()?);
        self.reply(Reply { totals, squares, readings, ..Reply::default() })?;
        self.unsettled.push_back(step);
        if followed { Ok(()) } else { self.settle(step) }
    }

    /// Obeys the verdicts on the steps up to `last`.
    fn settle(&mut self, last: u64) -> Result {
        while let Some(step) = self.unsettled.pop_front_if(|step| *step <= last) {
            self.post.begin(Activity::Updating { step })?;
            self.inspect(Turn::ending(step), |x, worker, plan| {
                x.before_update(worker, plan, step)
            })?;
            let verdict = self.post.wait(&self.post.channels.verdicts, Party::Coordinator)?;
            verdict.loss_scale.inspect(|&scale| self.worker().set_loss_scale(scale, step));
            match verdict.update {
                None => self.worker().routine(Routine::Carry, step)?,
                Some(coefficients) => {
                    self.worker().apply(coefficients, step)?;
                    let plan = self.deployment.plan.stages[self.post.index].clone();
                    self.exchange(&plan.exchange.gathering, step)?;
                    self.send(Cargo::Weights, Turn::ending(step))?;
                    self.receive(Cargo::Weights, Turn::ending(step))?;
                    self.worker().routine(Routine::RoundReceived, step)?;
                }
            }
            self.inspect(Turn::ending(step), |x, worker, plan| x.after_update(worker, plan, step))?;
            self.worker().routine(Routine::Clear, step)?;
        }
        Ok(())
    }

    /// The schedule's forward passes, in its order, for which the links have room.
    fn evaluate(&mut self, step: u64) -> Result {
        let (plan, batch) = (self.deployment.plan.clone(), self.batch()?);
        for &action in &plan.schedule.stages[self.plan().name.stage] {
            if let Some(inputs) =
                self.inputs(&batch, action).filter(|_| action.pass == Pass::Forward)
            {
                self.pass(Turn { mode: Mode::Evaluation, step, length: 0, action }, inputs)?;
            }
        }
        let totals = self.worker().take_totals()?;
        self.reply(Reply { totals, ..Reply::default() })
    }

    fn snapshot(&mut self, step: u64) -> Result {
        self.post.begin(Activity::Copying)?;
        let worker = self.worker.as_mut().expect("it is loaded");
        let snapshot = Some(worker.snapshot(step, || self.post.report(None))?);
        self.reply(Reply { snapshot, ..Reply::default() })
    }

    /// Reading a GPU's events takes milliseconds and holds up the other stages' launches. So a step
    /// does it while all its passes are queued, and finds mostly those of the step before.
    fn count_time(&mut self) -> Result {
        let spans = self.worker().take_spans()?;
        self.post.metrics.record(spans);
        Ok(())
    }

    fn batch(&self) -> Result<Arc<Batch>> {
        self.post.wait(&self.post.channels.batches, Party::Coordinator)
    }

    /// `None` if the batch has run out before this replica's turn.
    fn inputs<'b>(&self, batch: &'b Batch, action: Action) -> Option<&'b Tensors> {
        let number = self.deployment.plan.micro_batch_of(self.post.index, action.micro_batch);
        batch.micro_batches.get(number)
    }

    fn pass(&mut self, turn: Turn, inputs: &Tensors) -> Result {
        self.post.begin(Activity::Pass(turn))?;
        let cargo =
            Cargo::of(self.plan().variant(turn.mode, turn.step, turn.length), turn.action.pass);
        self.worker().feed(turn, inputs)?;
        cargo.map_or(Ok(()), |cargo| self.receive(cargo, turn))?;
        if !self.post.channels.skips_passes.load(Ordering::SeqCst) {
            self.worker().run(turn)?;
        }
        cargo.map_or(Ok(()), |cargo| self.send(cargo, turn))?;
        let plan = self.deployment.plan.clone();
        self.inspect(turn, |inspector, worker, _| {
            inspector.read(worker, &plan.taps[turn.length], turn)
        })
    }

    /// Takes a `look`, if the turn's step is one that is inspected.
    fn inspect(
        &mut self,
        turn: Turn,
        look: impl FnOnce(&mut Inspector, &mut Worker, &StagePlan) -> device::Result<()>,
    ) -> Result {
        let plan = &self.deployment.plan.stages[self.post.index];
        if turn.mode == Mode::Training && plan.inspects(turn.step) {
            look(&mut self.inspector, self.worker.as_mut().expect("it is loaded"), plan)?;
        }
        Ok(())
    }

    fn plan(&self) -> &StagePlan {
        &self.deployment.plan.stages[self.post.index]
    }

    fn send(&mut self, cargo: Cargo, turn: Turn) -> Result {
        let mut ends = self.ends.iter().filter(|end| end.sends && end.carries(cargo, turn));
        let worker = self.worker.as_mut().expect("it is loaded");
        ends.try_for_each(|end| self.post.send(worker, end, &end.link.sources, turn))
    }

    fn receive(&mut self, cargo: Cargo, turn: Turn) -> Result {
        let worker = self.worker.as_mut().expect("it is loaded");
        for end in self.ends.iter().filter(|end| !end.sends && end.carries(cargo, turn)) {
            self.post.receive(worker, end, &end.link.targets, turn)?;
            if cargo == Cargo::WeightGradients {
                worker.routine(Routine::Merge(end.far_stage.stage), turn.step)?;
            }
        }
        Ok(())
    }

    /// Takes its part in one lap of its ring.
    fn exchange(&mut self, transfers: &[Transfer], step: u64) -> Result {
        let (worker, turn) = (self.worker.as_mut().expect("it is loaded"), Turn::ending(step));
        for &Transfer { sends, place, routine } in transfers {
            let is_its_end = |end: &&End| end.sends == sends && end.carries(Cargo::Shards, turn);
            let end = self.ends.iter().find(is_its_end).expect("it is in a ring");
            if !sends {
                self.post.receive(worker, end, &[place], turn)?;
            }
            routine.map_or(Ok(()), |routine| worker.routine(routine, step))?;
            if sends {
                self.post.send(worker, end, &[place], turn)?;
            }
        }
        Ok(())
    }

    fn reply(&self, reply: Reply) -> Result {
        self.post.tell(Event::Reply(Reply { time: Some(Instant::now()), ..reply }));
        Ok(())
    }

    fn worker(&mut self) -> &mut Worker {
        self.worker.as_mut().expect("it is loaded")
    }
}
