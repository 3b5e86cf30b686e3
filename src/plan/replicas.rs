//! What the stages of all replicas and tensor ranks hold, and do between steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::devices::DeviceMap;
use super::link::{Link, Payload};
use super::memory::{Offloaded, Role, Store};
use super::schedule::Schedule;
use super::split::Chunks;
use super::update::{self, Bucket, Buckets, Detail, Exchange, Ring, Routines};
use super::workload::Workload;
use crate::graph::{Graph, MeshAxis};
use crate::tensor::DType;

#[derive(Default)]
pub struct Replicas {
    /// By stage of one replica: what the rest was made for.
    pub offloaded: Vec<Offloaded>,
    pub detail: Detail,
    /// By stage of one replica. Empty unless NCCL exchanges its shards.
    pub buckets: Vec<Arc<[Bucket]>>,
    /// This and the next two are by stage, for every replica and tensor rank.
    pub stores: Vec<Arc<Store>>,
    pub routines: Vec<Routines>,
    pub exchanges: Vec<Exchange>,
    pub ring_links: Vec<Link>,
}

/// One pipeline, as it would be with no replicas and nothing offloaded.
pub struct Pipeline<'a> {
    pub workload: &'a Workload<'a>,
    pub schedule: &'a Schedule,
    pub stores: &'a [Store],
    /// By entry.
    pub chunks: Vec<&'a Chunks>,
    pub detail: Detail,
}

impl Pipeline<'_> {
    /// Gives each replica of each stage its shard, and its part in their exchange, in which gradients
    /// travel as `dtype`.
    pub fn replicate(
        &self,
        device_map: &DeviceMap,
        offloaded: Vec<Offloaded>,
        dtype: DType,
    ) -> Replicas {
        let Self { workload, schedule, stores: wholes, detail, .. } = *self;
        let layout = device_map.layout;
        // Replicas that shard their weights have nothing left to exchange after the passes.
        let count = layout.replicas / layout.weight_shards();
        let shards = Vec::from_iter(wholes.iter().map(|x| x.shards(count, workload.optimizer)));
        let store = |index: usize| {
            let [replica, tensor_rank, stage] = layout.coordinates(index);
            let mut store = match layout.weight_shards() {
                1 => wholes[stage].laid_out(shards[stage][replica].clone(), offloaded[stage]),
                replicas => {
                    let own = wholes[stage].with_sharded_weights(replica, replicas);
                    own.laid_out(own.owned(), offloaded[stage])
                }
            };
            store.tensor_rank = tensor_rank;
            Arc::new(store)
        };
        let stores = Vec::from_iter((0..layout.count()).map(store));

        let mut replicas = Replicas {
            routines: vec![Routines::new(); stores.len()],
            exchanges: vec![Exchange::default(); stores.len()],
            ..Replicas::default()
        };
        for (stage, (first, shards)) in stores.iter().zip(&shards).enumerate() {
            let (graphs, lent) = (self.graphs_of(stage), self.lent_by(stage));
            let buckets = (count > 1 && device_map.processor(stage).has_nccl_collectives)
                .then(|| Buckets::new(first, shards, &graphs, &lent, dtype));
            let next = |index| layout.next(index, MeshAxis::Replicas);
            let is_by_nccl = |index| device_map.sends_by_nccl([index, next(index)]);
            let blocks = device_map.replicas_of(stage).any(is_by_nccl);
            let ring = buckets.is_none().then(|| Ring::new(first, shards, dtype, blocks));
            for index in device_map.replicas_of(stage) {
                let replica = layout.coordinates(index)[0] % count;
                let neighbours = [layout.previous(index, MeshAxis::Replicas), next(index)];
                let (exchange, added) = match (&buckets, &ring) {
                    (Some(buckets), _) => buckets.exchange(replica),
                    (None, ring) => {
                        ring.as_ref().expect("it has one").exchange(replica, neighbours)
                    }
                };
                let pipeline = &stores[index - stage..][..wholes.len()];
                let mut routines =
                    stores[index].routines(workload, stage, pipeline, schedule.kind, detail);
                routines.extend(added);
                routines.retain(|_, compiled| !compiled.forward.tasks.is_empty());
                (replicas.routines[index], replicas.exchanges[index]) = (routines, exchange);
                replicas.ring_links.extend(ring.as_ref().and_then(Ring::largest).map(|largest| {
                    Link::of_size([index, next(index)], Payload::Shards, largest, update::CAPACITY)
                }));
            }
            replicas.buckets.push(buckets.map(|x| x.buckets).unwrap_or_default());
        }
        Replicas { offloaded, detail, stores, ..replicas }
    }

    /// For each of a stage's chunks, the graphs of all entries.
    fn graphs_of(&self, stage: usize) -> BTreeMap<usize, Vec<&Graph>> {
        let own = (0..self.schedule.chunks).filter(|&chunk| self.schedule.stage_of(chunk) == stage);
        own.map(|chunk| (chunk, self.chunks.iter().map(|x| &x.graphs[chunk]).collect())).collect()
    }

    fn lent_by(&self, owner: usize) -> BTreeSet<&str> {
        let blocks = self.stores.iter().flat_map(|store| &store.blocks);
        blocks.filter(|(_, x)| x.role == Role::Borrowed { owner }).map(|x| x.0.as_str()).collect()
    }
}
