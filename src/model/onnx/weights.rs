//! Which initializers are parameters. ONNX does not say, so this reads what exporters leave behind.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto::{GraphProto, NodeProto, TensorProto, lookup, python_strings};
use crate::tensor::Stored;

/// On an initializer that dynamo's optimizer computed: a Python list of its sources' names.
pub const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";
const INPUT_KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
pub const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";

/// Dynamo describes an initializer in a separate entry of the same name. This adds that entry's
/// metadata to the initializer's own.
pub fn gather_metadata(graph: &mut GraphProto) {
    let described = graph.value_info.iter().chain(&graph.input);
    let described = described.filter(|info| !info.metadata_props.is_empty());
    let mut metadata: FxHashMap<_, _> = described.map(|x| (&x.name, &x.metadata_props)).collect();
    for tensor in &mut graph.initializer {
        tensor.metadata_props.extend(metadata.remove(&tensor.name).into_iter().flatten().cloned());
    }
}

pub fn parameters(graph: &GraphProto) -> BTreeMap<String, Stored> {
    let differentiable = differentiable(graph);
    let provenance = Provenance::of(graph);
    let trains = |tensor: &&TensorProto| {
        differentiable.contains(&*tensor.name)
            && provenance.is_parameter(tensor).unwrap_or(!tensor.dims.is_empty())
    };
    graph.initializer.iter().filter(trains).filter_map(as_weight).collect()
}

/// The means and variances of batch norms, unless something else computes with them or with
/// the moved ones that their node gives.
pub fn statistics(graph: &GraphProto) -> BTreeMap<String, Stored> {
    let outputs = graph.output.iter().map(|output| &*output.name);
    let used: FxHashSet<_> = graph.node.iter().flat_map(NodeProto::reads).chain(outputs).collect();
    let is_used = |name: &String| !name.is_empty() && used.contains(&**name);
    let norms = graph
        .node
        .iter()
        .filter(|node| node.is("BatchNormalization") && !node.output.iter().skip(1).any(is_used));
    let read: FxHashSet<_> = norms.flat_map(|node| node.input.iter().skip(3)).collect();
    let differentiable = differentiable(graph);
    let is_statistic =
        |x: &&TensorProto| read.contains(&x.name) && !differentiable.contains(&*x.name);
    graph.initializer.iter().filter(is_statistic).filter_map(as_weight).collect()
}

/// The values that some node reads in an input that takes a gradient.
fn differentiable(graph: &GraphProto) -> FxHashSet<&str> {
    // The Identity that marked a merged tensor has been replaced by an initializer.
    let stored = graph.initializers();
    let is_replaced =
        |node: &&NodeProto| node.output.iter().any(|name| stored.contains_key(&**name));
    graph.node.iter().filter(|node| !is_replaced(node)).flat_map(differentiable_reads).collect()
}

/// The tensor's name and values, if they are floats.
pub fn as_weight(tensor: &TensorProto) -> Option<(String, Stored)> {
    let stored = tensor.stored().ok().filter(|stored| stored.encoding().dtype().is_float())?;
    Some((tensor.name.clone(), stored))
}

fn differentiable_reads(node: &NodeProto) -> impl Iterator<Item = &str> {
    let takes_gradient = |slot: usize| match node.standard_operator() {
        Some("Shape" | "Size") => false,
        Some("Resize" | "Upsample" | "Dropout" | "CastLike") => slot == 0,
        Some("BatchNormalization") => slot < 3,
        _ => true,
    };
    let slots = node.reads().into_iter().enumerate();
    slots.filter(move |&(slot, _)| takes_gradient(slot)).map(|(_, name)| name)
}

/// What dynamo's metadata says of the module's tensors. Empty for any other file.
pub struct Provenance<'a> {
    /// The tensors, by the name that the traced program gives each: `p_head_weight`.
    pub placeholders: BTreeMap<&'a str, ModuleTensor<'a>>,
    parameters: FxHashSet<&'a str>,
}

/// A parameter or buffer of the module.
#[derive(Clone, Copy)]
pub struct ModuleTensor<'a> {
    pub name: &'a str,
    pub is_parameter: bool,
}

impl<'a> Provenance<'a> {
    pub fn of(graph: &'a GraphProto) -> Self {
        // p_head_weight: PARAMETER target='head.weight'
        let placeholder = |line: &'a str| {
            let (placeholder, rest) = line.trim().split_once(": ")?;
            let (kind, rest) = rest.split_once(" target='")?;
            let source =
                ModuleTensor { name: rest.split_once('\'')?.0, is_parameter: kind == "PARAMETER" };
            // The outputs that mutate a tensor have lines of the same form.
            (!kind.ends_with("_MUTATION")).then_some((placeholder, source))
        };
        let signature = lookup(&graph.metadata_props, SIGNATURE).unwrap_or_default();
        let placeholders: BTreeMap<_, _> = signature.lines().filter_map(placeholder).collect();
        let parameters = placeholders.values().filter(|x| x.is_parameter).map(|x| x.name).collect();
        Self { placeholders, parameters }
    }

    /// Whether `tensor` is a parameter of the module. `None` if the file does not say.
    pub fn is_parameter(&self, tensor: &TensorProto) -> Option<bool> {
        let declared = lookup(&tensor.metadata_props, INPUT_KIND).map(|kind| kind == "PARAMETER");
        declared.or_else(|| {
            let mut sources = python_strings(lookup(&tensor.metadata_props, FOLDED_FROM)?);
            Some(sources.any(|name| self.parameters.contains(name)))
        })
    }
}

