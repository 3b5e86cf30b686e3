//! The channels between stages, and what travels on them.

use super::workload::Variant;
use crate::compile::{Pass, Place};

/// A one-way channel. Each message is the sender's `sources`, and becomes the receiver's `targets`.
#[derive(Clone, Debug)]
pub struct Link {
    /// The sender and the receiver, which may be one stage.
    pub stages: [usize; 2],
    /// Their chunks, if the payload belongs to a pass.
    pub chunks: [usize; 2],
    pub payload: Payload,
    pub sources: Vec<Place>,
    pub targets: Vec<Place>,
    /// How many messages may be under way.
    pub capacity: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    Activations(Variant),
    Gradients(Variant),
    /// From a stage that borrows weights to their owner, once a step.
    WeightGradients,
    /// Back from the owner, after the update.
    Weights,
    /// To the next replica: the messages of an [`Exchange`], of which the link has the largest's size.
    Shards,
}

impl Link {
    pub fn bytes(&self) -> usize {
        self.sources.iter().map(|place| place.bytes).sum()
    }
}

impl Payload {
    /// What a pass receives and sends, if anything.
    pub fn of(variant: Variant, pass: Pass) -> Option<Self> {
        [Some(Self::Activations(variant)), Some(Self::Gradients(variant)), None][pass as usize]
    }

    /// That of the passes that it travels between, if it does.
    pub fn variant(self) -> Option<Variant> {
        let (Self::Activations(variant) | Self::Gradients(variant)) = self else { return None };
        Some(variant)
    }

    pub(crate) fn pass(self) -> Option<Pass> {
        match self {
            Self::Activations(_) => Some(Pass::Forward),
            Self::Gradients(_) => Some(Pass::Backward),
            Self::WeightGradients | Self::Weights | Self::Shards => None,
        }
    }
}
