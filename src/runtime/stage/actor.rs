//! The stage actor: it owns one device, and runs its share of each step on its own thread.
//!
//! A handler holds that thread until it is done, so whatever it waits for comes by a channel: its
//! batch, transfer buffers from other stages, the coordinator's update decision, and cancellation.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use actix::{Actor, Context, Handler};

use super::executor::{During, Executor, Group};
use super::groups::LinkRing;
use super::io::{Channels, Result, StageIo};
use super::nccl_group::NcclCollectives;
use super::sections::Performer;
use super::weight_meter::WeightMeter;
use crate::compile::Pass;
use crate::device::Operation;
use crate::observe::StageMetrics;
use crate::panics::catch_panic;
use crate::plan::{Action, Passes, Payload, Plan, StagePlan, Turn, UpdateAction};
use crate::problem::MicroBatch;
use crate::runtime::deployment::Deployment;
use crate::runtime::error::TrainError;
use crate::runtime::link::{LinkEnd, Membership};
use crate::runtime::protocol::{
    Activity, Batch, BeginRun, Command, Event, Load, LocalSnapshot, Party, PassId, PassOutputs,
    Reading, ReportWeights, RunForward, RunStep, StepReport, TakeSnapshot, WeightSquares,
};
use crate::runtime::state::Start;
use crate::tensor::DType;

pub struct Stage {
    io: StageIo,
    deployment: Deployment,
    state: State,
    /// After a failure its device's state is unknown, so it ignores what is left in its mailbox.
    has_failed: bool,
}

/// A stage's ways to other stages.
#[derive(Default)]
pub struct Connections {
    pub ends: Vec<LinkEnd>,
    pub memberships: Vec<Membership>,
}

enum State {
    /// Before [`Load`].
    Waiting {
        start: Start,
        connections: Connections,
    },
    Loaded(Box<Loaded>),
}

struct Loaded {
    whole_plan: Arc<Plan>,
    plan: Arc<StagePlan>,
    executor: Executor,
    ends: Vec<LinkEnd>,
    /// `None` if a ring of links performs its collectives.
    nccl: Option<NcclCollectives>,
    /// Its [`Self::turns`], by whether the step has begun and whether it is followed.
    turns: BTreeMap<[bool; 2], Arc<[(usize, Turn)]>>,
    /// The batch of the next step, if that has begun.
    next_batch: Option<Arc<Batch>>,
    /// The steps that it has reported, and whose update decisions it has yet to follow.
    undecided: VecDeque<u64>,
    /// The readings that it has yet to report, by step. Under `async`, two steps overlap.
    readings: BTreeMap<u64, Vec<Reading>>,
    weight_squares: BTreeMap<String, WeightSquares>,
}

impl Actor for Stage {
    type Context = Context<Self>;
}

impl Handler<Command> for Stage {
    type Result = ();

    fn handle(&mut self, command: Command, _: &mut Self::Context) {
        if self.has_failed {
            return;
        }
        let outcome = catch_panic(|| self.obey(command));
        self.has_failed = !matches!(outcome, Ok(Ok(())));
        let plan = &self.deployment.plan.stages[self.io.index];
        let stage = || format!("{} on {}", plan.name, plan.processor.device);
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
        connections: Connections,
        channels: Channels,
        metrics: StageMetrics,
    ) -> Self {
        let io = StageIo { index, channels, metrics, activity: Activity::Loading };
        Self { io, deployment, state: State::Waiting { start, connections }, has_failed: false }
    }

    fn obey(&mut self, command: Command) -> Result {
        let io = &mut self.io;
        match &mut self.state {
            State::Waiting { start, connections } => {
                assert!(matches!(command, Command::Load(_)), "a stage is loaded first");
                let loaded = Loaded::open(io, &self.deployment, start, connections)?;
                self.state = State::Loaded(loaded.into());
                Ok(())
            }
            State::Loaded(loaded) => loaded.obey(io, command),
        }
    }
}

