//! The programs that work on a stage's arenas whole, between the passes of one step and the next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::compile::{Arena, Compiled, Place, PortBinding, PortBindings, compile};
use crate::graph::{Graph, Moments, Port, Value};
use crate::optimizer::{Optimizer, Update};
use crate::plan::link::{Link, Payload};
use crate::plan::memory::{GRANULE, HeldWeight, Role, STATISTICS, Store, added_to, at, overlap};
use crate::plan::schedule::Kind;
use crate::plan::workload::Workload;
use crate::tensor::DType;

impl Store {
    /// The routines of stage number `stage`, leaving out those that have nothing to do.
    pub(crate) fn routines(
        &self,
        workload: &Workload,
        stage: usize,
        stores: &[Store],
        schedule: Kind,
    ) -> BTreeMap<Routine, Arc<Compiled>> {
        let Some(optimizer) = workload.optimizer else { return BTreeMap::new() };
        let shard = &self.shard;
        let trained = self.trained();
        let mut routines = BTreeMap::from([
            (
                Routine::Measure,
                routine(|r| {
                    let g = r
                        .read(self.place(Arena::Gradients, shard))
                        .reshape(&[shard.len() / GRANULE, GRANULE]);
                    // A statistic adds nothing to the norm, unless it is not finite.
                    let factor = match self.weights.iter().find(|slot| slot.is_statistic()) {
                        Some(first) => g
                            .flat_index()
                            .less((first.span.start - shard.start) as i64)
                            .select(g, 0.0),
                        None => g,
                    };
                    r.write(at(self.squares()), (g * factor).sum(&[1]));
                }),
            ),
            (
                Routine::Clear,
                routine(|r| {
                    r.write(
                        at(self.place(Arena::Gradients, &trained)),
                        r.graph.full(&[trained.len()], 0.0),
                    );
                }),
            ),
            (Routine::RoundAll, routine(|r| self.round(r, &trained, None))),
            (
                Routine::RoundReceived,
                routine(|r| {
                    let received = [0..shard.start, shard.end..trained.end];
                    received
                        .iter()
                        .filter(|x| !x.is_empty())
                        .for_each(|span| self.round(r, span, None));
                }),
            ),
        ]);
        routines.insert(
            Routine::Apply(STATISTICS),
            routine(|r| self.follow(r, workload.micro_batches())),
        );
        let updated =
            Vec::from_iter(self.parameters().filter(|x| !overlap(&x.span, shard).is_empty()));
        for run in updated.chunk_by(|a, b| a.group == b.group) {
            let (group, span) = (run[0].group, run[0].span.start..run[run.len() - 1].span.end);
            let apply = routine(|r| self.apply(r, optimizer, group, overlap(&span, shard)));
            assert!(apply.forward.tasks.len() <= 1, "an update in place is one kernel");
            routines.insert(Routine::Apply(group), apply);
            if optimizer.finishes(group) {
                let finish = routine(|r| {
                    let blocks = run.split_inclusive(|slot| slot.span.end.is_multiple_of(GRANULE));
                    blocks.for_each(|block| self.finish(r, optimizer, block));
                });
                routines.insert(Routine::Finish(group), finish);
            }
        }
        for (borrower, store) in stores.iter().enumerate() {
            let merge = routine(|r| {
                for HeldWeight { name, span, .. } in
                    store.with_role(Role::Borrowed { owner: stage })
                {
                    let sent = r.graph.input(name, &[span.len()], DType::F32);
                    r.write(added_to(self.place(Arena::Gradients, &self.find(name).span)), sent);
                }
            });
            routines.insert(Routine::Merge(borrower), merge);
        }
        if schedule.versions() > 1 {
            routines.insert(
                Routine::Carry,
                routine(|r| {
                    let latest = r.read(self.place(Arena::LatestWeights, &trained));
                    r.write(at(self.place(Arena::Weights, &trained)), latest);
                    self.round(r, &trained, Some(latest));
                }),
            );
        }
        routines.retain(|_, compiled| !compiled.forward.tasks.is_empty());
        routines
    }

    /// The update of one group. For LAMB and Muon, it leaves a direction in place of the gradients.
    fn apply(
        &self,
        r: &mut RoutineBuilder,
        optimizer: &Optimizer,
        group: usize,
        owned: Range<usize>,
    ) {
        let states = 0..optimizer.states_in(group);
        let places: Vec<_> = states.map(|i| self.state_place(i, &owned)).collect();
        let state: Vec<_> = places.iter().map(|&place| r.read(place)).collect();
        let gradients = r.read(self.place(Arena::Gradients, &owned));
        let latest = r.read(self.place(Arena::LatestWeights, &owned));
        let (update, state) =
            optimizer.update(group, latest, gradients, &state, r.read(self.coefficients()));
        let (arena, values) = match update {
            Update::Weights(weights) => (Arena::Weights, weights),
            Update::Direction(direction) => (Arena::Gradients, direction),
        };
        r.write(at(self.place(arena, &owned)), values);
        places.into_iter().zip(state).for_each(|(place, state)| r.write(at(place), state));
        if arena == Arena::Weights {
            self.round(r, &owned, Some(values));
        }
    }

