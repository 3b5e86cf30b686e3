//! The programs that work on a stage's arenas whole, between the passes of one step and the next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::builder::{RoutineBuilder, routine, streaming_routine};
use crate::compile::{Compiled, Place, Residence, Work};
use crate::graph::{MeshAxis, Moments, Port, Reduction, Value};
use crate::optimizer::{Direction, Optimizer, Update};
use crate::plan::link::{Link, Payload};
use crate::plan::memory::{
    Content, GRANULE, HeldWeight, Role, STATISTICS, Store, added_to, at, overlap,
};
use crate::plan::schedule::Kind;
use crate::plan::workload::Workload;
use crate::tensor::{DType, Division};

/// Nothing hides the first piece's fetch or the last one's eviction, so there are many.
const STREAMED_PIECES: usize = 64;
/// About three pieces have windows at once, of up to 26 bytes an element.
const LONGEST_STREAMED_PIECE: usize = 1 << 24;
/// The most gradients that one all-reduce takes, since its result needs scratch memory.
const LONGEST_AGREED_PIECE: usize = 1 << 22;

/// How much of a stage's routines is compiled.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Detail {
    /// Enough to tell whether a plan cannot fit. It leaves out the optimizer's, which take longest to
    /// compile when they stream, and seldom need as much scratch memory as the passes.
    #[default]
    Draft,
    Full,
}

pub type Routines = BTreeMap<Routine, Arc<Compiled>>;

impl Store {
    /// The routines of stage number `stage`, leaving out those that have nothing to do.
    pub(crate) fn routines(
        &self,
        workload: &Workload,
        stage: usize,
        stores: &[Arc<Store>],
        schedule: Kind,
        detail: Detail,
    ) -> Routines {
        let Some(optimizer) = workload.optimizer else { return BTreeMap::new() };
        let shard = &self.shard;
        let trained = self.trained();
        let mut routines = BTreeMap::new();

        // The pieces of the gradients that their update zeroes.
        let mut cleared = Vec::new();
        let updated =
            Vec::from_iter(self.parameters().filter(|x| !overlap(&x.span, shard).is_empty()));
        for run in updated.chunk_by(|a, b| a.group == b.group).filter(|_| detail == Detail::Full) {
            let group = run[0].group;
            let span = overlap(&(run[0].span.start..run[run.len() - 1].span.end), shard);
            let pieces = self.streamed_pieces(&span);
            let apply = streaming_routine(self, pieces.len(), |r| {
                let zeroes = |piece: &&Range<usize>| self.apply(r, optimizer, group, piece);
                cleared.extend(pieces.iter().filter(zeroes).cloned());
            });
            let kernels = apply.forward.tasks.iter().filter(|x| matches!(x.work, Work::Kernel(_)));
            assert!(kernels.count() <= pieces.len(), "an update in place is one kernel");
            routines.insert(Routine::Apply(group), apply);
            if optimizer.finishes(group) {
                // Replicas that share a block gather it together, even if they hold none of some weight.
                let all = Vec::from_iter(self.parameters().filter(|x| x.group == group));
                let blocks: Vec<_> = match self.weight_shards {
                    1 => run.split_inclusive(|x| x.span.end.is_multiple_of(GRANULE)).collect(),
                    _ => all.chunk_by(|_, next| next.offset_in_block > 0).collect(),
                };
                let finish = streaming_routine(self, run.len(), |r| {
                    blocks.iter().for_each(|block| self.finish(r, optimizer, block));
                });
                routines.insert(Routine::Finish(group), finish);
            }
        }
        let follow = routine(self, |r| self.follow(r, workload.micro_batches()));
        routines.insert(Routine::Apply(STATISTICS), follow);
        if workload.tensor > 1 {
            routines.insert(Routine::Agree, routine(self, |r| self.agree(r, workload.tensor)));
        }
        let pieces = if detail == Detail::Full { self.streamed_pieces(shard) } else { Vec::new() };
        let measure = |r: &mut RoutineBuilder| pieces.iter().for_each(|x| self.measure(r, x));
        routines.insert(Routine::Measure, streaming_routine(self, pieces.len(), measure));

        let mut piecewise =
            |name, spans: &[Range<usize>], build: &dyn Fn(&mut RoutineBuilder, &Range<usize>)| {
                let pieces = spans.iter().flat_map(|span| self.segments.pieces(span));
                routines.insert(name, routine(self, |r| pieces.for_each(|piece| build(r, &piece))));
            };
        let clear = |r: &mut RoutineBuilder, piece: &Range<usize>| {
            r.write(Content::Gradient, piece, r.graph.full(&[piece.len()], 0.0));
        };
        let round = |r: &mut RoutineBuilder, piece: &Range<usize>| r.renew_compute_copy(piece);
        let carry = |r: &mut RoutineBuilder, piece: &Range<usize>| {
            let latest = r.latest(piece);
            r.write(Content::Master, piece, latest);
            r.write_compute_copy(piece, latest);
        };
        let all = std::slice::from_ref(&trained);
        piecewise(Routine::Clear, &gaps(&trained, &cleared), &clear);
        piecewise(Routine::ClearUpdated, &cleared, &clear);
        piecewise(Routine::RoundAll, all, &round);
        piecewise(Routine::RoundReceived, &gaps(&trained, std::slice::from_ref(shard)), &round);
        if schedule.versions() > 1 {
            piecewise(Routine::Carry, all, &carry);
        }

        for (borrower, store) in stores.iter().enumerate() {
            let merge = routine(self, |r| {
                for HeldWeight { name, span, .. } in
                    store.with_role(Role::Borrowed { owner: stage })
                {
                    let sent = r.graph.input(name, &[span.len()], DType::F32);
                    r.output(added_to(self.place(Content::Gradient, &self.find(name).span)), sent);
                }
            });
            routines.insert(Routine::Merge(borrower), merge);
        }
        routines.retain(|_, compiled| !compiled.forward.tasks.is_empty());
        routines
    }