impl Loaded {
    /// Takes the `connections` only once nothing can fail, so that its neighbours wait for the real error.
    fn open(
        io: &mut StageIo,
        deployment: &Deployment,
        start: &Start,
        connections: &mut Connections,
    ) -> Result<Self> {
        io.begin(Activity::Loading)?;
        let has_nccl = deployment.plan.stages[io.index].processor.has_nccl_collectives;
        let performer = if has_nccl { Performer::Nccl } else { Performer::Kernels };
        let mut executor = Executor::open(deployment, io.index, performer)?;
        executor.load(start, &deployment.model, || io.report(None))?;
        io.metrics.set_memory(executor.memory());
        io.reply::<Load>(executor.memory());
        let Connections { ends, memberships } = std::mem::take(connections);
        Ok(Self {
            whole_plan: deployment.plan.clone(),
            plan: deployment.plan.stages[io.index].clone(),
            executor,
            ends,
            nccl: has_nccl.then(|| NcclCollectives::new(memberships, &deployment.plan.schedule)),
            turns: BTreeMap::new(),
            next_batch: None,
            undecided: VecDeque::new(),
            readings: BTreeMap::new(),
            weight_squares: BTreeMap::new(),
        })
    }

    fn obey(&mut self, io: &mut StageIo, command: Command) -> Result {
        match command {
            Command::Load(_) => unreachable!("a stage is loaded once"),
            Command::BeginRun(_) => {
                self.executor.snapshot_buffers.prepare();
                self.executor.span_recorder.start_now();
                io.reply::<BeginRun>(());
            }
            // `run_step` records its own spans, while its passes are queued.
            Command::RunStep(request) => return self.run_step(io, request),
            Command::RunForward(request) => self.run_forward(io, request)?,
            Command::ReportWeights(_) => {
                io.reply::<ReportWeights>(std::mem::take(&mut self.weight_squares));
            }
            Command::TakeSnapshot(TakeSnapshot { step }) => {
                io.begin(Activity::Copying)?;
                self.finish_buckets()?;
                let snapshot = self.executor.snapshot(step, || io.report(None))?;
                io.reply::<TakeSnapshot>(LocalSnapshot(Some(snapshot)));
            }
        }
        self.record_spans(io)
    }

    fn run_step(&mut self, io: &mut StageIo, RunStep { step, is_followed }: RunStep) -> Result {
        let plan = self.plan.clone();
        let has_begun = self.next_batch.is_some();
        let batch = self.next_batch.take().map_or_else(|| io.next_batch(), Ok)?;
        let next_batch = is_followed.then(|| io.next_batch()).transpose()?;
        let batch_of = |ahead| next_batch.as_ref().filter(|_| ahead > 0).unwrap_or(&batch);
        for &(stage, turn) in &*self.turns(has_begun, is_followed) {
            match turn {
                Turn::Pass(ahead, action) => {
                    // Under `async`, a pass runs on the weights of the update two steps before it. Under
                    // any other schedule, no update is pending here.
                    self.update_through(io, (step + ahead).saturating_sub(2))?;
                    self.pass(io, batch_of(ahead), step + ahead, action)?;
                }
                Turn::Messages(ahead, action) => {
                    self.messages(io, batch_of(ahead), step + ahead, action)?
                }
                Turn::BorrowedGradients if stage == plan.name.stage => {
                    io.begin(Activity::Reducing { step })?;
                    self.perform(io, &plan.step_end.borrowed, step)?;
                }
                Turn::BorrowedGradients => {
                    let is_it = |x: &&LinkEnd| {
                        (x.link.payload, x.sends, x.far_stage.stage)
                            == (Payload::WeightGradients, false, stage)
                    };
                    for end in self.ends.iter().filter(is_it) {
                        io.expect(
                            &mut self.executor,
                            end,
                            &end.link.targets,
                            During::StepEnd(step),
                        )?;
                    }
                }
            }
        }
        self.next_batch = next_batch;

        io.begin(Activity::Reducing { step })?;
        self.finish_buckets()?;
        self.perform(io, &plan.step_end.reduce, step)?;
        // Reading a GPU's events takes milliseconds and holds up the other stages' launches. So a
        // step does it while all its passes are queued, and finds mostly those of the step before.
        self.record_spans(io)?;
        let gradient_squares = self.executor.gradient_squares(step)?;
        io.reply::<RunStep>(StepReport { outputs: self.take_outputs(step)?, gradient_squares });
        self.undecided.push_back(step);
        if is_followed { Ok(()) } else { self.update_through(io, step) }
    }

