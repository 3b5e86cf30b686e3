//! What the job and its processes fix before any planning, and the layouts that this leaves open.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::map::{DeviceMap, Layout, NcclUse, Site};
use super::resources::{HypotheticalGpus, Portions, Resources};
use crate::device::DeviceId;
use crate::device::cuda::{Card, Peers};
use crate::plan::error::{MOST_STAGES, PlacementError, PlanError};
use crate::plan::memory::Savings;
use crate::plan::schedule::{Kind, Schedule};
use crate::plan::settings::{Offload, Recompute, Reduction, Settings, Shard, StageSettings};
use crate::tensor::DType;

/// The devices, and the job's constraints on the plan.
#[derive(Clone, Debug)]
pub struct Placement {
    /// By rank.
    pub processes: Arc<[Resources]>,
    /// The device of each stage that is split off by hand; `None` is any.
    named: Vec<Option<DeviceId>>,
    pub(crate) split: Split,
    replicas: Option<usize>,
    /// The devices that share each layer.
    pub tensor: usize,
    /// Whether the job leaves that to the planner.
    is_tensor_open: bool,
    shard: Shard,
    pub(crate) kind: Kind,
    pub(crate) chunks_per_stage: usize,
    pub(crate) recompute: Recompute,
    pub(crate) offload: Offload,
    /// The type in which gradients travel between replicas.
    pub(crate) reduction: DType,
    pub(crate) nccl: NcclUse,
    /// Whether a plan may take any amount of memory.
    is_unlimited: bool,
    /// An earlier plan's choices, to be used as they are.
    pub kept: Option<Choice>,
}

/// What is known of one replica's stages.
#[derive(Clone, Debug)]
pub enum Split {
    /// The second and later chunks start at these names.
    At(Vec<String>),
    Exactly(usize),
    /// A count that the job did not ask for, so a small model may have fewer stages.
    AtMost(usize),
    /// Any number that shares the devices out among equal replicas.
    Any,
}

impl Placement {
    /// The placement of a job that runs in this process alone.
    pub fn new(settings: &Settings, by_hand: &[StageSettings]) -> Result<Self, PlacementError> {
        let here = Resources::here(settings, by_hand, "", Portions::default())?;
        Self::among(vec![here], settings, by_hand)
    }

    /// A placement on these GPUs, in place of the devices that the job names. Its stages, replicas and
    /// tensor groups stay if there are GPUs enough for them. Their hosts have what memory it takes, unless the job limits that.
    pub fn hypothetical(
        settings: &Settings,
        by_hand: &[StageSettings],
        gpus: HypotheticalGpus,
    ) -> Result<Self, PlacementError> {
        if gpus.count > MOST_STAGES {
            return Err(PlacementError::TooMany(gpus.count));
        }
        let tensor = settings.tensor.filter(|tensor| tensor.get() <= gpus.count);
        let [stages, replicas, ranks] =
            [settings.stages, settings.replicas, tensor].map(|x| x.map_or(1, usize::from));
        let are_enough = stages.max(by_hand.len()).saturating_mul(replicas) <= gpus.count / ranks;
        let settings = Settings {
            devices: None,
            tensor,
            stages: settings.stages.filter(|_| are_enough),
            replicas: settings.replicas.filter(|_| are_enough),
            ..settings.clone()
        };
        let unplaced = |stage: &StageSettings| StageSettings { device: None, ..stage.clone() };
        let by_hand = Vec::from_iter(by_hand.iter().filter(|_| are_enough).map(unplaced));
        Self::among(
            Resources::of_gpus(
                gpus.count,
                gpus.card(),
                gpus.limit_bytes(&settings),
                settings.host_memory_limit.map_or(u64::MAX, |x| x.as_u64()),
            ),
            &settings,
            &by_hand,
        )
    }

