//! ONNX files: reading one as an [`OnnxModel`], importing its nodes into a [`Graph`], and writing
//! trained weights back.
//!
//! Operator names and attributes stop here. A file is untrusted: whatever it could get wrong is
//! checked before the graph builder sees it. Weights stay undecoded in the mapped file.

mod blocks;
mod buffers;
mod checks;
mod error;
mod fx;
mod head;
mod import;
mod layers;
mod merged;
mod needed;
mod node;
mod operators;
mod order;
mod proto;
mod recorded;
mod tensors;
mod training;
mod untrainable;
mod weights;
mod wire;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use error::OnnxError;
use error::{Fault, require};
pub use merged::Merged;
pub use operators::{operator_names, reference};
use prost::Message;
use proto::ValueInfoProto;
use proto::{FunctionProto, GraphProto, ModelProto};
use tensors::DataFiles;

use crate::graph::{Graph, Mode, Origin};
use crate::signature::{Dimension, Input};
use crate::tensor::{Shape, Stored};

/// An ONNX file, mapped into memory.
pub struct OnnxModel {
    path: PathBuf,
    bytes: Bytes,
    data: DataFiles,
    /// The main graph, with its nodes in order, merged parameters apart again and every tensor's
    /// values in `raw_data`.
    main: GraphProto,
    /// For each of the file's nodes, its place in `main`.
    places: Vec<usize>,
    functions: Vec<FunctionProto>,
    /// The version of the standard operators.
    opset: i64,
    /// The layer and the name of each node of `main`.
    origins: Vec<Origin>,
    /// What the exporter recorded of each node of `main`.
    records: Vec<recorded::NodeRecord>,
    inputs: Vec<Input>,
    weights: BTreeMap<String, Stored>,
    /// The weights that the forward pass changes, batch norms' statistics aside.
    mutations: BTreeMap<String, buffers::Mutation>,
    /// The running statistics and mutated buffers that training moves.
    moving: BTreeSet<String>,
    /// The weights that the job freezes.
    frozen: BTreeSet<String>,
    /// Whether gradients stop at traced blocks, if the job says.
    no_grad: Option<bool>,
    accepts_lost_statistics: bool,
    perhaps_tied: Vec<Merged>,
    head: head::ReplacedHead,
    /// The entries that are added to the file's metadata when it is written.
    metadata: BTreeMap<String, String>,
}

impl OnnxModel {
    pub fn open(path: &Path) -> Result<Self, OnnxError> {
        let invalid = |Fault(problem)| OnnxError::Invalid { path: path.into(), problem };
        let bytes = tensors::map(path)?;
        let file = decode(&bytes).map_err(invalid)?;
        let opset = proto::standard_opset(&file.opset_import).unwrap_or(0);
        let mut main = file.graph.unwrap_or_default();
        let mut functions = file.functions;

        let places = order::sort_graph(&mut main).map_err(invalid)?;
        for function in &mut functions {
            order::sort(&mut function.node, &function.input).map_err(invalid)?;
        }
        untrainable::check(&main, path)?;

        let mut data = DataFiles::beside(path);
        main.visit_tensors(&mut |tensor| data.load(tensor))?;
        for node in functions.iter_mut().flat_map(|function| &mut function.node) {
            node.visit_tensors(&mut |tensor| data.load(tensor))?;
        }

        let origins = layers::origins(&main.node);
        weights::gather_metadata(&mut main);
        let perhaps_tied = merged::separate(&mut main, &origins);
        let mut weights = weights::parameters(&main);
        let statistics = weights::statistics(&main);
        let records = recorded::records(&main, &weights);
        let stored = main.initializers();
        let mutations = buffers::mutations(&main, &statistics);
        let moving = statistics.keys().chain(mutations.keys()).cloned().collect();
        weights.extend(statistics);
        for name in mutations.keys() {
            weights.insert(name.clone(), stored[name.as_str()].stored().map_err(invalid)?);
        }
        let supplied = main.input.iter().filter(|input| !stored.contains_key(&*input.name));
        let inputs = supplied.filter_map(Input::declared).collect();
        let path = path.into();
        Ok(Self {
            path,
            bytes,
            data,
            main,
            places,
            functions,
            opset,
            origins,
            records,
            inputs,
            weights,
            mutations,
            moving,
            frozen: BTreeSet::new(),
            no_grad: None,
            accepts_lost_statistics: false,
            perhaps_tied,
            head: head::ReplacedHead::default(),
            metadata: BTreeMap::new(),
        })
    }

