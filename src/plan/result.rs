//! The result of planning: what each stage runs, and the memory that it takes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::cost::Processor;
use super::devices::{Choice, Site};
use super::instrument::{Probes, Taps};
use super::link::Link;
use super::memory::{Content, Role, Segment, Store, overlap};
use super::schedule::Schedule;
use super::update::{Routine, StepEnd};
use super::workload::{EntryId, Passes};
use crate::compile::{Arena, Compiled, Pass, Program, Residence, Work};
use crate::device::DeviceId;
use crate::graph::Port;
use serde::{Deserialize, Serialize};

/// A plan that takes more memory must be faster by more than this.
const WORTH_THE_MEMORY: f64 = 1.01;

/// What a process holds beside its tensors: its code, its plan and its batches.
const PROCESS_BYTES: usize = 128 << 20;
/// What NVIDIA's libraries add to that.
const CUDA_PROCESS_BYTES: usize = 2 << 30;
/// Weights are loaded and saved one at a time, each with a few copies in other types.
const LOADING_BYTES_PER_ELEMENT: usize = 8;

pub struct Plan {
    /// The stages of every replica, one replica after another. An index here is a stage's number.
    pub stages: Vec<Arc<StagePlan>>,
    pub links: Vec<Link>,
    /// The schedule of each replica. Micro-batches are dealt to the replicas in turn, so some may get one fewer.
    pub schedule: Schedule,
    /// The micro-batches of the whole batch.
    pub micro_batches: usize,
    /// The number of processes that it was made for. Some may have no stage.
    pub processes: usize,
    pub choice: Choice,
    /// The layers that a stage may start at, in order.
    pub cuts: Vec<String>,
    /// The layers whose attention misses its fused kernel, and why.
    pub unfused: Vec<(String, String)>,
    /// By [`EntryId`].
    pub entries: Vec<EntryPlan>,
    /// Estimates: the time of a step, and the share of it that stages spend waiting.
    pub step_seconds: f64,
    pub idle_share: f64,
}

/// What a plan keeps of an entry, beside its programs.
#[derive(Clone)]
pub struct EntryPlan {
    pub passes: Passes,
    pub(crate) share_of_steps: f64,
    /// Its taps and probes, which are empty unless it has that instrument.
    pub taps: Arc<Taps>,
    pub probes: Arc<Probes>,
}

/// A stage, as users know it.
#[derive(Clone, Copy, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct StageName {
    /// Its place in its pipeline.
    pub stage: usize,
    /// `None` if there is only one.
    pub replica: Option<usize>,
}

pub struct StagePlan {
    pub name: StageName,
    /// The rank of its process.
    pub rank: usize,
    pub processor: Processor,
    pub deterministic: bool,
    pub store: Store,
    /// How many copies it holds of the weights and of their gradients.
    pub versions: usize,
    /// Its chunks, by their numbers in the whole model.
    pub chunks: BTreeMap<usize, ChunkPlan>,
    /// The programs that work on whole arenas, between the passes of one step and the next.
    pub routines: BTreeMap<Routine, Arc<Compiled>>,
    pub update_seconds: f64,
    pub step_end: StepEnd,
    /// The memory of the transfer buffers that travel to it, and of those that leave its process.
    pub(crate) transfer_buffer_bytes: usize,
    /// The size to which it tiles wide values, if it does.
    pub tile_bytes: Option<usize>,
    /// Whether it is the stage that is charged for what its process holds on the device anyway.
    pub(crate) is_first_on_device: bool,
    /// Whether a checkpoint is written straight from the device's memory, which must be a CPU's.
    pub(crate) lends_snapshots: bool,
}

#[derive(Clone)]
pub struct ChunkPlan {
    /// The layer or node that it starts at.
    pub starts_at: String,
    /// The blocks that its backward pass computes again.
    pub recomputed: Vec<String>,
    /// Its programs, by [`EntryId`].
    pub entries: Vec<Arc<Compiled>>,
    /// How many micro-batches may be between their first and last passes at once.
    pub slots: usize,
    /// The estimated time of each pass, with its share of the links.
    pub pass_seconds: [f64; 3],
}

/// A stage's bytes on its device, by kind. All are read from the buffer plans but the workspace, which
/// is what the libraries and the process itself take.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Memory {
    pub weights: usize,
    pub gradients: usize,
    pub optimizer: usize,
    pub activations: usize,
    pub workspace: usize,
}

impl Plan {
    /// The stages of the first replica.
    pub fn pipeline(&self) -> &[Arc<StagePlan>] {
        &self.stages[..self.choice.layout.stages]
    }

    pub fn replicas(&self) -> usize {
        self.choice.layout.replicas
    }