    /// Moves each weight of a `block` along its direction. A block starts on a granule, as a port must.
    fn finish(&self, r: &mut RoutineBuilder, optimizer: &Optimizer, block: &[&HeldWeight]) {
        let span = block[0].span.start..block[block.len() - 1].span.end;
        let wholes = [Arena::LatestWeights, Arena::Gradients].map(|x| r.read(self.place(x, &span)));
        let coefficients = r.read(self.coefficients());
        let dtype = self.narrow.unwrap_or(DType::F32);
        let moved = |slot: &&HeldWeight| {
            let start = slot.span.start - span.start;
            let own = start..start + slot.padded_shape.iter().product::<usize>();
            let values = wholes.map(|x| x.slice(0, own.clone()).reshape(&slot.padded_shape));
            let weights = optimizer.finish(slot.group, values, (&slot.shape, dtype), coefficients);
            weights.reshape(&[own.len()])
        };
        let weights = Value::concat(&Vec::from_iter(block.iter().map(moved)), 0);
        r.write(at(self.place(Arena::Weights, &span)), weights);
        self.round(r, &span, Some(weights));
    }

    /// Moves the shard's running statistics and buffers by what a step of so many micro-batches saw.
    fn follow(&self, r: &mut RoutineBuilder, micro_batches: usize) {
        let is_own =
            |slot: &&HeldWeight| slot.role == Role::Owned && self.shard.contains(&slot.span.start);
        let is_buffer = |slot: &&HeldWeight| {
            slot.is_statistic() && !self.running.iter().any(|running| running.holds(&slot.name))
        };
        for HeldWeight { span, .. } in self.weights.iter().filter(is_own).filter(is_buffer) {
            let [latest, gaps] =
                [Arena::LatestWeights, Arena::Gradients].map(|x| r.read(self.place(x, span)));
            let moved = latest + gaps / micro_batches as f64;
            r.write(at(self.place(Arena::Weights, span)), moved);
            self.round(r, span, Some(moved));
        }
        for running in &self.running {
            let owned = |name: &str| self.blocks.get(name).filter(is_own);
            let Some((mean, variance)) = owned(&running.mean).zip(owned(&running.variance)) else {
                continue;
            };
            let places = |arena| [mean, variance].map(|slot| self.place(arena, &slot.span));
            let read = [Arena::LatestWeights, Arena::Weights, Arena::Gradients].map(|arena| {
                let [mean, variance] = places(arena).map(|place| r.read(place));
                Moments { mean, variance }
            });
            let (moved, [mean, variance]) =
                (running.update(read, micro_batches), places(Arena::Weights));
            r.write(at(mean), moved.mean);
            r.write(at(variance), moved.variance);
        }
    }

    /// Writes the narrow copy of a span of the weights, which are `updated` or else as they lie.
    fn round<'g>(
        &self,
        r: &mut RoutineBuilder<'g>,
        span: &Range<usize>,
        updated: Option<Value<'g>>,
    ) {
        if let Some(narrow) = self.narrow {
            let weights = updated.unwrap_or_else(|| r.read(self.place(Arena::Weights, span)));
            r.write(at(self.place(Arena::NarrowWeights, span)), weights.cast(narrow));
        }
    }

    fn find(&self, name: &str) -> &HeldWeight {
        self.weights.iter().find(|slot| slot.name == name).expect("an owner holds its weight")
    }
}

/// For each stage that borrows weights from another: a link for the gradients, and one back.
pub fn links(
    stores: &[Store],
    routines: &[BTreeMap<Routine, Arc<Compiled>>],
    schedule: Kind,
) -> Vec<Link> {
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
                sources: places(&|slot| theirs.place(Arena::Gradients, &slot.span)),
                targets: places(&|slot| merge.places[&Port::from(&slot.name)]),
                capacity: schedule.versions(),
            });
            links.push(Link {
                stages: [owner, borrower],
                payload: Payload::Weights,
                sources: places(&|slot| ours.place(Arena::Weights, &ours.find(&slot.name).span)),
                targets: places(&|slot| theirs.place(Arena::Weights, &slot.span)),
                capacity: schedule.versions(),
            });
        }
    }
    links
}

/// Compiles what `build` reads from and writes to fixed places.
pub fn routine(build: impl FnOnce(&mut RoutineBuilder)) -> Arc<Compiled> {
    let graph = Graph::new();
    let mut builder = RoutineBuilder { graph: &graph, ports: PortBindings::new() };
    build(&mut builder);
    Arc::new(compile(&graph, &builder.ports))
}

pub struct RoutineBuilder<'g> {
    pub graph: &'g Graph,
    ports: PortBindings,
}

impl<'g> RoutineBuilder<'g> {
    pub fn read(&mut self, place: Place) -> Value<'g> {
        self.graph.input(self.bind(at(place)), &[place.bytes / 4], DType::F32)
    }

    pub fn write(&mut self, binding: PortBinding, value: Value<'g>) {
        self.graph.set_output(self.bind(binding), value);
    }

    fn bind(&mut self, binding: PortBinding) -> Port {
        let port = Port::Numbered(self.ports.len());
        self.ports.insert(port.clone(), binding);
        port
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Routine {
    /// Adds the gradients that this stage sent for the weights that it borrows.
    Merge(usize),
    /// Rounds the piece of the gradients that starts at this element, for the next replica.
    Narrow(usize),
    /// Adds the previous replica's sum for the piece that starts at this element.
    Join(usize),
    /// Sums the squares of each granule of the shard's gradients.
    Measure,
    /// The optimizer's update of the shard's weights in one of its groups, or that of the statistics.
    Apply(usize),
    /// The rest of a group's update, if it goes tensor by tensor.
    Finish(usize),
    /// In place of an update that is skipped: copies the latest version of the weights.
    Carry,
    /// Zeroes all gradients.
    Clear,
    /// Renews the narrow copy of every trained weight.
    RoundAll,
    /// Renews the narrow copy of the weights that other stages or replicas have updated.
    RoundReceived,
}

impl Routine {
    pub fn runs_each_step(self) -> bool {
        !matches!(self, Self::RoundAll | Self::Carry)
    }
}
