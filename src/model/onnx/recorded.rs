//! What an exporter recorded about training that ONNX's operators cannot say: where gradients stop,
//! and the arguments of PyTorch's calls that change nothing in inference.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::fx::{self, FxCall};
use super::proto::{GraphProto, NodeProto};
use super::weights::{Provenance, sources};
use crate::tensor::Stored;

/// What is recorded of one node of the main graph.
#[derive(Clone, Debug, Default)]
pub struct NodeRecord {
    /// Whether the node stands for `detach()`.
    pub detaches: bool,
    /// The inputs that passed through a `detach()` which dynamo's optimizer removed.
    pub detached_inputs: Vec<usize>,
    /// Whether some input passed through a removed `detach()`, and the file does not say which.
    pub has_lost_detach: bool,
    /// The `no_grad` or `autocast` block that the node lies in, by the position of the block's
    /// first node.
    pub block: Option<usize>,
    /// Whether the node is a batch norm in `eval()`.
    pub is_in_eval: bool,
    /// The row of an embedding that gets no gradient.
    pub padding_index: Option<i64>,
    /// Whether an embedding's gradients are divided by how often the batch has each id.
    pub scales_by_frequency: bool,
    pub label_smoothing: f64,
    /// The running mean that an instance norm updates, and that the exporter left out of the file.
    pub lost_statistic: Option<String>,
}

/// A record for each node.
pub fn records(graph: &GraphProto, weights: &BTreeMap<String, Stored>) -> Vec<NodeRecord> {
    // The lack of a training flag means `eval()` only in a file where some other norm has the flag.
    let flags_training = graph.node.iter().any(is_flagged_norm);
    let placeholders = Provenance::of(graph).placeholders;
    let mut block_starts = FxHashMap::default();
    let mut records = Vec::new();
    for (position, node) in graph.node.iter().enumerate() {
        let mut record = FxCall::of(node).map(NodeRecord::of_call).unwrap_or_default();
        record.block = fx::block(node).map(|block| *block_starts.entry(block).or_insert(position));
        record.is_in_eval |=
            flags_training && node.is("BatchNormalization") && !is_flagged_norm(node);
        record.lost_statistic = FxCall::of(node)
            .and_then(updated_instance_mean)
            .map(|mean| placeholders.get(mean).map_or(mean, |source| source.name).into());
        records.push(record);
    }
    find_removed_detaches(graph, weights, &mut records);
    records
}

impl NodeRecord {
    fn of_call(call: FxCall) -> Self {
        let mut record = Self::default();
        match call.operator() {
            "detach" | "detach_" | "detach_copy" => record.detaches = true,
            "embedding" => {
                let index = call.argument(2, "padding_idx").and_then(|text| text.parse().ok());
                record.padding_index = index.filter(|&index| index >= 0);
                record.scales_by_frequency = call.argument(3, "scale_grad_by_freq") == Some("True");
            }
            "cross_entropy_loss" => {
                let share = call.argument(5, "label_smoothing").and_then(|text| text.parse().ok());
                record.label_smoothing = share.unwrap_or(0.0);
            }
            "_native_batch_norm_legit_no_training" | "_batch_norm_no_update" => {
                record.is_in_eval = true;
            }
            operator if operator.contains("batch_norm") => {
                record.is_in_eval = call.argument(5, "training") == Some("False");
            }
            _ => {}
        }
        record
    }
}

/// The traced name of the running mean that `call` updates, if it is an instance norm in training.
fn updated_instance_mean(call: FxCall<'_>) -> Option<&str> {
    let is_training =
        call.operator() == "instance_norm" && call.argument(5, "use_input_stats") == Some("True");
    is_training.then(|| call.argument(3, "running_mean"))??.strip_prefix('%')
}

/// A batch norm that trains says so by an attribute, or before opset 14 by having more outputs.
fn is_flagged_norm(node: &NodeProto) -> bool {
    let is_flagged = node.attribute.iter().any(|x| x.name == "training_mode" && x.i != 0);
    node.is("BatchNormalization") && (is_flagged || node.output.len() > 1)
}

/// One input of one node.
#[derive(Clone, Copy)]
struct NodeInput<'a> {
    position: usize,
    slot: usize,
    value: &'a str,
}

/// The optimizer removes the Identity that stood for `detach()`, but the calls that read it still
/// name it. So the detached value is the input of such a call that matches none of its other
/// operands.
fn find_removed_detaches(
    graph: &GraphProto,
    weights: &BTreeMap<String, Stored>,
    records: &mut [NodeRecord],
) {
    let placeholders = Provenance::of(graph).placeholders;
    let mut producers = FxHashMap::<&str, FxCall>::default();
    let mut reads_by_call = BTreeMap::<FxCall, Vec<NodeInput>>::new();
    let mut from_weights: FxHashSet<_> = weights.keys().map(String::as_str).collect();
    for (position, node) in graph.node.iter().enumerate() {
        let outputs = node.output.iter().map(String::as_str);
        let reads_values = !node.is("Shape") && !node.is("Size");
        if reads_values && node.reads().iter().any(|name| from_weights.contains(name)) {
            from_weights.extend(outputs.clone());
        }
        let Some(call) = FxCall::of(node) else { continue };
        let inputs = node.input.iter().enumerate();
        let reads = inputs.map(|(slot, value)| NodeInput { position, slot, value });
        let outer = reads.filter(|read| reads_values && producers.get(read.value) != Some(&call));
        reads_by_call.entry(call).or_default().extend(outer);
        producers.extend(outputs.map(|name| (name, call)));
    }

    let initializers = graph.initializers();
    let stands_for = |value: &str, operand: &str| {
        let name = placeholders.get(operand).map_or(operand, |source| source.name);
        value == name
            || producers.get(value).is_some_and(|call| call.name() == name)
            || initializers.get(value).is_some_and(|x| sources(x).any(|source| source == name))
    };
    for (call, reads) in reads_by_call {
        let is_read = |operand: &str| reads.iter().any(|read| stands_for(read.value, operand));
        let is_removed = |operand: &str| is_detach(operand) && !is_read(operand);
        if !call.operands().any(is_removed) {
            continue;
        }
        let operands = Vec::from_iter(call.operands());
        let is_one_node = reads.iter().all(|read| read.position == reads[0].position);
        let is_in_order =
            is_one_node && reads.len() == operands.len() && call.operator() != "addmm";
        let is_clear = is_in_order || operands.iter().all(|x| is_detach(x) || is_read(x));
        for (index, read) in reads.iter().enumerate() {
            let is_suspect = match is_in_order {
                true => is_removed(operands[index]),
                false => !operands.iter().any(|operand| stands_for(read.value, operand)),
            };
            if is_suspect && from_weights.contains(read.value) {
                records[read.position].detached_inputs.push(read.slot);
                records[read.position].has_lost_detach |= !is_clear;
            }
        }
    }
}

/// Whether tracing would give this name to the result of `detach()`: `detach`, `detach_1`, ….
fn is_detach(name: &str) -> bool {
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_') == "detach"
}
