//! Compiles the chunks of a chosen split into a [`Plan`], recomputing as little as it takes to fit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::devices::{Choice, DeviceMap, Layout, Placement};
use super::instrument::{Probes, Taps};
use super::link::{Link, Payload};
use super::memory::Store;
use super::planner::Planner;
use super::result::{ChunkPlan, EntryPlan, Plan, StageName, StagePlan};
use super::schedule::{Schedule, Simulator};
use super::settings::Recompute;
use super::split::Chunks;
use super::update::{self, Exchange, Ring, Routine, StepEnd};
use super::workload::{Entry, EntryId, Instrument, Passes};
use crate::compile::{Compiled, Pass, compile};
use crate::device::{DeviceId, Priority};
use crate::graph::Graph;
use rayon::prelude::*;

pub struct Assembly<'a> {
    planner: &'a Planner<'a>,
    placement: &'a Placement,
    device_map: &'a DeviceMap<'a>,
    schedule: Schedule,
    /// Each chunk's first point.
    starts: Vec<usize>,
    /// The runs of points that each chunk could recompute.
    blocks: Vec<Vec<Range<usize>>>,
    /// By [`EntryId`].
    entries: Vec<CutEntry>,
    compiled: BTreeMap<ProgramKey, Arc<Compiled>>,
    /// This and the next two are by stage, for every replica.
    stores: Vec<Store>,
    routines: Vec<BTreeMap<Routine, Arc<Compiled>>>,
    exchanges: Vec<Exchange>,
    ring_links: Vec<Link>,
}

/// An entry's chunks, differentiated and instrumented as it asks.
struct CutEntry {
    chunks: Chunks,
    /// The layers whose attention misses its fused kernel, and why.
    unfused: Vec<(String, String)>,
    plan: EntryPlan,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ProgramKey {
    entry: EntryId,
    chunk: usize,
    /// How many of the chunk's blocks its backward pass recomputes.
    recomputed: usize,
}

impl CutEntry {
    /// `whole` is the entry's graph as the stages hold it. Each chunk starts at one of `positions`,
    /// and runs on one of `devices`.
    fn new(
        planner: &Planner,
        entry: &Entry,
        whole: &Graph,
        positions: &[usize],
        devices: &[DeviceId],
    ) -> Self {
        let workload = planner.workload;
        // Taps name values of the whole graph, so they must be carried through the cut.
        let taps =
            (entry.instrument == Some(Instrument::Taps)).then(|| Taps::find(whole, workload));
        let exposed = taps.as_ref().map(|taps| taps.exposed_in(whole));
        let mut chunks = Chunks::split(exposed.as_ref().unwrap_or(whole), positions);
        let unfused =
            chunks.expand_refused_attention(devices, Priority::of(workload.deterministic));
        if entry.passes == Passes::Training {
            chunks.differentiate(whole, workload);
        }
        let taps = taps.unwrap_or_default();
        chunks.graphs.iter().for_each(|chunk| taps.summarise(whole, chunk));
        let probes = match entry.instrument {
            Some(Instrument::Probes) => Probes::attach(&chunks.graphs),
            Some(Instrument::Taps) | None => Probes::default(),
        };
        let plan = EntryPlan {
            passes: entry.passes,
            share_of_steps: entry.share_of_steps,
            taps: taps.into(),
            probes: probes.into(),
        };
        Self { chunks, unfused, plan }
    }
}

impl<'a> Assembly<'a> {
    pub fn new(
        planner: &'a Planner<'a>,
        placement: &'a Placement,
        device_map: &'a DeviceMap<'a>,
        starts: Vec<usize>,
    ) -> Self {
        let Planner { workload, whole, weights, cuts, .. } = planner;
        let schedule = placement.schedule(device_map.layout, workload.micro_batches());
        let stages: Vec<_> = (0..starts.len()).map(|chunk| schedule.stage_of(chunk)).collect();
        let devices: Vec<_> = stages.iter().map(|&stage| device_map.sites[stage].device).collect();
        let positions: Vec<_> = starts.iter().map(|&point| cuts.positions[point]).collect();
        let cut = |entry, graph: &Graph| CutEntry::new(planner, entry, graph, &positions, &devices);
        let others = workload.entries[1..].iter().map(|x| cut(x, &planner.as_held(&x.graph)));
        let entries = Vec::from_iter([cut(workload.main(), whole)].into_iter().chain(others));
        let all_chunks = Vec::from_iter(entries.iter().map(|entry| &entry.chunks));
        let stores = Store::for_stages(&all_chunks, &stages, &weights.siblings, workload);
        let all_blocks = cuts.blocks();
        let blocks = |chunk: usize| {
            let (first, end) =
                (starts[chunk], starts.get(chunk + 1).map_or(usize::MAX, |&next| next));
            let clipped = all_blocks.iter().map(|block| block.start.max(first)..block.end.min(end));
            clipped.filter(|block| !block.is_empty()).collect()
        };
        let mut assembly = Self {
            planner,
            placement,
            device_map,
            blocks: (0..starts.len()).map(blocks).collect(),
            compiled: BTreeMap::new(),
            schedule,
            starts,
            entries,
            stores: Vec::new(),
            routines: Vec::new(),
            exchanges: Vec::new(),
            ring_links: Vec::new(),
        };
        assembly.replicate(&stores);
        assembly
    }