    /// The numbers of the stages in one process.
    pub fn stages_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.stages.len()).filter(move |&index| self.stages[index].rank == rank)
    }

    /// The number in the whole batch of one of this stage's micro-batches.
    pub fn micro_batch_of(&self, index: usize, own: usize) -> usize {
        own * self.replicas() + index / self.pipeline().len()
    }

    /// The stages of the replica that takes this micro-batch of the whole batch.
    pub fn takers_of(&self, micro_batch: usize) -> &[Arc<StagePlan>] {
        let count = self.pipeline().len();
        &self.stages[micro_batch % self.replicas() * count..][..count]
    }

    /// A hash that is equal in all the processes whose stages fit together.
    pub fn digest(&self) -> u64 {
        let links = self.links.iter().map(|link| (link.stages, link.payload, link.bytes()));
        let stages = self.stages.iter().map(|stage| (stage.rank, &stage.store.shard));
        let all = (&self.choice, Vec::from_iter(links), Vec::from_iter(stages));
        xxhash_rust::xxh3::xxh3_64(format!("{all:?}").as_bytes())
    }

    /// The names of the weights that the optimizer trains.
    pub fn trained(&self) -> BTreeSet<&str> {
        let parameters = self.pipeline().iter().flat_map(|stage| stage.store.parameters());
        parameters.map(|slot| slot.name.as_str()).collect()
    }

    /// The names of the trained weights, and of the running statistics that move.
    pub fn changed(&self) -> BTreeSet<&str> {
        let owned = self.pipeline().iter().flat_map(|stage| stage.store.with_role(Role::Owned));
        owned.map(|slot| slot.name.as_str()).collect()
    }

    /// The bytes of one checkpoint's tensors.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.pipeline()
            .iter()
            .map(|stage| stage.store.checkpoint_bytes(stage.versions) as u64)
            .sum()
    }

    pub fn is_worth_more_memory_than(&self, other: &Self) -> bool {
        WORTH_THE_MEMORY * self.step_seconds < other.step_seconds
    }

    pub fn offloads(&self) -> bool {
        self.stages.iter().any(|stage| stage.memory_in(Residence::Host).total() > 0)
    }

    /// Whether any stage lends its own memory to a checkpoint.
    pub fn lends_snapshots(&self) -> bool {
        let lends = |stage: &Arc<StagePlan>| {
            let mut saved = stage
                .store
                .segments
                .iter()
                .filter(|x| !stage.store.saved_span(x.content).is_empty());
            saved.any(|segment| stage.lends(segment))
        };
        self.stages.iter().any(lends)
    }

    /// What the plan needs of each device's memory. On a CPU, that includes what is offloaded.
    pub fn device_bytes(&self) -> BTreeMap<Site, u64> {
        let mut needs = BTreeMap::new();
        for stage in &self.stages {
            let on_cpu = stage.processor.device == DeviceId::Cpu;
            let offloaded = if on_cpu { stage.memory_in(Residence::Host).total() } else { 0 };
            *needs.entry(stage.site()).or_default() += stage.memory().total() + offloaded;
        }
        needs
    }

    /// What one process needs of its host's memory for its stages on GPUs.
    pub fn host_bytes(&self, rank: usize) -> u64 {
        let stages = self.stages_of(rank).map(|index| &self.stages[index]);
        let on_gpus = Vec::from_iter(stages.filter(|x| x.processor.device != DeviceId::Cpu));
        let own = on_gpus.iter().map(|x| x.host_bytes() + x.loading_bytes() as u64).sum::<u64>();
        if on_gpus.is_empty() { 0 } else { own + CUDA_PROCESS_BYTES as u64 }
    }

    /// The FLOPs of an average step's matrix products, with those that are recomputed.
    pub fn step_flops(&self) -> f64 {
        let of_entry = |(index, entry): (usize, &EntryPlan)| {
            let chunks = self.pipeline().iter().flat_map(|stage| stage.chunks.values());
            let compiled = chunks.map(|chunk| &chunk.entries[index]);
            let tasks =
                compiled.flat_map(|x| Pass::ALL.map(|pass| &x.program(pass).tasks)).flatten();
            let flops: f64 = tasks.map(|task| task.work.effort().flops as f64).sum();
            flops * entry.share_of_steps
        };
        self.entries.iter().enumerate().map(of_entry).sum::<f64>() * self.micro_batches as f64
    }

    pub fn chunk(&self, chunk: usize) -> &ChunkPlan {
        &self.stages[self.schedule.stage_of(chunk)].chunks[&chunk]
    }
}

impl fmt::Display for StageName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "stage {}", self.stage)?;
        self.replica.map_or(Ok(()), |replica| write!(f, " of replica {replica}"))
    }
}

impl StagePlan {
    pub fn site(&self) -> Site {
        Site { rank: self.rank, device: self.processor.device }
    }

    /// Whether any of its passes takes this input.
    pub fn reads(&self, input: &Port) -> bool {
        let mut programs = self.chunks.values().flat_map(|chunk| &chunk.entries);
        programs.any(|compiled| compiled.places.contains_key(input))
    }

    /// The first layer of each of its chunks.
    pub fn starts_at(&self) -> String {
        Vec::from_iter(self.chunks.values().map(|chunk| &*chunk.starts_at)).join(" and ")
    }

    /// The size of each buffer for one part of an arena that its chunks share.
    pub fn arena_bytes(&self, arena: Arena, residence: Residence) -> usize {
        self.all_compiled()
            .map(|compiled| compiled.bytes_used(arena, residence))
            .fold(self.store.segments.arena_bytes(arena, residence), usize::max)
    }