    /// The placement of a job whose `processes` have these resources.
    pub fn among(
        processes: Vec<Resources>,
        settings: &Settings,
        by_hand: &[StageSettings],
    ) -> Result<Self, PlacementError> {
        settings.named_devices(by_hand)?;
        let kind = settings.schedule;
        let chunks_per_stage = match settings.chunks_per_stage {
            Some(_) if kind != Kind::Interleaved => {
                return Err(PlacementError::NotInterleaved(kind));
            }
            chunks => chunks.map_or(usual_chunks(kind), usize::from),
        };
        let shard = match (settings.shard, settings.reduce_in) {
            (Shard::Weights, Reduction::Bf16) => return Err(PlacementError::ShardedInBf16),
            (_, Reduction::Bf16) => Shard::Optimizer,
            (shard, Reduction::F32) => shard,
        };
        let sites = sites_of(&processes);
        // A list that mixes kinds or repeats a device can only mean one stage on each.
        let kinds = BTreeSet::from_iter(sites.iter().map(|site| site.device.gpu().is_some()));
        let are_peers = kinds.len() == 1 && BTreeSet::from_iter(&sites).len() == sites.len();
        let replicas = settings.replicas.map(usize::from);
        let tensor = settings.tensor.map_or(1, usize::from);
        let groups = (sites.len() / tensor).max(1);
        let split = match (by_hand, settings.stages, replicas) {
            ([], Some(stages), _) => Split::Exactly(stages.get()),
            ([], None, Some(replicas)) => Split::AtMost((groups / replicas).max(1)),
            ([], None, None) if are_peers => Split::Any,
            ([], None, None) => Split::Exactly(groups),
            _ => Split::At(starts_by_chunk(by_hand, kind, chunks_per_stage)?),
        };
        let placement = Self {
            processes: processes.into(),
            named: by_hand.iter().map(|stage| stage.device).collect(),
            split,
            replicas,
            tensor,
            is_tensor_open: settings.tensor.is_none(),
            shard,
            kind,
            chunks_per_stage,
            recompute: settings.recompute,
            offload: settings.offload,
            reduction: settings.reduce_in.dtype(),
            nccl: if settings.peer_copy { NcclUse::Collectives } else { NcclUse::Nothing },
            is_unlimited: false,
            kept: None,
        };
        match placement.most_stages().saturating_mul(replicas.unwrap_or(1)).saturating_mul(tensor) {
            count if count > MOST_STAGES => Err(PlacementError::TooMany(count)),
            _ => Ok(placement),
        }
    }

    /// One replica of at most `count` stages on the same devices, cut automatically and with
    /// whole layers.
    pub fn with_stages(&self, count: usize) -> Self {
        Self {
            split: Split::AtMost(count),
            replicas: Some(1),
            tensor: 1,
            kept: None,
            ..self.clone()
        }
    }

    /// The same devices under another schedule, cut automatically.
    pub fn with_schedule(&self, kind: Kind) -> Self {
        let chunks_per_stage =
            if kind == self.kind { self.chunks_per_stage } else { usual_chunks(kind) };
        let split = match self.split {
            Split::At(_) => Split::Exactly(self.named.len()),
            ref split => split.clone(),
        };
        Self { kind, chunks_per_stage, split, kept: None, ..self.clone() }
    }

    /// This placement with any recomputation allowed. `None` if it is allowed already.
    pub fn recomputing(&self) -> Option<Self> {
        let allowed = Self { recompute: Recompute::Auto, ..self.clone() };
        (self.recompute == Recompute::Never).then_some(allowed)
    }

    /// This placement with offloading as needed. `None` if it has that already.
    pub fn offloading(&self) -> Option<Self> {
        (self.offload != Offload::Auto).then(|| Self { offload: Offload::Auto, ..self.clone() })
    }

    /// This placement with no offloading, unless the job asks for it.
    pub fn without_streaming(&self) -> Self {
        let offload = if self.offload == Offload::Auto { Offload::Never } else { self.offload };
        Self { offload, ..self.clone() }
    }