    /// Gives each replica of these stages its shard, and its part in the ring.
    fn replicate(&mut self, stores: &[Store]) {
        let (workload, replicas) = (self.planner.workload, self.device_map.layout.replicas);
        let shards = Vec::from_iter(stores.iter().map(|x| x.shards(replicas, workload.optimizer)));
        let ring =
            |stage: usize| Ring::new(&stores[stage], &shards[stage], self.placement.reduction);
        let rings = Vec::from_iter((0..stores.len()).map(ring));
        for index in 0..replicas * stores.len() {
            let (replica, stage) = (index / stores.len(), index % stores.len());
            let store = Store { shard: shards[stage][replica].clone(), ..stores[stage].clone() };
            let (exchange, mut routines) = rings[stage].exchange(replica);
            routines.extend(store.routines(workload, stage, stores, self.schedule.kind));
            self.ring_links.extend(rings[stage].largest().map(|largest| Link {
                stages: [index, self.device_map.next_in_ring(index)],
                payload: Payload::Shards,
                sources: vec![largest],
                targets: vec![largest],
                capacity: update::CAPACITY,
            }));
            self.stores.push(store);
            self.routines.push(routines);
            self.exchanges.push(exchange);
        }
    }

    /// The plan with the least recomputation that fits, or else with all that the job allows.
    pub fn fitted(&mut self) -> Plan {
        let all: Vec<_> = self.blocks.iter().map(Vec::len).collect();
        let first = match (&self.placement.kept, self.placement.recompute) {
            (Some(kept), _) => {
                kept.recomputed.iter().zip(&all).map(|(&kept, &all)| kept.min(all)).collect()
            }
            (None, Recompute::Always) => all,
            (None, _) => vec![0; all.len()],
        };
        let plan = self.plan(&first);
        if self.placement.kept.is_some() || self.placement.recompute != Recompute::Auto {
            return plan;
        }

        // On each device that is overfull: the blocks in the order in which they are given up,
        // and the range of counts in which the least that fits must lie. All are bisected at once.
        // Replicas share their programs, so the first one's devices stand for the others'.
        let device_map = self.device_map;
        let site = |stage: usize| device_map.sites[stage % device_map.layout.stages];
        let queue = |device| {
            let on_device = |chunk: &usize| site(self.schedule.stage_of(*chunk)) == device;
            let mut chunks: Vec<_> = (0..self.starts.len()).filter(on_device).collect();
            chunks.sort_by_key(|&chunk| std::cmp::Reverse(self.schedule.peak_in_flight(chunk)));
            let queue: Vec<_> = chunks
                .into_iter()
                .flat_map(|chunk| vec![chunk; self.blocks[chunk].len()])
                .collect();
            (device, (1..queue.len(), queue))
        };
        let mut searches: BTreeMap<_, _> =
            self.overfull(&plan).map(|(stage, _)| queue(site(stage))).collect();
        let mut plan = plan;
        while !searches.is_empty() {
            let mut counts = first.clone();
            for (range, queue) in searches.values() {
                queue
                    .iter()
                    .take(range.start.midpoint(range.end))
                    .for_each(|&chunk| counts[chunk] += 1);
            }
            plan = self.plan(&counts);
            if searches.values().all(|(range, _)| range.is_empty()) {
                break;
            }
            let overfull = BTreeSet::from_iter(self.overfull(&plan).map(|(stage, _)| site(stage)));
            for (device, (range, _)) in
                searches.iter_mut().filter(|(_, (range, _))| !range.is_empty())
            {
                let tried = range.start.midpoint(range.end);
                *range = if overfull.contains(device) {
                    tried + 1..range.end
                } else {
                    range.start..tried
                };
            }
        }
        plan
    }

