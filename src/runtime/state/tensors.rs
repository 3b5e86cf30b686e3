//! The tensors that a stage keeps for its weights, and their names in a checkpoint.
//!
//! Tensors are keyed by the weight's name in the model, at the model's shape. Nothing records which
//! stage held them, which is why a run resumes on any split. Optimizer state that lies in several
//! replicas' shards is saved in parts, and put together again when it is read.

use std::ops::Range;

use crate::compile::{Arena, Place};
use crate::plan::{HeldWeight, Role, StagePlan, Store, overlap};
use crate::run::{Checkpoint, RunError};
use crate::tensor::file::Tensors;

/// The kind of tensor that is a weight's own value. The optimizer names the other kinds.
pub const WEIGHTS: &str = "weights";

/// Under `async`, its value one update earlier, at which the next step runs.
pub const EARLIER_WEIGHTS: &str = "earlier_weights";

/// One kind of tensor that a stage keeps for its weights.
#[derive(Clone, Copy)]
pub struct StateKind {
    pub name: &'static str,
    /// How many updates old the version is that holds it.
    pub age: u64,
    /// Its index among the optimizer's states, if it is one.
    state: Option<usize>,
}

impl StateKind {
    pub fn all(plan: &StagePlan) -> impl Iterator<Item = Self> {
        let versions = (0..).zip([WEIGHTS, EARLIER_WEIGHTS]).take(plan.versions);
        let states = plan.store.state.iter().enumerate().map(|(i, &name)| Self {
            name,
            age: 0,
            state: Some(i),
        });
        versions.map(|(age, name)| Self { name, age, state: None }).chain(states)
    }

    pub fn is_held_for(self, slot: &HeldWeight) -> bool {
        match slot.role {
            Role::Owned => self.state.is_none_or(|index| index < slot.states),
            Role::Borrowed { .. } => self.state.is_none(),
            Role::Frozen => self.name == WEIGHTS,
        }
    }

    /// The elements that a stage has of it for one weight: of state, only those in its shard.
    pub fn held_span(self, store: &Store, slot: &HeldWeight) -> Range<usize> {
        if self.state.is_some() { overlap(&slot.span, &store.shard) } else { slot.span.clone() }
    }

    /// The elements that a stage saves. Every replica has all the weights, so each is saved whole,
    /// by the one in whose shard it starts.
    pub fn saved_span(self, store: &Store) -> Range<usize> {
        let starting_before = |at: usize| {
            let before = store.with_role(Role::Owned).take_while(|slot| slot.span.start < at);
            before.last().map_or(0, |slot| slot.span.end)
        };
        match self.state {
            Some(index) => store.shard_with(index + 1),
            None => starting_before(store.shard.start)..starting_before(store.shard.end),
        }
    }

    pub fn place(self, store: &Store, span: &Range<usize>) -> Place {
        self.state.map_or(store.place(Arena::Weights, span), |index| store.state_place(index, span))
    }
}

pub fn tensor_name(kind: &str, weight: &str) -> String {
    format!("{kind}/{weight}")
}

/// The name of a flat part of a tensor, which starts at element `first`.
pub fn part_name(kind: &str, first: usize, weight: &str) -> String {
    format!("{kind}+{first}/{weight}")
}

/// The weight whose own value has this name.
pub fn weight_named(tensor: &str) -> Option<&str> {
    tensor.strip_prefix(WEIGHTS)?.strip_prefix('/')
}

/// The trained weights in a checkpoint, by their names in the model.
pub fn weights_of(checkpoint: &Checkpoint) -> Result<Tensors, RunError> {
    let named = checkpoint.names().filter_map(|name| Some((weight_named(name)?, name)));
    named.map(|(weight, name)| Ok((weight.to_owned(), checkpoint.tensor(name)?))).collect()
}
