//! Replaces a model's output layer by a fresh one with another number of classes.
//!
//! The layer keeps its nodes and its names. What changes is its weight and bias, and wherever else
//! the file spells out the old number: the shapes of later Reshapes, and the declared shapes.

use std::collections::BTreeSet;

use ndarray::{ArrayD, arr1};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::OnnxModel;
use super::error::{Result, fault, require};
use super::proto::{GraphProto, NodeProto, TensorProto, ValueInfoProto};
use crate::graph::random;
use crate::tensor::{Shape, Stored, Tensor};

/// The most weights of a fresh layer: far above any use, so that more is a typing mistake.
const MOST_ELEMENTS: usize = 1 << 30;

/// The operators that may follow the output layer. Each takes the scores as its first input.
const FOLLOWERS: &str = "Identity Cast Dropout Mul Div Relu Tanh Sigmoid Softmax LogSoftmax \
    Reshape Flatten Squeeze Unsqueeze Transpose Gather GatherND Slice Resize ReduceMean AveragePool \
    GlobalAveragePool GlobalMaxPool SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss";

/// The number of classes in the file, and in the fresh layer.
#[derive(Clone, Copy, Default)]
struct ClassCounts {
    old: i64,
    new: i64,
}

/// An output layer that has been replaced.
#[derive(Default)]
pub struct ReplacedHead {
    classes: ClassCounts,
    /// The initializers that are fresh.
    pub weights: BTreeSet<String>,
    /// The values that have an axis of classes.
    scores: BTreeSet<String>,
    /// The `scores` and all values that are computed from them, which may have an axis of classes.
    derived: BTreeSet<String>,
}

impl ReplacedHead {
    /// What to declare of a value in place of `info`, if that may have changed. An axis that cannot
    /// be told from the axis of classes is left open.
    pub fn redeclared(&self, mut info: ValueInfoProto) -> Option<ValueInfoProto> {
        let ClassCounts { old, new } = self.classes;
        let has_classes = self.scores.contains(&info.name);
        self.derived.get(&info.name)?;
        let axes = &mut info.of_type.as_mut()?.tensor_type.as_mut()?.shape.as_mut()?.dim;
        let alike = Vec::from_iter(axes.iter_mut().filter(|axis| axis.dim_value == Some(old)));
        let size = ((has_classes && alike.len() == 1) || old == new).then_some(new);
        alike.into_iter().for_each(|axis| axis.dim_value = size);
        Some(info)
    }
}

pub fn replace(
    model: &mut OnnxModel,
    output: &str,
    classes: usize,
    seed: u64,
) -> Result<ReplacedHead> {
    let OutputLayer { weight, axis, bias, reshapes, mut scores } =
        OutputLayer::find(model, output)?;
    let shape = model.weights[&weight].shape();
    let old = shape[axis];
    let inputs = shape.iter().product::<usize>() / shape[axis].max(1);
    let fits = classes.saturating_mul(inputs.max(1)) <= MOST_ELEMENTS;
    require!(fits, "it would be past the limit of {MOST_ELEMENTS} weights");

    let mut resized = vec![(weight, axis)];
    if let Some(bias) = bias {
        let axis = model.weights[&bias].shape().iter().rposition(|&size| size == old);
        resized.extend(axis.map(|axis| (bias, axis)));
    }
    for (name, axis) in &resized {
        let stale = &model.weights[name];
        let tensors = &mut model.main.initializer;
        let mut shape = Shape::from(stale.shape());
        shape[*axis] = classes;
        let fresh = drawn(name, &shape, inputs, seed).converted(stale.encoding());
        for tensor in tensors.iter_mut().filter(|tensor| tensor.name == *name) {
            *tensor = holding(&fresh, tensor);
        }
        model.weights.insert(name.clone(), fresh);
    }
    let counts = ClassCounts { old: old as i64, new: classes as i64 };
    reshapes.into_iter().for_each(|node| _ = recount(&mut model.main, node, 1, counts));

    let weights = BTreeSet::from_iter(resized.into_iter().map(|(name, _)| name));
    scores.extend(weights.iter().cloned());
    let mut derived = scores.clone();
    for node in &model.main.node {
        if node.reads().iter().any(|&name| derived.contains(name)) {
            derived.extend(node.output.iter().cloned());
        }
    }
    Ok(ReplacedHead { classes: counts, weights, scores, derived })
}

/// The last linear layer or convolution before an output.
#[derive(Default)]
struct OutputLayer {
    weight: String,
    /// The weight's axis of classes.
    axis: usize,
    bias: Option<String>,
    /// The Reshapes between the layer and the output, by their indices.
    reshapes: Vec<usize>,
    /// The values between the layer and the output.
    scores: BTreeSet<String>,
}

