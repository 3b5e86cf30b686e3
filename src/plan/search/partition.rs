//! Chooses the cuts that make the simulated step shortest, within each device's memory.
//!
//! Dynamic programming finds the split whose slowest chunk is fastest. That ignores the pipeline's
//! filling and draining, so each cut is then moved to and fro for as long as the simulator gains.

use std::ops::Range;
use std::rc::Rc;

use super::memory::ChunkDemand;
use super::runs::{partition, rough_partition};
use crate::compile::Pass;
use crate::plan::communicators::NcclGroup;
use crate::plan::cost::{LayerCosts, LinkCost, NCCL_SHARE, nccl_rounds};
use crate::plan::devices::{DeviceMap, Placement};
use crate::plan::memory::OffloadKind;
use crate::plan::planner::Planner;
use crate::plan::schedule::{Schedule, Simulator};
use crate::plan::settings::Offload;
use crate::plan::update;
use crate::tensor::DType;

/// How far a cut is tried to each side, in candidates.
const REACH: isize = 6;
/// A move must gain more than estimates can tell apart.
const WORTHWHILE: f64 = 0.998;
/// The penalty for not fitting: so large that any split which fits beats any that does not.
const OVERFLOW_PENALTY: f64 = 1e3;

/// Ways of running a job with more chunks than this are compared at rough cuts.
const FEW_CHUNKS: usize = 8;

/// The share of a transfer's time that shows even beside longer work, as at the start of a pass.
const EXPOSED_SHARE: f64 = 0.1;

/// About how many collectives a pass over one block has, if weights are sharded.
const WEIGHTS_IN_A_BLOCK: f64 = 8.0;

/// About how many stretches of work a tensor group's collectives cut a block into.
const COLLECTIVE_GAPS_IN_A_BLOCK: f64 = 2.0;

/// The best split for one way of running the job.
pub struct Estimate {
    pub step_seconds: f64,
    pub idle_share: f64,
    pub fits: bool,
}

pub struct Search<'a> {
    planner: &'a Planner<'a>,
    placement: &'a Placement,
    device_map: &'a DeviceMap<'a>,
    rows: f64,
    schedule: Schedule,
    /// The points at which a chunk may start.
    candidates: Vec<usize>,
    /// By chunk.
    budgets: Vec<ChunkBudget>,
}

/// Where a chunk would run.
struct ChunkBudget {
    layer_costs: Rc<LayerCosts>,
    stage: usize,
    slots: f64,
    /// An equal share of its device's memory.
    budget_bytes: f64,
    /// The same of its host's memory.
    host_budget_bytes: f64,
    offload: Offload,
    /// From the chunk before, and to the chunk after.
    links: [LinkCost; 2],
    /// To the next replica.
    ring: LinkCost,
    has_nccl_collectives: bool,
    /// The seconds that a byte takes within its own memory.
    byte_seconds: f64,
    /// The seconds that a byte takes to or from the host.
    bus_seconds: f64,
}

#[derive(Clone, Copy)]
struct Cost {
    pass_seconds: [f64; 3],
    update_seconds: f64,
    /// By how many times its budget it is over.
    overflow: f64,
}

impl ChunkBudget {
    /// The transfer buffers in which so many `replicas` exchange its `owned` elements.
    fn ring_bytes(&self, owned: f64, replicas: usize) -> f64 {
        if self.has_nccl_collectives {
            0.0
        } else {
            update::estimated_memory_bytes(owned, replicas)
        }
    }
}

