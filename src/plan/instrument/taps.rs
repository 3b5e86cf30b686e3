//! Taps, which summarise each layer's output and its gradient on the device.
//!
//! They belong to a second copy of each chunk's programs, which runs only on the steps that are
//! inspected. Other steps pay nothing for them.

use std::collections::BTreeMap;

use crate::compile::Pass;
use crate::graph::{Graph, Id, Op, Rows, Value, padded_shape};
use crate::objective::REAL_ROWS;
use crate::plan::split::{enclosing, gradient_name};
use crate::plan::workload::Workload;
use crate::tensor::{DType, Shape};

pub const TAP: &str = "troupe/tap/";
/// How many of a value's first elements are shown.
const SHOWN: usize = 128;

/// In the order in which their layers end.
#[derive(Default)]
pub struct Taps(pub Vec<Tap>);

pub struct Tap {
    pub layer: String,
    /// For one micro-batch.
    pub shape: Shape,
    pub dtype: DType,
    /// Layers that end in the same value share it.
    value: Id,
    /// The sizes before, of and after the rows, if it has any.
    around_rows: Option<[usize; 3]>,
}

/// The names of the outputs that summarise one value of a micro-batch.
pub struct Readings {
    /// i64: the elements that are NaN, infinite, negative, positive and zero. The last three are finite.
    pub counts: String,
    /// f32: the finite elements' least, greatest, mean, and sum of squares about the mean; and then
    /// the first elements.
    pub moments: String,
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
            .for_each(|tap| graph.set_output(&tap.name(Pass::Forward), graph.value(tap.value)));
        graph
    }

    /// Puts their readings in place of a differentiated chunk's tapped values and gradients.
    pub(crate) fn summarise(&self, whole: &Graph, chunk: &Graph) {
        for tap in &self.0 {
            for pass in [Pass::Forward, Pass::Backward] {
                if let Some(value) = chunk.take_output(&tap.name(pass)) {
                    chunk.resume_at(whole.value(tap.value));
                    tap.summarise(value, &tap.readings(pass));
                }
            }
        }
    }
}

impl Tap {
    /// Those of its value after the forward pass, or of its gradient after the backward one.
    pub fn readings(&self, pass: Pass) -> Readings {
        let [counts, moments] = ["counts", "moments"].map(|x| format!("{}/{x}", self.name(pass)));
        Readings { counts, moments }
    }

    fn name(&self, pass: Pass) -> String {
        let name = format!("{TAP}{}", self.value);
        if pass == Pass::Forward { name } else { gradient_name(&name) }
    }

    fn summarise(&self, value: Value, readings: &Readings) {
        let (graph, width) = (value.graph(), self.shape.last().map_or(1, |&size| size));
        let lines = self.shape.iter().product::<usize>() / width;
        let matrix =
            |x: Value<'_>| x.reshape(&[lines, x.elements() / lines]).slice(1, 0..width).id();
        let is_real = self.around_rows.map_or(graph.full(&value.shape(), true), |sizes| {
            let row = value.reshape(&sizes).index_along(1);
            row.less(graph.input(REAL_ROWS, &[], DType::I64)).expand(&sizes)
        });
        let [x, is_real] = [value.cast(DType::F32), is_real].map(|x| graph.value(matrix(x)));

        let is_finite = is_real & x.abs().less(f64::INFINITY);
        let kinds = [
            is_real & x.is_nan(),
            is_real & x.abs().equal(f64::INFINITY),
            is_finite & x.less(0.0),
            is_finite & x.greater(0.0),
            is_finite & x.equal(0.0),
        ];
        let counts = kinds.map(|kind| kind.cast(DType::I64).total().reshape(&[1]));
        let finite = (counts[2] + counts[3] + counts[4]).cast(DType::F32).maximum(1.0);
        let mean = is_finite.select(x, 0.0).total() / finite;
        let centred = is_finite.select(x - mean, 0.0);
        let [negated, greatest] =
            [-x, x].map(|x| is_finite.select(x, f64::NEG_INFINITY).largest(&[0, 1]));
        let moments =
            [-negated, greatest, mean, (centred * centred).total()].map(|x| x.reshape(&[1]));
        let front = x.slice(0, 0..lines.min(SHOWN.div_ceil(width)));
        let first = front.reshape(&[front.elements()]).slice(0, 0..front.elements().min(SHOWN));
        graph.set_output(&readings.counts, Value::concat(&counts, 0));
        graph.set_output(&readings.moments, Value::concat(&[&moments[..], &[first]].concat(), 0));
    }
}