    /// Takes the schedule's forward passes in its order, for which the links have room.
    fn run_forward(&mut self, io: &mut StageIo, RunForward { step }: RunForward) -> Result {
        let batch = io.next_batch()?;
        for &(_, turn) in &*self.turns(false, false) {
            match turn {
                Turn::Pass(_, x) if x.pass == Pass::Forward => self.pass(io, &batch, step, x)?,
                Turn::Messages(_, x) if x.pass == Pass::Forward => {
                    self.messages(io, &batch, step, x)?
                }
                _ => {}
            }
        }
        io.reply::<RunForward>(self.take_outputs(step)?);
        Ok(())
    }

    /// The stage's own turns in a step, among those in which others send to it through NCCL.
    fn turns(&mut self, begun: bool, followed: bool) -> Arc<[(usize, Turn)]> {
        let (schedule, own) = (&self.whole_plan.schedule, self.plan.name.stage);
        let receiving = self.ends.iter().filter(|end| !end.sends && end.nccl.is_some());
        let senders = BTreeSet::from_iter(receiving.map(|end| end.far_stage.stage));
        let make = || {
            if senders.is_empty() {
                return schedule
                    .own_turns(own, begun, followed)
                    .into_iter()
                    .map(|x| (own, x))
                    .collect();
            }
            let concerns = |&(stage, turn): &(usize, Turn)| {
                stage == own || (senders.contains(&stage) && !matches!(turn, Turn::Pass(..)))
            };
            schedule.turns(begun, followed).into_iter().filter(concerns).collect()
        };
        self.turns.entry([begun, followed]).or_insert_with(make).clone()
    }

    fn finish_buckets(&mut self) -> Result {
        self.nccl.iter_mut().try_for_each(|nccl| nccl.finish_buckets(&mut self.executor))
    }

    /// Follows the update decisions on the steps up to `last`.
    fn update_through(&mut self, io: &mut StageIo, last: u64) -> Result {
        while let Some(step) = self.undecided.pop_front_if(|step| *step <= last) {
            io.begin(Activity::Updating { step })?;
            let plan = self.plan.clone();
            let decision = io.wait(&io.channels.decisions, Party::Coordinator)?;
            for loan in self.executor.snapshot_buffers.take_loans() {
                io.wait_for_return(&loan)?;
            }
            let start_meter = || WeightMeter::start(&mut self.executor, &plan.store, step);
            let meter = decision.measures_weights.then(start_meter).transpose()?;
            if let Some(scale) = decision.loss_scale {
                self.executor.versions.set_loss_scale(scale, step);
            }
            match decision.update {
                Some(coefficients) => {
                    self.executor.set_coefficients(coefficients, step)?;
                    self.perform(io, &plan.step_end.apply, step)?;
                }
                None => self.perform(io, &plan.step_end.skip, step)?,
            }
            // Under `async`, the next pass may be of another version.
            if plan.versions > 1 {
                self.finish_buckets()?;
            }
            if let Some(meter) = meter {
                self.weight_squares = meter.finish(&mut self.executor, &plan.store, step)?;
            }
        }
        Ok(())
    }

    /// Computes nothing if the batch has run out before this replica's turn.
    fn pass(&mut self, io: &mut StageIo, batch: &Batch, step: u64, action: Action) -> Result {
        let Some((id, inputs)) = self.share_of(io, batch, step, action) else {
            let mut nccl = self.nccl.iter_mut();
            return nccl.try_for_each(|x| x.leave_out(&mut self.executor, step, action));
        };
        io.begin(match self.whole_plan.entries[id.entry.0].passes {
            Passes::Training => Activity::Training(id),
            Passes::Forward => Activity::Evaluating(id),
        })?;
        let mut ring = LinkRing { io, ends: &self.ends, name: self.plan.name };
        let group = self.nccl.as_mut().map_or(&mut ring as &mut dyn Group, |nccl| nccl);
        let Some(inputs) = inputs else { return self.executor.run_idle(id, group) };
        self.executor.feed(id, inputs)?;
        for end in self.ends.iter().filter(|end| !end.sends && end.serves(id)) {
            io.receive(&mut self.executor, end, &end.link.targets, During::Pass(id))?;
        }
        match io.channels.skips_passes.load(Ordering::SeqCst) {
            true => self.executor.skip(id, group)?,
            false => self.executor.run(id, group)?,
        }
        Ok(())
    }