    /// The stages on whose devices `plan` needs more than it may use, and what it needs there.
    pub fn overfull(&self, plan: &Plan) -> impl Iterator<Item = (usize, u64)> + use<'a> {
        let (mut needs, placement) = (BTreeMap::<_, u64>::new(), self.placement);
        for stage in &plan.stages {
            *needs.entry(stage.site()).or_default() += stage.memory().total();
        }
        let sites = self.device_map.sites.iter().enumerate();
        sites.filter_map(move |(stage, &site)| {
            (needs[&site] > placement.limit_bytes(site)).then_some((stage, needs[&site]))
        })
    }

    /// With the first `recomputed[chunk]` blocks of each chunk recomputed.
    fn plan(&mut self, recomputed: &[usize]) -> Plan {
        self.compile_missing(recomputed);
        let (Planner { workload, cost_model, cuts, .. }, schedule) = (self.planner, &self.schedule);
        let simulator = Simulator::new(schedule, &[]).expect("no schedule deadlocks");
        let chunk = |chunk: usize| ChunkPlan {
            starts_at: cuts.name_of(self.starts[chunk]),
            recomputed: self.blocks[chunk][..recomputed[chunk]]
                .iter()
                .map(|block| cuts.name_of(block.start))
                .collect(),
            entries: self.keys(chunk, recomputed).map(|key| self.compiled[&key].clone()).collect(),
            slots: schedule.peak_in_flight(chunk),
            pass_seconds: [0.0; 3],
        };
        let mut chunks: Vec<_> = (0..self.starts.len()).map(chunk).collect();
        let links = self.links(&chunks, &simulator);

        let (device_map, layout @ Layout { stages: count, replicas, .. }) =
            (self.device_map, self.device_map.layout);
        let around = |stage: usize| {
            self.exchanges[stage].bytes() as f64 * device_map.ring_seconds(cost_model, stage)
        };
        let mut updates = Vec::from_iter((0..count).map(around));
        for link in &links {
            let seconds = link.bytes() as f64 * device_map.link_seconds(cost_model, link.stages);
            match link.crossing() {
                Some(crossing) if crossing.entry == EntryId::MAIN => {
                    for chunk in crossing.chunks {
                        chunks[chunk].pass_seconds[crossing.pass as usize] += seconds;
                    }
                }
                Some(_) => {}
                None => link.stages.iter().for_each(|&stage| updates[stage] += seconds),
            }
        }
        for (index, chunk) in chunks.iter_mut().enumerate() {
            let on = device_map.processor(schedule.stage_of(index));
            Pass::ALL.iter().for_each(|&pass| {
                chunk.pass_seconds[pass as usize] +=
                    cost_model.program(on, chunk.compiled(EntryId::MAIN).program(pass))
            });
        }
        for (stage, routines) in self.routines[..count].iter().enumerate() {
            let each_step = routines.iter().filter(|(routine, _)| routine.runs_each_step());
            updates[stage] += each_step
                .map(|(_, x)| cost_model.program(device_map.processor(stage), &x.forward))
                .sum::<f64>();
        }
        let passes: Vec<_> = chunks.iter().map(|chunk| chunk.pass_seconds).collect();
        let (step_seconds, idle_share) = device_map.pace(schedule, &simulator, &passes, &updates);

        let in_replica = |replica: usize| {
            let moved = move |link: &Link| link.stages.map(|stage| replica * count + stage);
            links.iter().map(move |link| Link { stages: moved(link), ..link.clone() })
        };
        let links =
            Vec::from_iter((0..replicas).flat_map(in_replica).chain(self.ring_links.clone()));
        let mut transfer_buffer_bytes = vec![0; device_map.sites.len()];
        for link @ Link { stages: [from, to], capacity, .. } in &links {
            let leaves = device_map.sites[*from].rank != device_map.sites[*to].rank;
            transfer_buffer_bytes[*to] += capacity * link.bytes();
            transfer_buffer_bytes[*from] += usize::from(leaves) * capacity * link.bytes();
        }
        let stage = |index: usize| {
            let stage = index % count;
            let own =
                chunks.iter().enumerate().filter(|(chunk, _)| schedule.stage_of(*chunk) == stage);
            Arc::new(StagePlan {
                name: StageName { stage, replica: (replicas > 1).then_some(index / count) },
                rank: device_map.sites[index].rank,
                processor: device_map.processor(index),
                deterministic: workload.deterministic,
                store: self.stores[index].clone(),
                versions: schedule.kind.versions(),
                chunks: own.map(|(index, chunk)| (index, chunk.clone())).collect(),
                routines: self.routines[index].clone(),
                update_seconds: updates[stage],
                step_end: StepEnd::new(
                    index,
                    count,
                    &links,
                    &self.routines[index],
                    &self.exchanges[index],
                ),
                transfer_buffer_bytes: transfer_buffer_bytes[index],
            })
        };
        let starts = self.starts.iter().map(|&point| cuts.positions[point]).collect();
        Plan {
            stages: (0..self.stores.len()).map(stage).collect(),
            choice: Choice {
                layout,
                micro_batch_size: workload.rows,
                starts,
                recomputed: recomputed.into(),
            },
            schedule: schedule.clone(),
            micro_batches: workload.micro_batches(),
            processes: self.placement.processes.len(),
            cuts: cuts.layer_names(),
            unfused: self.entries[EntryId::MAIN.0].unfused.clone(),
            entries: self.entries.iter().map(|entry| entry.plan.clone()).collect(),
            links,
            step_seconds,
            idle_share,
        }
    }

