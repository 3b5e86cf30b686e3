//! Cuts a graph into chunks, and differentiates each.
//!
//! A value goes straight from the chunk that makes it to each chunk that reads it, and its
//! gradient comes straight back. What costs nothing to make again is never sent.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::device::{DeviceId, Priority};
use crate::graph::{Graph, Id, OBSERVED, Op, Value, gradients, needing_gradients};
use crate::objective::TOTALS;
use crate::plan::instrument::TAP;
use crate::plan::link::Payload;
use crate::plan::workload::{LOSS_SCALE, Variant, Workload};
use crate::tensor::DType;

const FINITE_MASK: &str = "its mask can hide every key from a query, where a fused kernel would \
    give another result; write it with `scaled_dot_product_attention`";

pub struct Chunks {
    pub graphs: Vec<Graph>,
    /// The values of the whole graph that cross from one chunk to a later one.
    values: BTreeMap<(usize, usize), Vec<Id>>,
    /// Those whose gradients come back, under the same key.
    gradients: BTreeMap<(usize, usize), Vec<Id>>,
}

/// Whether a value belongs to one chunk. The others are made again wherever they are read: masks
/// and tables that depend on no weight, weights themselves, and views.
pub fn is_work(value: Value) -> bool {
    match value.op() {
        Op::Weight(_) | Op::Move(_) => false,
        Op::Cast(_) if matches!(value.input(0).op(), Op::Weight(_)) => false,
        _ => value.reads_weight(),
    }
}

/// Where a value has its gradient: for a view, at its first reader that is not another view.
fn first_use<'g>(whole: &'g Graph, value: Value<'g>) -> Value<'g> {
    let reader = |_| whole.live().into_iter().find(|x| x.inputs().contains(&value));
    value.as_move().and_then(reader).map_or(value, |reader| first_use(whole, reader))
}

/// The name of the input or output that carries the gradient of the one called `name`.
pub fn gradient_name(name: &str) -> String {
    format!("{GRADIENT}{name}")
}

pub const GRADIENT: &str = "troupe/gradient/";

/// The name of a crossing value, in the chunk that makes it and in those that read it.
fn value_name(id: Id) -> String {
    format!("troupe/value/{id}")
}

/// A value's gradient is named for the chunk that it comes from, as there may be several.
fn returned_name(id: Id, reader: usize) -> String {
    gradient_name(&format!("{}/{reader}", value_name(id)))
}

impl Chunks {
    /// `starts` holds the position at which each chunk starts.
    pub fn split(whole: &Graph, starts: &[usize]) -> Self {
        let chunk_of =
            |value: Value| starts[1..].partition_point(|&start| start <= value.position());
        let mut wanted = vec![BTreeMap::new(); starts.len()];
        for (name, value) in whole.outputs() {
            let chunk = match name.starts_with(TAP) || name.starts_with(OBSERVED) {
                true => chunk_of(first_use(whole, value)),
                false => starts.len() - 1,
            };
            wanted[chunk].insert(name, value);
        }
        let (mut graphs, mut values) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for chunk in (0..starts.len()).rev() {
            let outputs = std::mem::take(&mut wanted[chunk]);
            let is_received = |value: Value| is_work(value) && chunk_of(value) != chunk;
            let graph = whole.empty_like();
            let mut copies = FxHashMap::default();
            for old in Value::ancestors_until(outputs.values().copied(), is_received) {
                graph.resume_at(old);
                let new = if is_received(old) {
                    wanted[chunk_of(old)].insert(value_name(old.id()), old);
                    values.entry((chunk_of(old), chunk)).or_default().push(old.id());
                    graph.input(&value_name(old.id()), &old.shape(), old.dtype())
                } else {
                    graph.apply(
                        old.op(),
                        &old.inputs().iter().map(|x| copies[x]).collect::<Vec<_>>(),
                    )
                };
                copies.insert(old, new);
            }
            outputs.iter().for_each(|(name, old)| graph.set_output(name, copies[old]));
            graphs.insert(0, graph);
        }
        Self { graphs, values, gradients: BTreeMap::new() }
    }