    /// Sends the messages of one of the stage's own passes, or else expects those that another's sends it.
    fn messages(&mut self, io: &StageIo, batch: &Batch, step: u64, action: Action) -> Result {
        let Some((id, Some(_))) = self.share_of(io, batch, step, action) else { return Ok(()) };
        if !self.plan.chunks.contains_key(&action.chunk) {
            for end in self.ends.iter().filter(|end| end.carries(id)) {
                io.expect(&mut self.executor, end, &end.link.targets, During::Pass(id))?;
            }
            return Ok(());
        }
        for end in self.ends.iter().filter(|end| end.sends && end.serves(id)) {
            io.send(&mut self.executor, end, &end.link.sources, During::Pass(id))?;
        }
        // All ranks of a group have the same readings, but for probes, which see each rank's pieces.
        if self.plan.store.tensor_rank == 0
            || !self.whole_plan.entries[id.entry.0].probes.is_empty()
        {
            self.readings.entry(step).or_default().extend(self.executor.readings(id)?);
        }
        Ok(())
    }

    /// The replica's pass for an action, with its inputs unless it only serves the other replicas.
    fn share_of<'b>(
        &self,
        io: &StageIo,
        batch: &'b Batch,
        step: u64,
        action: Action,
    ) -> Option<(PassId, Option<&'b MicroBatch>)> {
        let number = self.whole_plan.micro_batch_of(io.index, action.micro_batch);
        let first_of_round = number - number % self.whole_plan.round_size();
        batch.micro_batches.get(first_of_round)?;
        let id = PassId { entry: batch.entries[first_of_round], step, action };
        Some((id, batch.micro_batches.get(number)))
    }

    /// Performs one of the lists that end `step`.
    fn perform(&mut self, io: &StageIo, actions: &[UpdateAction], step: u64) -> Result {
        let end_of = |stages, payload, sends| {
            let mut ends = self.ends.iter();
            ends.find(|end| {
                (end.link.stages, end.link.payload, end.sends) == (stages, payload, sends)
            })
            .expect("the plan has a link for each of its transfers")
        };
        let during = During::StepEnd(step);
        let mut ring = LinkRing { io, ends: &self.ends, name: self.plan.name };
        for action in actions {
            let mut exchange = |operation, parts| {
                let nccl = self.nccl.as_ref().expect("the plan has NCCL exchange these");
                let ticket = nccl.start_parts(&mut self.executor, operation, parts, step)?;
                Result::Ok(self.executor.finish_nccl(ticket)?)
            };
            match *action {
                UpdateAction::Run(routine) => {
                    let group = self.nccl.as_mut().map_or(&mut ring as &mut dyn Group, |nccl| nccl);
                    self.executor.routine(routine, step, group)?;
                }
                UpdateAction::Reduce(ref parts, dtype) => {
                    exchange(Operation::Reduce, (parts, dtype))?
                }
                UpdateAction::Broadcast(ref parts) => {
                    exchange(Operation::Broadcast, (parts, DType::I8))?
                }
                UpdateAction::GatherBuckets => {
                    let mut nccl = self.nccl.iter_mut();
                    nccl.try_for_each(|x| x.gather_buckets(&mut self.executor, step))?;
                }
                UpdateAction::Send { payload, to, ref places } => {
                    let end = end_of([io.index, to], payload, true);
                    io.send(&mut self.executor, end, places, during)?;
                }
                UpdateAction::Receive { payload, from, ref places } => {
                    let end = end_of([from, io.index], payload, false);
                    io.receive(&mut self.executor, end, places, during)?;
                }
            }
        }
        Ok(())
    }

    fn take_outputs(&mut self, step: u64) -> Result<PassOutputs> {
        let readings = self.readings.remove(&step).unwrap_or_default();
        // All ranks of a group have the same figures.
        let figures =
            Some(self.executor.take_figures()?).filter(|_| self.plan.store.tensor_rank == 0);
        Ok(PassOutputs { figures: figures.unwrap_or_default(), readings })
    }

    fn record_spans(&mut self, io: &StageIo) -> Result {
        io.metrics.record(self.executor.take_spans()?);
        Ok(())
    }
}
