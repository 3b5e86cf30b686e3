//! The stage actor: it owns one device, and runs its share of each step on its own thread.
//!
//! A handler holds that thread until it is done, so whatever it waits for comes by a channel: its
//! batch, transfer buffers from other stages, the coordinator's update decision, and cancellation.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use actix::{Actor, Context, Handler};

use super::executor::Executor;
use super::inspect::Inspector;
use super::io::{Channels, StageIo};
use crate::compile::Pass;
use crate::device;
use crate::graph::Mode;
use crate::observe::StageMetrics;
use crate::panics::catch_panic;
use crate::plan::{Action, Payload, Routine, StagePlan, Transfer};
use crate::problem::Batch;
use crate::runtime::deployment::Deployment;
use crate::runtime::error::TrainError;
use crate::runtime::link::LinkEnd;
use crate::runtime::protocol::{Activity, Command, Event, Party, Reply, Turn};
use crate::runtime::state::Start;
use crate::tensor::file::Tensors;

pub struct Stage {
    deployment: Deployment,
    /// Until it is loaded.
    start: Start,
    /// `None` until it is loaded.
    executor: Option<Executor>,
    ends: Vec<LinkEnd>,
    io: StageIo,
    /// The batch of the next step, if that has begun.
    next_batch: Option<Arc<Batch>>,
    /// The steps that it has reported, and whose update decisions it has yet to obey.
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
        let activity = || self.io.activity.to_string();
        self.io.tell(Event::Failed(match outcome {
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
        ends: Vec<LinkEnd>,
        channels: Channels,
        metrics: StageMetrics,
    ) -> Self {
        Self {
            deployment,
            start,
            executor: None,
            ends,
            io: StageIo { index, channels, metrics, activity: Activity::Loading },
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
                self.executor().snapshot_buffers.prepare();
                self.executor().span_recorder.start_now();
                self.reply(Reply::default())
            }
            Command::Snapshot { step } => self.snapshot(step),
        }
    }

    fn load(&mut self) -> Result {
        self.io.begin(Activity::Loading)?;
        let executor = self.executor.insert(Executor::open(&self.deployment, self.io.index)?);
        let start = std::mem::take(&mut self.start);
        executor.load(&start, &self.deployment.model, || self.io.report(None))?;
        let memory = executor.memory();
        self.io.metrics.set_memory(memory);
        self.reply(Reply { memory, ..Reply::default() })
    }

    fn train(&mut self, step: u64, followed: bool) -> Result {
        let (plan, begun) = (self.deployment.plan.clone(), self.next_batch.is_some());
        let batch = self.next_batch.take().map_or_else(|| self.batch(), Ok)?;
        let next_batch = followed.then(|| self.batch()).transpose()?;
        let (own, mut readings) = (&plan.stages[self.io.index], Vec::new());
        for (ahead, action) in plan.schedule.stretch(own.name.stage, begun, followed) {
            let batch = next_batch.as_ref().filter(|_| ahead > 0).unwrap_or(&batch);
            let turn =
                Turn { mode: Mode::Training, step: step + ahead, length: batch.length, action };
            // The update from two steps ago makes the weights that this one runs at.
            self.settle(turn.step.saturating_sub(2))?;
            let Some(inputs) = self.inputs(batch, action) else { continue };
            self.pass(turn, inputs)?;
            if !plan.probes.is_empty() {
                readings.extend(self.executor().read_probes(turn)?);
            }
        }
        self.next_batch = next_batch;

        self.io.begin(Activity::Reducing { step })?;
        self.send(Payload::WeightGradients, Turn::ending(step))?;
        self.receive(Payload::WeightGradients, Turn::ending(step))?;
        self.exchange(&own.exchange.reduction, step)?;
        self.count_time()?;
        let (squares, totals) =
            (self.executor().squared_norms(step)?, self.executor().take_totals()?);
        self.reply(Reply { totals, squares, readings, ..Reply::default() })?;
        self.unsettled.push_back(step);
        if followed { Ok(()) } else { self.settle(step) }
    }

    /// Obeys the update decisions on the steps up to `last`.
    fn settle(&mut self, last: u64) -> Result {
        while let Some(step) = self.unsettled.pop_front_if(|step| *step <= last) {
            self.io.begin(Activity::Updating { step })?;
            self.inspect(Turn::ending(step), |x, executor, plan| {
                x.before_update(executor, plan, step)
            })?;
            let decision = self.io.wait(&self.io.channels.decisions, Party::Coordinator)?;
            decision.loss_scale.inspect(|&scale| self.executor().set_loss_scale(scale, step));
            match decision.update {
                None => self.executor().routine(Routine::Carry, step)?,
                Some(coefficients) => {
                    self.executor().apply(coefficients, step)?;
                    let plan = self.deployment.plan.stages[self.io.index].clone();
                    self.exchange(&plan.exchange.gathering, step)?;
                    self.send(Payload::Weights, Turn::ending(step))?;
                    self.receive(Payload::Weights, Turn::ending(step))?;
                    self.executor().routine(Routine::RoundReceived, step)?;
                }
            }
            self.inspect(Turn::ending(step), |x, executor, plan| {
                x.after_update(executor, plan, step)
            })?;
            self.executor().routine(Routine::Clear, step)?;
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
        let totals = self.executor().take_totals()?;
        self.reply(Reply { totals, ..Reply::default() })
    }

    fn snapshot(&mut self, step: u64) -> Result {
        self.io.begin(Activity::Copying)?;
        let executor = self.executor.as_mut().expect("it is loaded");
        let snapshot = Some(executor.snapshot(step, || self.io.report(None))?);
        self.reply(Reply { snapshot, ..Reply::default() })
    }

    /// Reading a GPU's events takes milliseconds and holds up the other stages' launches. So a step
    /// does it while all its passes are queued, and finds mostly those of the step before.
    fn count_time(&mut self) -> Result {
        let spans = self.executor().take_spans()?;
        self.io.metrics.record(spans);
        Ok(())
    }

    fn batch(&self) -> Result<Arc<Batch>> {
        self.io.wait(&self.io.channels.batches, Party::Coordinator)
    }

    /// `None` if the batch has run out before this replica's turn.
    fn inputs<'b>(&self, batch: &'b Batch, action: Action) -> Option<&'b Tensors> {
        let number = self.deployment.plan.micro_batch_of(self.io.index, action.micro_batch);
        batch.micro_batches.get(number)
    }

