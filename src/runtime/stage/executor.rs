//! A stage's device, with its memory filled and its programs bound. It knows nothing of other
//! stages, and leaves the collectives in its programs to a [`Group`].

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Pod;
use rustc_hash::FxHashMap;

use super::sections::{CollectiveSection, Performer, Section, sections};
use super::spans::SpanRecorder;
use super::versions::{WeightVersions, allocate};
use crate::compile::{Arena, Compiled, Pass, Place, Residence};
use crate::device::{
    self, Arenas, Bound, Call, Communicator, Device, Loaded, NcclDevice, Operation, Region, Ticket,
    TransferBuffer,
};
use crate::graph::{Port, ReadingPart, StepInput};
use crate::objective::Figures;
use crate::observe::{Span, SpanLabel};
use crate::optimizer::Coefficients;
use crate::plan::{
    Action, BucketUse, EntryId, GRANULE, HeldWeight, Memory, Passes, Routine, StagePlan,
    bucket_uses, overlap,
};
use crate::problem::MicroBatch;
use crate::run::Occupation;
use crate::runtime::deployment::Deployment;
use crate::runtime::error::TrainError;
use crate::runtime::link::LinkMessage;
use crate::runtime::protocol::{PassId, Reading};
use crate::runtime::state::{HeldPart, Snapshot, SnapshotBuffers, StateKind};

pub struct Executor {
    pub(super) plan: Arc<StagePlan>,
    /// The passes of each entry.
    entries: Vec<Passes>,
    micro_batches: usize,
    device: Box<dyn Device>,
    pub versions: WeightVersions,
    /// By chunk. Each has only the buffers of [`Arena::Slot`].
    slots: BTreeMap<usize, Vec<Arenas>>,
    passes: FxHashMap<PassKey, BoundProgram>,
    /// What stands in for each where weights are sharded, and the replica has no micro-batch.
    idle_passes: FxHashMap<PassKey, BoundProgram>,
    /// By version.
    routines: BTreeMap<(Routine, usize), BoundProgram>,
    pub snapshot_buffers: SnapshotBuffers,
    pub span_recorder: SpanRecorder,
}

type BoundProgram = Rc<[Section<Bound>]>;
pub type BoundCollective = CollectiveSection<Bound>;

/// The other ranks of a stage's tensor group, and its replicas. All run the same programs, so all meet
/// the same collectives in the same order.
pub trait Group {
    /// Queues all that fills the collectives' results. With a ticket, only the work that comes after
    /// [`Executor::finish_nccl`] may use those, or change the inputs.
    fn start(
        &mut self,
        executor: &mut Executor,
        collectives: &[BoundCollective],
        during: During,
    ) -> Result<Option<Ticket>, TrainError>;

    /// Only a stage whose collectives NCCL performs has buckets.
    fn use_bucket(&mut self, _: &mut Executor, _: BucketUse, _: PassId) -> Result<(), TrainError> {
        Ok(())
    }
}

/// The part of a step that a transfer belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum During {
    Pass(PassId),
    /// The end of this step, which touches no micro-batch's slot.
    StepEnd(u64),
}

/// A pass of a chunk, tied to a slot and a version.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PassKey {
    entry: EntryId,
    pass: Pass,
    chunk: usize,
    slot: usize,
    version: usize,
}

impl Executor {
    pub fn open(
        deployment: &Deployment,
        stage: usize,
        performer: Performer,
    ) -> device::Result<Self> {
        let plan = deployment.plan.stages[stage].clone();
        let mut device = (deployment.open_device)(&deployment.plan, stage)?;
        device.expect_inputs(plan.image_bytes())?;
        // The tuner's own buffers are gone before the arenas come.
        let last_pass = deployment.plan.schedule.kind.last_pass();
        let loaded = load(&mut *device, &plan, last_pass, performer)?;
        let versions = WeightVersions::allocate(&mut *device, &plan)?;
        let mut slots = BTreeMap::new();
        for (&index, chunk) in &plan.chunks {
            let slot = |_| -> device::Result<_> {
                let mut arenas = Arenas::default();
                for residence in Residence::ALL {
                    let bytes = chunk.slot_bytes(residence);
                    arenas[(Arena::Slot, residence)] = allocate(&mut *device, bytes, residence)?;
                }
                Ok(arenas)
            };
            slots.insert(index, (0..chunk.slots).map(slot).collect::<Result<_, _>>()?);
        }
        let mut executor = Self {
            snapshot_buffers: SnapshotBuffers::new(plan.clone()),
            plan,
            entries: deployment.plan.entries.iter().map(|entry| entry.passes).collect(),
            micro_batches: deployment.plan.schedule.micro_batches,
            device,
            versions,
            slots,
            passes: FxHashMap::default(),
            idle_passes: FxHashMap::default(),
            routines: BTreeMap::new(),
            span_recorder: SpanRecorder::new(),
        };
        executor.bind(&loaded)?;
        Ok(executor)
    }

