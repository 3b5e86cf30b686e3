//! Buffers before they have places, and the tasks and writes that refer to them.

use std::ops::{Deref, DerefMut};

use super::{Pass, Place, Work, Write};
use crate::graph::{Port, Value};
use crate::tensor::{DType, Format, View};

pub(super) type BufferId = usize;

/// All the buffers of a graph, by [`BufferId`].
#[derive(Default)]
pub(super) struct Buffers(Vec<UnplacedBuffer>);

pub(super) struct UnplacedBuffer {
    pub bytes: usize,
    pub role: BufferRole,
}

pub(super) enum BufferRole {
    Temporary,
    /// A saved activation that waits in the host's memory.
    Offloaded,
    Fixed(Place),
    /// A weight or a gradient of which each replica holds one part, here at `shard`.
    Sharded {
        shard: Place,
        replicas: usize,
    },
    /// A weight that tasks read as `dtype`, and that must first be decoded from another format.
    Derived {
        values: Place,
        scales: Option<Place>,
        format: Format,
        dtype: DType,
        shards: Option<usize>,
    },
    Input(Port, Pass),
    Output(Port, Pass),
}

impl BufferRole {
    /// `shards` is as a port's binding has it.
    pub fn held_at(place: Place, shards: Option<usize>) -> Self {
        shards.map_or(Self::Fixed(place), |replicas| Self::Sharded { shard: place, replicas })
    }
}

impl Buffers {
    pub fn add(&mut self, bytes: usize, role: BufferRole) -> BufferId {
        if let BufferRole::Fixed(place) = role {
            assert!(bytes <= place.bytes, "{bytes} bytes do not fit {place:?}");
        }
        self.0.push(UnplacedBuffer { bytes, role });
        self.0.len() - 1
    }
}

impl Deref for Buffers {
    type Target = [UnplacedBuffer];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Buffers {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// A task whose buffers have no places yet.
#[derive(Clone)]
pub(super) struct UnplacedTask {
    pub work: Work,
    pub buffers: Vec<BufferId>,
    pub layer: String,
    pub position: usize,
    pub is_for_weights: bool,
    /// Whether the other replicas need it done, even if this one has no micro-batch.
    pub is_for_replicas: bool,
}

impl UnplacedTask {
    pub fn new(work: Work, buffers: Vec<BufferId>, computes: Value) -> Self {
        Self {
            work,
            buffers,
            layer: computes.origin().name().to_owned(),
            position: computes.position(),
            is_for_weights: computes.reads_weight() && !computes.reads_input(),
            is_for_replicas: false,
        }
    }

    /// The buffers that it writes.
    pub fn results(&self) -> impl Iterator<Item = BufferId> {
        let arguments = self.buffers.iter().enumerate();
        arguments.filter(|&(argument, _)| self.work.writes(argument)).map(|(_, &buffer)| buffer)
    }

    /// A task that serves this one, and so counts as part of its layer.
    pub fn beside(&self, work: Work, buffers: Vec<BufferId>) -> Self {
        Self {
            work,
            buffers,
            layer: self.layer.clone(),
            position: self.position,
            is_for_weights: false,
            is_for_replicas: false,
        }
    }

    /// As [`Self::beside`], for a task that gathers a sharded weight or reduces its gradient.
    pub fn for_replicas(&self, work: Work, buffers: Vec<BufferId>) -> Self {
        Self { is_for_weights: true, is_for_replicas: true, ..self.beside(work, buffers) }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Destination {
    pub buffer: BufferId,
    pub dtype: DType,
    pub view: View,
    pub write: Write,
    /// The last pass that may write there.
    pub pass: Pass,
}

impl Destination {
    /// All of `buffer`, which has the shape and type of `value`.
    pub fn whole(buffer: BufferId, value: Value) -> Self {
        let view = View::contiguous(&value.shape());
        Self { buffer, dtype: value.dtype(), view, write: Write::Overwrite, pass: Pass::Forward }
    }

    pub fn through(&self, view: View) -> Self {
        Self { view, ..*self }
    }
}