    /// The sizes of tensor group that the planner chooses among, smallest first. A group keeps to
    /// GPUs that NVLink joins, and only a job that leaves its whole layout open gets one unasked.
    pub fn tensor_sizes(&self) -> Vec<usize> {
        let has_nvlink = |card: Card| matches!(card.datasheet().peers, Peers::NvLink(_));
        if !(self.is_tensor_open
            && matches!(self.split, Split::Any)
            && self.cards().all(has_nvlink))
        {
            return vec![self.tensor];
        }
        // Processes that name the same GPU may be sharing it.
        let offered = self.offered();
        let gpus = offered.iter().map(|site| (&self.processes[site.rank].host, site.device));
        if BTreeSet::from_iter(gpus).len() < offered.len() {
            return vec![self.tensor];
        }
        // Devices are dealt in the order of ranks, which a launcher may alternate between machines.
        let machines = self.processes.chunk_by(|a, b| a.host == b.host);
        let counts = Vec::from_iter(machines.map(|x| x.iter().map(|x| x.devices.len()).sum()));
        let sizes = (0..).map(|power| 1 << power);
        sizes.take_while(|&size| counts.iter().all(|x: &usize| x.is_multiple_of(size))).collect()
    }

    /// The size that an earlier plan chose.
    pub fn kept_tensor(&self) -> Option<usize> {
        self.kept.as_ref().filter(|_| self.is_tensor_open).map(|kept| kept.layout.tensor.max(1))
    }

    pub fn with_tensor(&self, tensor: usize) -> Self {
        Self { tensor, ..self.clone() }
    }

    fn cards(&self) -> impl Iterator<Item = Card> {
        self.offered().into_iter().map(|site| self.processes[site.rank].offer(site.device).card)
    }

    /// This placement with sharded weights. `None` unless that is the planner's to choose.
    pub fn sharding_weights(&self) -> Option<Self> {
        let is_open = self.shard == Shard::Auto && self.kept.is_none();
        is_open.then(|| Self { shard: Shard::Weights, ..self.clone() })
    }

    /// This placement with another limit on each device's memory.
    pub fn with_memory_limit(&self, bytes: u64) -> Self {
        let processes = self.processes.iter().map(|x| x.clone().with_device_limit(bytes));
        Self { processes: processes.collect(), ..self.clone() }
    }

    /// This placement with another limit on each process's share of its host's memory.
    pub fn with_host_memory_limit(&self, bytes: u64) -> Self {
        let processes = self.processes.iter().map(|x| x.clone().with_host_limit(bytes));
        Self { processes: processes.collect(), ..self.clone() }
    }

    /// How many of the job's processes share the machine of this one.
    pub fn processes_beside(&self, rank: usize) -> usize {
        self.processes.iter().filter(|x| x.host == self.processes[rank].host).count()
    }

    /// This placement with its numbers of stages and replicas settled.
    pub fn with_layout(&self, Layout { stages, replicas, shards_weights, .. }: Layout) -> Self {
        let is_by_hand = matches!(self.split, Split::At(_));
        let split = if is_by_hand { self.split.clone() } else { Split::Exactly(stages) };
        let shard = if shards_weights { Shard::Weights } else { self.shard };
        Self { split, replicas: Some(replicas), shard, ..self.clone() }
    }

    /// A stage on each of `count` GPUs that have as much memory as the smallest of these devices.
    pub fn with_gpus(&self, count: usize) -> Self {
        let limit = self.widest().sites.into_iter().map(|site| self.limit_bytes(site)).min();
        Self {
            processes: Resources::of_gpus(
                count,
                self.cards().min().unwrap_or_default(),
                limit.unwrap_or(0),
                self.host_limit_bytes(0),
            )
            .into(),
            named: Vec::new(),
            split: Split::Exactly(count),
            replicas: Some(1),
            tensor: 1,
            kept: None,
            ..self.clone()
        }
    }

    /// The same stages with this plan's choices, and whatever memory those take.
    pub fn repeating(&self, choice: &Choice) -> Self {
        Self { kept: Some(choice.clone()), is_unlimited: true, ..self.clone() }
    }

    /// This placement with no earlier plan to keep.
    pub fn afresh(&self) -> Self {
        Self { kept: None, ..self.clone() }
    }

