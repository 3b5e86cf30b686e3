//! Times every task of a step, on real numbers. The stages take turns on one thread, so none
//! disturbs another.

use std::time::{Duration, Instant};

use super::deployment::Deployment;
use super::error::TrainError;
use super::link::proven_route;
use super::protocol::PassId;
use super::stage::{Alone, During, Executor, Performer};
use super::state::Start;
use crate::compile::{Pass, Program, Task, Work};
use crate::device::TransferBuffer;
use crate::observe::Span;
use crate::plan::{self, Action, CostModel, Crossing, EntryId, Link, Plan};
use crate::problem::MicroBatch;
use crate::run::Occupation;

type Result<T> = std::result::Result<T, TrainError>;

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

/// One micro-batch's way through the first replica's stages, by the plan's main entry. Of each
/// tensor group only the first rank runs, so collectives are not timed.
pub struct Rehearsal<'a> {
    plan: &'a Plan,
    executors: Vec<Executor>,
    links: Vec<OpenLink<'a>>,
    inputs: MicroBatch,
}

struct OpenLink<'a> {
    link: &'a Link,
    crossing: Crossing,
    buffer: TransferBuffer,
}

impl<'a> Rehearsal<'a> {
    /// `plan` is the deployment's own. The timings borrow their tasks from it.
    pub fn new(
        plan: &'a Plan,
        deployment: &Deployment,
        settings: &plan::Settings,
        inputs: MicroBatch,
    ) -> Result<Self> {
        let (mut executors, mut links) = (Vec::new(), Vec::new());
        for stage in 0..plan.pipeline().len() {
            executors.push(Executor::open(deployment, stage, Performer::Kernels)?);
            executors[stage].load(&Start::default(), &deployment.model, || ())?;
        }
        for link in plan.links.iter().filter(|link| link.stages[0] < executors.len()) {
            let Some(crossing) = link.crossing().filter(|x| x.entry == EntryId::MAIN) else {
                continue;
            };
            let [from, to] = link.stages.map(|stage| plan.stages[stage].processor.device);
            let buffer =
                TransferBuffer::new(proven_route(from, to, settings)?, from, to, link.bytes())?;
            links.push(OpenLink { link, crossing, buffer });
        }
        Ok(Self { plan, executors, links, inputs })
    }

    /// A cost model that knows the times of this plan's tasks and links.
    pub fn cost_model(mut self) -> Result<CostModel> {
        let (plan, mut cost_model) = (self.plan, CostModel::default());
        let timings = self.timings(3)?;
        // Timing tasks one by one adds to each, and lets the device rest in between.
        for (stage, sustained) in self.sustained_seconds()?.into_iter().enumerate() {
            let own = || timings.iter().filter(move |timing| timing.stage == stage);
            let apart: f64 = own().filter(|x| !x.is_update).map(|timing| timing.seconds).sum();
            for Timing { task, seconds, .. } in own().filter(|_| apart > 0.0) {
                let processor = plan.stages[stage].processor;
                cost_model.record_task(processor, task, seconds * sustained / apart);
            }
        }
        // Largest last, since that shows a pair of devices' speed best.
        self.links.sort_by_key(|open| open.link.bytes());
        for OpenLink { link, crossing, buffer } in &mut self.links {
            let ([from, to], began) = (link.stages, Instant::now());
            let [sending, receiving] =
                crossing.chunks.map(|x| During::Pass(first(crossing.pass, x)));
            self.executors[from].pack(&link.sources, sending, buffer)?;
            self.executors[to].unpack(&link.targets, receiving, buffer)?;
            self.executors[to].synchronize()?;
            let devices = link.stages.map(|stage| plan.stages[stage].processor.device);
            cost_model.record_link(devices, link.bytes(), began.elapsed().as_secs_f64());
        }
        Ok(cost_model)
    }

    /// Runs the micro-batch, and an update that changes no weight, `rounds` times.
    pub fn timings(&mut self, rounds: usize) -> Result<Vec<Timing<'a>>> {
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
            let own = program.tasks.iter().filter(|x| !matches!(x.work, Work::Collective(_)));
            let timed = own.zip(seconds);
            timings.extend(timed.map(|(task, seconds)| Timing {
                stage,
                task,
                calls,
                seconds,
                is_update,
            }));
        };
        self.round(|executor, id @ PassId { action, .. }| {
            let program = plan.chunk(action.chunk).compiled(id.entry).program(action.pass);
            record(
                plan.schedule.stage_of(action.chunk),
                program,
                false,
                executor.time_pass(id, &mut Alone)?,
            );
            Ok(())
        })?;
        for (stage, executor) in self.executors.iter_mut().enumerate() {
            for (&routine, compiled) in
                plan.stages[stage].routines.iter().filter(|(x, _)| x.runs_each_step())
            {
                record(stage, &compiled.forward, true, executor.time_routine(routine, &mut Alone)?);
            }
        }
        Ok(timings)
    }

    /// Each stage's busy time for one micro-batch, when it is given no rest.
    fn sustained_seconds(&mut self) -> Result<Vec<f64>> {
        let (began, mut rounds) = (Instant::now(), Vec::new());
        while began.elapsed() < SUSTAINED || rounds.len() < 2 {
            self.round(|executor, id| executor.run(id, &mut Alone))?;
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

    fn round(&mut self, mut run: impl FnMut(&mut Executor, PassId) -> Result<()>) -> Result<()> {
        let chunks = 0..self.plan.schedule.chunks;
        let backward = chunks
            .clone()
            .rev()
            .flat_map(|chunk| [(Pass::Backward, chunk), (Pass::WeightGradient, chunk)]);
        for (pass, chunk) in chunks.map(|chunk| (Pass::Forward, chunk)).chain(backward) {
            let executor = &mut self.executors[self.plan.schedule.stage_of(chunk)];
            let id = first(pass, chunk);
            let is_at = |end: usize, x: &OpenLink| {
                (x.crossing.pass, x.crossing.chunks[end]) == (pass, chunk)
            };
            executor.feed(id, &self.inputs)?;
            for open in self.links.iter_mut().filter(|open| is_at(1, open)) {
                executor.unpack(&open.link.targets, During::Pass(id), &mut open.buffer)?;
            }
            run(executor, id)?;
            for open in self.links.iter_mut().filter(|open| is_at(0, open)) {
                executor.pack(&open.link.sources, During::Pass(id), &mut open.buffer)?;
            }
        }
        Ok(())
    }
}

/// A pass of the first micro-batch.
fn first(pass: Pass, chunk: usize) -> PassId {
    PassId { entry: EntryId::MAIN, step: 0, action: Action { pass, chunk, micro_batch: 0 } }
}
