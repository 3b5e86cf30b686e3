//! The channels between stages, and what travels on them.

use super::workload::EntryId;
use crate::compile::{Pass, Place};
use crate::graph::MeshAxis;

/// A one-way channel. Each message is the sender's `sources`, and becomes the receiver's `targets`.
#[derive(Clone, Debug)]
pub struct Link {
    /// The sender and the receiver, which may be one stage.
    pub stages: [usize; 2],
    pub payload: Payload,
    pub sources: Vec<Place>,
    pub targets: Vec<Place>,
    /// How many messages may be under way.
    pub capacity: usize,
    /// Whether NCCL carries them, from one process to another.
    pub is_by_nccl: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// Activations or their gradients, once for each micro-batch.
    Crossing(Crossing),
    /// Gradients from a stage that borrows weights to their owner, once a step.
    WeightGradients,
    /// Those weights, back from their owner after the update.
    Weights,
    /// Pieces of shards, to the next replica. The link has the size of the largest.
    Shards,
    /// The blocks of collectives, to the next rank along this axis. The link has the size of the largest.
    Blocks(MeshAxis),
}

/// The values that one chunk's pass hands to the same pass of another chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crossing {
    pub entry: EntryId,
    pub pass: Pass,
    /// The sender and the receiver.
    pub chunks: [usize; 2],
}

impl Link {
    /// One whose messages have places of their own, of at most the size of `largest`.
    pub(super) fn of_size(
        stages: [usize; 2],
        payload: Payload,
        largest: Place,
        capacity: usize,
    ) -> Self {
        let places = vec![largest];
        Self {
            stages,
            payload,
            sources: places.clone(),
            targets: places,
            capacity,
            is_by_nccl: false,
        }
    }

    pub fn bytes(&self) -> usize {
        self.sources.iter().map(|place| place.bytes).sum()
    }

    pub fn crossing(&self) -> Option<Crossing> {
        let Payload::Crossing(crossing) = self.payload else { return None };
        Some(crossing)
    }
}
