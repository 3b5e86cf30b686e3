//! Buffers before they have places, and the tasks and writes that refer to them.

use super::{Pass, Work, Write};
use crate::graph::Value;
use crate::tensor::{DType, View};

pub(super) type BufferId = usize;

/// A task whose buffers have no places yet.
pub(super) struct UnplacedTask {
    pub work: Work,
    pub buffers: Vec<BufferId>,
    pub layer: String,
    pub position: usize,
}

impl UnplacedTask {
    pub fn new(work: Work, buffers: Vec<BufferId>, computes: Value) -> Self {
        Self {
            work,
            buffers,
            layer: computes.origin().name().to_owned(),
            position: computes.position(),
        }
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
