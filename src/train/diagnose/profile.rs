//! Times every task of a step, on real numbers. The stages take turns on one thread, so none
//! disturbs another.

use std::time::{Duration, Instant};

use crate::compile::{Pass, Program, Task};
use crate::device::{Result, TransferBuffer};
use crate::graph::Mode;
use crate::observe::Span;
use crate::plan::{Action, CostModel, Link, Payload, Plan, Variant};
use crate::problem::BatchBuilder;
use crate::run::Occupation;
use crate::runtime::{Executor, Start, TrainError, Turn, proven_route};
use crate::tensor::file::Tensors;
use crate::train::setup::Setup;

/// The rounds before these let clocks and caches settle.
const WARM_UP_ROUNDS: usize = 2;
/// Long enough for a GPU to slow to the clock that its power limit allows.
const SUSTAINED: Duration = Duration::from_millis(800);

pub struct Timing<'a> {
    pub stage: usize,
    pub task: &'a Task,
    /// How often a step runs it.
    pub calls: usize,
    /// The median time of one call.
    pub seconds: f64,
    is_update: bool,
}

/// Runs the first micro-batch, and an update that changes no weight, `rounds` times.
pub fn profile(setup: &Setup, rounds: usize) -> Result<Vec<Timing<'_>>, TrainError> {
    Ok(Rehearsal::new(setup)?.timings(rounds)?)
}

/// A clock that knows the times of this plan's work and links.
pub fn measure(setup: &Setup) -> Result<CostModel, TrainError> {
    let (mut rehearsal, mut cost_model) = (Rehearsal::new(setup)?, CostModel::default());
    let timings = rehearsal.timings(3)?;
    // Timing tasks one by one adds to each, and lets the device rest in between.
    for (stage, sustained) in rehearsal.sustained_seconds()?.into_iter().enumerate() {
        let own = || timings.iter().filter(move |timing| timing.stage == stage);
        let apart: f64 =
            own().filter(|timing| !timing.is_update).map(|timing| timing.seconds).sum();
        for Timing { task, seconds, .. } in own().filter(|_| apart > 0.0) {
            cost_model.record_task(
                setup.plan.stages[stage].processor,
                task,
                seconds * sustained / apart,
            );
        }
    }
    // Largest last, since that shows a pair of devices' speed best.
    rehearsal.transfer_buffers.sort_by_key(|(link, _)| link.bytes());
    for (link, transfer_buffer) in &mut rehearsal.transfer_buffers {
        let ([from, to], began) = (link.stages, Instant::now());
        let [sending, receiving] = link.chunks.map(|chunk| first_turn(Pass::Forward, chunk));
        rehearsal.executors[from].pack(link.payload, &link.sources, sending, transfer_buffer)?;
        rehearsal.executors[to].unpack(link.payload, &link.targets, receiving, transfer_buffer)?;
        rehearsal.executors[to].synchronize()?;
        let devices = link.stages.map(|stage| setup.plan.stages[stage].processor.device);
        cost_model.record_link(devices, link.bytes(), began.elapsed().as_secs_f64());
    }
    Ok(cost_model)
}

/// One micro-batch's way through the first replica's stages.
struct Rehearsal<'a> {
    plan: &'a Plan,
    executors: Vec<Executor>,
    transfer_buffers: Vec<(&'a Link, TransferBuffer)>,
    inputs: Tensors,
}

impl<'a> Rehearsal<'a> {
    fn new(setup: &'a Setup) -> Result<Self, TrainError> {
        let (plan, mut executors, mut transfer_buffers) = (&*setup.plan, Vec::new(), Vec::new());
        for stage in 0..plan.pipeline().len() {
            executors.push(Executor::open(&setup.deployment(), stage)?);
            executors[stage].load(&Start::default(), &setup.problem.model, || ())?;
        }
        let is_used = |link: &&Link| {
            link.payload.variant() == Some(Variant::Training(0)) && link.stages[0] < executors.len()
        };
        for link in plan.links.iter().filter(is_used) {
            let [from, to] = link.stages.map(|stage| plan.stages[stage].processor.device);
            let route = proven_route(from, to, &setup.pipeline)?;
            transfer_buffers.push((link, TransferBuffer::new(route, from, to, link.bytes())?));
        }
        let (data, binding) = setup.problem.data(Mode::Training).expect("there is training data");
        let rows: Vec<_> = (0..setup.micro_batch_size).map(|row| row % data.rows()).collect();
        let builder =
            BatchBuilder { data, binding, size: rows.len(), key: 0, mode: Mode::Training };
        let tally = setup.counts.0.tally(builder, &rows, setup.batch_size)?;
        let inputs = builder.batch(&rows, &tally, |_, _| true)?.micro_batches.remove(0);
        Ok(Self { plan, executors, transfer_buffers, inputs })
    }

