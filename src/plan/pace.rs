//! The estimated time of a plan's passes and of the end of its step, from its compiled programs.

use super::cost::{Beside, CostModel, LinkCost, nccl_rounds};
use super::devices::DeviceMap;
use super::link::Link;
use super::replicas::Replicas;
use super::result::ChunkPlan;
use super::schedule::Schedule;
use super::update::{BucketUse, ShardPart, UpdateAction, bucket_uses};
use super::workload::EntryId;
use crate::compile::Pass;

pub struct Pace<'a> {
    pub cost_model: &'a CostModel,
    pub device_map: &'a DeviceMap<'a>,
    pub schedule: &'a Schedule,
    pub replicas: &'a Replicas,
}

impl Pace<'_> {
    /// Sets the time of each chunk's passes, and gives the rest of each stage's step. `links` are those
    /// of one pipeline.
    pub fn estimate(&self, chunks: &mut [ChunkPlan], links: &[Link]) -> Vec<f64> {
        let Self { cost_model, device_map, schedule, .. } = *self;
        let stages = 0..device_map.layout.stages;
        let rings = Vec::from_iter(stages.clone().map(|stage| device_map.ring(cost_model, stage)));
        let mut updates = Vec::from_iter(stages.map(|stage| self.update(stage, rings[stage])));
        for link in links {
            let seconds = device_map.link(cost_model, link.stages).seconds(1, link.bytes() as f64);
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
            let stage = schedule.stage_of(index);
            let (on, ring) = (device_map.processor(stage), rings[stage]);
            let buckets = &self.replicas.buckets[stage];
            for pass in Pass::ALL {
                let program = chunk.entries[EntryId::MAIN.0].program(pass);
                let seconds = cost_model.program(on, program, ring, &[]);
                chunk.pass_seconds[pass as usize] += seconds;

                // Once a step, the pass also has its buckets beside it.
                let (mut starts, mut later) = (Vec::new(), Vec::new());
                for (at, usage) in
                    bucket_uses(buckets, index, program, pass, schedule.kind.last_pass())
                {
                    match usage {
                        BucketUse::Await(number) => {
                            later.push((at, Beside::Await(starts.len())));
                            starts.push((
                                0,
                                Beside::Start(self.moving(&buckets[number].weights, ring)),
                            ));
                        }
                        BucketUse::Reduce(number) => {
                            later.push((
                                at,
                                Beside::Start(self.moving(&buckets[number].gradients, ring)),
                            ));
                        }
                    }
                }
                if !later.is_empty() {
                    let beside = [starts, later].concat();
                    updates[stage] += cost_model.program(on, program, ring, &beside) - seconds;
                }
            }
        }
        updates
    }

    /// A stage's routines, and what it exchanges with its replicas while no pass runs.
    fn update(&self, stage: usize, ring: LinkCost) -> f64 {
        let on = self.device_map.processor(stage);
        let routines = self.replicas.routines[stage].iter().filter(|(x, _)| x.runs_each_step());
        let running = routines.map(|(_, x)| self.cost_model.program(on, &x.forward, ring, &[]));
        let exchange = &self.replicas.exchanges[stage];
        let actions = exchange.reduce_scatter.iter().chain(&exchange.all_gather);
        let moving = actions.map(|action| match action {
            UpdateAction::Send { places, .. } => {
                ring.seconds(0, places.iter().map(|place| place.bytes).sum::<usize>() as f64)
            }
            UpdateAction::Reduce(parts, _) | UpdateAction::Broadcast(parts) => {
                self.moving(parts, ring)
            }
            _ => 0.0,
        });
        let layout = self.device_map.layout;
        let hops = 2 * (layout.replicas / layout.weight_shards() - 1);
        running.chain(moving).sum::<f64>()
            + ring.seconds(if on.has_nccl_collectives { 0 } else { hops }, 0.0)
    }

    /// The time of one group that reduces or broadcasts these parts.
    fn moving(&self, parts: &[ShardPart], ring: LinkCost) -> f64 {
        let bytes: usize = parts.iter().map(|part| part.place.bytes).sum();
        ring.seconds(nccl_rounds(parts.len()) * (self.device_map.layout.replicas - 1), bytes as f64)
    }
}
