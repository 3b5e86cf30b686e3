//! Compiles the chunks of a chosen split into a [`Plan`], recomputing as little as it takes to fit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::Planner;
use super::devices::{Choice, DeviceMap, Layout, Placement};
use super::instrument::{Probes, Taps};
use super::link::{Link, Payload};
use super::memory::Store;
use super::result::{ChunkPlan, Plan, StageName, StagePlan};
use super::schedule::{Schedule, Simulator};
use super::settings::Recompute;
use super::split::{Chunks, GRADIENT};
use super::update::{self, Exchange, Ring, Routine};
use super::workload::Variant;
use crate::compile::{Compiled, Pass, compile};
use crate::device::Priority;
use crate::graph::Graph;

pub struct Assembly<'a> {
    planner: &'a Planner<'a>,
    placement: &'a Placement,
    device_map: &'a DeviceMap<'a>,
    schedule: Schedule,
    /// Each chunk's first point.
    starts: Vec<usize>,
    /// The runs of points that each chunk could recompute.
    blocks: Vec<Vec<Range<usize>>>,
    /// Each variant that trains.
    training: BTreeMap<Variant, Chunks>,
    evaluation: Option<(Chunks, Vec<Arc<Compiled>>)>,
    /// By variant and chunk, and by how many of its blocks are recomputed.
    compiled: BTreeMap<(Variant, usize, usize), Arc<Compiled>>,
    taps: Vec<Arc<Taps>>,
    /// For the stages of every replica.
    stores: Vec<Store>,
    routines: Vec<BTreeMap<Routine, Arc<Compiled>>>,
    exchanges: Vec<Exchange>,
    ring_links: Vec<Link>,
    unfused: Vec<(String, String)>,
    probes: Arc<Probes>,
}

