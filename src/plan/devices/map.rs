//! Where each stage of each replica runs, and what that means for their speed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::resources::Resources;
use crate::device::DeviceId;
use crate::graph::MeshAxis;
use crate::plan::cost::{CostModel, LinkCost, Processor, Reach};
use crate::plan::schedule::{Schedule, Simulator};

/// The shape of a job, and the order in which its stages are dealt to the devices.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Layout {
    pub stages: usize,
    pub replicas: usize,
    /// The neighbouring devices that share each layer of a stage: its *tensor group*.
    #[serde(default = "one")]
    pub tensor: usize,
    /// Whether each replica holds only a shard of the weights and gradients.
    #[serde(default)]
    pub shards_weights: bool,
    /// Whether neighbouring devices hold one stage's replicas, rather than one replica's stages.
    pub(crate) is_by_stage: bool,
}

fn one() -> usize {
    1
}

impl Layout {
    /// The stages over all replicas and tensor ranks.
    pub fn count(self) -> usize {
        self.stages * self.tensor * self.replicas
    }

    /// The parts in which a stage's replicas hold each weight.
    pub fn weight_shards(self) -> usize {
        if self.shards_weights { self.replicas } else { 1 }
    }

    /// The replica, the tensor rank and the place in its pipeline of the stage with this number.
    pub fn coordinates(self, index: usize) -> [usize; 3] {
        let pipeline = index / self.stages;
        [pipeline / self.tensor, pipeline % self.tensor, index % self.stages]
    }

    /// The stage after this one, round its ring along `axis`.
    pub fn next(self, index: usize, axis: MeshAxis) -> usize {
        self.moved(index, axis, 1)
    }

    pub fn previous(self, index: usize, axis: MeshAxis) -> usize {
        self.moved(index, axis, self.tensor * self.replicas - 1)
    }

    fn moved(self, index: usize, axis: MeshAxis, places: usize) -> usize {
        let [mut replica, mut tensor_rank, stage] = self.coordinates(index);
        match axis {
            MeshAxis::Tensor => tensor_rank = (tensor_rank + places) % self.tensor,
            MeshAxis::Replicas => replica = (replica + places) % self.replicas,
        }
        (replica * self.tensor + tensor_rank) * self.stages + stage
    }
}

/// A device of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Site {
    pub rank: usize,
    pub device: DeviceId,
}

/// Stages are numbered on through the tensor ranks and then the replicas, so the first pipeline's keep
/// their own numbers.
pub struct DeviceMap<'a> {
    processes: &'a [Resources],
    pub layout: Layout,
    pub sites: Vec<Site>,
    /// How many stages each site has.
    crowds: BTreeMap<Site, usize>,
    nccl: NcclUse,
    /// By stage of one pipeline.
    has_nccl_collectives: Vec<bool>,
}

/// What NCCL may do for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NcclUse {
    Nothing,
    /// It may carry links between processes.
    Links,
    /// It may also perform collectives, whose sums it orders as it sees fit.
    Collectives,
}

impl<'a> DeviceMap<'a> {
    /// Each process gets a run of the stages, as long as its share of the devices; those to spare
    /// are the last. `named` holds the device of any stage that does not take the next in turn.
    pub fn new(processes: &'a [Resources], layout: Layout, named: &[Option<DeviceId>]) -> Self {
        let Layout { stages, replicas, tensor, is_by_stage, .. } = layout;
        let (count, mut all) = (layout.count(), processes.iter().map(|x| x.devices.len()).sum());
        // With more replicas, the stages that name a device would all share it.
        if named.iter().all(Option::is_none) {
            all = count.min(all);
        }
        let (mut dealt, mut offered) = (Vec::new(), 0);
        for (rank, Resources { devices, .. }) in processes.iter().enumerate() {
            offered += devices.len();
            let own = (count * offered).div_ceil(all).min(count) - dealt.len();
            dealt.extend(devices.iter().cycle().take(own).map(|&device| Site { rank, device }));
        }
        let site = |index: usize| {
            let [replica, tensor_rank, stage] = layout.coordinates(index);
            let group =
                if is_by_stage { stage * replicas + replica } else { replica * stages + stage };
            let site = dealt[group * tensor + tensor_rank];
            Site { device: named.get(stage).copied().flatten().unwrap_or(site.device), ..site }
        };
        let (sites, mut crowds) = (Vec::from_iter((0..dealt.len()).map(site)), BTreeMap::new());
        sites.iter().for_each(|&site| *crowds.entry(site).or_default() += 1);
        let has_nccl_collectives = vec![false; stages];
        Self { processes, layout, sites, crowds, nccl: NcclUse::Nothing, has_nccl_collectives }
    }