    /// `span` in pieces that each lie in one segment. Those with any content on the host are short
    /// enough for their transfers to overlap.
    fn streamed_pieces(&self, span: &Range<usize>) -> Vec<Range<usize>> {
        let on_host = self.segments.iter().filter(|x| x.place.residence == Residence::Host);
        let on_host = Vec::from_iter(on_host.map(|segment| &segment.span));
        let streamed = (self.trained().len() / STREAMED_PIECES).next_multiple_of(GRANULE);
        let cut = |piece: Range<usize>| {
            let size = match on_host.iter().any(|span| span.contains(&piece.start)) {
                true => streamed.clamp(4 * GRANULE, LONGEST_STREAMED_PIECE),
                false => piece.len(),
            };
            piece.clone().step_by(size).map(move |start| start..piece.end.min(start + size))
        };
        self.segments.pieces(span).into_iter().flat_map(cut).collect()
    }

    /// Gives all `ranks` the same gradients for the whole weights in the shard. Theirs are equal already
    /// unless their devices round differently, and the largest of equal numbers changes nothing.
    fn agree(&self, r: &mut RoutineBuilder, ranks: usize) {
        let owned = Vec::from_iter(self.with_role(Role::Owned));
        let runs = owned.split(|weight| weight.division.is_some()).filter(|run| !run.is_empty());
        let spans = runs.map(|run| run[0].span.start..run[run.len() - 1].span.end);
        for piece in spans.flat_map(|span| self.segments.pieces(&overlap(&span, &self.shard))) {
            for start in piece.clone().step_by(LONGEST_AGREED_PIECE) {
                let span = start..piece.end.min(start + LONGEST_AGREED_PIECE);
                let agreed = r.read(Content::Gradient, &span).all_reduce(Reduction::Max, ranks);
                r.write(Content::Gradient, &span, agreed);
            }
        }
    }