    /// Takes the programs as [`load`] gives them.
    fn bind(&mut self, loaded: &[Vec<Section<Loaded>>]) -> device::Result<()> {
        let plan = self.plan.clone();
        let (loaded, idle) = loaded.split_at(plan.programs().len());
        let (mut loaded, mut idle) = (loaded.chunks(Pass::ALL.len()), idle.iter());
        for (&chunk, own) in &plan.chunks {
            for (entry, compiled) in (0..).map(EntryId).zip(&own.entries) {
                let bytes = compiled.constants.len();
                let buffer = self.device.allocate(bytes)?;
                self.device
                    .upload(&compiled.constants, Region { buffer, offset_bytes: 0, bytes })?;
                let programs = loaded.next().expect("it was loaded");
                for (pass, program) in Pass::ALL.into_iter().zip(programs) {
                    let idle = idle.next();
                    for slot in 0..self.slots_used(entry, chunk) {
                        for (version, shared) in self.versions.all().iter().enumerate() {
                            let mut arenas = shared.arenas;
                            arenas[(Arena::Constants, Residence::Device)] = Some(buffer);
                            for part in Residence::ALL.map(|residence| (Arena::Slot, residence)) {
                                arenas[part] = self.slots[&chunk][slot][part];
                            }
                            let key = PassKey { entry, pass, chunk, slot, version };
                            self.passes.insert(key, bind(&mut *self.device, program, &arenas)?);
                            if let Some(idle) = idle {
                                self.idle_passes
                                    .insert(key, bind(&mut *self.device, idle, &arenas)?);
                            }
                        }
                    }
                }
            }
        }
        for (&routine, programs) in plan.routines.keys().zip(loaded) {
            for (index, version) in self.versions.all().iter().enumerate() {
                let bound = bind(&mut *self.device, &programs[0], &version.arenas)?;
                self.routines.insert((routine, index), bound);
            }
        }
        Ok(())
    }

    /// The weights that this stage owns after `step`, and their optimizer state. Calls `advanced`
    /// after each gibibyte that it copies.
    pub fn snapshot(&mut self, step: u64, advanced: impl Fn()) -> device::Result<Snapshot> {
        let locate = |kind: StateKind, part: &HeldPart| {
            self.versions.of(step + kind.age).arenas.region(part.place)
        };
        self.snapshot_buffers.snapshot(&mut *self.device, locate, advanced)
    }

    /// Before a forward pass: writes those of the micro-batch's inputs that the chunk reads.
    pub fn feed(&mut self, id: PassId, inputs: &MicroBatch) -> device::Result<()> {
        if id.action.pass != Pass::Forward {
            return Ok(());
        }
        let scale = self.versions.of(id.step).loss_scale.to_le_bytes();
        let rank = (self.plan.store.tensor_rank as i64).to_le_bytes();
        let own = [
            (&Port::Step(StepInput::LossScale), &scale[..]),
            (&Port::Step(StepInput::TensorRank), &rank[..]),
        ];
        let inputs = inputs.iter().map(|(port, values)| (port, &values.bytes()[..]));
        for (port, bytes) in inputs.chain(own) {
            if let Some(&place) = self.compiled(id).places.get(port) {
                self.device.upload(bytes, self.region(place, During::Pass(id)))?;
            }
        }
        Ok(())
    }

    pub fn run(&mut self, id: PassId, group: &mut dyn Group) -> Result<(), TrainError> {
        let kind = match (self.entries[id.entry.0], id.action.pass) {
            (Passes::Forward, _) => Occupation::Evaluate,
            (Passes::Training, Pass::Forward) => Occupation::Forward,
            (Passes::Training, Pass::Backward) => Occupation::Backward,
            (Passes::Training, Pass::WeightGradient) => Occupation::WeightGradient,
        };
        self.run_sections(&self.passes[&self.key(id)].clone(), kind, During::Pass(id), group)
    }

