//! A stage's device, with its memory filled and its programs bound. It knows nothing of other
//! stages, and never waits for one.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::spans::SpanRecorder;
use crate::compile::{Arena, Compiled, Pass, Place};
use crate::device::{self, Arenas, Bound, Buffer, Device, Region, TransferBuffer};
use crate::graph::Mode;
use crate::model::Model;
use crate::objective::TOTALS;
use crate::observe::{Span, SpanLabel};
use crate::optimizer::Coefficients;
use crate::plan::{
    Action, GRANULE, LOSS_SCALE, Memory, Payload, Probes, Role, Routine, StagePlan, Variant,
    WeightSlot, overlap,
};
use crate::run::Occupation;
use crate::runtime::deployment::Deployment;
use crate::runtime::error::TrainError;
use crate::runtime::protocol::{Totals, Turn};
use crate::runtime::state::{Snapshot, SnapshotBuffers, Start, StateKind};
use crate::tensor::Stored;
use crate::tensor::file::Tensors;

pub struct Executor {
    plan: Arc<StagePlan>,
    micro_batches: usize,
    device: Box<dyn Device>,
    /// For each version of the weights: the arenas that every program shares. Step `n` uses
    /// version `n % versions`, and its update overwrites that one from the latest.
    versions: Vec<Arenas>,
    /// By version. Only a graph in f16 reads it.
    loss_scales: Vec<i64>,
    /// By chunk.
    slots: BTreeMap<usize, Vec<Buffer>>,
    passes: FxHashMap<PassKey, Bound>,
    /// By version.
    routines: BTreeMap<(Routine, usize), Bound>,
    pub snapshot_buffers: SnapshotBuffers,
    pub span_recorder: SpanRecorder,
}

/// A pass of a chunk, tied to a slot and a version.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PassKey {
    variant: Variant,
    pass: Pass,
    chunk: usize,
    slot: usize,
    version: usize,
}

impl Executor {
    pub fn open(deployment: &Deployment, stage: usize) -> device::Result<Self> {
        let plan = deployment.plan.stages[stage].clone();
        let mut device = (deployment.open_device)(&deployment.plan, stage)?;
        device.expect_inputs(plan.image_bytes())?;
        let mut allocate = |arena| device.allocate(plan.arena_bytes(arena));
        let mut versions = vec![Arenas::default(); plan.versions];
        for arena in [Arena::State, Arena::Scratch, Arena::FrozenWeights] {
            let buffer = Some(allocate(arena)?);
            versions.iter_mut().for_each(|arenas| arenas[arena as usize] = buffer);
        }
        for version in 0..plan.versions {
            for arena in [Arena::Weights, Arena::NarrowWeights, Arena::Gradients] {
                versions[version][arena as usize] = Some(allocate(arena)?);
            }
            let weights = versions[version][Arena::Weights as usize];
            versions[(version + 1) % plan.versions][Arena::LatestWeights as usize] = weights;
        }
        let mut slots = BTreeMap::new();
        for (&index, chunk) in &plan.chunks {
            let slot = |_| device.allocate(chunk.slot_bytes());
            slots.insert(index, (0..chunk.slots).map(slot).collect::<Result<_, _>>()?);
        }
        let (micro_batches, snapshot_buffers) =
            (deployment.plan.schedule.micro_batches, SnapshotBuffers::new(plan.clone()));
        let ((passes, routines), span_recorder) = (Default::default(), SpanRecorder::new());
        let mut executor = Self {
            plan,
            micro_batches,
            device,
            loss_scales: vec![1; versions.len()],
            versions,
            slots,
            passes,
            routines,
            snapshot_buffers,
            span_recorder,
        };
        executor.bind()?;
        Ok(executor)
    }