    /// The same map, with NCCL wherever it is allowed and can serve.
    pub fn with_nccl(self, nccl: NcclUse) -> Self {
        let is_allowed = nccl == NcclUse::Collectives
            && self.layout.replicas * self.layout.tensor > 1
            && !self.processes.iter().any(|process| process.lacks_nccl);
        let serves = |stage| is_allowed && self.replicas_of(stage).all(|x| self.has_own_gpu(x));
        let has_nccl_collectives = (0..self.layout.stages).map(serves).collect();
        Self { nccl, has_nccl_collectives, ..self }
    }

    pub fn sends_by_nccl(&self, stages: [usize; 2]) -> bool {
        self.nccl >= NcclUse::Links
            && self.reach(stages) != Reach::Process
            && stages.iter().all(|&index| self.has_own_gpu(index))
    }

    /// NCCL needs all of a process's operations on one GPU in one order, which two stages have not.
    fn has_own_gpu(&self, index: usize) -> bool {
        self.sites[index].device != DeviceId::Cpu && self.stages_on(index) == 1
    }

    /// Whether each stage has one kind of device in all replicas, which share its programs.
    pub fn is_even(&self) -> bool {
        let is_gpu = |index: usize| self.sites[index].device.gpu().is_some();
        (0..self.sites.len()).all(|index| is_gpu(index) == is_gpu(index % self.layout.stages))
    }

    /// A process's CPU stages share its cores equally.
    pub fn processor(&self, index: usize) -> Processor {
        let Site { rank, device } = self.sites[index];
        let on_cpu = self.crowds.get(&Site { rank, device: DeviceId::Cpu }).unwrap_or(&1);
        let process = &self.processes[rank];
        let card = process.offer(device).card;
        let has_nccl_collectives = self.has_nccl_collectives[index % self.layout.stages];
        Processor {
            device,
            cpu_threads: (process.cores / on_cpu).max(1),
            card,
            has_nccl_collectives,
        }
    }

    /// How many stages share the site of this one.
    pub fn stages_on(&self, index: usize) -> usize {
        self.crowds[&self.sites[index]]
    }

    /// The number of this stage in each replica, for each tensor rank.
    pub fn replicas_of(&self, stage: usize) -> impl Iterator<Item = usize> + use<> {
        (stage..self.sites.len()).step_by(self.layout.stages)
    }

    /// The same stage in the next replica, round the ring.
    fn next_in_ring(&self, index: usize) -> usize {
        self.layout.next(index, MeshAxis::Replicas)
    }

    /// The link between two stages, in the replica where that is slowest.
    pub fn link(&self, cost_model: &CostModel, [from, to]: [usize; 2]) -> LinkCost {
        let pairs = self.replicas_of(from).zip(self.replicas_of(to));
        pairs
            .map(|pair| self.between(cost_model, pair.into()))
            .fold(LinkCost::default(), LinkCost::slower)
    }

    /// A hop round the ring of a stage's replicas. The slowest link sets the rate, but a block meets
    /// each link's latency only once.
    pub fn ring(&self, cost_model: &CostModel, stage: usize) -> LinkCost {
        let hop = |index| [index, self.next_in_ring(index)];
        let leaving = self.replicas_of(stage).filter(|&x| self.reach(hop(x)) == Reach::Network);
        let on_a_machine = self.layout.replicas * self.layout.tensor / leaving.count().max(1);
        let hop = |index| match self.processor(index) {
            on if on.has_nccl_collectives => {
                LinkCost::of_nccl(on.card, self.reach(hop(index)), on_a_machine)
            }
            _ => self.between(cost_model, hop(index)),
        };
        let hops = Vec::from_iter(self.replicas_of(stage).map(hop));
        LinkCost {
            message_seconds: hops.iter().map(|x| x.message_seconds).sum::<f64>()
                / hops.len() as f64,
            ..hops.into_iter().fold(LinkCost::default(), LinkCost::slower)
        }
    }

