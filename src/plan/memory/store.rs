//! Where a stage keeps its weights, their gradients and the optimizer's state.
//!
//! A trained weight lies at the same element offset in every arena. Owned weights come first, by the
//! optimizer's groups, and then borrowed ones, so that each routine is one kernel over one range.
//! A frozen weight is held just once, in an arena of its own. Replicas differ only in their shard,
//! so they share their passes' programs.
//!
//! ```text
//! weights, narrow copy, gradients │      owned      │ borrowed │
//! each optimizer state                 │ shard │       (or only its front, if later groups keep less)
//! frozen weights                  │ f32 │ narrow │
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::compile::{ALIGNMENT_BYTES, Arena, Pass, Place, PortBinding, PortBindings, Write};
use crate::graph::{Graph, Op, Port, Running, Siblings, Value, padded_shape};
use crate::optimizer::{Coefficients, Optimizer};
use crate::plan::split::Chunks;
use crate::plan::workload::Workload;
use crate::tensor::{DType, Shape};

/// Each weight, or run of siblings, takes a whole number of granules of this many elements. So one
/// kernel can sum the squares of all gradients, in pieces that do not depend on the split.
pub const GRANULE: usize = 4096;
/// The group of the running statistics, which comes after all the optimizer's.
pub const STATISTICS: usize = usize::MAX;

/// Where one stage's weights, gradients and optimizer state lie.
#[derive(Clone, Debug)]
pub struct Store {
    /// The weights, in the order of their places.
    pub weights: Vec<HeldWeight>,
    /// Each of the graph's weights, which may be several siblings end to end.
    pub(crate) blocks: BTreeMap<String, HeldWeight>,
    /// The owned elements that this replica updates, in whole granules.
    pub shard: Range<usize>,
    /// The names of the optimizer's state.
    pub state: &'static [&'static str],
    /// The type of its narrow copy of the trained weights, if it needs one.
    pub(crate) narrow: Option<DType>,
    pub(crate) running: Vec<Running>,
    /// The sums and counts of all the entries, which the stage adds up over its micro-batches.
    pub totals: Vec<Port>,
}

#[derive(Clone, Debug)]
pub struct HeldWeight {
    pub name: String,
    pub role: Role,
    /// Its shape in the model.
    pub shape: Shape,
    /// Its shape on the stage, with zeros after the end of each axis.
    pub padded_shape: Shape,
    /// The elements of its type that it takes in each arena.
    pub span: Range<usize>,
    /// Narrow for a frozen weight that is read in no other type.
    pub dtype: DType,
    /// How many of the optimizer's states it has, if it is owned.
    pub states: usize,
    pub(crate) group: usize,
}

impl HeldWeight {
    /// Whether it is a running statistic that moves. It has sums in place of a gradient.
    pub fn is_statistic(&self) -> bool {
        self.group == STATISTICS
    }