    /// Sums the squares of each granule of a piece of the gradients.
    fn measure(&self, r: &mut RoutineBuilder, piece: &Range<usize>) {
        let g = r.read(Content::Gradient, piece).reshape(&[piece.len() / GRANULE, GRANULE]);
        // A statistic adds nothing to the norm, unless it is not finite.
        let factor = match self.weights.iter().find(|weight| weight.is_statistic()) {
            Some(first) => {
                g.flat_index().less(first.span.start as i64 - piece.start as i64).select(g, 0.0)
            }
            None => g,
        };
        r.output(at(self.squares(piece)), (g * factor).sum(&[1]));
    }

    /// The update of a piece of one group. For LAMB and Muon, it leaves a direction in place of the
    /// gradients. Returns whether it zeroes them.
    fn apply(
        &self,
        r: &mut RoutineBuilder,
        optimizer: &Optimizer,
        group: usize,
        piece: &Range<usize>,
    ) -> bool {
        let moments = (0..optimizer.states_in(group)).map(|i| r.read(Content::Moment(i), piece));
        let moments = Vec::from_iter(moments);
        let gradients = r.read(Content::Gradient, piece);
        let latest = r.latest(piece);
        let (update, moments) =
            optimizer.update(group, latest, gradients, &moments, r.coefficients());
        let is_on_host = self.place(Content::Gradient, piece).residence == Residence::Host;
        let zeroes = is_on_host && matches!(update, Update::Weights(_));
        match update {
            Update::Weights(weights) => r.write_weights(piece, weights),
            Update::Direction(direction) => r.write(Content::Gradient, piece, direction),
        }
        (0..).zip(moments).for_each(|(index, moment)| r.write_moment(index, piece, moment));
        if zeroes {
            // As a product, the zeros join this kernel, and go to the host while the gradients come
            // from it. Gradients that are not finite are never applied.
            r.write(Content::Gradient, piece, gradients * 0.0);
        }
        zeroes
    }

    /// Moves each weight of a `block` along its direction. A block starts on a granule, as a port must.
    fn finish<'g>(&self, r: &mut RoutineBuilder<'g>, optimizer: &Optimizer, block: &[&HeldWeight]) {
        let span = block[0].span.start..block[block.len() - 1].span.end;
        let shards = Division { axis: 0, width: span.len(), ranks: self.weight_shards };
        let gathered = |x: Value<'g>| {
            if shards.ranks > 1 { x.all_gather(shards, MeshAxis::Replicas) } else { x }
        };
        let wholes = [r.latest(&span), r.read(Content::Gradient, &span)].map(gathered);
        let coefficients = r.coefficients();
        let dtype = self.narrow.unwrap_or(DType::F32);
        let moved = |held: &&HeldWeight| {
            let start = held.offset_in_block - block[0].offset_in_block;
            let own = start..start + held.padded_shape.iter().product::<usize>();
            let own_pieces = wholes.map(|x| x.slice(0, own.clone()).reshape(&held.padded_shape));
            let [weights, values] =
                own_pieces.map(|x| held.division.map_or(x, |d| x.all_gather(d, MeshAxis::Tensor)));
            let direction = Direction { values, shape: &held.shape, product_dtype: dtype };
            let moved = optimizer.finish(held.group, weights, direction, coefficients);
            let own_piece =
                |division| moved.piece(division, r.graph.scalar(self.tensor_rank as i64));
            held.division.map_or(moved, own_piece).reshape(&[own.len()])
        };
        let mut moved = Value::concat(&Vec::from_iter(block.iter().map(moved)), 0);
        if shards.ranks > 1 {
            let padded = moved.pad(0, 0, shards.round() - moved.elements(), 0.0);
            moved = padded.piece(shards, r.graph.scalar(self.replica as i64));
        }
        r.write_weights(&span, moved);
    }

    /// Moves the shard's running statistics and buffers by what a step of so many micro-batches saw.
    fn follow(&self, r: &mut RoutineBuilder, micro_batches: usize) {
        let is_own = |x: &&HeldWeight| x.role == Role::Owned && self.shard.contains(&x.span.start);
        let is_buffer = |x: &&HeldWeight| {
            x.is_statistic() && !self.running.iter().any(|running| running.holds(&x.name))
        };
        for HeldWeight { span, .. } in self.weights.iter().filter(is_own).filter(is_buffer) {
            let moved = r.latest(span) + r.read(Content::Gradient, span) / micro_batches as f64;
            r.write_weights(span, moved);
        }
        for running in &self.running {
            let owned = |name: &str| self.blocks.get(name).filter(is_own).map(|x| &x.span);
            let Some((mean, variance)) = owned(&running.mean).zip(owned(&running.variance)) else {
                continue;
            };
            let latest = Moments { mean: r.latest(mean), variance: r.latest(variance) };
            let [current, sums] = [Content::Master, Content::Gradient].map(|content| Moments {
                mean: r.read(content, mean),
                variance: r.read(content, variance),
            });
            let moved = running.update([latest, current, sums], micro_batches);
            r.write(Content::Master, mean, moved.mean);
            r.write(Content::Master, variance, moved.variance);
        }
    }

    fn find(&self, name: &str) -> &HeldWeight {
        self.weights.iter().find(|weight| weight.name == name).expect("an owner holds its weight")
    }
}