    /// The bytes that cross between machines in a step, and then between processes, if each stage
    /// exchanges `along` with the next and sends `around` its ring.
    pub fn crossing_bytes(&self, along: f64, around: f64) -> [f64; 2] {
        let mut crossing = [0.0; 2];
        for index in 0..self.sites.len() {
            let next = Some(index + 1).filter(|next| !next.is_multiple_of(self.layout.stages));
            for (to, bytes) in [(next.unwrap_or(index), along), (self.next_in_ring(index), around)]
            {
                match self.reach([index, to]) {
                    Reach::Network => crossing[0] += bytes,
                    Reach::Machine => crossing[1] += bytes,
                    Reach::Process => {}
                }
            }
        }
        crossing
    }

    /// The length of a step, and the share of it that stages spend idle, given the seconds of each
    /// chunk's passes and of each stage's update. Stages that share a GPU or a core take turns.
    pub fn pace(
        &self,
        schedule: &Schedule,
        simulator: &Simulator,
        passes: &[[f64; 3]],
        updates: &[f64],
    ) -> (f64, f64) {
        let (mut own, mut busy) = (updates.to_vec(), BTreeMap::<Site, f64>::new());
        for (chunk, seconds) in passes.iter().enumerate() {
            own[schedule.stage_of(chunk)] +=
                schedule.micro_batches as f64 * seconds.iter().sum::<f64>();
        }
        for (&site, seconds) in self.sites.iter().zip(own.iter().cycle()) {
            *busy.entry(site).or_default() += seconds;
        }
        let stages_at_once = |site: Site| match site.device {
            DeviceId::Cpu => self.crowds[&site].min(self.processes[site.rank].cores),
            DeviceId::Cuda(_) => 1,
        };
        let apart =
            simulator.play(passes).step_seconds() + updates.iter().copied().fold(0.0, f64::max);
        let step = busy
            .iter()
            .map(|(&site, seconds)| seconds / stages_at_once(site) as f64)
            .fold(apart, f64::max);
        (step, (1.0 - busy.values().sum::<f64>() / (step * self.sites.len() as f64)).max(0.0))
    }

    fn between(&self, cost_model: &CostModel, ends: [usize; 2]) -> LinkCost {
        cost_model.link(ends.map(|index| self.processor(index)), self.reach(ends))
    }

    fn reach(&self, ends: [usize; 2]) -> Reach {
        match ends.map(|index| self.sites[index].rank) {
            [a, b] if a == b => Reach::Process,
            [a, b] if self.processes[a].host == self.processes[b].host => Reach::Machine,
            _ => Reach::Network,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cuda::Card;

    #[test]
    fn the_order_of_dealing_decides_what_crosses_between_machines() {
        let machines = Resources::of_gpus(16, Card::H100, 0, 0);
        let crossing = |is_by_stage| {
            let layout =
                Layout { stages: 2, replicas: 8, tensor: 1, shards_weights: false, is_by_stage };
            DeviceMap::new(&machines, layout, &[]).crossing_bytes(1.0, 100.0)
        };
        assert_eq!(crossing(true), [8.0, 0.0]);
        assert_eq!(crossing(false), [400.0, 0.0]);
    }

    #[test]
    fn few_stages_keep_to_few_machines_unless_they_name_their_devices() {
        let machines = Resources::of_gpus(32, Card::H100, 0, 0);
        let ranks = |named: &[_]| {
            let layout = Layout {
                stages: 2,
                replicas: 2,
                tensor: 1,
                shards_weights: false,
                is_by_stage: false,
            };
            Vec::from_iter(DeviceMap::new(&machines, layout, named).sites.iter().map(|x| x.rank))
        };
        assert_eq!(ranks(&[]), [0; 4]);
        assert_eq!(ranks(&[Some(DeviceId::Cuda(0)); 2]), [0, 1, 2, 3]);
    }
}
