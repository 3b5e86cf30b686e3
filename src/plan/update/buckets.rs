//! How NCCL adds up the gradients of a stage's replicas, and shares their new weights.
//!
//! A chunk's weights make a few *buckets*, in the order of its layers. Each is reduce-scattered as soon
//! as a step's last pass is done with it, and the next step's first pass waits only until each has been
//! gathered:
//!
//! ```text
//! passes │ last backward:  3  2  1 │   │ update │   │ first forward:  1  2  3 │
//! NCCL   │         reduce:    3  2   1 │        │ gather:  1  2  3 │
//! ```
//!
//! The shards are those of the ring, so their parts of a bucket are not equal, as `ncclReduceScatter`
//! would need. Each part is reduced to its replica and broadcast from there, in one group and in place.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::actions::{Exchange, ShardPart, UpdateAction};
use super::builder::{RoutineBuilder, routine};
use super::routines::{Routine, Routines, gaps};
use crate::compile::{Arena, Compiled, Pass, Phase, Place, Program, Work};
use crate::graph::{Graph, Op};
use crate::plan::memory::{Content, Role, Store, at, overlap};
use crate::plan::split::is_work;
use crate::tensor::DType;

/// Nothing hides the last bucket's reduction, but each bucket cuts a pass's CUDA graph in two.
pub const BUCKETS_IN_A_CHUNK: usize = 8;

/// The most gradients that are rounded at once, in scratch memory.
const LONGEST_ROUNDED_PIECE: usize = 1 << 25;

#[derive(Debug)]
pub struct Bucket {
    pub chunk: usize,
    /// Empty if the gradients are rounded to travel, which takes the passes' scratch memory.
    pub gradients: Vec<ShardPart>,
    pub weights: Vec<ShardPart>,
    compute_copies: Vec<Place>,
}

/// What a pass does with a bucket before one of its tasks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BucketUse {
    /// Waits for its new weights.
    Await(usize),
    /// Starts to reduce its gradients, if the pass is the chunk's last in the step.
    Reduce(usize),
}

/// The buckets of one stage, and the rest of its weights.
pub struct Buckets<'a> {
    store: &'a Store,
    shards: &'a [Range<usize>],
    pub buckets: Arc<[Bucket]>,
    /// What several chunks or stages add to, and running statistics. They are exchanged between steps.
    rest: Vec<Range<usize>>,
    /// The pieces whose gradients are rounded to travel, and the type that they travel in.
    rounded: Vec<(usize, Range<usize>)>,
    dtype: DType,
    /// Those that all replicas run.
    routines: Routines,
}

