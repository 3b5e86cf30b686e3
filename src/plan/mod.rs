//! Turns a graph into everything that a pipeline runs: each stage's programs and memory, the links
//! between stages, and the schedule.
//!
//! A plan is a pure function of the graph, the job, the devices and a [`Clock`]. It reads no
//! weight's values and opens no device.
//!
//! | step | files |
//! | --- | --- |
//! | what the job and the machines fix | `settings`, `resources`, `placement` |
//! | what things would cost | `clock`, `outline`, `schedule`, `simulator` |
//! | the choice of layout, micro-batch size and cuts | `planner`, `seating`, `cuts`, `search` |
//! | the programs, and the least recomputation that fits | `assembly`, `chunks`, `store`, `routines`, `ring` |

mod assembly;
mod chunks;
mod clock;
mod cuts;
mod outline;
mod placement;
mod planner;
mod probes;
mod report;
mod resources;
mod ring;
mod routines;
mod schedule;
mod search;
mod seating;
mod settings;
mod simulator;
mod store;
mod taps;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;

pub use clock::{Clock, Processor};
pub use placement::{Placement, PlacementError};
pub use planner::{MOST_MICRO_BATCHES, PlanError, Planner, micro_batch_sizes};
pub use probes::{Probe, Probes};
pub use report::Report;
pub use resources::{Imagined, Portion, Portions, Resources};
pub use ring::{Exchange, Transfer};
pub use schedule::{Action, Kind as ScheduleKind, Schedule};
pub use seating::{Layout, Site};
use serde::{Deserialize, Serialize};
pub use settings::{Recompute, Reduction, Settings, StageSettings};
pub use simulator::Simulator;
pub use store::{GRANULE, Held, Role, Store, overlap};
pub use taps::{Readings, Taps};

use crate::compile::{Arena, Compiled, Pass, Place, Program, Work};
use crate::graph::{Graph, Mode};
use crate::optimizer::Optimizer;
use crate::tensor::{DType, Shape};

/// An input of a graph whose loss is scaled. It is an integer, since those are ready before any
/// activation: so the loss and its gradient stay one kernel.
pub const LOSS_SCALE: &str = "troupe/loss_scale";

/// What is to be trained.
pub struct Workload<'a> {
    /// The graph of a micro-batch of `rows`, whose outputs are the loss's totals.
    pub training: &'a Graph,
    /// The same for shorter rows, longest first, each with the share of the steps that it could run.
    pub shorter: &'a [(Graph, f64)],
    pub evaluation: Option<&'a Graph>,
    pub rows: usize,
    pub batch_rows: usize,
    /// Every weight's shape, as the model has it.
    pub weights: &'a BTreeMap<String, Shape>,
    pub frozen: &'a BTreeSet<String>,
    pub optimizer: &'a Optimizer,
    /// The type that the graphs store activations in.
    pub dtype: DType,
    /// If the loss is scaled: what to divide [`LOSS_SCALE`] by, to get the loss's own gradient.
    pub scale_divisor: Option<f64>,
    pub deterministic: bool,
    /// Whether to add [`Probes`].
    pub probed: bool,
    /// The steps between those that run with [`Taps`].
    pub inspect_every: Option<NonZeroU64>,
}

pub struct Plan {
    /// Those of every replica, one replica after another. An index here is a stage's number.
    pub stages: Vec<Arc<StagePlan>>,
    pub links: Vec<Link>,
    /// That of each replica. Micro-batches are dealt to them in turn, so some may get one fewer.
    pub schedule: Schedule,
    /// In the whole batch.
    pub micro_batches: usize,
    /// Those that it was made for, of which some may have no stage.
    pub processes: usize,
    pub choice: Choice,
    /// The layers that a stage may start at, in order.
    pub cuts: Vec<String>,
    /// The layers whose attention misses its fused kernel, and why.
    pub unfused: Vec<(String, String)>,
    pub probes: Arc<Probes>,
    /// For each length of row, if steps are inspected.
    pub taps: Vec<Arc<Taps>>,
    /// For each length of row, the share of the steps that it could run.
    fits: Vec<f64>,
    /// Estimates: the time of a step, and the share of it that stages spend waiting.
    pub step_seconds: f64,
    pub idle_share: f64,
}

/// All that the planner chose, from which the same plan can be made again.
#[derive(
    Clone,
    Debug,
    PartialEq,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Choice {
    pub layout: Layout,
    pub micro_batch_size: usize,
    /// For each chunk: the position in the model at which it starts,
    starts: Vec<usize>,
    /// and how many of its blocks are recomputed.
    recomputed: Vec<usize>,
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
    /// That of its process.
    pub rank: usize,
    pub processor: Processor,
    pub deterministic: bool,
    pub inspect_every: Option<NonZeroU64>,
    pub store: Store,
    /// How many copies it holds of the weights and of their gradients.
    pub versions: usize,
    /// By their numbers in the whole model.
    pub chunks: BTreeMap<usize, ChunkPlan>,
    /// The programs that work on whole arenas, between the passes of one step and the next.
    pub routines: BTreeMap<Routine, Arc<Compiled>>,
    pub update_seconds: f64,
    pub exchange: Exchange,
    /// The memory of the parcels that travel to it, and of those that leave its process.
    parcel_bytes: usize,
}