    /// Whether a checkpoint is written from a segment itself, and not from a copy.
    pub fn lends(&self, segment: &Segment) -> bool {
        self.lends_snapshots || segment.place.residence == Residence::Host
    }

    /// The size of the copy that a checkpoint is written from.
    pub fn snapshot_bytes(&self) -> usize {
        let copied = self.store.segments.iter().filter(|segment| !self.lends(segment));
        let bytes = |Segment { content, span, format, .. }: &Segment| {
            let versions = if *content == Content::Master { self.versions } else { 1 };
            versions * format.bytes(overlap(span, &self.store.saved_span(*content)).len())
        };
        copied.map(bytes).sum()
    }

    /// What it offloads, and its copy for checkpoints.
    pub fn host_bytes(&self) -> u64 {
        self.memory_in(Residence::Host).total() + self.snapshot_bytes() as u64
    }

    fn loading_bytes(&self) -> usize {
        let largest = self.store.weights.iter().map(|weight| weight.span.len()).max();
        LOADING_BYTES_PER_ELEMENT * largest.unwrap_or(0)
    }

    /// The most data that one of its convolutional passes is fed. Such passes do little work for each byte.
    pub fn image_bytes(&self) -> usize {
        let convolves = |x: &&Compiled| {
            x.forward.tasks.iter().any(|task| matches!(task.work, Work::Convolution(_)))
        };
        let fed = |compiled: &Compiled| {
            let data = compiled.places.iter().filter(|(port, _)| port.name().is_some());
            data.map(|(_, place)| place.bytes).sum()
        };
        self.all_compiled().filter(convolves).map(fed).max().unwrap_or(0)
    }

    pub fn programs(&self) -> Vec<&Program> {
        self.all_compiled()
            .flat_map(|compiled| Pass::ALL.map(|pass| compiled.program(pass)))
            .collect()
    }

    /// The chunks' programs, for each entry, and then the routines.
    fn all_compiled(&self) -> impl Iterator<Item = &Compiled> {
        let chunks = self.chunks.values().flat_map(|chunk| &chunk.entries);
        chunks.chain(self.routines.values()).map(|compiled| &**compiled)
    }

    pub fn memory(&self) -> Memory {
        let Processor { device, cpu_threads } = self.processor;
        let of_libraries =
            device.workspace_bytes(&self.programs(), cpu_threads, self.deterministic)
                + device.prefetch_bytes(self.image_bytes());
        Memory {
            workspace: of_libraries + self.overhead_bytes(),
            ..self.memory_in(Residence::Device)
        }
    }

    /// What its process holds on the device, beside tensors and the libraries' workspace.
    pub fn overhead_bytes(&self) -> usize {
        let device = self.processor.device;
        let first = usize::from(self.is_first_on_device);
        if device == DeviceId::Cpu {
            // No limit can bound a process that is larger than its tensors, so a small job is not
            // refused for the process's sake.
            let tensors = self.memory_in(Residence::Device).total() as usize;
            return (first * PROCESS_BYTES + self.loading_bytes()).min(tensors / 2);
        }
        let tasks = |chunk: &ChunkPlan| {
            let programs = chunk.entries.iter().flat_map(|x| Pass::ALL.map(|pass| x.program(pass)));
            chunk.slots * programs.map(|program| program.tasks.len()).sum::<usize>()
        };
        let bound = self.versions * self.chunks.values().map(tasks).sum::<usize>();
        first * device.context_bytes() as usize + bound * device.bound_task_bytes()
    }

    /// Its tensors in one kind of memory.
    pub(crate) fn memory_in(&self, residence: Residence) -> Memory {
        let bytes = |arena| self.store.segments.arena_bytes(arena, residence);
        let slots = self.chunks.values().map(|chunk| chunk.slots * chunk.slot_bytes(residence));
        let constants = self.all_compiled().map(|compiled| compiled.constants.len());
        let others = match residence {
            Residence::Device => constants.sum::<usize>() + self.transfer_buffer_bytes,
            Residence::Host => 0,
        };
        Memory {
            weights: self.versions * (bytes(Arena::Weights) + bytes(Arena::NarrowWeights))
                + bytes(Arena::FrozenWeights),
            gradients: self.versions * bytes(Arena::Gradients),
            optimizer: bytes(Arena::State),
            activations: slots.sum::<usize>()
                + self.arena_bytes(Arena::Scratch, residence)
                + others,
            workspace: 0,
        }
    }
}

impl ChunkPlan {
    pub fn compiled(&self, entry: EntryId) -> &Compiled {
        &self.entries[entry.0]
    }

    pub fn slot_bytes(&self, residence: Residence) -> usize {
        self.entries
            .iter()
            .map(|compiled| compiled.bytes_used(Arena::Slot, residence))
            .max()
            .unwrap_or(0)
    }
}

impl Memory {
    pub fn total(self) -> u64 {
        (self.weights + self.gradients + self.optimizer + self.activations + self.workspace) as u64
    }
}
