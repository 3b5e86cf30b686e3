//! Probes, which find where a number that is not finite comes from.
//!
//! Each value that passes from one layer to another gets an output, its *reading*: the sum of its
//! elements that are not finite, and so 0, ±∞ or NaN. Probes are part of the graph, so they tell
//! layers apart even where those share a kernel. Only a plan made for the search has any.

use std::collections::BTreeMap;

use crate::compile::Pass;
use crate::graph::{Graph, Op, Value};
use crate::plan::split::{GRADIENT, gradient_name};
use crate::tensor::{DType, Tensor};

const READING: &str = "troupe/reading/";

/// In the order in which their values are computed.
#[derive(Default)]
pub struct Probes(Vec<Probe>);

pub struct Probe {
    /// The weight's name, if the value is one.
    pub weight: Option<String>,
    /// The layer that computes the value or, if none does, the first that reads it.
    pub layer: String,
    pub chunk: usize,
    pub pass: Pass,
    /// The name of the output that holds its reading.
    reading: String,
    /// The readings of the values that it is computed from.
    sources: Vec<String>,
    /// Whether its layer has a constant near −∞, as masks do.
    masks: bool,
    /// Whether it is the loss or a weight's gradient.
    is_result: bool,
}

impl Probes {
    /// Adds the readings to the outputs of differentiated chunks.
    pub(crate) fn attach(chunks: &[Graph]) -> Self {
        let forward: Vec<_> = chunks.iter().map(forward_values).collect();
        let pass = |chunk: usize, value: Value| match forward[chunk].binary_search(&value) {
            Ok(_) => Pass::Forward,
            Err(_) => Pass::Backward,
        };
        let own_reading = |chunk: usize, value: Value| match pass(chunk, value) {
            Pass::Forward => format!("{READING}{chunk}/{}", value.id()),
            _ => gradient_name(&format!("{READING}{chunk}/{}", value.id())),
        };
        let (mut sent, mut received) = (BTreeMap::new(), Vec::new());
        for (chunk, graph) in chunks.iter().enumerate() {
            sent.extend(graph.outputs().into_iter().map(|(name, x)| (name, own_reading(chunk, x))));
            received.extend(graph.live().into_iter().filter_map(|x| Some(x.leaf()?.name)));
        }
        // A value that crosses a cut is read where it is made.
        let senders_reading = |value: Value| sent.get(&*value.leaf()?.name).cloned();

        let mut probes = Vec::new();
        for (chunk, graph) in chunks.iter().enumerate() {
            let (borders, mut results) = (borders(graph), graph.outputs());
            results.retain(|name, _| !received.iter().any(|input| **input == **name));
            let reading = |x: Value| senders_reading(x).unwrap_or_else(|| own_reading(chunk, x));
            for (&value, layer) in borders.iter().filter(|(x, _)| senders_reading(**x).is_none()) {
                let region = Value::ancestors_until(value.inputs(), |x| borders.contains_key(&x));
                let sources = region.iter().filter(|x| borders.contains_key(x));
                probes.push(Probe {
                    weight: match value.op() {
                        Op::Weight(leaf) => Some(leaf.name.to_string()),
                        _ => None,
                    },
                    layer: layer.clone(),
                    chunk,
                    pass: pass(chunk, value),
                    reading: reading(value),
                    sources: sources.map(|&x| reading(x)).collect(),
                    masks: region.into_iter().any(is_mask_value),
                    is_result: results.values().any(|&result| result == value),
                });
                graph.resume_at(value);
                let is_finite = value.abs().less(f64::INFINITY);
                let total = is_finite.select(0.0, value).cast(DType::F32).total();
                graph.set_output(&reading(value), total);
            }
        }
        probes.sort_by_key(|probe| match probe.pass {
            Pass::Forward => (Pass::Forward, probe.chunk),
            _ => (Pass::Backward, chunks.len() - probe.chunk),
        });
        Self(probes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The pass after which this output can be read, if it is a reading.
    pub fn pass_of(output: &str) -> Option<Pass> {
        match output.strip_prefix(GRADIENT) {
            Some(name) => name.starts_with(READING).then_some(Pass::Backward),
            None => output.starts_with(READING).then_some(Pass::Forward),
        }
    }

    /// Where the first of the numbers arose that spoiled the loss or a gradient. A NaN that a
    /// later layer replaces spoils nothing, and a mask's −∞ is there on purpose.
    pub fn culprit(&self, readings: &BTreeMap<String, f32>) -> Option<&Probe> {
        // For each value that is to blame: whether it holds only −∞, and where that began.
        let mut blamed = BTreeMap::<&str, (bool, usize)>::new();
        let mut masked = Vec::new();
        let mut culprits = Vec::new();
        for (index, probe) in self.0.iter().enumerate() {
            let reading = readings[&probe.reading];
            if reading.is_finite() {
                continue;
            }
            let inherited = probe.sources.iter().filter_map(|name| blamed.get(&**name)).min();
            let origin = inherited.map_or(index, |&(_, origin)| origin);
            let is_low = reading == f32::NEG_INFINITY;
            let has_mask = probe.masks || probe.sources.iter().any(|name| masked.contains(&name));
            if is_low && has_mask && inherited.is_none() {
                masked.push(&probe.reading);
            } else {
                blamed.insert(&probe.reading, (is_low, origin));
            }
            culprits.extend(probe.is_result.then_some(origin));
        }
        culprits.first().map(|&origin| &self.0[origin])
    }
}

/// In order.
fn forward_values(chunk: &Graph) -> Vec<Value<'_>> {
    let outputs = chunk.outputs().into_iter().filter(|(name, _)| !name.starts_with(GRADIENT));
    Value::ancestors(outputs.map(|(_, value)| value))
}

/// The floats that enter the chunk, leave it, or pass between its layers, each with its layer.
fn borders(chunk: &Graph) -> BTreeMap<Value<'_>, String> {
    let layer = |value: Value| value.origin().name().to_owned();
    let mut borders = BTreeMap::new();
    for reader in chunk.live().into_iter().filter(|x| !matches!(x.op(), Op::Part(_))) {
        for value in reader.inputs() {
            if value.leaf().is_some() {
                borders.entry(value).or_insert_with(|| layer(reader));
            } else if layer(value) != layer(reader) && (value.reads_input() || value.reads_weight())
            {
                borders.insert(value, layer(value));
            }
        }
    }
    for value in chunk.outputs().into_values() {
        borders.entry(value).or_insert_with(|| layer(value));
    }
    borders.retain(|value, _| value.dtype().is_float());
    borders
}

/// Exporters mask with −∞ or with the least float, of which two add up to −∞.
fn is_mask_value(value: Value) -> bool {
    const LOW: f32 = f32::MIN / 2.0;
    match value.op() {
        Op::Scalar(x) => x.as_f64() <= LOW.into(),
        Op::Constant(stored) => {
            matches!(stored.decode(), Tensor::F32(array) if array.iter().any(|&x| x <= LOW))
        }
        _ => false,
    }
}