    /// The model file, then its external data files.
    pub fn files(&self) -> Vec<PathBuf> {
        [self.path.clone()].into_iter().chain(self.data.paths()).collect()
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The inputs that `output` depends on.
    pub fn inputs_of(&self, output: &str) -> Vec<&Input> {
        let needed = needed::Needed::by([output], &self.main);
        self.inputs.iter().filter(|input| needed.values.contains(&*input.name)).collect()
    }

    pub fn outputs(&self) -> Vec<String> {
        self.main.output.iter().map(|output| output.name.clone()).collect()
    }

    /// The initializers that are parameters, running statistics or mutated buffers.
    /// `docs/reference/exporting.md` gives the rule.
    pub fn weights(&self) -> &BTreeMap<String, Stored> {
        &self.weights
    }

    /// Makes a weight of each float initializer whose name is `chosen`, whatever the rule says, and
    /// trains each batch norm with a `chosen` statistic, even if it was exported in `eval()`.
    pub fn unfreeze(&mut self, chosen: impl Fn(&str) -> bool) {
        let tensors = self.main.initializer.iter().filter(|tensor| chosen(&tensor.name));
        self.weights.extend(tensors.filter_map(weights::as_weight));
        for (node, record) in self.main.node.iter().zip(&mut self.records) {
            record.is_in_eval &= !node.input.iter().skip(3).any(|name| chosen(name));
        }
    }

    /// Notes that no gradient is wanted for the `chosen` weights, and holds those that would move.
    pub fn freeze(&mut self, chosen: impl Fn(&str) -> bool) {
        self.frozen.extend(self.weights.keys().filter(|name| chosen(name)).cloned());
        self.hold_statistics(chosen);
    }

    /// Says whether the blocks that dynamo traced apart ran under `torch.no_grad()`.
    pub fn set_no_grad(&mut self, no_grad: Option<bool>) {
        self.no_grad = no_grad;
    }

    /// Lets an instance norm train although the file lacks the running statistics that it updates.
    pub fn accept_lost_statistics(&mut self) {
        self.accepts_lost_statistics = true;
    }

    /// Puts a fresh layer with this number of `classes` in place of the one that gives `output`.
    pub fn replace_head(
        &mut self,
        output: &str,
        classes: usize,
        seed: u64,
    ) -> Result<(), OnnxError> {
        let replaced = head::replace(self, output, classes, seed);
        let irreplaceable = |Fault(problem)| OnnxError::Head { path: self.path.clone(), problem };
        self.head = replaced.map_err(irreplaceable)?;
        Ok(())
    }

    /// The weights of the layer that [`OnnxModel::replace_head`] made.
    pub fn fresh_weights(&self) -> &BTreeSet<String> {
        &self.head.weights
    }

    /// Has each batch norm with a `chosen` running statistic train as it evaluates, and keeps each
    /// `chosen` buffer constant.
    pub fn hold_statistics(&mut self, chosen: impl Fn(&str) -> bool) {
        self.moving.retain(|name| !chosen(name));
    }

    /// Each matrix of which the exporter also stored a transposed copy, with that copy.
    pub fn untied(&self) -> Vec<(String, String)> {
        weights::untied(&self.main, &self.weights)
    }

    /// The groups of weights that were one in the exported module: a matrix, and the transposed
    /// copies that the exporter made of it.
    pub fn ties(&self) -> Vec<Vec<String>> {
        weights::ties(&self.main, self.untied())
    }

    /// The weights of which the file cannot say whether they were tied or only equal.
    pub fn perhaps_tied(&self) -> &[Merged] {
        &self.perhaps_tied
    }

    /// The graph that computes `output` from inputs of these shapes.
    pub fn graph(
        &self,
        shapes: &BTreeMap<String, Shape>,
        output: &str,
        mode: Mode,
    ) -> Result<Graph, OnnxError> {
        self.graph_in(Graph::new(), shapes, output, mode)
    }

    /// As [`OnnxModel::graph`], in an empty graph of the caller's choice.
    pub fn graph_in(
        &self,
        graph: Graph,
        shapes: &BTreeMap<String, Shape>,
        output: &str,
        mode: Mode,
    ) -> Result<Graph, OnnxError> {
        import::import(self, shapes, output, mode, &graph)?;
        Ok(graph)
    }

    /// Has the model written with these `metadata` entries, each under `troupe.` and its key. If
    /// there are any, they replace those of an earlier run.
    pub fn set_metadata(&mut self, metadata: BTreeMap<String, String>) {
        self.metadata = metadata;
    }

    /// Writes this model with the `trained` values in place of its own, and set to evaluate.
    pub fn write(&self, trained: &BTreeMap<String, Stored>, to: &Path) -> Result<(), OnnxError> {
        self.write_as(trained, None, to)
    }
}

fn decode(bytes: &Bytes) -> Result<ModelProto, Fault> {
    wire::check_limits(bytes)?;
    let file = ModelProto::decode(bytes.clone())?;
    require!(file.graph.is_some(), "it holds no graph");
    require!(!file.opset_import.is_empty(), "it names no operator set");
    Ok(file)
}

impl Input {
    /// The input that `info` declares. `None` unless it is a tensor of numbers or booleans.
    pub(crate) fn declared(info: &ValueInfoProto) -> Option<Self> {
        let tensor = info.tensor_type()?;
        let dtype = tensors::encoding(tensor.elem_type.into()).ok()?.dtype();
        let dimension = |axis: &proto::DimensionProto| match axis.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Dimension::Fixed(size),
            _ if axis.dim_param.is_empty() => Dimension::Unknown,
            _ => Dimension::Named(axis.dim_param.clone()),
        };
        let axes = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dimension).collect());
        Some(Self { name: info.name.clone(), dtype, axes })
    }
}