    /// Takes the programs in the order of [`StagePlan::programs`].
    fn bind(&mut self) -> device::Result<()> {
        let plan = self.plan.clone();
        let loaded = self.device.load(&plan.programs())?;
        let mut loaded = loaded.chunks(Pass::ALL.len());
        for (&chunk, own) in &plan.chunks {
            for (variant, compiled) in own.variants() {
                let bytes = compiled.constants.len();
                let constants =
                    Region { buffer: self.device.allocate(bytes)?, offset_bytes: 0, bytes };
                self.device.upload(&compiled.constants, constants)?;
                let slots = if variant == Variant::Evaluation { 1 } else { own.slots };
                for (pass, &program) in
                    Pass::ALL.into_iter().zip(loaded.next().expect("it was loaded"))
                {
                    for (slot, version) in
                        (0..slots).flat_map(|s| (0..plan.versions).map(move |v| (s, v)))
                    {
                        let mut arenas = self.versions[version];
                        arenas[Arena::Constants as usize] = Some(constants.buffer);
                        arenas[Arena::Slot as usize] = Some(self.slots[&chunk][slot]);
                        let binding = PassKey { variant, pass, chunk, slot, version };
                        self.passes.insert(binding, self.device.bind(program, &arenas)?);
                    }
                }
            }
        }
        for (&routine, programs) in plan.routines.keys().zip(loaded) {
            for (version, arenas) in self.versions.iter().enumerate() {
                self.routines.insert((routine, version), self.device.bind(programs[0], arenas)?);
            }
        }
        Ok(())
    }

    /// Reads this stage's own tensors, and no others. Calls `advanced` after each.
    pub fn load(
        &mut self,
        start: &Start,
        model: &Model,
        advanced: impl Fn(),
    ) -> Result<(), TrainError> {
        let (plan, step) = (self.plan.clone(), start.position.step);
        if let Some(scale) = start.position.loss_scale {
            self.set_loss_scale(scale.later, step + 2);
            self.set_loss_scale(scale.next, step + 1);
        }
        for kind in StateKind::all(&plan) {
            for slot in plan.store.weights.iter().filter(|slot| kind.is_held_for(slot)) {
                let span = kind.held_span(&plan.store, slot);
                if span.is_empty() {
                    continue;
                }
                let Some(values) = start.tensor(kind.name, slot, model)? else { continue };
                let place = match slot.role {
                    Role::Frozen => slot.place(),
                    _ => kind.place(&plan.store, &span),
                };
                let bytes = padded(&values, slot);
                let [first, end] = [span.start, span.end]
                    .map(|at| ((at - slot.span.start) * slot.dtype.bytes()).min(bytes.len()));
                self.upload(&bytes[first..end], place, step + kind.age)?;
                advanced();
            }
        }
        model.require_unchanged()?;
        (0..plan.versions as u64).try_for_each(|step| self.routine(Routine::RoundAll, step))?;
        self.synchronize()?;
        // Loading is no part of any step.
        Ok(self.take_spans().map(drop)?)
    }

    /// A copy of the weights that this stage owns after `step`, and of their optimizer state.
    /// Calls `advanced` after each gibibyte.
    pub fn snapshot(&mut self, step: u64, advanced: impl Fn()) -> device::Result<Snapshot> {
        const PIECE_BYTES: usize = 1 << 30;
        self.snapshot_buffers.snapshot(|kind, place, bytes| {
            let arenas = &self.versions[(step + kind.age) as usize % self.versions.len()];
            let buffer = arenas[place.arena as usize].expect("state lies in shared arenas");
            let offsets = (place.offset_bytes..).step_by(PIECE_BYTES);
            for (offset_bytes, piece) in offsets.zip(bytes.chunks_mut(PIECE_BYTES)) {
                self.device.download(Region { buffer, offset_bytes, bytes: piece.len() }, piece)?;
                advanced();
            }
            Ok(())
        })
    }

    /// The readings of the pass that has just run, which a plan with probes has.
    pub fn read_probes(&mut self, turn: Turn) -> device::Result<Vec<(String, f32)>> {
        let (compiled, mut readings) =
            (self.plan.chunks[&turn.action.chunk].training.clone(), Vec::new());
        for (name, &place) in
            compiled.places.iter().filter(|(x, _)| Probes::pass_of(x) == Some(turn.action.pass))
        {
            readings.push((name.clone(), self.read(place, turn)?[0]));
        }
        Ok(readings)
    }

