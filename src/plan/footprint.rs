//! The memory that a plan takes, on each device and on each host.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cost::Processor;
use super::devices::Site;
use super::memory::{Content, HeldWeight, Segment, overlap};
use super::result::{ChunkPlan, Plan, StagePlan};
use crate::compile::{Arena, Pass, Residence};
use crate::device::DeviceId;

/// What a process holds beside its tensors: its code, its plan and its batches.
const PROCESS_BYTES: usize = 128 << 20;
/// What NVIDIA's libraries add to that.
const CUDA_PROCESS_BYTES: usize = 2 << 30;
/// Weights are loaded and saved one at a time, each with a few copies in other types.
const LOADING_BYTES_PER_ELEMENT: usize = 8;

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

impl Memory {
    pub fn total(self) -> u64 {
        (self.weights + self.gradients + self.optimizer + self.activations + self.workspace) as u64
    }
}

impl Plan {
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
}

impl StagePlan {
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
        // A piece or a shard is cut from the whole.
        let elements = |x: &HeldWeight| x.span.len().max(x.shape.iter().product());
        let largest = self.store.weights.iter().map(elements).max();
        LOADING_BYTES_PER_ELEMENT * largest.unwrap_or(0)
    }

    pub fn memory(&self) -> Memory {
        let Processor { device, cpu_threads, .. } = self.processor;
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
            return first * PROCESS_BYTES.min(tensors / 2) + self.loading_bytes();
        }
        let tasks = |chunk: &ChunkPlan| {
            let programs = chunk.entries.iter().flat_map(|x| Pass::ALL.map(|pass| x.program(pass)));
            let programs = programs.chain(chunk.entries.iter().flat_map(|x| &x.idle));
            chunk.slots * programs.map(|program| program.tasks.len()).sum::<usize>()
        };
        let bound = self.versions * self.chunks.values().map(tasks).sum::<usize>();
        first * device.context_bytes() as usize
            + bound * device.bound_task_bytes()
            + self.nccl_bytes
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