    fn pass(&mut self, turn: Turn, inputs: &Tensors) -> Result {
        self.io.begin(Activity::Pass(turn))?;
        let payload =
            Payload::of(self.plan().variant(turn.mode, turn.step, turn.length), turn.action.pass);
        self.executor().feed(turn, inputs)?;
        payload.map_or(Ok(()), |payload| self.receive(payload, turn))?;
        if !self.io.channels.skips_passes.load(Ordering::SeqCst) {
            self.executor().run(turn)?;
        }
        payload.map_or(Ok(()), |payload| self.send(payload, turn))?;
        let plan = self.deployment.plan.clone();
        self.inspect(turn, |inspector, executor, _| {
            inspector.read(executor, &plan.taps[turn.length], turn)
        })
    }

    /// Takes a `look`, if the turn's step is one that is inspected.
    fn inspect(
        &mut self,
        turn: Turn,
        look: impl FnOnce(&mut Inspector, &mut Executor, &StagePlan) -> device::Result<()>,
    ) -> Result {
        let plan = &self.deployment.plan.stages[self.io.index];
        if turn.mode == Mode::Training && plan.inspects(turn.step) {
            look(&mut self.inspector, self.executor.as_mut().expect("it is loaded"), plan)?;
        }
        Ok(())
    }

    fn plan(&self) -> &StagePlan {
        &self.deployment.plan.stages[self.io.index]
    }

    fn send(&mut self, payload: Payload, turn: Turn) -> Result {
        let mut ends = self.ends.iter().filter(|end| end.sends && end.carries(payload, turn));
        let executor = self.executor.as_mut().expect("it is loaded");
        ends.try_for_each(|end| self.io.send(executor, end, &end.link.sources, turn))
    }

    fn receive(&mut self, payload: Payload, turn: Turn) -> Result {
        let executor = self.executor.as_mut().expect("it is loaded");
        for end in self.ends.iter().filter(|end| !end.sends && end.carries(payload, turn)) {
            self.io.receive(executor, end, &end.link.targets, turn)?;
            if payload == Payload::WeightGradients {
                executor.routine(Routine::Merge(end.far_stage.stage), turn.step)?;
            }
        }
        Ok(())
    }

    /// Takes its part in one lap of its ring.
    fn exchange(&mut self, transfers: &[Transfer], step: u64) -> Result {
        let (executor, turn) = (self.executor.as_mut().expect("it is loaded"), Turn::ending(step));
        for &Transfer { sends, place, routine } in transfers {
            let is_its_end =
                |end: &&LinkEnd| end.sends == sends && end.carries(Payload::Shards, turn);
            let end = self.ends.iter().find(is_its_end).expect("it is in a ring");
            if !sends {
                self.io.receive(executor, end, &[place], turn)?;
            }
            routine.map_or(Ok(()), |routine| executor.routine(routine, step))?;
            if sends {
                self.io.send(executor, end, &[place], turn)?;
            }
        }
        Ok(())
    }

    fn reply(&self, reply: Reply) -> Result {
        self.io.tell(Event::Reply(Reply { time: Some(Instant::now()), ..reply }));
        Ok(())
    }

    fn executor(&mut self) -> &mut Executor {
        self.executor.as_mut().expect("it is loaded")
    }
}