    /// An output of the pass that has just run, if it has one of that name. Waits for the device.
    pub fn output<T: Pod>(&mut self, name: &str, turn: Turn) -> device::Result<Option<Vec<T>>> {
        let place = self.compiled(turn).places.get(name).copied();
        place.map(|place| self.read(place, turn)).transpose()
    }

    /// Waits for the device.
    pub fn read<T: Pod>(&mut self, place: Place, turn: Turn) -> device::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); place.bytes / size_of::<T>()];
        self.device.download(self.region(place, turn), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Before a forward pass: writes those of the micro-batch's inputs that the chunk reads.
    pub fn feed(&mut self, turn: Turn, inputs: &Tensors) -> device::Result<()> {
        let scale = self.loss_scales[self.version(turn.step)].to_le_bytes();
        let inputs = inputs.iter().map(|(name, values)| (&**name, &values.bytes()[..]));
        let inputs = inputs.chain([(LOSS_SCALE, &scale[..])]);
        for (name, bytes) in inputs.filter(|_| turn.action.pass == Pass::Forward) {
            if let Some(&place) = self.compiled(turn).places.get(name) {
                self.device.upload(bytes, self.region(place, turn))?;
            }
        }
        Ok(())
    }

    /// For the steps to come that use the version of `step`.
    pub fn set_loss_scale(&mut self, scale: u32, step: u64) {
        let version = self.version(step);
        self.loss_scales[version] = scale.into();
    }

    pub fn run(&mut self, turn: Turn) -> device::Result<()> {
        let kind = match (turn.mode, turn.action.pass) {
            (Mode::Evaluation, _) => Occupation::Evaluate,
            (_, Pass::Forward) => Occupation::Forward,
            (_, Pass::Backward) => Occupation::Backward,
            (_, Pass::WeightGradient) => Occupation::WeightGradient,
        };
        self.device.run(self.passes[&self.binding(turn)])?;
        self.span_recorder.note(turn.label(kind));
        Ok(())
    }

    /// As `run`, but waits, and gives each task's seconds.
    pub fn time_pass(&mut self, turn: Turn) -> device::Result<Vec<f64>> {
        self.device.time_tasks(self.passes[&self.binding(turn)])
    }

    pub fn time_routine(&mut self, routine: Routine) -> device::Result<Vec<f64>> {
        self.device.time_tasks(self.routines[&(routine, 0)])
    }

    /// Does nothing if the stage has no need of the routine.
    pub fn routine(&mut self, routine: Routine, step: u64) -> device::Result<()> {
        if let Some(&bound) = self.routines.get(&(routine, self.version(step))) {
            self.device.run(bound)?;
            self.span_recorder.note(SpanLabel {
                kind: Occupation::Update,
                step: Some(step),
                action: None,
            });
        }
        Ok(())
    }

    pub fn pack(
        &mut self,
        payload: Payload,
        from: &[Place],
        turn: Turn,
        transfer_buffer: &mut TransferBuffer,
    ) -> device::Result<()> {
        self.device.pack(&self.regions(from, turn), transfer_buffer)?;
        self.span_recorder.note(turn.transfer(payload));
        Ok(())
    }

    pub fn unpack(
        &mut self,
        payload: Payload,
        to: &[Place],
        turn: Turn,
        transfer_buffer: &mut TransferBuffer,
    ) -> device::Result<()> {
        self.device.unpack(transfer_buffer, &self.regions(to, turn))?;
        self.span_recorder.note(turn.transfer(payload));
        Ok(())
    }

    pub fn synchronize(&mut self) -> device::Result<()> {
        self.device.synchronize()
    }

    /// The totals since they were last taken. Waits for the device.
    pub fn take_totals(&mut self) -> device::Result<Totals> {
        let [first, last] = [0, TOTALS.len() - 1].map(|index| self.plan.store.total(index));
        let place = Place { bytes: last.end() - first.offset_bytes, ..first };
        let values = self.sums(place)?;
        self.upload(&vec![0; place.bytes], place, 0)?;
        Ok(std::array::from_fn(|index| {
            values[(self.plan.store.total(index).offset_bytes - first.offset_bytes) / 4]
        }))
    }

    /// The sum of squares of each gradient that reaches into the shard, by name. Waits for the device.
    pub fn squared_norms(&mut self, step: u64) -> device::Result<Vec<(String, f64)>> {
        self.routine(Routine::Measure, step)?;
        let (squares, store) = (self.sums(self.plan.store.squares())?, &self.plan.store);
        let sum = |slot: &WeightSlot| {
            let span = Some(overlap(&slot.span, &store.shard)).filter(|span| !span.is_empty())?;
            let [first, end] = [span.start, span.end].map(|at| (at - store.shard.start) / GRANULE);
            Some((slot.name.clone(), squares[first..end].iter().sum()))
        };
        Ok(store.with_role(Role::Owned).filter_map(sum).collect())
    }

    pub fn apply(&mut self, coefficients: Coefficients, step: u64) -> device::Result<()> {
        self.upload(bytemuck::bytes_of(&coefficients), self.plan.store.coefficients(), step)?;
        let plan = self.plan.clone();
        let mut updates =
            plan.routines.keys().filter(|x| matches!(x, Routine::Apply(_) | Routine::Finish(_)));
        updates.try_for_each(|&update| self.routine(update, step))
    }

    /// Those that have ended since the last call.
    pub fn take_spans(&mut self) -> device::Result<Vec<Span>> {
        Ok(self.span_recorder.spans(self.device.take_intervals()?))
    }

    pub fn memory(&self) -> Memory {
        Memory { workspace: self.device.workspace_bytes(), ..self.plan.memory() }
    }

    fn upload(&mut self, bytes: &[u8], place: Place, step: u64) -> device::Result<()> {
        self.device
            .upload(bytes, self.region(Place { bytes: bytes.len(), ..place }, Turn::ending(step)))
    }

    /// From the state arena, of which there is one for all versions.
    fn sums(&mut self, place: Place) -> device::Result<Vec<f64>> {
        Ok(self.read::<f32>(place, Turn::ending(0))?.into_iter().map(f64::from).collect())
    }

    fn compiled(&self, turn: Turn) -> &Compiled {
        self.plan.chunks[&turn.action.chunk].compiled(self.plan.variant(
            turn.mode,
            turn.step,
            turn.length,
        ))
    }

    fn version(&self, step: u64) -> usize {
        step as usize % self.versions.len()
    }

    /// Slots are taken and freed in order, and on through the steps.
    fn binding(
        &self,
        Turn { mode, step, length, action: Action { pass, chunk, micro_batch } }: Turn,
    ) -> PassKey {
        let count = if mode == Mode::Training { self.slots[&chunk].len() } else { 1 };
        let slot = (step as usize % count * self.micro_batches + micro_batch) % count;
        PassKey {
            variant: self.plan.variant(mode, step, length),
            pass,
            chunk,
            slot,
            version: self.version(step),
        }
    }

    fn regions(&self, places: &[Place], turn: Turn) -> Vec<Region> {
        places.iter().map(|&place| self.region(place, turn)).collect()
    }

    fn region(&self, Place { arena, offset_bytes, bytes }: Place, turn: Turn) -> Region {
        let shared = self.versions[self.version(turn.step)][arena as usize];
        let slot = || self.slots[&turn.action.chunk][self.binding(turn).slot];
        Region { buffer: shared.unwrap_or_else(slot), offset_bytes, bytes }
    }
}

/// A weight's values, in the type and shape in which the stage holds it. Only a matrix is padded.
fn padded(values: &Stored, slot: &WeightSlot) -> Bytes {
    let values = values.converted(slot.dtype.into()).bytes().clone();
    if slot.shape == slot.padded_shape {
        return values;
    }
    let [kept, stride] = [&slot.shape, &slot.padded_shape].map(|x| x[1] * slot.dtype.bytes());
    let mut wide = vec![0; slot.padded_shape[0] * stride];
    for (to, row) in wide.chunks_mut(stride).zip(values.chunks(kept)) {
        to[..kept].copy_from_slice(row);
    }
    wide.into()
}