    /// The programs of one chunk, an entry at a time. Only a backward pass recomputes anything.
    fn keys(&self, chunk: usize, recomputed: &[usize]) -> impl Iterator<Item = ProgramKey> {
        let count = recomputed[chunk];
        self.entries.iter().enumerate().map(move |(index, entry)| ProgramKey {
            entry: EntryId(index),
            chunk,
            recomputed: if entry.plan.passes == Passes::Training { count } else { 0 },
        })
    }

    fn compile_missing(&mut self, recomputed: &[usize]) {
        let wanted = (0..self.starts.len()).flat_map(|chunk| self.keys(chunk, recomputed));
        let missing: Vec<_> = wanted.filter(|key| !self.compiled.contains_key(key)).collect();
        let position =
            |point: usize| self.planner.cuts.positions.get(point).map_or(usize::MAX, |&at| at);
        let work = missing.iter().map(|&ProgramKey { entry, chunk, recomputed }| {
            let blocks = self.blocks[chunk][..recomputed].iter();
            let blocks = Vec::from_iter(blocks.map(|x| position(x.start)..position(x.end)));
            let graph = &self.entries[entry.0].chunks.graphs[chunk];
            let graph = if recomputed == 0 { graph.clone() } else { graph.recomputing(&blocks) };
            (graph, &self.stores[self.schedule.stage_of(chunk)])
        });
        let last_pass = if self.schedule.kind.splits_backward() {
            Pass::WeightGradient
        } else {
            Pass::Backward
        };
        let compiled = compile_all(work.collect(), last_pass);
        self.compiled.extend(missing.into_iter().zip(compiled));
    }

    /// The links of one replica, sized so that no sender waits while the stages keep pace, and
    /// checked for deadlock.
    fn links(&self, chunks: &[ChunkPlan], simulator: &Simulator) -> Vec<Link> {
        let schedule = &self.schedule;
        let even = if schedule.kind.splits_backward() { [1.0; 3] } else { [1.0, 2.0, 0.0] };
        let timeline = simulator.play(&vec![even; chunks.len()]);
        let entries = self.entries.iter().enumerate();
        let crossings = entries.flat_map(|(index, entry)| entry.chunks.crossings(EntryId(index)));
        let mut links = Vec::new();
        let mut rooms = Vec::new();
        for (crossing, ports) in crossings {
            let [sources, targets] = crossing.chunks.map(|chunk| {
                let places = &chunks[chunk].compiled(crossing.entry).places;
                ports.iter().map(|port| places[port]).collect()
            });
            let [from, to] = crossing.chunks;
            let room = timeline.room(crossing.pass, from, to);
            links.push(Link {
                stages: crossing.chunks.map(|chunk| schedule.stage_of(chunk)),
                payload: Payload::Crossing(crossing),
                sources,
                targets,
                capacity: room.capacity,
            });
            rooms.push(room);
        }
        assert!(Simulator::new(schedule, &rooms).is_some(), "{} would deadlock", schedule.kind);
        let pipeline = ..self.device_map.layout.stages;
        links.extend(update::links(
            &self.stores[pipeline],
            &self.routines[pipeline],
            schedule.kind,
        ));
        links
    }
}

/// `last_pass` is the one that adds the products to the weights' gradients.
fn compile_all(chunks: Vec<(Graph, &Store)>, last_pass: Pass) -> Vec<Arc<Compiled>> {
    chunks
        .into_par_iter()
        .map(|(graph, store)| Arc::new(compile(&graph, &store.ports(&graph, last_pass))))
        .collect()
}