    /// In place of `run`, for a replica that has no micro-batch: it lends the others its shard of the
    /// weights, and takes its shard of their gradients.
    pub fn run_idle(&mut self, id: PassId, group: &mut dyn Group) -> Result<(), TrainError> {
        let program = self.idle_passes[&self.key(id)].clone();
        self.run_sections(&program, Occupation::Transfer, During::Pass(id), group)
    }

    /// In place of `run`: computes nothing, but keeps no other rank waiting in a collective.
    pub fn skip(&mut self, id: PassId, group: &mut dyn Group) -> Result<(), TrainError> {
        let sections = self.passes[&self.key(id)].clone();
        self.go_through(&sections, During::Pass(id), group, |_, _| Ok(()))
    }

    /// Queues `calls` on NCCL's stream, as one group.
    pub fn start_nccl(
        &mut self,
        communicator: &Communicator,
        calls: &[Call<Place>],
        during: During,
    ) -> device::Result<Ticket> {
        let calls = Vec::from_iter(calls.iter().map(|x| x.map(|place| self.region(place, during))));
        let ticket = self.nccl().start(communicator, &calls)?;
        self.note_nccl(calls[0].operation, during);
        Ok(ticket)
    }

    pub fn finish_nccl(&mut self, ticket: Ticket) -> device::Result<()> {
        self.nccl().finish(ticket)
    }

    /// Has NCCL send or receive a message.
    pub fn transfer(
        &mut self,
        communicator: &Communicator,
        operation: Operation,
        message: &mut LinkMessage,
        during: During,
    ) -> device::Result<()> {
        self.nccl().transfer(
            communicator,
            operation,
            &mut message.transfer_buffer,
            message.bytes,
        )?;
        self.note_nccl(operation, during);
        Ok(())
    }

    fn nccl(&mut self) -> &mut dyn NcclDevice {
        self.device.nccl().expect("the plan gives NCCL only GPUs")
    }

    /// Brings a collective's input into one block of its result.
    pub fn contribute(
        &mut self,
        collective: &BoundCollective,
        block: usize,
        during: During,
    ) -> device::Result<()> {
        if let Some(&program) = collective.contributions.get(block) {
            self.device.run(program)?;
            self.note(Occupation::Transfer, during);
        }
        Ok(())
    }

    pub fn zero(&mut self, place: Place, during: During) -> device::Result<()> {
        self.device.upload(&vec![0; place.bytes], self.region(place, during))
    }

    /// The readings of the pass that has just run. Waits for the device if there are any.
    pub fn readings(&mut self, id: PassId) -> device::Result<Vec<Reading>> {
        let mut parts = Vec::new();
        for (port, &place) in &self.compiled(id).places {
            let &Port::Reading(reading, part) = port else { continue };
            if id.action.pass == if reading.is_backward { Pass::Backward } else { Pass::Forward } {
                parts.push((reading, part, self.region(place, During::Pass(id))));
            }
        }
        let mut readings = BTreeMap::new();
        for (id, part, region) in parts {
            let empty = Reading { id, integers: Vec::new(), floats: Vec::new() };
            let reading = readings.entry(id).or_insert(empty);
            match part {
                ReadingPart::Integers => reading.integers = self.download(region)?,
                ReadingPart::Floats => reading.floats = self.download(region)?,
            }
        }
        Ok(readings.into_values().collect())
    }

    /// As `run`, but waits, and gives the seconds of each task that is not a collective.
    pub fn time_pass(&mut self, id: PassId, group: &mut dyn Group) -> Result<Vec<f64>, TrainError> {
        self.time_sections(&self.passes[&self.key(id)].clone(), During::Pass(id), group)
    }

    pub fn time_routine(
        &mut self,
        routine: Routine,
        group: &mut dyn Group,
    ) -> Result<Vec<f64>, TrainError> {
        self.time_sections(&self.routines[&(routine, 0)].clone(), During::StepEnd(0), group)
    }

    pub fn routine(
        &mut self,
        routine: Routine,
        step: u64,
        group: &mut dyn Group,
    ) -> Result<(), TrainError> {
        let program = self.routines[&(routine, self.versions.index_of(step))].clone();
        self.run_sections(&program, Occupation::Update, During::StepEnd(step), group)
    }

    fn run_sections(
        &mut self,
        sections: &[Section<Bound>],
        kind: Occupation,
        during: During,
        group: &mut dyn Group,
    ) -> Result<(), TrainError> {
        self.go_through(sections, during, group, |executor, program| {
            executor.device.run(program).map(|()| executor.note(kind, during))
        })
    }