    /// Replaces by primitives the attention that a chunk's device cannot fuse, and says where and why.
    pub fn expand_refused_attention(
        &mut self,
        devices: &[DeviceId],
        priority: Priority,
    ) -> Vec<(String, String)> {
        let mut refused = Vec::new();
        for (graph, device) in self.graphs.iter_mut().zip(devices) {
            *graph = graph.rewrite(|value| {
                if value.is_unrecoverable_attention() {
                    refused.push((value.origin().name().to_owned(), FINITE_MASK.into()));
                }
                let node = matches!(value.op(), Op::Part(_)).then(|| value.input(0))?;
                refused.push((
                    value.origin().name().to_owned(),
                    device.refuses_attention(node, priority)?,
                ));
                value.expansion()
            });
        }
        refused
    }

    /// Adds each chunk's backward pass, as further inputs and outputs of its graph.
    pub fn differentiate(&mut self, whole: &Graph, workload: &Workload) {
        let is_trained = |leaf: Value| leaf.is_weight_outside(workload.frozen);
        let needed = needing_gradients(&whole.live(), is_trained);
        for (chunk, graph) in self.graphs.iter().enumerate().rev() {
            let outputs = graph.outputs();
            let seed = || match workload.scale_divisor {
                Some(divisor) => {
                    graph.input(LOSS_SCALE, &[], DType::I64).cast(DType::F32) / divisor
                }
                None => graph.scalar(1.0),
            };
            let mut seeds = Vec::from_iter(outputs.get(TOTALS[0]).map(|&loss| (loss, seed())));
            for (&(_, reader), ids) in self.gradients.range((chunk, 0)..(chunk + 1, 0)) {
                for &id in ids {
                    let y = outputs[&value_name(id)];
                    let dtype = whole.value(id).dtype();
                    seeds.push((y, graph.input(&returned_name(id, reader), &y.shape(), dtype)));
                }
            }

            let mut received = BTreeMap::new();
            for (&edge, ids) in self.values.iter().filter(|((_, reader), _)| *reader == chunk) {
                let ids = ids.iter().filter(|&&id| needed.contains(&whole.value(id)));
                received.extend(ids.map(|&id| (value_name(id), (edge, id))));
            }
            let crossing = |leaf: Value| received.get(&*leaf.leaf()?.name).copied();
            let taps = Vec::from_iter(outputs.iter().filter(|(name, _)| name.starts_with(TAP)));
            let is_source = |x: Value| is_trained(x) || crossing(x).is_some();
            let is_tapped = |x: Value| x.leaf().is_none() && taps.iter().any(|(_, tap)| **tap == x);
            let found = gradients(&seeds, |x| is_source(x) || is_tapped(x));
            for (name, dx) in taps.iter().filter_map(|(name, x)| Some((name, found.get(x)?))) {
                graph.set_output(&gradient_name(name), *dx);
            }
            for (leaf, dx) in found.into_iter().filter(|(x, _)| is_source(*x)) {
                if let Some((edge, id)) = crossing(leaf) {
                    self.gradients.entry(edge).or_default().push(id);
                    graph.set_output(&returned_name(id, chunk), dx.cast(leaf.dtype()));
                } else {
                    graph.set_output(&gradient_name(&leaf.leaf().expect("it is a leaf").name), dx);
                }
            }
        }
    }

    /// What crosses between each two chunks: its kind, the sender and receiver, and its names.
    pub fn crossings(&self, variant: Variant) -> Vec<(Payload, [usize; 2], Vec<String>)> {
        let forward = self.values.iter().map(|(&(maker, reader), ids)| {
            (
                Payload::Activations(variant),
                [maker, reader],
                ids.iter().map(|&id| value_name(id)).collect(),
            )
        });
        let backward = self.gradients.iter().map(|(&(maker, reader), ids)| {
            (
                Payload::Gradients(variant),
                [reader, maker],
                ids.iter().map(|&id| returned_name(id, reader)).collect(),
            )
        });
        forward.chain(backward).collect()
    }
}