impl<'a> Buckets<'a> {
    /// `chunks` has the graphs of each of the stage's chunks, and `lent` the weights that other stages
    /// borrow.
    pub fn new(
        store: &'a Store,
        shards: &'a [Range<usize>],
        chunks: &BTreeMap<usize, Vec<&Graph>>,
        lent: &BTreeSet<&str>,
        dtype: DType,
    ) -> Self {
        let read = Vec::from_iter(chunks.values().map(|graphs| first_reads(graphs)));
        let (mut buckets, mut routines, mut taken) = (Vec::new(), Routines::new(), Vec::new());
        for (&chunk, own) in chunks.keys().zip(&read) {
            let mut blocks = Vec::from_iter(store.blocks.iter().filter(|(name, block)| {
                block.role == Role::Owned
                    && !block.is_statistic()
                    && !lent.contains(name.as_str())
                    && own.contains_key(*name)
                    && read.iter().filter(|x| x.contains_key(*name)).count() == 1
            }));
            blocks.sort_by_key(|(name, _)| own[*name]);
            let spans = Vec::from_iter(blocks.into_iter().map(|(_, block)| block.span.clone()));
            for spans in even_runs(&spans).into_iter().map(merged) {
                let parts = |content| parts(store, shards, content, &spans);
                routines.insert(Routine::RoundBucket(buckets.len()), rounding(store, &spans));
                buckets.push(Bucket {
                    chunk,
                    gradients: if dtype.is_narrow() {
                        Vec::new()
                    } else {
                        parts(Content::Gradient)
                    },
                    weights: parts(Content::Master),
                    compute_copies: Vec::from_iter(
                        spans.iter().flat_map(|span| store.places(Content::ComputeCopy, span)),
                    ),
                });
                taken.extend(spans);
            }
        }
        let taken = merged(&taken);
        routines.insert(Routine::RoundReceived, rounding(store, &gaps(&store.trained(), &taken)));

        let mut rounded = Vec::new();
        for (replica, shard) in shards.iter().enumerate().filter(|_| dtype.is_narrow()) {
            for (_, span) in store.segments.within(Content::Gradient, shard) {
                let starts = span.clone().step_by(LONGEST_ROUNDED_PIECE);
                rounded
                    .extend(starts.map(|x| (replica, x..span.end.min(x + LONGEST_ROUNDED_PIECE))));
            }
        }
        for (_, piece) in &rounded {
            let narrow = routine(store, |r| {
                let gradients = r.read(Content::Gradient, piece).cast(dtype);
                r.output(at(in_scratch(piece, dtype)), gradients);
            });
            routines.insert(Routine::Narrow(piece.start), narrow);
        }
        let rest = gaps(&store.owned(), &taken);
        Self { store, shards, buckets: buckets.into(), rest, rounded, dtype, routines }
    }

    /// What one replica does between steps, and the routines for that. Some of those may be empty.
    pub fn exchange(&self, replica: usize) -> (Exchange, Routines) {
        let Self { store, shards, dtype, .. } = *self;
        let (mut reduce_scatter, mut routines) = (Vec::new(), self.routines.clone());
        for &(owner, ref piece) in &self.rounded {
            let place = in_scratch(piece, dtype);
            reduce_scatter.push(UpdateAction::Run(Routine::Narrow(piece.start)));
            reduce_scatter
                .push(UpdateAction::Reduce(vec![ShardPart { replica: owner, place }], dtype));
            if owner == replica {
                let widen = routine(store, |r| {
                    let sum = r.input(place, dtype);
                    r.write(Content::Gradient, piece, sum);
                });
                routines.insert(Routine::Join(piece.start), widen);
                reduce_scatter.push(UpdateAction::Run(Routine::Join(piece.start)));
            }
        }
        let rest =
            |content| Some(parts(store, shards, content, &self.rest)).filter(|x| !x.is_empty());
        let gradients = rest(Content::Gradient).filter(|_| !dtype.is_narrow());
        reduce_scatter.extend(gradients.map(|parts| UpdateAction::Reduce(parts, dtype)));
        let all_gather = Vec::from_iter(rest(Content::Master).map(UpdateAction::Broadcast));
        (Exchange { reduce_scatter, all_gather }, routines)
    }
}