    fn time_sections(
        &mut self,
        sections: &[Section<Bound>],
        during: During,
        group: &mut dyn Group,
    ) -> Result<Vec<f64>, TrainError> {
        let mut seconds = Vec::new();
        self.go_through(sections, during, group, |executor, program| {
            executor.device.time_tasks(program).map(|own| seconds.extend(own))
        })?;
        Ok(seconds)
    }

    /// Gives each run of tasks to `run`, and all else to the `group`.
    fn go_through(
        &mut self,
        sections: &[Section<Bound>],
        during: During,
        group: &mut dyn Group,
        mut run: impl FnMut(&mut Self, Bound) -> device::Result<()>,
    ) -> Result<(), TrainError> {
        let mut tickets = BTreeMap::new();
        for (index, section) in sections.iter().enumerate() {
            match (section, during) {
                (&Section::Tasks(program), _) => run(self, program)?,
                (Section::Start(collectives), _) => {
                    tickets.extend(group.start(self, collectives, during)?.map(|x| (index, x)));
                }
                (Section::Finish(start), _) => {
                    tickets.remove(start).map_or(Ok(()), |ticket| self.finish_nccl(ticket))?;
                }
                (&Section::Bucket(usage), During::Pass(id)) => group.use_bucket(self, usage, id)?,
                (Section::Bucket(_), During::StepEnd(_)) => unreachable!("only a pass has buckets"),
            }
        }
        Ok(())
    }

    pub fn pack(
        &mut self,
        from: &[Place],
        during: During,
        transfer_buffer: &mut TransferBuffer,
    ) -> device::Result<()> {
        self.device.pack(&self.regions(from, during), transfer_buffer)?;
        self.note(Occupation::Transfer, during);
        Ok(())
    }

    pub fn unpack(
        &mut self,
        to: &[Place],
        during: During,
        transfer_buffer: &mut TransferBuffer,
    ) -> device::Result<()> {
        self.device.unpack(transfer_buffer, &self.regions(to, during))?;
        self.note(Occupation::Transfer, during);
        Ok(())
    }

    pub fn synchronize(&mut self) -> device::Result<()> {
        self.device.synchronize()
    }

    /// The figures since they were last taken. Waits for the device.
    pub fn take_figures(&mut self) -> device::Result<Figures> {
        let plan = self.plan.clone();
        let (store, mut figures) = (&plan.store, Figures::default());
        let Some(last) = store.totals.len().checked_sub(1) else { return Ok(figures) };
        let first = store.total(0);
        let all = Place { bytes: store.total(last).end() - first.offset_bytes, ..first };
        // The state arena is the same in every step.
        let values: Vec<f32> = self.read_shared(all, 0)?;
        self.write_shared(&vec![0; all.bytes], all, 0)?;
        for (index, port) in store.totals.iter().enumerate() {
            let position = (store.total(index).offset_bytes - all.offset_bytes) / size_of::<f32>();
            figures.add_output(port, values[position].into());
        }
        Ok(figures)
    }

    /// The sum of squares of each gradient that reaches into the shard, once a step has measured
    /// them. Waits for the device.
    pub fn gradient_squares(&mut self, step: u64) -> device::Result<Vec<(String, f64)>> {
        let squares: Vec<f32> =
            self.read_shared(self.plan.store.squares(&self.plan.store.shard), step)?;
        let store = &self.plan.store;
        let sum = |weight: &HeldWeight| {
            let span = Some(overlap(&weight.span, &store.shard)).filter(|span| !span.is_empty())?;
            let [first, end] = [span.start, span.end].map(|at| (at - store.shard.start) / GRANULE);
            Some((weight.name.clone(), squares[first..end].iter().map(|&x| f64::from(x)).sum()))
        };
        Ok(store.reported().filter_map(sum).collect())
    }

    /// For the routines that apply the update of `step`.
    pub fn set_coefficients(
        &mut self,
        coefficients: Coefficients,
        step: u64,
    ) -> device::Result<()> {
        self.write_shared(bytemuck::bytes_of(&coefficients), self.plan.store.coefficients(), step)
    }

    /// The spans that have ended since the last call.
    pub fn take_spans(&mut self) -> device::Result<Vec<Span>> {
        Ok(self.span_recorder.spans(self.device.take_intervals()?))
    }

    pub fn memory(&self) -> Memory {
        Memory {
            workspace: self.device.workspace_bytes() + self.plan.overhead_bytes(),
            ..self.plan.memory()
        }
    }