impl<'a> Assembly<'a> {
    pub fn new(
        planner: &'a Planner<'a>,
        placement: &'a Placement,
        device_map: &'a DeviceMap<'a>,
        starts: Vec<usize>,
    ) -> Self {
        let Planner { workload, whole, siblings, cuts, .. } = planner;
        let schedule = placement.schedule(device_map.layout, workload.micro_batches());
        let stages: Vec<_> = (0..starts.len()).map(|chunk| schedule.stage_of(chunk)).collect();
        let devices: Vec<_> = stages.iter().map(|&stage| device_map.sites[stage].device).collect();
        let positions: Vec<_> = starts.iter().map(|&point| cuts.positions[point]).collect();
        let split = |graph: &Graph| {
            let mut chunks = Chunks::split(graph, &positions);
            (
                chunks.expand_refused_attention(&devices, Priority::of(workload.deterministic)),
                chunks,
            )
        };
        let shorter = Vec::from_iter(workload.shorter.iter().map(|(x, _)| planner.as_held(x)));
        let (mut training, mut taps, mut unfused) = (BTreeMap::new(), Vec::new(), None);
        for (length, whole) in [whole].into_iter().chain(&shorter).enumerate() {
            let (refused, mut chunks) = split(whole);
            chunks.differentiate(whole, workload);
            unfused.get_or_insert(refused);
            training.insert(Variant::Training(length), chunks);
            if workload.inspect_every.is_some() {
                let own = Taps::find(whole, workload);
                let mut chunks = split(&own.exposed_in(whole)).1;
                chunks.differentiate(whole, workload);
                chunks.graphs.iter().for_each(|chunk| own.summarise(whole, chunk));
                training.insert(Variant::Inspection(length), chunks);
                taps.push(Arc::new(own));
            }
        }
        let evaluation = workload.evaluation.map(|graph| split(&planner.as_held(graph)).1);

        let plain = (0..=shorter.len()).map(|length| &training[&Variant::Training(length)]);
        let all: Vec<_> = plain.chain(&evaluation).collect();
        let stores = Store::for_stages(&all, &stages, siblings, workload);
        let evaluation = evaluation.map(|chunks| {
            let work = chunks
                .graphs
                .iter()
                .zip(&stages)
                .map(|(graph, &stage)| (graph.clone(), &stores[stage]));
            let compiled = compile_all(work.collect(), Pass::Backward);
            (chunks, compiled)
        });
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
            probes: Arc::new(if workload.probed {
                Probes::attach(&training[&Variant::Training(0)].graphs)
            } else {
                Probes::default()
            }),
            compiled: BTreeMap::new(),
            schedule,
            starts,
            training,
            evaluation,
            taps,
            stores: Vec::new(),
            routines: Vec::new(),
            exchanges: Vec::new(),
            ring_links: Vec::new(),
            unfused: unfused.unwrap_or_default(),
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
                chunks: [0; 2],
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
        let compiled = |variant, chunk| self.compiled[&(variant, chunk, recomputed[chunk])].clone();
        let chunk = |chunk: usize| ChunkPlan {
            starts_at: cuts.name_of(self.starts[chunk]),
            recomputed: self.blocks[chunk][..recomputed[chunk]]
                .iter()
                .map(|block| cuts.name_of(block.start))
                .collect(),
            training: compiled(Variant::Training(0), chunk),
            others: self.training.keys().skip(1).map(|&x| (x, compiled(x, chunk))).collect(),
            evaluation: self.evaluation.as_ref().map(|(_, compiled)| compiled[chunk].clone()),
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
            match link.payload.pass() {
                Some(_) if link.payload.variant() != Some(Variant::Training(0)) => {}
                Some(pass) => link
                    .chunks
                    .iter()
                    .for_each(|&chunk| chunks[chunk].pass_seconds[pass as usize] += seconds),
                None => link.stages.iter().for_each(|&stage| updates[stage] += seconds),
            }
        }
        for (index, chunk) in chunks.iter_mut().enumerate() {
            let on = device_map.processor(schedule.stage_of(index));
            Pass::ALL.iter().for_each(|&pass| {
                chunk.pass_seconds[pass as usize] +=
                    cost_model.program(on, chunk.training.program(pass))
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
                inspect_every: workload.inspect_every,
                store: self.stores[index].clone(),
                versions: schedule.kind.versions(),
                chunks: own.map(|(index, chunk)| (index, chunk.clone())).collect(),
                routines: self.routines[index].clone(),
                update_seconds: updates[stage],
                exchange: self.exchanges[index].clone(),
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
            unfused: self.unfused.clone(),
            probes: self.probes.clone(),
            taps: self.taps.clone(),
            fits: [1.0].into_iter().chain(workload.shorter.iter().map(|&(_, x)| x)).collect(),
            links,
            step_seconds,
            idle_share,
        }
    }

    fn variants(&self) -> BTreeMap<Variant, &Chunks> {
        let evaluation = self.evaluation.iter().map(|(chunks, _)| (Variant::Evaluation, chunks));
        self.training.iter().map(|(&variant, chunks)| (variant, chunks)).chain(evaluation).collect()
    }

    fn compile_missing(&mut self, recomputed: &[usize]) {
        let wanted = self.training.keys().flat_map(|&variant| {
            recomputed.iter().enumerate().map(move |(chunk, &count)| (variant, chunk, count))
        });
        let missing: Vec<_> = wanted.filter(|key| !self.compiled.contains_key(key)).collect();
        let position =
            |point: usize| self.planner.cuts.positions.get(point).map_or(usize::MAX, |&at| at);
        let work = missing.iter().map(|&(variant, chunk, count)| {
            let blocks: Vec<_> = self.blocks[chunk][..count]
                .iter()
                .map(|x| position(x.start)..position(x.end))
                .collect();
            let graph = &self.training[&variant].graphs[chunk];
            let graph = if count == 0 {
                graph.clone()
            } else {
                graph.recomputing(&blocks, |name| !name.starts_with(GRADIENT))
            };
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

    /// Those of one replica: sized so that no sender waits while the stages keep pace, and checked for deadlock.
    fn links(&self, chunks: &[ChunkPlan], simulator: &Simulator) -> Vec<Link> {
        let schedule = &self.schedule;
        let even = if schedule.kind.splits_backward() { [1.0; 3] } else { [1.0, 2.0, 0.0] };
        let timeline = simulator.play(&vec![even; chunks.len()]);
        let crossings = self.variants().into_iter().flat_map(|(variant, x)| x.crossings(variant));
        let (mut links, mut rooms) = (Vec::new(), Vec::new());
        for (payload, ends @ [from, to], names) in crossings {
            let variant = payload.variant().expect("it crosses between chunks");
            let [sources, targets] = ends.map(|chunk| {
                let places = &chunks[chunk].compiled(variant).places;
                names.iter().map(|name| places[name]).collect()
            });
            let room = timeline.room(payload.pass().expect("it crosses between chunks"), from, to);
            let stages = ends.map(|chunk| schedule.stage_of(chunk));
            links.push(Link {
                stages,
                chunks: ends,
                payload,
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