impl<'a> Search<'a> {
    pub fn new(
        planner: &'a Planner<'a>,
        placement: &'a Placement,
        device_map: &'a DeviceMap<'a>,
        rows: usize,
    ) -> Self {
        let Planner { workload, cost_model, .. } = planner;
        let schedule = placement.schedule(device_map.layout, workload.batch_rows.div_ceil(rows));
        let stage_of = |chunk: usize| schedule.stage_of(chunk.min(schedule.chunks - 1));
        let budget_bytes = |index: usize| {
            let sharing = device_map.stages_on(index) * placement.chunks_per_stage;
            let site = device_map.sites[index];
            let taken =
                site.device.context_bytes() + NcclGroup::estimated_bytes(device_map, index) as u64;
            placement.limit_bytes(site).saturating_sub(taken) as f64 / sharing as f64
        };
        let budget = |chunk: usize| {
            let stage = stage_of(chunk);
            let neighbours =
                [[stage_of(chunk.saturating_sub(1)), stage], [stage, stage_of(chunk + 1)]];
            let site = device_map.sites[stage];
            let on_host = device_map.sites.iter().filter(|other| other.rank == site.rank).count();
            let is_useless = placement.offload == Offload::Auto && !placement.may_offload(site);
            ChunkBudget {
                host_budget_bytes: placement.host_limit_bytes(site.rank) as f64
                    / (on_host * placement.chunks_per_stage) as f64,
                offload: if is_useless { Offload::Never } else { placement.offload },
                bus_seconds: cost_model.bus(device_map.processor(stage), 1.0),
                layer_costs: planner.layer_costs(device_map.processor(stage)),
                stage,
                slots: schedule.peak_in_flight(chunk) as f64,
                budget_bytes: device_map
                    .replicas_of(stage)
                    .map(budget_bytes)
                    .fold(f64::MAX, f64::min),
                links: neighbours.map(|stages| device_map.link(cost_model, stages)),
                ring: device_map.ring(cost_model, stage),
                has_nccl_collectives: device_map.processor(stage).has_nccl_collectives,
                byte_seconds: cost_model.traffic(device_map.processor(stage), 1.0),
            }
        };
        let budgets = (0..schedule.chunks).map(budget).collect();
        let candidates = planner.cuts.candidates(schedule.chunks);
        Self { planner, placement, device_map, rows: rows as f64, schedule, candidates, budgets }
    }

    /// The estimate for these starts, or else for ones that are good enough to compare by.
    pub fn run(&self, fixed: Option<Vec<usize>>) -> Estimate {
        let simulator = self.simulator();
        let starts = fixed.unwrap_or_else(|| match self.budgets.len() {
            ..=FEW_CHUNKS => self.best_starts(),
            _ => self.rough_starts(),
        });
        let costs = self.costs(&starts);
        let seconds: Vec<_> = costs.iter().map(|cost| cost.pass_seconds).collect();
        let mut updates = vec![0.0; self.device_map.layout.stages];
        self.budgets
            .iter()
            .zip(&costs)
            .for_each(|(budget, cost)| updates[budget.stage] += cost.update_seconds);
        let (step_seconds, idle_share) =
            self.device_map.pace(&self.schedule, &simulator, &seconds, &updates);
        Estimate { step_seconds, idle_share, fits: costs.iter().all(|cost| cost.overflow == 0.0) }
    }

    /// The starts with which the largest chunk takes the least memory, whatever the limit.
    pub fn leanest_starts(mut self) -> Vec<usize> {
        self.budgets.iter_mut().for_each(|budget| budget.budget_bytes = 0.0);
        let bytes = |chunk, run| self.cost(chunk, self.points_of(run)).overflow;
        self.starts_at(&partition(self.candidates.len(), self.budgets.len(), bytes))
    }

    /// The points of a run of the candidates.
    fn points_of(&self, run: Range<usize>) -> Range<usize> {
        let point =
            |at| self.candidates.get(at).copied().unwrap_or(self.planner.cuts.positions.len());
        point(run.start)..point(run.end)
    }

    fn starts_at(&self, choice: &[usize]) -> Vec<usize> {
        choice.iter().map(|&at| self.points_of(at..at).start).collect()
    }

