//! Compiles the chunks of a chosen split into a [`Plan`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::communicators::NcclGroup;
use super::devices::{Choice, DeviceMap, Layout, Placement};
use super::instrument::{Probes, Taps};
use super::link::{Link, Payload};
use super::memory::{OffloadKind, Savings, Store};
use super::pace::Pace;
use super::planner::Planner;
use super::replicas::{Pipeline, Replicas};
use super::result::{ChunkPlan, EntryPlan, Plan, StageName, StagePlan};
use super::schedule::{Schedule, Simulator, most_unread};
use super::split::Chunks;
use super::update::{self, Detail, StepEnd};
use super::workload::{Entry, EntryId, Instrument, Passes};
use crate::compile::{Arena, Compiled, Pass, Place, Streaming, compile_streaming};
use crate::device::DeviceId;
use crate::graph::{Graph, MeshAxis, SavedResults};
use rayon::prelude::*;

pub struct Assembly<'a> {
    pub(super) planner: &'a Planner<'a>,
    pub(super) placement: &'a Placement,
    pub(super) device_map: &'a DeviceMap<'a>,
    pub(super) schedule: Schedule,
    /// Each chunk's first point.
    starts: Vec<usize>,
    /// The runs of points that each chunk could recompute.
    pub(super) blocks: Vec<Vec<Range<usize>>>,
    /// By [`EntryId`].
    entries: Vec<CutEntry>,
    compiled: BTreeMap<ProgramKey, Arc<Compiled>>,
    /// By stage, as one replica would have them with nothing offloaded.
    whole_stores: Vec<Store>,
    replicas: Replicas,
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
    savings: Savings,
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
        let unfused = chunks.expand_refused_attention(devices);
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
        let Planner { workload, whole, cuts, .. } = planner;
        let schedule = placement.schedule(device_map.layout, workload.micro_batches());
        let stages: Vec<_> = (0..starts.len()).map(|chunk| schedule.stage_of(chunk)).collect();
        let devices: Vec<_> = stages.iter().map(|&stage| device_map.sites[stage].device).collect();
        let positions: Vec<_> = starts.iter().map(|&point| cuts.positions[point]).collect();
        let cut = |entry, graph: &Graph| CutEntry::new(planner, entry, graph, &positions, &devices);
        let others = workload.entries[1..].iter().map(|x| cut(x, &planner.as_held(x)));
        let entries = Vec::from_iter([cut(workload.main(), whole)].into_iter().chain(others));
        let all_chunks = Vec::from_iter(entries.iter().map(|entry| &entry.chunks));
        let stores = planner.stores(&all_chunks, &stages);
        let all_blocks = cuts.blocks();
        let blocks = |chunk: usize| {
            let (first, end) =
                (starts[chunk], starts.get(chunk + 1).map_or(usize::MAX, |&next| next));
            let clipped = all_blocks.iter().map(|block| block.start.max(first)..block.end.min(end));
            clipped.filter(|block| !block.is_empty()).collect()
        };
        Self {
            planner,
            placement,
            device_map,
            blocks: (0..starts.len()).map(blocks).collect(),
            compiled: BTreeMap::new(),
            schedule,
            starts,
            entries,
            whole_stores: stores,
            replicas: Replicas::default(),
        }
    }

    /// With the first `recomputed[chunk]` blocks of each chunk recomputed, and each stage's `savings`.
    pub(super) fn plan(
        &mut self,
        recomputed: &[usize],
        savings: &[Savings],
        detail: Detail,
    ) -> Plan {
        let offloaded = Vec::from_iter(savings.iter().map(|savings| savings.offloaded));
        if offloaded != self.replicas.offloaded || detail > self.replicas.detail {
            let pipeline = Pipeline {
                workload: self.planner.workload,
                schedule: &self.schedule,
                stores: &self.whole_stores,
                detail,
                chunks: self.entries.iter().map(|entry| &entry.chunks).collect(),
            };
            self.replicas =
                pipeline.replicate(self.device_map, offloaded, self.placement.reduction);
        }
        self.compile_missing(recomputed, savings);
        let (Planner { workload, cost_model, cuts, .. }, schedule) = (self.planner, &self.schedule);
        let simulator = Simulator::new(schedule, &[]).expect("no schedule deadlocks");
        let chunk = |chunk: usize| ChunkPlan {
            starts_at: cuts.name_of(self.starts[chunk]),
            recomputed: self.blocks[chunk][..recomputed[chunk]]
                .iter()
                .map(|block| cuts.name_of(block.start))
                .collect(),
            entries: self
                .keys(chunk, recomputed, savings)
                .map(|key| self.compiled[&key].clone())
                .collect(),
            slots: schedule.peak_in_flight(chunk),
            pass_seconds: [0.0; 3],
        };
        let mut chunks: Vec<_> = (0..self.starts.len()).map(chunk).collect();
        let links = self.links(&chunks, &simulator);

        let (device_map, layout @ Layout { stages: count, replicas, tensor, .. }) =
            (self.device_map, self.device_map.layout);
        let pace = Pace { cost_model, device_map, schedule, replicas: &self.replicas };
        let updates = pace.estimate(&mut chunks, &links);
        let passes: Vec<_> = chunks.iter().map(|chunk| chunk.pass_seconds).collect();
        let (step_seconds, idle_share) = device_map.pace(schedule, &simulator, &passes, &updates);

        let in_pipeline = |pipeline: usize| {
            let moved = move |link: &Link| link.stages.map(|stage| pipeline * count + stage);
            links.iter().map(move |link| Link { stages: moved(link), ..link.clone() })
        };
        let rings = self.replicas.ring_links.iter().cloned().chain(self.collective_links(&chunks));
        let mut links = Vec::from_iter((0..replicas * tensor).flat_map(in_pipeline).chain(rings));
        for link in &mut links {
            // Under `async`, an owner and a borrower do not update at the same point of a step.
            let has_turn = link.payload != Payload::Weights || schedule.kind.versions() == 1;
            link.is_by_nccl = has_turn && device_map.sends_by_nccl(link.stages);
        }
        let nccl_groups = NcclGroup::all(layout, &links, |stage, axis| {
            let exchanges =
                axis == MeshAxis::Replicas && !self.replicas.stores[stage].owned().is_empty();
            device_map.processor(stage).has_nccl_collectives
                && (exchanges || self.largest_block_bytes(&chunks, stage, axis).is_some())
        });
        let mut nccl_bytes = vec![0; device_map.sites.len()];
        for NcclGroup { stages, axis } in &nccl_groups {
            for &index in stages {
                nccl_bytes[index] +=
                    NcclGroup::bytes(axis.is_some(), device_map.processor(index).card);
            }
        }
        let mut transfer_buffer_bytes = vec![0; device_map.sites.len()];
        for link @ Link { stages: [from, to], capacity, .. } in &links {
            let leaves = device_map.sites[*from].rank != device_map.sites[*to].rank;
            transfer_buffer_bytes[*to] += capacity * link.bytes();
            transfer_buffer_bytes[*from] += usize::from(leaves) * capacity * link.bytes();
        }
        let stage = |index: usize| {
            let [replica, tensor_rank, stage] = layout.coordinates(index);
            let own =
                chunks.iter().enumerate().filter(|(chunk, _)| schedule.stage_of(*chunk) == stage);
            StagePlan {
                name: StageName {
                    stage,
                    replica: (replicas > 1).then_some(replica),
                    tensor_rank: (tensor > 1).then_some(tensor_rank),
                },
                rank: device_map.sites[index].rank,
                processor: device_map.processor(index),
                deterministic: workload.deterministic,
                store: self.replicas.stores[index].clone(),
                versions: schedule.kind.versions(),
                chunks: own.map(|(index, chunk)| (index, chunk.clone())).collect(),
                routines: self.replicas.routines[index].clone(),
                update_seconds: updates[stage],
                step_end: StepEnd::new(
                    index,
                    count,
                    &links,
                    &self.replicas.routines[index],
                    &self.replicas.exchanges[index],
                ),
                buckets: self.replicas.buckets[stage].clone(),
                nccl_bytes: nccl_bytes[index],
                transfer_buffer_bytes: transfer_buffer_bytes[index],
                tile_bytes: self.tile_bytes(savings[stage]),
                is_first_on_device: device_map
                    .sites
                    .iter()
                    .position(|x| *x == device_map.sites[index])
                    == Some(index),
                lends_snapshots: false,
            }
        };
        let mut stages = Vec::from_iter((0..self.replicas.stores.len()).map(stage));
        self.choose_lenders(&mut stages);
        let starts = self.starts.iter().map(|&point| cuts.positions[point]).collect();
        Plan {
            stages: stages.into_iter().map(Arc::new).collect(),
            choice: Choice {
                layout,
                micro_batch_size: workload.rows,
                starts,
                recomputed: recomputed.into(),
                savings: savings.into(),
            },
            schedule: schedule.clone(),
            micro_batches: workload.micro_batches(),
            processes: self.placement.processes.len(),
            cuts: cuts.layer_names(),
            unfused: self.entries[EntryId::MAIN.0].unfused.clone(),
            entries: self.entries.iter().map(|entry| entry.plan.clone()).collect(),
            links,
            nccl_groups,
            step_seconds,
            idle_share,
        }
    }

    /// A CPU stage copies its state for a checkpoint, and trains on while that is written, unless the
    /// copies would not fit.
    fn choose_lenders(&self, stages: &mut [StagePlan]) {
        let mut needs = BTreeMap::<_, u64>::new();
        for stage in stages.iter().filter(|stage| stage.processor.device == DeviceId::Cpu) {
            *needs.entry(stage.site()).or_default() += stage.memory().total() + stage.host_bytes();
        }
        for stage in stages {
            let site = stage.site();
            stage.lends_snapshots = needs.get(&site) > Some(&self.placement.limit_bytes(site));
        }
    }

    fn tile_bytes(&self, Savings { tile_halvings, .. }: Savings) -> Option<usize> {
        let halvings = tile_halvings.min(self.planner.halvings.most);
        (halvings > 0).then(|| self.planner.widest.bytes.div_ceil(1 << halvings))
    }

    /// The programs of one chunk, an entry at a time. Only a backward pass recomputes anything.
    fn keys(
        &self,
        chunk: usize,
        recomputed: &[usize],
        savings: &[Savings],
    ) -> impl Iterator<Item = ProgramKey> {
        let count = recomputed[chunk];
        let savings = savings[self.schedule.stage_of(chunk)];
        self.entries.iter().enumerate().map(move |(index, entry)| ProgramKey {
            entry: EntryId(index),
            chunk,
            recomputed: if entry.plan.passes == Passes::Training { count } else { 0 },
            savings,
        })
    }

    fn compile_missing(&mut self, recomputed: &[usize], savings: &[Savings]) {
        let wanted = (0..self.starts.len()).flat_map(|chunk| self.keys(chunk, recomputed, savings));
        let missing: Vec<_> = wanted.filter(|key| !self.compiled.contains_key(key)).collect();
        let position =
            |point: usize| self.planner.cuts.positions.get(point).map_or(usize::MAX, |&at| at);
        let work = missing.iter().map(|&ProgramKey { entry, chunk, recomputed, savings }| {
            let blocks = self.blocks[chunk][..recomputed].iter();
            let blocks = Vec::from_iter(blocks.map(|x| position(x.start)..position(x.end)));
            ChunkWork {
                graph: self.entries[entry.0].chunks.graphs[chunk].clone(),
                store: &self.replicas.stores[self.schedule.stage_of(chunk)],
                recomputed: blocks,
                saved: savings.saved,
                tile_bytes: self.tile_bytes(savings),
                streaming: Streaming {
                    activation_share: savings.offloaded.share(OffloadKind::Activations),
                    layers: self.blocks[chunk].len(),
                },
            }
        });
        let last_pass = self.schedule.kind.last_pass();
        let compiled: Vec<_> =
            Vec::from_iter(work).into_par_iter().map(|x| x.compile(last_pass)).collect();
        self.compiled.extend(missing.into_iter().zip(compiled));
    }

    /// The ring of each group whose programs have collectives that NCCL does not perform.
    fn collective_links(&self, chunks: &[ChunkPlan]) -> Vec<Link> {
        let layout = self.device_map.layout;
        let ring = |stage: usize, axis: MeshAxis| {
            let largest =
                Place::on_device(Arena::Scratch, 0, self.largest_block_bytes(chunks, stage, axis)?);
            Some(self.device_map.replicas_of(stage).map(move |index| {
                let stages = [index, layout.next(index, axis)];
                Link::of_size(stages, Payload::Blocks(axis), largest, update::CAPACITY)
            }))
        };
        let rings = |stage| [MeshAxis::Tensor, MeshAxis::Replicas].map(|axis| ring(stage, axis));
        let stages =
            (0..layout.stages).filter(|&x| !self.device_map.processor(x).has_nccl_collectives);
        stages.flat_map(rings).flatten().flatten().collect()
    }

    /// `None` if a stage's programs have no collective along `axis`.
    fn largest_block_bytes(
        &self,
        chunks: &[ChunkPlan],
        stage: usize,
        axis: MeshAxis,
    ) -> Option<usize> {
        let own = (0..chunks.len()).filter(|&chunk| self.schedule.stage_of(chunk) == stage);
        let entries = own.flat_map(|chunk| &chunks[chunk].entries);
        let routines = self.device_map.replicas_of(stage).map(|x| &self.replicas.routines[x]);
        let compiled = entries.chain(routines.flat_map(BTreeMap::values));
        let programs = compiled.flat_map(|x| Pass::ALL.map(|pass| x.program(pass)));
        programs.flat_map(|x| x.collectives(axis)).map(|x| x.block_bytes(0).len()).max()
    }

    /// The links of one pipeline, sized so that no sender waits while the stages keep pace, and
    /// checked for deadlock.
    fn links(&self, chunks: &[ChunkPlan], simulator: &Simulator) -> Vec<Link> {
        let schedule = &self.schedule;
        let timeline = simulator.play(&schedule.even_seconds());
        // Steps that overlap are ordered one at a time, which can leave more messages unread.
        let is_ordered = schedule.kind.versions() > 1 && self.placement.processes.len() > 1;
        let turns = if is_ordered { schedule.turns_of_a_run() } else { Vec::new() };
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
                capacity: room.capacity.max(most_unread(&turns, crossing.pass, crossing.chunks)),
                is_by_nccl: false,
            });
            rooms.push(room);
        }
        assert!(Simulator::new(schedule, &rooms).is_some(), "{} would deadlock", schedule.kind);
        let pipeline = ..self.device_map.layout.stages;
        links.extend(update::links(
            &self.replicas.stores[pipeline],
            &self.replicas.routines[pipeline],
            schedule.kind,
        ));
        links
    }
}

/// All that one chunk's programs for one entry are made from.
struct ChunkWork<'a> {
    graph: Graph,
    store: &'a Store,
    /// Ranges of positions.
    recomputed: Vec<Range<usize>>,
    saved: SavedResults,
    tile_bytes: Option<usize>,
    streaming: Streaming,
}

impl ChunkWork<'_> {
    /// `last_pass` is the one that adds the products to the weights' gradients.
    fn compile(self, last_pass: Pass) -> Arc<Compiled> {
        let mut graph = self.graph;
        if !self.recomputed.is_empty() {
            graph = graph.recomputing(&self.recomputed, self.saved);
        }
        if let Some(bytes) = self.tile_bytes {
            graph = graph.tiled(bytes);
        }
        let graph = graph.with_fp8_products();
        Arc::new(compile_streaming(&graph, &self.store.ports(&graph, last_pass), self.streaming))
    }
}