    /// Where its values lie.
    pub fn place(&self) -> Place {
        let arena = if self.role == Role::Frozen { Arena::FrozenWeights } else { Arena::Weights };
        let size = self.dtype.bytes();
        Place { arena, offset_bytes: self.span.start * size, bytes: self.span.len() * size }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Owned,
    /// Trained by the stage of an earlier chunk, whose backward pass ends later.
    Borrowed {
        owner: usize,
    },
    Frozen,
}

impl Store {
    /// `entries` holds each entry's chunks, the main one's first; `stages` has each chunk's stage.
    /// A weight that gets a gradient in no chunk counts as frozen, so that it does not decay.
    pub(crate) fn for_stages(
        entries: &[&Chunks],
        stages: &[usize],
        siblings: &Siblings,
        workload: &Workload,
    ) -> Vec<Self> {
        let outputs: BTreeSet<_> =
            entries[0].graphs.iter().flat_map(|graph| graph.outputs().into_keys()).collect();
        let all_outputs = entries.iter().flat_map(|chunks| &chunks.graphs).flat_map(Graph::outputs);
        let is_total = |port: &Port| matches!(port, Port::Sum(_) | Port::Count(_));
        let totals = BTreeSet::from_iter(all_outputs.map(|(port, _)| port).filter(is_total));
        // With dropout off, a chunk may read a weight of which training sent it a dropped copy.
        let live_in =
            |chunk: usize| entries.iter().flat_map(move |chunks| chunks.graphs[chunk].live());
        let mut owners = BTreeMap::new();
        for (chunk, &stage) in stages.iter().enumerate() {
            live_in(chunk)
                .filter_map(Value::leaf)
                .for_each(|leaf| _ = owners.entry(leaf.port).or_insert(stage));
        }
        let store = |stage: usize| {
            let live: Vec<_> = (0..stages.len())
                .filter(|&chunk| stages[chunk] == stage)
                .flat_map(live_in)
                .collect();
            let mut roles = BTreeSet::new();
            for value in &live {
                let Op::Weight(leaf) = value.op() else { continue };
                let is_statistic = outputs.contains(&Port::Observed(leaf.name().into()));
                let is_trained = is_statistic || outputs.contains(&leaf.port.gradient());
                let role = match owners[&leaf.port] {
                    _ if !is_trained => Role::Frozen,
                    owner if owner == stage => Role::Owned,
                    owner => Role::Borrowed { owner },
                };
                let group = if is_statistic { STATISTICS } else { workload.group_of(leaf.name()) };
                roles.insert((role, leaf.dtype.is_narrow(), group, leaf.name().to_owned()));
            }
            let (mut weights, mut blocks, mut ends) = (Vec::new(), BTreeMap::new(), [0; 2]);
            for (role, is_narrow, group, block) in roles {
                let dtype = if is_narrow { workload.dtype } else { DType::F32 };
                let end_bytes = &mut ends[usize::from(role == Role::Frozen)];
                let (start, first) = (*end_bytes / dtype.bytes(), weights.len());
                let (mut end, members) = (start, siblings.members(&block));
                for (index, name) in (1..).zip(&members) {
                    let (shape, start) = (workload.weights[name].clone(), end);
                    let padded_shape = padded_shape(&shape);
                    end += padded_shape.iter().product::<usize>();
                    if index == members.len() {
                        end = end.next_multiple_of(GRANULE);
                    }
                    let (name, span) = (name.clone(), start..end);
                    let states = workload
                        .optimizer
                        .filter(|_| group != STATISTICS)
                        .map_or(0, |x| x.states_in(group));
                    weights.push(HeldWeight {
                        name,
                        role,
                        shape,
                        padded_shape,
                        span,
                        dtype,
                        states,
                        group,
                    });
                }
                *end_bytes = end * dtype.bytes();
                blocks.insert(block, HeldWeight { span: start..end, ..weights[first].clone() });
            }
            let owned = weights.iter().filter(|slot| slot.role == Role::Owned);
            Self {
                shard: 0..owned.map(|slot| slot.span.len()).sum(),
                weights,
                blocks,
                state: workload.optimizer_state(),
                narrow: live.iter().map(|value| value.dtype()).find(|dtype| dtype.is_narrow()),
                running: workload.main().graph.running(),
                totals: totals.iter().cloned().collect(),
            }
        };
        (0..=stages.iter().copied().max().unwrap_or(0)).map(store).collect()
    }