/// What one of a chunk's programs does with the stage's `buckets`, each before the task at an index.
/// Every entry takes them in the same order, since replicas may be running different entries.
pub fn bucket_uses(
    buckets: &[Bucket],
    chunk: usize,
    program: &Program,
    pass: Pass,
    last_pass: Pass,
) -> Vec<(usize, BucketUse)> {
    let own = || buckets.iter().enumerate().filter(|(_, bucket)| bucket.chunk == chunk);
    let places = |bucket: &Bucket| match pass {
        Pass::Forward => {
            let weights = bucket.weights.iter().map(|part| part.place);
            Vec::from_iter(weights.chain(bucket.compute_copies.iter().copied()))
        }
        _ if pass == last_pass => bucket.gradients.iter().map(|part| part.place).collect(),
        _ => Vec::new(),
    };
    let key = |place: Place, at| (place.arena, place.residence, at);
    let by_end = BTreeMap::from_iter(own().flat_map(|(number, bucket)| {
        places(bucket).into_iter().map(move |x| (key(x, x.end()), (x.offset_bytes, number)))
    }));
    // The tasks that use each bucket, from the first to the last.
    let count = program.tasks.len();
    let mut uses = BTreeMap::from_iter(by_end.values().map(|&(_, number)| (number, count..0)));
    let (mut cuts, mut under_way) = (vec![0], 0);
    for (index, task) in program.tasks.iter().enumerate() {
        for &place in &task.arguments {
            let later = by_end.range(key(place, place.offset_bytes + 1)..=key(place, usize::MAX));
            for (_, (_, number)) in later.take_while(|(_, (start, _))| *start < place.end()) {
                uses.entry(*number).and_modify(|x| *x = x.start.min(index)..index + 1);
            }
        }
        // A program cannot be cut while a transfer is under way.
        if let Work::Transfer(transfer) = task.work {
            under_way += if transfer.phase == Phase::Start { 1 } else { -1 };
        }
        cuts.extend((under_way == 0).then_some(index + 1));
    }

    let (mut first, mut end) = (count, 0);
    let mut found = Vec::from_iter(uses.into_iter().rev().map(|(number, tasks)| {
        (first, end) = (first.min(tasks.start), end.max(tasks.end));
        match pass {
            Pass::Forward => {
                (cuts[cuts.partition_point(|&x| x <= first) - 1], BucketUse::Await(number))
            }
            _ => (cuts[cuts.partition_point(|&x| x < end)], BucketUse::Reduce(number)),
        }
    }));
    if pass == Pass::Forward {
        found.reverse();
    }
    found
}

/// For each weight of some graphs, the earliest position of any work that reads it.
fn first_reads(graphs: &[&Graph]) -> BTreeMap<String, usize> {
    let mut first = BTreeMap::new();
    for value in graphs.iter().flat_map(|graph| graph.live()) {
        if let Some(name) = value.weight_name() {
            first.entry(name).or_insert(usize::MAX);
        }
        for input in value.inputs().into_iter().filter(|_| is_work(value)).map(|x| x.unmoved()) {
            let stored = if let Op::Cast(_) = input.op() { input.input(0) } else { input };
            if let Some(position) = stored.weight_name().and_then(|name| first.get_mut(&name)) {
                *position = value.position().min(*position);
            }
        }
    }
    first
}

/// At most [`BUCKETS_IN_A_CHUNK`] runs of `spans`, of about equal sizes.
fn even_runs(spans: &[Range<usize>]) -> Vec<&[Range<usize>]> {
    let size = spans.iter().map(Range::len).sum::<usize>().div_ceil(BUCKETS_IN_A_CHUNK);
    let mut start = 0;
    let joins = |before: &Range<usize>, _: &_| {
        start += before.len();
        (start - before.len()) / size == start / size
    };
    spans.chunk_by(joins).collect()
}

/// The same elements in order, in as few spans as possible.
fn merged(spans: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut spans = spans.to_vec();
    spans.sort_by_key(|span| span.start);
    spans.chunk_by(|a, b| a.end == b.start).map(|x| x[0].start..x[x.len() - 1].end).collect()
}

fn parts(
    store: &Store,
    shards: &[Range<usize>],
    content: Content,
    spans: &[Range<usize>],
) -> Vec<ShardPart> {
    let mut parts = Vec::new();
    for span in spans {
        for (replica, shard) in shards.iter().enumerate() {
            let places = store.places(content, &overlap(span, shard));
            parts.extend(places.into_iter().map(|place| ShardPart { replica, place }));
        }
    }
    parts
}

/// Renews the compute copy of `spans`. It takes no scratch memory, so it can run within a pass.
fn rounding(store: &Store, spans: &[Range<usize>]) -> Arc<Compiled> {
    let pieces = spans.iter().flat_map(|span| store.segments.pieces(span));
    routine(store, |r: &mut RoutineBuilder| pieces.for_each(|piece| r.renew_compute_copy(&piece)))
}

fn in_scratch(piece: &Range<usize>, dtype: DType) -> Place {
    Place::on_device(Arena::Scratch, 0, piece.len() * dtype.bytes())
}