    /// Reads from an arena that all programs share, as `step` sees it. Waits for the device.
    pub fn read_shared<T: Pod>(&mut self, place: Place, step: u64) -> device::Result<Vec<T>> {
        self.download(self.region(place, During::StepEnd(step)))
    }

    pub(super) fn write_shared(
        &mut self,
        bytes: &[u8],
        place: Place,
        step: u64,
    ) -> device::Result<()> {
        self.device.upload(bytes, self.region(place.part(0, bytes.len()), During::StepEnd(step)))
    }

    fn download<T: Pod>(&mut self, region: Region) -> device::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); region.bytes / size_of::<T>()];
        self.device.download(region, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Labels the work that the device has just been given.
    fn note(&mut self, kind: Occupation, during: During) {
        self.span_recorder.note(self.label(kind, during));
    }

    fn note_nccl(&mut self, operation: Operation, during: During) {
        let label = SpanLabel { nccl: Some(operation), ..self.label(Occupation::Transfer, during) };
        self.span_recorder.note(label);
    }

    fn label(&self, kind: Occupation, during: During) -> SpanLabel {
        match during {
            During::Pass(PassId { entry, step, action }) => {
                let step = (self.entries[entry.0] == Passes::Training).then_some(step);
                SpanLabel { kind, step, action: Some(action), nccl: None }
            }
            During::StepEnd(step) => SpanLabel { kind, step: Some(step), action: None, nccl: None },
        }
    }

    fn compiled(&self, id: PassId) -> &Compiled {
        self.plan.chunks[&id.action.chunk].compiled(id.entry)
    }

    /// A micro-batch keeps its slot until its backward pass, so forward passes alone need only one.
    fn slots_used(&self, entry: EntryId, chunk: usize) -> usize {
        match self.entries[entry.0] {
            Passes::Forward => 1,
            Passes::Training => self.slots[&chunk].len(),
        }
    }

    /// Slots are taken and freed in order, and on through the steps.
    fn key(&self, PassId { entry, step, action }: PassId) -> PassKey {
        let Action { pass, chunk, micro_batch } = action;
        let count = self.slots_used(entry, chunk);
        let slot = (step as usize % count * self.micro_batches + micro_batch) % count;
        PassKey { entry, pass, chunk, slot, version: self.versions.index_of(step) }
    }

    fn regions(&self, places: &[Place], during: During) -> Vec<Region> {
        places.iter().map(|&place| self.region(place, during)).collect()
    }

    fn region(&self, place: Place, during: During) -> Region {
        let arenas = match during {
            During::Pass(id) if place.arena == Arena::Slot => {
                &self.slots[&id.action.chunk][self.key(id).slot]
            }
            During::Pass(PassId { step, .. }) | During::StepEnd(step) => {
                &self.versions.of(step).arenas
            }
        };
        arenas.region(place)
    }
}

/// The sections of each of [`StagePlan::programs`], and then of its idle ones.
fn load(
    device: &mut dyn Device,
    plan: &StagePlan,
    last_pass: Pass,
    performer: Performer,
) -> device::Result<Vec<Vec<Section<Loaded>>>> {
    let buckets = if performer == Performer::Nccl { &plan.buckets[..] } else { &[] };
    let entries =
        plan.chunks.iter().flat_map(|(&chunk, own)| own.entries.iter().map(move |_| chunk));
    // The routines and the idle programs come after these.
    let mut passes = entries.flat_map(|chunk| Pass::ALL.map(|pass| (chunk, pass)));
    let cut = |program| {
        let uses = |(chunk, pass)| bucket_uses(buckets, chunk, program, pass, last_pass);
        sections(program, &passes.next().map(uses).unwrap_or_default(), performer)
    };
    let compiled = Vec::from_iter(plan.programs().into_iter().chain(plan.idle_programs()).map(cut));
    let programs = compiled.iter().flatten().flat_map(Section::programs);
    let mut loaded = device.load(&Vec::from_iter(programs.map(|x| &**x)))?.into_iter();
    let mut load =
        |section: &Section<_>| section.try_map(|_| Ok(loaded.next().expect("it was loaded")));
    compiled.iter().map(|sections| sections.iter().map(&mut load).collect()).collect()
}

fn bind(
    device: &mut dyn Device,
    sections: &[Section<Loaded>],
    arenas: &Arenas,
) -> device::Result<BoundProgram> {
    sections
        .iter()
        .map(|section| section.try_map(|&program| device.bind(program, arenas)))
        .collect()
}
