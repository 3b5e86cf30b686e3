//! What a run has to remember, and under which names a checkpoint holds it.
//!
//! Tensors are keyed by the weight's name in the model, at the model's shape. Nothing records which
//! stage held them, which is why a run resumes on any split. Optimizer state that lies in several
//! replicas' shards is saved in parts, and put together again when it is read.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::scale::LossScale;
use super::{Setup, TrainError};
use crate::checkpoint::{self, Checkpoint, CheckpointError};
use crate::compile::{Arena, Place};
use crate::model::{Adapters, Model, ModelError};
use crate::plan::{Held, Role, StagePlan, Store, overlap};
use crate::tensor::file::Tensors;
use crate::tensor::{Encoding, Stored};

/// The kind of tensor that is a weight's own value. The optimizer names the other kinds.
const WEIGHTS: &str = "weights";

/// Under `async`, its value one update earlier, at which the next step runs.
const EARLIER_WEIGHTS: &str = "earlier_weights";

/// One kind of tensor that a stage keeps for its weights.
#[derive(Clone, Copy)]
pub(super) struct Kind {
    pub name: &'static str,
    /// Of the version that holds it, in updates.
    pub age: u64,
    /// Its index among the optimizer's states, if it is one.
    state: Option<usize>,
}

impl Kind {
    pub fn all(plan: &StagePlan) -> impl Iterator<Item = Self> {
        let versions = (0..).zip([WEIGHTS, EARLIER_WEIGHTS]).take(plan.versions);
        let states = plan.store.state.iter().enumerate().map(|(i, &name)| Self {
            name,
            age: 0,
            state: Some(i),
        });
        versions.map(|(age, name)| Self { name, age, state: None }).chain(states)
    }

    pub fn is_held_for(self, held: &Held) -> bool {
        match held.role {
            Role::Owned => self.state.is_none_or(|index| index < held.states),
            Role::Borrowed { .. } => self.state.is_none(),
            Role::Frozen => self.name == WEIGHTS,
        }
    }

    /// The elements that a stage has of it for one weight: of state, only those in its shard.
    pub fn held_span(self, store: &Store, held: &Held) -> Range<usize> {
        if self.state.is_some() { overlap(&held.span, &store.shard) } else { held.span.clone() }
    }

    /// The elements that a stage saves. Every replica has all the weights, so each is saved whole,
    /// by the one in whose shard it starts.
    pub fn saved_span(self, store: &Store) -> Range<usize> {
        let starting_before = |at: usize| {
            let before = store.with_role(Role::Owned).take_while(|held| held.span.start < at);
            before.last().map_or(0, |held| held.span.end)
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

pub(super) fn tensor_name(kind: &str, weight: &str) -> String {
    format!("{kind}/{weight}")
}

/// That of a flat part of a tensor, which starts at element `first`.
pub(super) fn part_name(kind: &str, first: usize, weight: &str) -> String {
    format!("{kind}+{first}/{weight}")
}

/// The weight whose own value has this name.
pub(super) fn weight_named(tensor: &str) -> Option<&str> {
    tensor.strip_prefix(WEIGHTS)?.strip_prefix('/')
}

/// The trained weights in a checkpoint, by their names in the model.
pub fn weights_of(checkpoint: &Checkpoint) -> Result<Tensors, CheckpointError> {
    let named = checkpoint.names().filter_map(|name| Some((weight_named(name)?, name)));
    named.map(|(weight, name)| Ok((weight.to_owned(), checkpoint.tensor(name)?))).collect()
}

/// A checkpoint's `state`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub position: Position,
    pub fingerprints: Fingerprints,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub step: u64,
    /// The updates that the optimizer's state has seen. A skipped step makes none.
    pub updates: u64,
    /// Those before its state last began at zero, as when the run took up another optimizer.
    #[serde(default)]
    pub earlier_updates: u64,
    /// The rows read from the stream of epochs.
    pub rows: u64,
    /// The latest steps that were not finite, with no sound one since.
    #[serde(default)]
    pub bad_steps: u32,
    /// Only in f16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<LossScale>,
}

impl Position {
    /// Whether the last step had numbers that are not finite.
    pub(super) fn is_in_doubt(self) -> bool {
        self.bad_steps > 0 || self.loss_scale.is_some_and(|scale| scale.clean_steps == 0)
    }

    /// How far the learning rate's schedule has come.
    pub fn all_updates(self) -> u64 {
        self.earlier_updates + self.updates
    }
}

/// Hashes of the files that a run reads. Frozen weights are not saved, since `model` pins them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprints {
    pub model: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapters: Option<Adapters>,
    /// By the job's key, such as `data.train`.
    pub data: BTreeMap<String, String>,
}

/// Differs whenever the model's graph or first values do.
pub fn model_fingerprint(model: &Model) -> Result<String, ModelError> {
    let files = checkpoint::fingerprint_of(model.contents());
    model.require_unchanged()?;
    let drawn = model.random_seed().map(|seed| format!(", drawn from seed {seed}"));
    Ok(files + &drawn.unwrap_or_default() + &model.alterations())
}

/// Where a trainer starts: the model's own weights, under whatever a checkpoint holds.
#[derive(Clone, Default)]
pub struct Start {
    pub checkpoint: Option<Checkpoint>,
    pub position: Position,
    /// Values that take the place of the model's own, by weight.
    pub(super) weights: Tensors,
}

impl Start {
    pub fn at(checkpoint: &Checkpoint) -> checkpoint::Result<Self> {
        Ok(Self {
            checkpoint: Some(checkpoint.clone()),
            position: checkpoint.state::<Saved>()?.position,
            weights: Tensors::new(),
        })
    }