    fn timings(&mut self, rounds: usize) -> Result<Vec<Timing<'a>>> {
        let mut samples =
            (0..WARM_UP_ROUNDS + rounds).map(|_| self.timed_round()).collect::<Result<Vec<_>>>()?;
        let mut timings = samples.remove(0);
        for (index, timing) in timings.iter_mut().enumerate() {
            let mut seconds: Vec<_> =
                samples[WARM_UP_ROUNDS - 1..].iter().map(|round| round[index].seconds).collect();
            timing.seconds = *seconds.select_nth_unstable_by(rounds / 2, f64::total_cmp).1;
        }
        Ok(timings)
    }

    fn timed_round(&mut self) -> Result<Vec<Timing<'a>>> {
        let (plan, mut timings) = (self.plan, Vec::new());
        let mut record = |stage, program: &'a Program, is_update, seconds: Vec<f64>| {
            let calls = if is_update { 1 } else { plan.schedule.micro_batches };
            let timed = program.tasks.iter().zip(seconds);
            timings.extend(timed.map(|(task, seconds)| Timing {
                stage,
                task,
                calls,
                seconds,
                is_update,
            }));
        };
        self.round(|executor, turn @ Turn { action, .. }| {
            let program = plan.chunk(action.chunk).training.program(action.pass);
            record(plan.schedule.stage_of(action.chunk), program, false, executor.time_pass(turn)?);
            Ok(())
        })?;
        for (stage, executor) in self.executors.iter_mut().enumerate() {
            for (&routine, compiled) in
                plan.stages[stage].routines.iter().filter(|(x, _)| x.runs_each_step())
            {
                record(stage, &compiled.forward, true, executor.time_routine(routine)?);
            }
        }
        Ok(timings)
    }

    /// Each stage's busy time for one micro-batch, when it is given no rest.
    fn sustained_seconds(&mut self) -> Result<Vec<f64>> {
        let (began, mut rounds) = (Instant::now(), Vec::new());
        while began.elapsed() < SUSTAINED || rounds.len() < 2 {
            self.round(Executor::run)?;
            let busy = |executor: &mut Executor| {
                let mut spans = executor.synchronize().and_then(|()| executor.take_spans())?;
                spans.retain(|x| !matches!(x.label.kind, Occupation::Transfer | Occupation::Wait));
                Ok(spans.iter().map(Span::seconds).sum::<f64>())
            };
            rounds.push(self.executors.iter_mut().map(busy).collect::<Result<Vec<_>>>()?);
        }
        let settled = &rounds[rounds.len() / 2..];
        let mean = |stage: usize| {
            settled.iter().map(|round| round[stage]).sum::<f64>() / settled.len() as f64
        };
        Ok((0..self.executors.len()).map(mean).collect())
    }

    fn round(&mut self, mut run: impl FnMut(&mut Executor, Turn) -> Result<()>) -> Result<()> {
        let chunks = 0..self.plan.schedule.chunks;
        let backward = chunks
            .clone()
            .rev()
            .flat_map(|chunk| [(Pass::Backward, chunk), (Pass::WeightGradient, chunk)]);
        for (pass, chunk) in chunks.map(|chunk| (Pass::Forward, chunk)).chain(backward) {
            let (executor, turn) =
                (&mut self.executors[self.plan.schedule.stage_of(chunk)], first_turn(pass, chunk));
            let payload = Payload::of(Variant::Training(0), pass);
            executor.feed(turn, &self.inputs)?;
            for (link, transfer_buffer) in self
                .transfer_buffers
                .iter_mut()
                .filter(|(x, _)| (x.chunks[1], Some(x.payload)) == (chunk, payload))
            {
                executor.unpack(link.payload, &link.targets, turn, transfer_buffer)?;
            }
            run(executor, turn)?;
            for (link, transfer_buffer) in self
                .transfer_buffers
                .iter_mut()
                .filter(|(x, _)| (x.chunks[0], Some(x.payload)) == (chunk, payload))
            {
                executor.pack(link.payload, &link.sources, turn, transfer_buffer)?;
            }
        }
        Ok(())
    }
}

fn first_turn(pass: Pass, chunk: usize) -> Turn {
    Turn {
        mode: Mode::Training,
        step: 0,
        length: 0,
        action: Action { pass, chunk, micro_batch: 0 },
    }
}