    /// Each process's devices.
    pub fn offered(&self) -> Vec<Site> {
        sites_of(&self.processes)
    }

    /// The devices that a stage may get.
    pub fn sites(&self) -> Vec<Site> {
        self.widest().sites
    }

    /// Whether all the devices are GPUs that have bf16.
    pub fn prefers_bf16(&self) -> bool {
        self.sites().iter().all(|site| site.device.gpu().is_some()) && self.without_bf16().is_none()
    }

    /// The name of one of its GPUs that is too old for bf16.
    pub fn without_bf16(&self) -> Option<&str> {
        let offer = |site: Site| self.processes[site.rank].offer(site.device);
        self.sites().into_iter().find_map(|site| offer(site).without_bf16.as_deref())
    }

    /// The name of one of its GPUs that is too old for FP8.
    pub fn without_fp8(&self) -> Option<&str> {
        let offer = |site: Site| self.processes[site.rank].offer(site.device);
        self.sites().into_iter().find_map(|site| offer(site).without_fp8.as_deref())
    }

    /// The numbers of stages to choose among, fewest first, for a model with so many `points` to cut at.
    pub(crate) fn stage_counts(&self, points: usize) -> Result<Vec<usize>, PlanError> {
        let (asked, most) = (self.most_stages(), points / self.chunks_per_stage);
        let mut counts = match self.split {
            Split::At(_) => vec![asked],
            Split::Exactly(_) if asked <= most => vec![asked],
            Split::AtMost(_) if most > 0 => vec![asked.min(most)],
            Split::Any if most > 0 => {
                (1..=asked).filter(|&x| asked.is_multiple_of(x)).map(|x| x.min(most)).collect()
            }
            _ => {
                let slot = self.chunks_per_stage;
                let each = if slot > 1 { format!(" of {slot} chunks each") } else { String::new() };
                let asked = format!("{asked} stages{each}");
                return Err(PlanError::TooMany { asked, most: points });
            }
        };
        counts.dedup();
        Ok(counts)
    }

    /// The ways to lay out so many stages, for a batch of so many micro-batches. Unless the job says
    /// how many replicas there are, they use up the devices, as far as each gets some work.
    pub(crate) fn device_maps(&self, stages: usize, micro_batches: usize) -> Vec<DeviceMap<'_>> {
        let device_maps = |replicas| {
            let layout = |is_by_stage| self.device_map(self.layout(stages, replicas, is_by_stage));
            Vec::from_iter([false, true].map(layout).into_iter().filter(DeviceMap::is_even))
        };
        let is_named = self.named.iter().any(Option::is_some);
        let groups = if is_named { self.processes.len() / self.tensor } else { self.group_count() };
        let room = groups / stages;
        match device_maps(self.replicas.unwrap_or(room.clamp(1, micro_batches))) {
            none if none.is_empty() && self.replicas.is_none() => device_maps(1),
            found => found,
        }
    }

    fn layout(&self, stages: usize, replicas: usize, is_by_stage: bool) -> Layout {
        let shards_weights = self.shard == Shard::Weights;
        Layout { stages, replicas, tensor: self.tensor, shards_weights, is_by_stage }
    }

    pub(crate) fn device_map(&self, layout: Layout) -> DeviceMap<'_> {
        DeviceMap::new(&self.processes, layout, &self.named)
    }

    /// The schedule of one replica, for a batch of so many micro-batches in all.
    pub(crate) fn schedule(&self, layout: Layout, micro_batches: usize) -> Schedule {
        let own = micro_batches.div_ceil(layout.replicas);
        Schedule::new(self.kind, layout.stages, self.chunks_per_stage, own)
    }

    pub(crate) fn limit_bytes(&self, Site { rank, device }: Site) -> u64 {
        match &self.processes[rank] {
            _ if self.is_unlimited => u64::MAX,
            process if process.is_bound_by_host(device) => process.host_limit_bytes,
            process => process.offer(device).limit_bytes,
        }
    }

    pub(crate) fn host_limit_bytes(&self, rank: usize) -> u64 {
        if self.is_unlimited { u64::MAX } else { self.processes[rank].host_limit_bytes }
    }

    /// Whether the planner may offload more from a device. A CPU would gain nothing.
    pub(crate) fn may_offload(&self, site: Site) -> bool {
        self.offload == Offload::Auto && site.device != DeviceId::Cpu
    }

    fn most_stages(&self) -> usize {
        match self.split {
            Split::At(_) => self.named.len(),
            Split::Exactly(count) | Split::AtMost(count) => count,
            Split::Any => self.group_count(),
        }
    }

    /// How many tensor groups the devices make. If they are too few for one, its ranks share them.
    fn group_count(&self) -> usize {
        let devices: usize = self.processes.iter().map(|process| process.devices.len()).sum();
        (devices / self.tensor).max(1)
    }

    /// A layout that uses every device that any layout would.
    fn widest(&self) -> DeviceMap<'_> {
        let stages = self.most_stages();
        let uneven = || {
            let replicas = self.replicas.unwrap_or(1);
            self.device_map(self.layout(stages, replicas, false))
        };
        self.device_maps(stages, usize::MAX).into_iter().next().unwrap_or_else(uneven)
    }
}