    /// At step 0, with the checkpoint's weights and nothing else of it.
    pub fn with_weights_of(checkpoint: &Checkpoint) -> Self {
        let checkpoint = checkpoint.only(|name| weight_named(name).is_some());
        Self { checkpoint: Some(checkpoint), ..Self::default() }
    }

    /// With the position that follows from the job's optimizer and precision.
    pub(super) fn fitted_to(self, setup: &Setup) -> Self {
        let mut position = self.position;
        // Adam's bias corrections count from when its moments were zero.
        if setup.optimizer.state().first().is_some_and(|kind| !self.holds(kind)) {
            (position.earlier_updates, position.updates) = (position.all_updates(), 0);
        }
        position.loss_scale =
            setup.scale_divisor().map(|_| position.loss_scale.unwrap_or_default());
        Self { position, ..self }
    }

    /// Whether the checkpoint has this kind of tensor for any weight.
    fn holds(&self, kind: &str) -> bool {
        let mut names = self.checkpoint.iter().flat_map(Checkpoint::names);
        names.any(|name| name.split(['/', '+']).next() == Some(kind))
    }

    /// One kind of tensor for a weight. `None` is optimizer state that starts at zero.
    pub(super) fn tensor(
        &self,
        kind: &str,
        held: &Held,
        model: &Model,
    ) -> Result<Option<Stored>, TrainError> {
        let name = tensor_name(kind, &held.name);
        let has_it =
            |x: &&Checkpoint| x.contains(&name) || x.contains(&part_name(kind, 0, &held.name));
        let Some(checkpoint) = self.checkpoint.as_ref().filter(has_it) else {
            if kind == EARLIER_WEIGHTS {
                return self.tensor(WEIGHTS, held, model);
            }
            let own = || {
                self.weights.get(&held.name).cloned().unwrap_or_else(|| model.weight(&held.name))
            };
            return Ok((kind == WEIGHTS).then(own));
        };
        let values = match checkpoint.contains(&name) {
            true => checkpoint.tensor(&name)?,
            false => joined(checkpoint, kind, held)?,
        };
        if (values.encoding(), values.shape()) != (Encoding::F32, &held.shape) {
            let (found, needed) = (format!("{values:?}"), format!("f32{:?}", held.shape));
            return Err(TrainError::Misfit {
                checkpoint: checkpoint.path().into(),
                name,
                found,
                needed,
            });
        }
        Ok(Some(values))
    }
}

/// A tensor from its parts, in the weight's shape if they fill that, and otherwise flat.
fn joined(checkpoint: &Checkpoint, kind: &str, held: &Held) -> checkpoint::Result<Stored> {
    let mut bytes = Vec::new();
    while let name = part_name(kind, bytes.len() / 4, &held.name)
        && checkpoint.contains(&name)
        && let part = checkpoint.tensor(&name)?
        && part.encoding() == Encoding::F32
        && !part.bytes().is_empty()
    {
        bytes.extend_from_slice(part.bytes());
    }
    let count = bytes.len() / 4;
    let shape = if count == held.shape.iter().product::<usize>() {
        held.shape.clone()
    } else {
        vec![count]
    };
    Ok(Stored::new(Encoding::F32, shape, bytes.into()).expect("the sizes agree"))
}