    fn simulator(&self) -> Simulator<'_> {
        Simulator::new(&self.schedule, &[]).expect("no schedule deadlocks")
    }

    /// What one micro-batch costs a chunk of this run of the candidates, with a penalty if it does not fit.
    fn penalised_seconds(&self, chunk: usize, run: Range<usize>) -> f64 {
        let cost = self.cost(chunk, self.points_of(run));
        let update_share = cost.update_seconds / self.schedule.micro_batches as f64;
        cost.pass_seconds.iter().sum::<f64>() + update_share + OVERFLOW_PENALTY * cost.overflow
    }

    fn rough_starts(&self) -> Vec<usize> {
        let seconds = |chunk, run| self.penalised_seconds(chunk, run);
        self.starts_at(&rough_partition(self.candidates.len(), self.budgets.len(), seconds))
    }

    pub fn best_starts(&self) -> Vec<usize> {
        let simulator = self.simulator();
        let (candidates, chunks) = (&self.candidates, self.budgets.len());
        let micro_batches = self.schedule.micro_batches as f64;
        let seconds = |chunk, run| self.penalised_seconds(chunk, run);
        let mut choice = partition(candidates.len(), chunks, seconds);

        let score = |choice: &[usize]| {
            let costs = self.costs(&self.starts_at(choice));
            let seconds: Vec<_> = costs.iter().map(|cost| cost.pass_seconds).collect();
            let update = costs.iter().map(|cost| cost.update_seconds).fold(0.0, f64::max);
            let overflow: f64 = costs.iter().map(|cost| cost.overflow).sum();
            simulator.play(&seconds).step_seconds()
                + update
                + OVERFLOW_PENALTY * micro_batches * overflow
        };
        let (mut best, mut improved) = (score(&choice), true);
        while std::mem::take(&mut improved) {
            for (cut, distance) in
                (1..chunks).flat_map(|cut| (-REACH..=REACH).map(move |d| (cut, d)))
            {
                let between =
                    choice[cut - 1] + 1..choice.get(cut + 1).map_or(candidates.len(), |&next| next);
                let Some(at) =
                    choice[cut].checked_add_signed(distance).filter(|at| between.contains(at))
                else {
                    continue;
                };
                let before = std::mem::replace(&mut choice[cut], at);
                match score(&choice) {
                    score if score < WORTHWHILE * best => (best, improved) = (score, true),
                    _ => choice[cut] = before,
                }
            }
        }
        self.starts_at(&choice)
    }

    fn costs(&self, starts: &[usize]) -> Vec<Cost> {
        let end = |chunk: usize| {
            starts.get(chunk + 1).map_or(self.planner.cuts.positions.len(), |&next| next)
        };
        (0..starts.len()).map(|chunk| self.cost(chunk, starts[chunk]..end(chunk))).collect()
    }

    fn cost(&self, chunk: usize, points: Range<usize>) -> Cost {
        let (Planner { cuts, workload, .. }, budget, kind) =
            (self.planner, &self.budgets[chunk], self.schedule.kind);
        let (mut load, borrowed) = budget.layer_costs.between(points.clone());
        let crossing = |at| cuts.crossing_bytes.get(at).map_or(0.0, |&bytes| bytes as f64);
        let [received, sent] =
            [points.start, points.end].map(|at| crossing(at) * self.rows / workload.rows as f64);

        // With sharded weights, each replica updates a small model of its own, and each pass gathers it.
        let (whole, shards) = (load.footprint, self.device_map.layout.weight_shards());
        let gather_seconds = |bytes: f64| {
            let rounds = if budget.has_nccl_collectives { 1.0 } else { WEIGHTS_IN_A_BLOCK };
            let hops = (shards - 1) * (rounds * load.blocks.max(1.0)) as usize;
            budget.ring.seconds(hops, bytes * (shards - 1) as f64 / shards as f64)
        };
        let gathers = [0.0, whole.gradients].map(|x| gather_seconds(whole.read_bytes() + x));
        let largest = budget.layer_costs.largest_weight;
        // The layer at work has windows, and so has one whose collectives are under way.
        let whole_bytes = whole.read_bytes() + whole.gradients;
        let layer_bytes = whole_bytes / load.blocks.max(2.0);
        let window_bytes = (layer_bytes
            + layer_bytes.max(largest.read_bytes() + largest.gradients))
        .min(whole_bytes);
        load.footprint = whole.shard(shards);
        let (held, borrowed) = (load.footprint, borrowed / shards as f64);
        let replicas = self.device_map.layout.replicas / shards;
        let owned_share = 1.0 - borrowed / held.gradients.max(1.0);
        let owned = (held.gradients - borrowed) / size_of::<f32>() as f64;
        let demand = ChunkDemand {
            layer_costs: &budget.layer_costs,
            load: &load,
            rows: self.rows,
            slots: budget.slots,
            versions: kind.versions() as f64,
            moment_share: owned_share / replicas as f64,
            // Each link has about two transfer buffers each way, and a borrowed weight has one each way.
            fixed_bytes: budget.slots * received
                + 2.0 * (received + sent)
                + borrowed
                + if shards > 1 { window_bytes } else { 0.0 }
                + budget.ring_bytes(owned, replicas),
        };
        let fit = demand.fit(budget.budget_bytes, self.placement.recompute, budget.offload);
        let [_, activations, optimizer, weights, gradients, _] = fit.offloaded_bytes;
        let on_host: f64 = fit.offloaded_bytes.iter().sum();
        let excess = fit.excess_bytes.max(on_host - budget.host_budget_bytes);

        let [forward, backward, weight] = Pass::ALL.map(|pass| {
            load.fixed_seconds[pass as usize] + self.rows * load.row_seconds[pass as usize]
        });
        let backward = backward + fit.recomputed * forward;
        let delay = |seconds: f64, bytes: f64| {
            let transfers = bytes * budget.bus_seconds;
            (transfers - seconds).max(0.0) + EXPOSED_SHARE * transfers.min(seconds)
        };
        let saved = activations / budget.slots;
        let over = |link: LinkCost, bytes: f64| link.seconds(usize::from(bytes > 0.0), bytes);
        let links = over(budget.links[0], received) + over(budget.links[1], sent);
        let forward = forward + links + delay(forward, weights.max(saved));
        let backward = backward + links + delay(backward + weight, weights + gradients + saved);
        // What shows of collectives that run in so many pieces beside so much work. A tensor group's own
        // collectives wait behind them, so they have only a part of each layer to themselves.
        let exposed = |seconds: f64, pieces: f64, work: f64| {
            let in_layers = match self.device_map.layout.tensor {
                _ if !budget.has_nccl_collectives => 0.0,
                1 => 1.0,
                _ => (pieces / load.blocks.max(1.0)).min(1.0) / COLLECTIVE_GAPS_IN_A_BLOCK,
            };
            let hidden = seconds.min(in_layers * work) * (1.0 - 1.0 / pieces);
            seconds - (1.0 - NCCL_SHARE) * hidden
        };
        let layers = load.blocks.max(2.0);
        let zeroing = if shards > 1 { whole.gradients * budget.byte_seconds } else { 0.0 };
        let forward = forward + exposed(gathers[0], layers, forward);
        let backward = backward + exposed(gathers[1], layers, backward + weight) + zeroing;

        // The norm, the update and the zeroing each pass over the gradients, and so does the ring.
        let around = update::estimated_bytes(owned, replicas, self.placement.reduction);
        let (exchange_seconds, copied) = if budget.has_nccl_collectives && replicas > 1 {
            let parts = replicas + (WEIGHTS_IN_A_BLOCK * load.blocks) as usize;
            let rounds = nccl_rounds(parts).max(update::BUCKETS_IN_A_CHUNK);
            let moving = |dtype: DType| {
                budget.ring.seconds(rounds * (replicas - 1), owned * dtype.bytes() as f64)
            };
            let (dtype, pieces) = (self.placement.reduction, update::BUCKETS_IN_A_CHUNK as f64);
            let last_pass = if kind.splits_backward() { weight } else { backward + weight };
            let reducing =
                exposed(moving(dtype), pieces, if dtype.is_narrow() { 0.0 } else { last_pass });
            (reducing + exposed(moving(DType::F32), pieces, forward), 0.0)
        } else {
            (budget.ring.seconds(2 * (replicas - 1), around), 2.0 * around)
        };
        let updated = 3.0 * held.gradients + held.master + held.compute + 2.0 * held.moments;
        let traffic = held.gradients + updated / replicas as f64 + copied;
        let trained = fit.offloaded[OffloadKind::Weights as usize] * held.compute;
        Cost {
            pass_seconds: if kind.splits_backward() {
                [forward, backward, weight]
            } else {
                [forward, backward + weight, 0.0]
            },
            update_seconds: traffic * budget.byte_seconds
                + (optimizer + trained + 2.0 * gradients) * budget.bus_seconds
                + 2.0 * over(budget.links[0], borrowed)
                + exchange_seconds,
            overflow: if excess > 1.0 { excess / budget.budget_bytes.max(1.0) } else { 0.0 },
        }
    }
}