fn sites_of(processes: &[Resources]) -> Vec<Site> {
    let own = |(rank, process): (usize, &Resources)| {
        Vec::from_iter(process.devices.iter().map(|&device| Site { rank, device }))
    };
    processes.iter().enumerate().flat_map(own).collect()
}

fn usual_chunks(kind: Kind) -> usize {
    if matches!(kind, Kind::Interleaved | Kind::Zbv) { 2 } else { 1 }
}

/// The names at which the second and later chunks start.
fn starts_by_chunk(
    stages: &[StageSettings],
    kind: Kind,
    chunks: usize,
) -> Result<Vec<String>, PlacementError> {
    if (0..)
        .zip(stages)
        .any(|(index, stage)| stage.starts().len() + usize::from(index == 0) != chunks)
    {
        return Err(if chunks == 1 {
            PlacementError::Starts
        } else {
            PlacementError::ChunkStarts { kind, chunks }
        });
    }
    let mut names: Vec<_> = stages.iter().map(|stage| stage.starts().iter().cloned()).collect();
    Ok((1..stages.len() * chunks)
        .filter_map(|chunk| names[kind.stage_of(chunk, stages.len())].next())
        .collect())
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
    pub(crate) starts: Vec<usize>,
    /// and how many of its blocks are recomputed.
    pub(crate) recomputed: Vec<usize>,
    /// For each stage. One that has none saves nothing.
    #[serde(default)]
    pub(crate) savings: Vec<Savings>,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For processes that each have a host and some of its H100s.
    fn tensor_sizes(processes: &[(&str, &[usize])]) -> Vec<usize> {
        let process = |&(host, gpus): &(&str, &[usize])| {
            let mut process = Resources::of_gpus(8, Card::H100, 0, 0).remove(0);
            process.host = host.into();
            process.devices = gpus.iter().copied().map(DeviceId::Cuda).collect();
            process
        };
        let processes = processes.iter().map(process).collect();
        Placement::among(processes, &Settings::default(), &[]).unwrap().tensor_sizes()
    }

    #[test]
    fn a_tensor_group_keeps_to_one_machine_in_whatever_order_the_ranks_are() {
        assert_eq!(tensor_sizes(&[("a", &[0]), ("a", &[1]), ("b", &[0]), ("b", &[1])]), [1, 2]);
        assert_eq!(tensor_sizes(&[("a", &[0]), ("b", &[0]), ("a", &[1]), ("b", &[1])]), [1]);
    }

    #[test]
    fn processes_that_may_share_a_gpu_get_no_tensor_group_unasked() {
        assert_eq!(tensor_sizes(&[("a", &[0, 1]), ("a", &[2, 3])]), [1, 2, 4]);
        assert_eq!(tensor_sizes(&[("a", &[0, 1]), ("a", &[0, 1])]), [1]);
    }
}
