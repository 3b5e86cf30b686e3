//! The result of planning: what each stage runs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::communicators::NcclGroup;
use super::cost::Processor;
use super::devices::{Choice, Site};
use super::instrument::{Probes, Taps};
use super::link::Link;
use super::memory::{Role, Store};
use super::schedule::Schedule;
use super::update::{Bucket, Routine, StepEnd};
use super::workload::{EntryId, Passes};
use crate::compile::{Arena, Compiled, Pass, Program, Residence, Work};
use crate::graph::Port;

/// A plan that takes more memory must be faster by more than this.
const WORTH_THE_MEMORY: f64 = 1.01;

pub struct Plan {
    /// The stages of every replica and tensor rank, one pipeline after another. An index here is a
    /// stage's number.
    pub stages: Vec<Arc<StagePlan>>,
    pub links: Vec<Link>,
    /// In the order in which they are joined.
    pub nccl_groups: Vec<NcclGroup>,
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
    /// `None` if no layer is shared between devices.
    pub tensor_rank: Option<usize>,
}

pub struct StagePlan {
    pub name: StageName,
    /// The rank of its process.
    pub rank: usize,
    pub processor: Processor,
    pub deterministic: bool,
    pub store: Arc<Store>,
    /// How many copies it holds of the weights and of their gradients.
    pub versions: usize,
    /// Its chunks, by their numbers in the whole model.
    pub chunks: BTreeMap<usize, ChunkPlan>,
    /// The programs that work on whole arenas, between the passes of one step and the next.
    pub routines: BTreeMap<Routine, Arc<Compiled>>,
    pub update_seconds: f64,
    pub step_end: StepEnd,
    /// Empty unless NCCL exchanges its replicas' shards.
    pub buckets: Arc<[Bucket]>,
    /// The allowance for NCCL's own memory.
    pub(crate) nccl_bytes: usize,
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

impl Plan {
    /// The stages of the first replica's first tensor rank.
    pub fn pipeline(&self) -> &[Arc<StagePlan>] {
        &self.stages[..self.choice.layout.stages]
    }

    pub fn replicas(&self) -> usize {
        self.choice.layout.replicas
    }

    /// The devices that share each layer.
    pub fn tensor(&self) -> usize {
        self.choice.layout.tensor
    }

    /// The numbers of the stages in one process.
    pub fn stages_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.stages.len()).filter(move |&index| self.stages[index].rank == rank)
    }

    /// The number in the whole batch of one of this stage's micro-batches.
    pub fn micro_batch_of(&self, index: usize, own: usize) -> usize {
        own * self.replicas() + self.stages[index].name.replica.unwrap_or(0)
    }

    /// How many consecutive micro-batches of the batch must have the same entry. Replicas that shard
    /// their weights run theirs together.
    pub fn round_size(&self) -> usize {
        self.choice.layout.weight_shards()
    }

    /// The stages of the replica that takes this micro-batch of the whole batch.
    pub fn takers_of(&self, micro_batch: usize) -> &[Arc<StagePlan>] {
        let count = self.stages.len() / self.replicas();
        &self.stages[micro_batch % self.replicas() * count..][..count]
    }

    /// A hash that is equal in all the processes whose stages fit together.
    pub fn digest(&self) -> u64 {
        let links = self.links.iter().map(|link| (link.stages, link.payload, link.bytes()));
        let stages = self.stages.iter().map(|stage| (stage.rank, &stage.store.shard));
        let all = (&self.choice, &self.nccl_groups, Vec::from_iter(links), Vec::from_iter(stages));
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

    pub fn has_fp8_products(&self) -> bool {
        let programs = self.pipeline().iter().flat_map(|stage| stage.programs());
        let mut tasks = programs.flat_map(|program| &program.tasks);
        tasks.any(|task| matches!(&task.work, Work::MatMul(product) if product.scale.is_some()))
    }

    /// The FLOPs of an average step's matrix products, with those that are recomputed, or
    /// repeated by each tensor rank.
    pub fn step_flops(&self) -> f64 {
        let of_entry = |(index, entry): (usize, &EntryPlan)| {
            let chunks = self.pipeline().iter().flat_map(|stage| stage.chunks.values());
            let compiled = chunks.map(|chunk| &chunk.entries[index]);
            let tasks =
                compiled.flat_map(|x| Pass::ALL.map(|pass| &x.program(pass).tasks)).flatten();
            let flops: f64 = tasks.map(|task| task.work.effort().flops as f64).sum();
            flops * entry.share_of_steps
        };
        self.entries.iter().enumerate().map(of_entry).sum::<f64>()
            * (self.micro_batches * self.tensor()) as f64
    }

    pub fn chunk(&self, chunk: usize) -> &ChunkPlan {
        &self.stages[self.schedule.stage_of(chunk)].chunks[&chunk]
    }
}

impl fmt::Display for StageName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "stage {}", self.stage)?;
        self.replica.map_or(Ok(()), |replica| write!(f, " of replica {replica}"))?;
        self.tensor_rank.map_or(Ok(()), |rank| write!(f, ", tensor rank {rank}"))
    }
}

impl StagePlan {
    pub fn site(&self) -> Site {
        Site { rank: self.rank, device: self.processor.device }
    }

    pub fn uses_nccl(&self) -> bool {
        self.nccl_bytes > 0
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

    /// Its chunks' [`Compiled::idle`] programs, in the same order, if its weights are sharded.
    pub fn idle_programs(&self) -> Vec<&Program> {
        let chunks = self.chunks.values().filter(|_| self.store.weight_shards > 1);
        chunks.flat_map(|chunk| &chunk.entries).flat_map(|compiled| &compiled.idle).collect()
    }

    /// The chunks' programs, for each entry, and then the routines.
    pub(super) fn all_compiled(&self) -> impl Iterator<Item = &Compiled> {
        let chunks = self.chunks.values().flat_map(|chunk| &chunk.entries);
        chunks.chain(self.routines.values()).map(|compiled| &**compiled)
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