/// A tensor's own name, and those that it was folded from.
pub fn sources(tensor: &TensorProto) -> impl Iterator<Item = &str> {
    let folded = lookup(&tensor.metadata_props, FOLDED_FROM).into_iter().flat_map(python_strings);
    [&*tensor.name].into_iter().chain(folded)
}

/// Groups those `untied` pairs whose copy is the exporter's work. A copy that the module itself
/// had as a parameter merely started as a transpose, as an autoencoder's decoder may.
pub fn ties(graph: &GraphProto, untied: Vec<(String, String)>) -> Vec<Vec<String>> {
    let initializers = graph.initializers();
    let tables = tables(graph);
    let mut groups = BTreeMap::<String, Vec<String>>::new();
    for (original, copy) in untied {
        let has_mark = |key| lookup(&initializers[copy.as_str()].metadata_props, key).is_some();
        let is_computed = is_anonymous(&copy) || has_mark(FOLDED_FROM);
        if is_computed || (tables.contains(&original) && !has_mark(INPUT_KIND)) {
            groups.entry(original.clone()).or_insert_with(|| vec![original]).push(copy);
        }
    }
    groups.into_values().collect()
}

/// The values that some node looks rows up in.
fn tables(graph: &GraphProto) -> FxHashSet<&String> {
    let gathers = graph.node.iter().filter(|node| node.is("Gather"));
    gathers.filter_map(|node| node.input.first()).collect()
}

/// Each matrix with every other that is its transpose bit for bit. Equal values say nothing of
/// uniform or symmetric matrices, so those are left out.
pub fn untied(graph: &GraphProto, weights: &BTreeMap<String, Stored>) -> Vec<(String, String)> {
    let tables = tables(graph);
    let is_matrix = |x: &Stored| x.shape().len() == 2 && !x.bytes().is_empty();
    let mut matrices: Vec<_> = weights.iter().filter(|(_, x)| is_matrix(x)).collect();
    // Originals come before their copies.
    matrices.sort_by_key(|(name, _)| (!tables.contains(name), is_anonymous(name)));

    let (mut originals, mut pairs) = (FxHashMap::<_, Vec<(&String, Matrix)>>::default(), vec![]);
    for (name, stored) in matrices {
        let [matrix, turned] = [false, true].map(|transposed| Matrix { stored, transposed });
        let alike = originals.get(&turned.sample()).filter(|_| !is_uniform(stored));
        let alike = alike.filter(|_| !matrix.equals(turned));
        match alike.into_iter().flatten().find(|(_, other)| other.equals(turned)) {
            Some(&(original, _)) => pairs.push((original.clone(), name.clone())),
            None => originals.entry(matrix.sample()).or_default().push((name, matrix)),
        }
    }
    pairs
}

/// Whether an exporter made the name up, for a tensor that it computed.
pub fn is_anonymous(name: &str) -> bool {
    name.starts_with("onnx::") || name.starts_with("val_")
}

/// Whether all its elements are equal, as in a parameter that starts at zero or one.
pub fn is_uniform(stored: &Stored) -> bool {
    let bytes = stored.bytes();
    bytes.get(stored.encoding().bytes()..).is_none_or(|shifted| bytes.starts_with(shifted))
}

/// A stored matrix or its transpose, read in place.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    stored: &'a Stored,
    transposed: bool,
}

impl<'a> Matrix<'a> {
    fn shape(self) -> [usize; 2] {
        [0, 1].map(|axis| self.stored.shape()[axis ^ usize::from(self.transposed)])
    }

    /// The bytes of the element at a row-major index.
    fn element(self, index: usize) -> &'a [u8] {
        let [rows, columns] = self.shape();
        let width = self.stored.encoding().bytes();
        let index = if self.transposed { index % columns * rows + index / columns } else { index };
        &self.stored.bytes()[index * width..][..width]
    }

    /// The shape and four elements, which tell nearly all matrices apart and touch few pages of the
    /// file.
    fn sample(self) -> ([usize; 2], [&'a [u8]; 4]) {
        let [rows, columns] = self.shape();
        (self.shape(), [1, 2, 3, 4].map(|part| self.element(rows * columns * part / 5)))
    }

    fn equals(self, other: Self) -> bool {
        let [rows, columns] = self.shape();
        (self.shape(), self.stored.encoding()) == (other.shape(), other.stored.encoding())
            && (0..rows * columns).all(|index| self.element(index) == other.element(index))
    }
}