#[derive(Clone)]
pub struct ChunkPlan {
    /// The layer or node that it starts at.
    pub starts_at: String,
    /// The blocks that its backward pass computes again.
    pub recomputed: Vec<String>,
    pub training: Arc<Compiled>,
    pub evaluation: Option<Arc<Compiled>>,
    /// The variants for shorter rows and for inspection.
    others: BTreeMap<Variant, Arc<Compiled>>,
    /// How many micro-batches may be between their first and last passes at once.
    pub slots: usize,
    /// The estimated time of each pass, with its share of the links.
    pub pass_seconds: [f64; 3],
}

/// The forms in which a chunk is compiled. Each has its own memory layout, and so its own links.
/// A number is that of the rows' length: 0 for the longest, and then [`Workload::shorter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Variant {
    Training(usize),
    Evaluation,
    /// Training, with [`Taps`].
    Inspection(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Routine {
    /// Adds the gradients that this stage sent for the weights that it borrows.
    Merge(usize),
    /// Rounds the piece of the gradients that starts at this element, for the next replica.
    Narrow(usize),
    /// Adds the last replica's sum for that piece.
    Join(usize),
    /// Sums the squares of each granule of the shard's gradients.
    Measure,
    /// The optimizer's update of the shard's weights in one of its groups, or that of the statistics.
    Apply(usize),
    /// The rest of that update, if it goes tensor by tensor.
    Finish(usize),
    /// In place of an update that is skipped: copies the latest version of the weights.
    Carry,
    /// Zeroes all gradients.
    Clear,
    /// Renews the narrow copy of every trained weight.
    RoundAll,
    /// That of the weights that other stages or replicas have updated.
    RoundReceived,
}

/// A one-way channel. Each message is the sender's `sources`, and becomes the receiver's `targets`.
#[derive(Clone, Debug)]
pub struct Link {
    /// The sender and the receiver, which may be one stage.
    pub stages: [usize; 2],
    /// Their chunks, if the cargo belongs to a pass.
    pub chunks: [usize; 2],
    pub cargo: Cargo,
    pub sources: Vec<Place>,
    pub targets: Vec<Place>,
    /// How many messages may be under way.
    pub capacity: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cargo {
    Activations(Variant),
    Gradients(Variant),
    /// From a stage that borrows weights to their owner, once a step.
    WeightGradients,
    /// Back from the owner, after the update.
    Weights,
    /// To the next replica: the messages of an [`Exchange`], of which the link has the largest's size.
    Shards,
}

/// A stage's bytes, by kind. All but the libraries' workspace is read from the buffer plans.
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

impl Workload<'_> {
    /// In the whole batch.
    fn micro_batches(&self) -> usize {
        self.batch_rows.div_ceil(self.rows)
    }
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

    /// Equal in all the processes whose stages fit together.
    pub fn digest(&self) -> u64 {
        let links = self.links.iter().map(|link| (link.stages, link.cargo, link.bytes()));
        let stages = self.stages.iter().map(|stage| (stage.rank, &stage.store.shard));
        let all = (&self.choice, Vec::from_iter(links), Vec::from_iter(stages));
        xxhash_rust::xxh3::xxh3_64(format!("{all:?}").as_bytes())
    }

    /// The names of the weights that the optimizer trains.
    pub fn trained(&self) -> BTreeSet<&str> {
        let parameters = self.pipeline().iter().flat_map(|stage| stage.store.parameters());
        parameters.map(|held| held.name.as_str()).collect()
    }

    /// Those, and the running statistics that move.
    pub fn changed(&self) -> BTreeSet<&str> {
        let owned = self.pipeline().iter().flat_map(|stage| stage.store.with_role(Role::Owned));
        owned.map(|held| held.name.as_str()).collect()
    }

    /// The bytes of one checkpoint's tensors.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.pipeline()
            .iter()
            .map(|stage| stage.store.checkpoint_bytes(stage.versions) as u64)
            .sum()
    }

    /// The FLOPs of an average step's matrix products, with those that are recomputed.
    pub fn step_flops(&self) -> f64 {
        let at_length = |(length, fits): (usize, &f64)| {
            let chunks = self.pipeline().iter().flat_map(|stage| stage.chunks.values());
            let compiled = chunks.map(|chunk| chunk.compiled(Variant::Training(length)));
            let tasks =
                compiled.flat_map(|x| Pass::ALL.map(|pass| &x.program(pass).tasks)).flatten();
            let flops: f64 = tasks.map(|task| task.work.effort().flops as f64).sum();
            flops * (fits - self.fits.get(length + 1).unwrap_or(&0.0))
        };
        self.fits.iter().enumerate().map(at_length).sum::<f64>() * self.micro_batches as f64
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
    pub fn reads(&self, input: &str) -> bool {
        let mut variants = self.chunks.values().flat_map(ChunkPlan::variants);
        variants.any(|(_, compiled)| compiled.places.contains_key(input))
    }

    /// The programs that run in this mode and step, for rows of the length with this number.
    pub fn variant(&self, mode: Mode, step: u64, length: usize) -> Variant {
        match mode {
            Mode::Evaluation => Variant::Evaluation,
            Mode::Training if self.inspects(step) => Variant::Inspection(length),
            Mode::Training => Variant::Training(length),
        }
    }

    pub fn inspects(&self, step: u64) -> bool {
        step > 0 && self.inspect_every.is_some_and(|every| step.is_multiple_of(every.get()))
    }

    /// The first layer of each of its chunks.
    pub fn starts_at(&self) -> String {
        Vec::from_iter(self.chunks.values().map(|chunk| &*chunk.starts_at)).join(" and ")
    }

    /// The size of each buffer for an arena that its chunks share.
    pub fn arena_bytes(&self, arena: Arena) -> usize {
        self.all_compiled()
            .map(|compiled| compiled.bytes_used(arena))
            .fold(self.store.bytes(arena), usize::max)
    }

    /// The most data that one of its convolutional passes is fed. Those do little for each byte.
    pub fn image_bytes(&self) -> usize {
        let convolves = |x: &&Compiled| {
            x.forward.tasks.iter().any(|task| matches!(task.work, Work::Convolution(_)))
        };
        let fed = |compiled: &Compiled| {
            let data = compiled.places.iter().filter(|(name, _)| !name.starts_with("troupe/"));
            data.map(|(_, place)| place.bytes).sum()
        };
        self.all_compiled().filter(convolves).map(fed).max().unwrap_or(0)
    }

    pub fn programs(&self) -> Vec<&Program> {
        self.all_compiled()
            .flat_map(|compiled| Pass::ALL.map(|pass| compiled.program(pass)))
            .collect()
    }

    /// The chunks' programs, in each of their variants, and then the routines.
    fn all_compiled(&self) -> impl Iterator<Item = &Compiled> {
        let chunks = self.chunks.values().flat_map(ChunkPlan::variants).map(|(_, x)| x);
        chunks.chain(self.routines.values().map(|compiled| &**compiled))
    }

    pub fn memory(&self) -> Memory {
        let slots = self.chunks.values().map(|chunk| chunk.slots * chunk.slot_bytes());
        let constants = self.all_compiled().map(|compiled| compiled.constants.len());
        let Processor { device, cpu_threads } = self.processor;
        Memory {
            weights: self.versions
                * (self.store.bytes(Arena::Weights) + self.store.bytes(Arena::NarrowWeights))
                + self.store.bytes(Arena::FrozenWeights),
            gradients: self.versions * self.store.bytes(Arena::Gradients),
            optimizer: self.store.bytes(Arena::State),
            activations: slots.chain(constants).sum::<usize>()
                + self.arena_bytes(Arena::Scratch)
                + self.parcel_bytes,
            workspace: device.workspace_bytes(&self.programs(), cpu_threads, self.deterministic)
                + device.landing_bytes(self.image_bytes()),
        }
    }
}

impl ChunkPlan {
    pub fn variants(&self) -> impl Iterator<Item = (Variant, &Compiled)> {
        let evaluation = self.evaluation.iter().map(|x| (Variant::Evaluation, &**x));
        let others = self.others.iter().map(|(&variant, x)| (variant, &**x));
        [(Variant::Training(0), &*self.training)].into_iter().chain(evaluation).chain(others)
    }

    /// The plan must have this variant.
    pub fn compiled(&self, variant: Variant) -> &Compiled {
        self.variants().find(|(own, _)| *own == variant).expect("the variant was compiled").1
    }

    pub fn slot_bytes(&self) -> usize {
        self.variants().map(|(_, compiled)| compiled.bytes_used(Arena::Slot)).max().unwrap_or(0)
    }
}

impl Routine {
    pub fn runs_each_step(self) -> bool {
        !matches!(self, Self::RoundAll | Self::Carry)
    }
}

impl Link {
    pub fn bytes(&self) -> usize {
        self.sources.iter().map(|place| place.bytes).sum()
    }
}

impl Cargo {
    /// What a pass receives and sends, if anything.
    pub fn of(variant: Variant, pass: Pass) -> Option<Self> {
        [Some(Self::Activations(variant)), Some(Self::Gradients(variant)), None][pass as usize]
    }

    /// That of the passes that it travels between, if it does.
    pub fn variant(self) -> Option<Variant> {
        let (Self::Activations(variant) | Self::Gradients(variant)) = self else { return None };
        Some(variant)
    }

    fn pass(self) -> Option<Pass> {
        match self {
            Self::Activations(_) => Some(Pass::Forward),
            Self::Gradients(_) => Some(Pass::Backward),
            Self::WeightGradients | Self::Weights | Self::Shards => None,
        }
    }
}

impl Memory {
    pub fn total(self) -> u64 {
        (self.weights + self.gradients + self.optimizer + self.activations + self.workspace) as u64
    }
}