/// What is left of `whole` without these `parts` of it, which are in order.
pub(super) fn gaps(whole: &Range<usize>, parts: &[Range<usize>]) -> Vec<Range<usize>> {
    let starts = [whole.start].into_iter().chain(parts.iter().map(|part| part.end));
    let ends = parts.iter().map(|part| part.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).collect()
}

/// For each stage that borrows weights from another: a link for the gradients, and one back.
pub fn links(stores: &[Arc<Store>], routines: &[Routines], schedule: Kind) -> Vec<Link> {
    let mut links = Vec::new();
    for (owner, routines) in routines.iter().enumerate() {
        for (routine, merge) in routines {
            let Routine::Merge(borrower) = *routine else { continue };
            let (ours, theirs) = (&stores[owner], &stores[borrower]);
            let places = |place: &dyn Fn(&HeldWeight) -> Place| {
                theirs.with_role(Role::Borrowed { owner }).map(place).collect()
            };
            links.push(Link {
                stages: [borrower, owner],
                payload: Payload::WeightGradients,
                sources: places(&|slot| theirs.place(Content::Gradient, &slot.span)),
                targets: places(&|slot| merge.places[&Port::from(&slot.name)]),
                capacity: schedule.versions(),
                is_by_nccl: false,
            });
            links.push(Link {
                stages: [owner, borrower],
                payload: Payload::Weights,
                sources: places(&|slot| ours.place(Content::Master, &ours.find(&slot.name).span)),
                targets: places(&|slot| theirs.place(Content::Master, &slot.span)),
                capacity: schedule.versions(),
                is_by_nccl: false,
            });
        }
    }
    links
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Routine {
    /// Adds the gradients that this stage sent for the weights that it borrows.
    Merge(usize),
    /// Rounds the piece of the gradients that starts at this element, for the other replicas.
    Narrow(usize),
    /// Takes in the other replicas' sum for the piece that starts at this element.
    Join(usize),
    /// Keeps a tensor group's copies of its whole weights from drifting apart.
    Agree,
    /// Sums the squares of each granule of the shard's gradients.
    Measure,
    /// The optimizer's update of the shard's weights in one of its groups, or that of the statistics.
    Apply(usize),
    /// The rest of a group's update, if it goes tensor by tensor.
    Finish(usize),
    /// In place of an update that is skipped: copies the latest version of the weights.
    Carry,
    /// Zeroes the gradients, but for those that an update zeroes itself.
    Clear,
    /// In place of an update that is skipped: zeroes those others.
    ClearUpdated,
    /// Renews the compute copy of every trained weight.
    RoundAll,
    /// Renews the compute copy of the weights that other stages or replicas have updated.
    RoundReceived,
    /// Renews the compute copy of one bucket, which the last leaves out.
    RoundBucket(usize),
}

impl Routine {
    pub fn runs_each_step(self) -> bool {
        !matches!(self, Self::RoundAll | Self::Carry | Self::ClearUpdated)
    }
}
