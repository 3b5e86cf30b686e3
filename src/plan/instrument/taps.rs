//! Taps: a summary of each layer's output and of its gradient, for the steps that are inspected.

use std::collections::BTreeMap;

use super::summary::{self, Extent};
use crate::graph::{Graph, Id, Op, Port, ReadingId, Rows, Value, padded_shape};
use crate::plan::split::enclosing;
use crate::plan::workload::Workload;
use crate::tensor::{DType, Shape};

/// In the order in which their layers end.
#[derive(Default)]
pub struct Taps(pub Vec<Tap>);

pub struct Tap {
    pub layer: String,
    /// The value's shape in one micro-batch.
    pub shape: Shape,
    pub dtype: DType,
    /// Layers that end in the same value share it.
    value: Id,
    /// The sizes before, of and after the rows, if it has any.
    around_rows: Option<[usize; 3]>,
}

impl Taps {
    /// A layer's output is the last of its floats that another layer reads.
    pub(crate) fn find(whole: &Graph, workload: &Workload) -> Self {
        let (live, origins, mut outputs) = (whole.live(), whole.origins(), BTreeMap::new());
        let layers = |x: Value| enclosing(origins[x.position()].name());
        let is_activation = |x: &Value| {
            let has_parts = matches!(x.op(), Op::Attention(_));
            x.dtype().is_float() && x.reads_input() && x.reads_weight() && !has_parts
        };
        for &reader in &live {
            for value in reader.inputs().into_iter().filter(is_activation) {
                for layer in layers(value).filter(|&x| layers(reader).all(|other| other != x)) {
                    outputs
                        .entry(layer)
                        .and_modify(|last| *last = value.max(*last))
                        .or_insert(value);
                }
            }
        }
        let rows = Rows::follow(&live, workload.rows);
        let sizes = workload.weights.values().flat_map(|x| padded_shape(x).into_iter().zip(x));
        let unpadded: BTreeMap<_, _> = sizes.filter(|(padded, size)| padded != *size).collect();
        let tap = |(layer, value): (&str, Value)| {
            let mut shape = value.shape();
            shape
                .last_mut()
                .into_iter()
                .for_each(|x| *x = unpadded.get(x).map_or(*x, |&&size| size));
            let (dtype, around_rows) = (value.dtype(), rows.around(value));
            (
                value.id(),
                Tap {
                    layer: layer.into(),
                    shape,
                    dtype,
                    value: value.unreshaped().id(),
                    around_rows,
                },
            )
        };
        let mut taps = Vec::from_iter(outputs.into_iter().rev().map(tap));
        taps.sort_by_key(|(id, _)| *id);
        Self(taps.into_iter().map(|(_, tap)| tap).collect())
    }

    /// The graph with each tapped value as an output.
    pub(crate) fn exposed_in(&self, whole: &Graph) -> Graph {
        let graph = whole.clone();
        self.0
            .iter()
            .for_each(|tap| graph.set_output(Port::Tap(tap.value), graph.value(tap.value)));
        graph
    }

    /// Puts their readings in place of a differentiated chunk's tapped values and gradients.
    pub(crate) fn summarise(&self, whole: &Graph, chunk: &Graph) {
        for tap in &self.0 {
            let output = Port::Tap(tap.value);
            for (port, id) in [(output.clone(), tap.output()), (output.gradient(), tap.gradient())]
            {
                if let Some(value) = chunk.take_output(port) {
                    chunk.resume_at(whole.value(tap.value));
                    let extent = Extent { shape: &tap.shape, around_rows: tap.around_rows };
                    summary::attach(value, extent, id);
                }
            }
        }
    }
}

impl Tap {
    /// The reading of the layer's output.
    pub fn output(&self) -> ReadingId {
        ReadingId { is_backward: false, number: self.value }
    }

    /// The reading of that output's gradient. A layer that no gradient reaches has none.
    pub fn gradient(&self) -> ReadingId {
        ReadingId { is_backward: true, number: self.value }
    }
}