impl OutputLayer {
    fn find(model: &OnnxModel, output: &str) -> Result<Self> {
        let mut layer = Self::default();
        let mut value = output;
        for (index, node) in model.main.node.iter().enumerate().rev() {
            if !node.output.iter().any(|name| name == value) {
                continue;
            }
            layer.scores.insert(value.into());
            let is_weight = |name: &String| model.weights.contains_key(name);
            value = match (node.standard_operator().unwrap_or_default(), &node.input[..]) {
                ("MatMul" | "Gemm" | "Conv", [_, _, ..]) => return layer.ending_at(model, node),
                ("Add", [x, bias] | [bias, x]) if is_weight(bias) && layer.bias.is_none() => {
                    layer.bias = Some(bias.clone());
                    x
                }
                (operator, [x, others @ ..])
                    if FOLLOWERS.split(' ').any(|follower| follower == operator)
                        && !others.iter().any(is_weight) =>
                {
                    layer.reshapes.extend(node.is("Reshape").then_some(index));
                    x
                }
                _ => {
                    let label = node.label();
                    let operator = &node.op_type;
                    return Err(fault!("`{output}` comes from `{label}`, which is a {operator}"));
                }
            };
        }
        Err(fault!("no linear layer or convolution leads to `{output}`"))
    }

    fn ending_at(mut self, model: &OnnxModel, node: &NodeProto) -> Result<Self> {
        let transposes = node.attribute.iter().any(|x| x.name == "transB" && x.i != 0);
        (self.weight, self.axis) = (node.input[1].clone(), usize::from(!transposes));
        let is_its_transpose = |x: &&NodeProto| x.is("Transpose") && x.output == node.input[1..2];
        if let Some(transpose) = model.main.node.iter().find(is_its_transpose) {
            self.weight = transpose.input.first().cloned().unwrap_or_default();
            self.axis = 1 - self.axis;
            self.scores.insert(node.input[1].clone());
        }
        let rank = model.weights.get(&self.weight).map(|weight| weight.shape().len());
        match rank {
            Some(3..) if node.is("Conv") => self.axis = 0,
            Some(2) => {}
            _ => return Err(fault!("`{}` does not multiply by a stored weight", node.label())),
        }
        let own_bias = node.input.get(2).filter(|bias| model.weights.contains_key(*bias));
        self.bias = own_bias.cloned().or(self.bias);

        // What is left of a merged parameter's marker reads nothing.
        let is_marker = |x: &&NodeProto| x.output.iter().any(|y| model.weights.contains_key(y));
        let nodes = model.main.node.iter().filter(|node| !is_marker(node));
        let reads = Vec::from_iter(nodes.flat_map(NodeProto::reads));
        for name in [&self.weight, &node.input[1]].into_iter().chain(&self.bias) {
            let readers = reads.iter().filter(|read| *read == name).count();
            require!(readers == 1, "it shares `{name}` with another layer");
        }
        Ok(self)
    }
}

/// Fresh values as PyTorch draws them for a layer with this number of `inputs`: uniform in
/// ±1/√inputs.
fn drawn(name: &str, shape: &[usize], inputs: usize, seed: u64) -> Stored {
    let key = xxh3_64_with_seed(name.as_bytes(), seed) as i64;
    let reach = (inputs.max(1) as f32).sqrt().recip();
    let count = shape.iter().product::<usize>();
    let values = (0..count as i64).map(|index| reach * (2.0 * random(key, index) - 1.0));
    let values = ArrayD::from_shape_vec(shape, values.collect()).expect("it is filled");
    Stored::encode(&Tensor::F32(values))
}

/// A copy of `tensor` with these `values` and their shape.
fn holding(values: &Stored, tensor: &TensorProto) -> TensorProto {
    let dims = values.shape().iter().map(|&size| size as i64).collect();
    TensorProto { dims, raw_data: values.bytes().clone(), ..tensor.clone() }
}

/// If a node's input is a shape, or a part of one, that holds the old number of classes, gives the
/// node a copy with the new number.
fn recount(graph: &mut GraphProto, node: usize, slot: usize, counts: ClassCounts) -> Option<()> {
    let ClassCounts { old, new } = counts;
    let name = graph.node[node].input.get(slot)?;
    let maker = graph.node.iter().position(|x| x.output.contains(name));
    let mut sizes = match maker.map(|index| (index, &graph.node[index])) {
        Some((index, concat)) if concat.is("Concat") && index < node => {
            let mut slots = (0..concat.input.len()).rev();
            return slots.find_map(|slot| recount(graph, index, slot, counts));
        }
        Some((_, constant)) if constant.is("Constant") => {
            let value = constant.attribute.first()?;
            value.t.as_deref().map_or(Some(value.ints.clone()), integers)?
        }
        Some(_) => return None,
        None => integers(graph.initializer.iter().find(|tensor| tensor.name == *name)?)?,
    };
    *sizes.iter_mut().rfind(|size| **size == old)? = new;
    let name = format!("{name}_with_{new}_classes_{node}");
    let header = TensorProto { name: name.clone(), data_type: 7, ..TensorProto::default() };
    let sizes = Stored::encode(&Tensor::I64(arr1(&sizes).into_dyn()));
    graph.initializer.push(holding(&sizes, &header));
    graph.node[node].input[slot] = name;
    Some(())
}

fn integers(tensor: &TensorProto) -> Option<Vec<i64>> {
    let stored = tensor.stored().ok()?;
    let Tensor::I64(values) = stored.decode() else { return None };
    Some(Vec::from_iter(values))
}