    /// One of the graph's weights, with the span of all its siblings.
    pub(crate) fn block(&self, name: &str) -> &HeldWeight {
        &self.blocks[name]
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &HeldWeight> {
        self.weights.iter().filter(move |slot| slot.role == role)
    }

    /// The owned weights that the optimizer trains.
    pub fn parameters(&self) -> impl Iterator<Item = &HeldWeight> {
        self.with_role(Role::Owned).filter(|slot| !slot.is_statistic())
    }

    /// The elements before the first weight whose role is `role` or later.
    fn before(&self, role: Role) -> usize {
        self.weights.iter().filter(|slot| slot.role < role).map(|slot| slot.span.len()).sum()
    }

    pub(crate) fn owned(&self) -> Range<usize> {
        0..self.before(Role::Borrowed { owner: 0 })
    }

    /// The front of the shard that has at least so many of the optimizer's states.
    pub fn shard_with(&self, states: usize) -> Range<usize> {
        let owned = self.with_role(Role::Owned).filter(|slot| slot.states >= states);
        overlap(&(0..owned.last().map_or(0, |slot| slot.span.end)), &self.shard)
    }

    /// The owned elements, cut into runs that have about equal shares of the optimizer's state. A
    /// tensor stays whole if its update needs it so, and the running statistics stay together.
    pub(crate) fn shards(
        &self,
        replicas: usize,
        optimizer: Option<&Optimizer>,
    ) -> Vec<Range<usize>> {
        let mut blocks = Vec::from_iter(self.blocks.values());
        blocks.retain(|block| block.role == Role::Owned && !block.is_statistic());
        blocks.sort_by_key(|block| block.span.start);
        let load = |block: &HeldWeight| block.span.len() * block.states.max(1);
        let all: usize = blocks.iter().map(|block| load(block)).sum();
        let start = |replica: usize| {
            let mut left = all * replica / replicas;
            for HeldWeight { span, states, group, .. } in blocks.iter().copied() {
                let elements = left / states.max(&1);
                if elements < span.len() {
                    let unit = if optimizer.is_some_and(|x| x.finishes(*group)) {
                        span.len()
                    } else {
                        GRANULE
                    };
                    return span.start + (elements + unit / 2) / unit * unit;
                }
                left -= span.len() * states.max(&1);
            }
            0
        };
        let end = |next| if next < replicas { start(next) } else { self.owned().end };
        (0..replicas).map(|replica| start(replica)..end(replica + 1)).collect()
    }

    pub(crate) fn trained(&self) -> Range<usize> {
        0..self.before(Role::Frozen)
    }

    /// A span of the trained weights, their narrow copy or their gradients.
    pub fn place(&self, arena: Arena, span: &Range<usize>) -> Place {
        let size = if arena == Arena::NarrowWeights { 2 } else { 4 };
        Place { arena, offset_bytes: span.start * size, bytes: span.len() * size }
    }

    /// The optimizer's coefficients, which the stage writes. The state arena holds these, the
    /// totals, the squares and the optimizer's states, in that order.
    pub fn coefficients(&self) -> Place {
        Place { arena: Arena::State, offset_bytes: 0, bytes: size_of::<Coefficients>() }
    }

    /// One of [`Self::totals`], which the stage reads.
    pub fn total(&self, index: usize) -> Place {
        Place { arena: Arena::State, offset_bytes: (1 + index) * ALIGNMENT_BYTES, bytes: 4 }
    }

    /// The sum of squared gradients of each granule of the shard.
    pub fn squares(&self) -> Place {
        Place { bytes: self.shard.len() / GRANULE * 4, ..self.total(self.totals.len()) }
    }

    /// One of the optimizer's states, for a span of the shard.
    pub fn state_place(&self, index: usize, span: &Range<usize>) -> Place {
        let first = self.squares().end().next_multiple_of(ALIGNMENT_BYTES);
        let earlier: usize = (1..=index).map(|states| self.shard_with(states).len()).sum();
        let offset_bytes = first + (earlier + span.start - self.shard.start) * 4;
        Place { offset_bytes, ..self.place(Arena::State, span) }
    }

    pub(crate) fn bytes(&self, arena: Arena) -> usize {
        match arena {
            Arena::NarrowWeights if self.narrow.is_none() => 0,
            Arena::Weights | Arena::LatestWeights | Arena::NarrowWeights | Arena::Gradients => {
                self.place(arena, &self.trained()).bytes
            }
            Arena::FrozenWeights => self.with_role(Role::Frozen).map(|x| x.place().bytes).sum(),
            Arena::State => self.state_place(self.state.len(), &self.shard).offset_bytes,
            Arena::Slot | Arena::Scratch | Arena::Constants => 0,
        }
    }

    pub(crate) fn checkpoint_bytes(&self, versions: usize) -> usize {
        let elements =
            |slot: &HeldWeight| slot.shape.iter().product::<usize>() * (versions + slot.states);
        4 * self.with_role(Role::Owned).map(elements).sum::<usize>()
    }

    /// How a chunk's graph meets these arenas. `last_pass` adds the products to the gradients.
    pub(crate) fn ports(&self, chunk: &Graph, last_pass: Pass) -> PortBindings {
        let inputs = chunk.live().into_iter().filter_map(|value| Some(value.leaf()?.port));
        let gradients = inputs.chain(chunk.outputs().into_keys()).filter(Port::is_backward);
        let backward = PortBinding { pass: Pass::Backward, ..PortBinding::default() };
        let mut ports: PortBindings = gradients.map(|port| (port, backward)).collect();
        for (index, total) in self.totals.iter().enumerate() {
            ports.insert(total.clone(), added_to(self.total(index)));
        }
        for (name, block @ HeldWeight { span, .. }) in &self.blocks {
            if block.role == Role::Frozen {
                ports.insert(name.into(), at(block.place()));
                continue;
            }
            let narrow_place = self.narrow.map(|_| self.place(Arena::NarrowWeights, span));
            ports.insert(name.into(), PortBinding { narrow_place, ..at(block.place()) });
            let gradient = added_to(self.place(Arena::Gradients, span));
            ports.insert(Port::Observed(name.as_str().into()), gradient);
            ports.insert(Port::from(name).gradient(), PortBinding { pass: last_pass, ..gradient });
        }
        ports
    }
}

/// The part of `span` that lies `within` another. If there is none, it is empty and still within.
pub fn overlap(span: &Range<usize>, within: &Range<usize>) -> Range<usize> {
    let [start, end] = [span.start, span.end].map(|at| at.clamp(within.start, within.end));
    start..end
}

pub fn at(place: Place) -> PortBinding {
    PortBinding { place: Some(place), ..PortBinding::default() }
}

pub fn added_to(place: Place) -> PortBinding {
    PortBinding { write: Write::Add, ..at(place) }
}
