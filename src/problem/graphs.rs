//! Builds the graph of a problem's objective, for one micro-batch.

use super::batches::{Capacity, CountGraph, capacities, key};
use super::definition::Problem;
use super::error::{ProblemError, unfit};
use crate::data::{DataError, Dataset};
use crate::graph::{Graph, Mode, Origin, Port};
use crate::model::Call;
use crate::objective::{BuildError, Built, IGNORED, Objective, Target};
use crate::tensor::Tensor;

/// A graph for one micro-batch.
pub struct ObjectiveGraph {
    pub graph: Graph,
    /// The first node that makes one row's loss depend on another row.
    pub mixer: Option<Origin>,
    /// Whether the rows that fill up a micro-batch count in its loss.
    pub counts_filler: bool,
    pub counts: CountGraph,
}

/// How a graph does less than the data's widest rows would need.
#[derive(Clone, Copy, Default)]
pub struct Narrowing {
    /// The tokens that rows are cut to.
    pub shortened: Option<usize>,
    /// The most targets that a micro-batch has, if the head is to score no other token.
    pub capacity: Option<usize>,
}

impl Problem {
    /// The capacities that suit micro-batches of `rows`, judging by a sample of them.
    pub(crate) fn capacities(&self, rows: usize) -> Vec<Capacity> {
        const SAMPLES: usize = 32;
        let (data, binding) = self.data(Mode::Training).expect("there is training data");
        let has_classes = matches!(self.kind.target(), Some(Target::Classes | Target::NextTokens));
        if !has_classes || data.is_decoded() {
            return Vec::new();
        }
        let tokens = rows * binding.target().row_shape.iter().product::<usize>();
        let drawn = |index: usize| key(0, index as u64) as usize % data.rows();
        let sample = |index: usize| Vec::from_iter((index * rows..(index + 1) * rows).map(drawn));
        // Rows that cannot be read are reported when the data is checked.
        let samples = (0..SAMPLES).filter(|_| tokens > rows);
        let counts = samples.filter_map(|index| self.count_targets(data, &sample(index)).ok());
        capacities(&Vec::from_iter(counts), tokens)
    }

    /// How many labels of these `rows` are not ignored.
    pub(crate) fn count_targets(&self, data: &Dataset, rows: &[usize]) -> Result<usize, DataError> {
        let (_, binding) = self.data(Mode::Training).expect("there is training data");
        Ok(match binding.target().gather(data, rows, None)? {
            Tensor::I64(labels) => labels.iter().filter(|&&label| label != IGNORED).count(),
            other => other.shape().iter().product(),
        })
    }

    /// The model and its loss for `rows` of a batch of `batch_rows`, in f32, and ready to be cut.
    pub(crate) fn build(
        &self,
        rows: usize,
        batch_rows: usize,
        mode: Mode,
        Narrowing { shortened, capacity }: Narrowing,
    ) -> Result<ObjectiveGraph, ProblemError> {
        let (data, binding) = self.data(mode).expect("the mode has data");
        let binding =
            &shortened.map_or_else(|| binding.clone(), |tokens| binding.shortened(tokens));
        let call_model = |graph, rows| {
            let (shapes, documents) = (&binding.shapes(rows), data.documents());
            self.model.graph_in(graph, &Call { shapes, documents, output: &self.output, mode })
        };
        let target = binding.0.get(&Port::Target);
        let objective = Objective {
            kind: self.kind,
            label_smoothing: self.smoothing,
            mode,
            output: &self.output,
            target: target.map(|source| (&source.row_shape[..], source.dtype)),
            rows,
            batch_rows,
            capacity,
            takes_any_rows: self.fixed_rows.is_none(),
        };
        let explain = |error| match error {
            BuildError::Model(error) => ProblemError::from(error),
            BuildError::RowsMerged { node, shape } => unfit(
                format!("the node `{node}` reshapes {rows} rows into one, {shape:?}"),
                "the export kept a batch size of 1 there: export from an example with two rows, or set \
                 `train.micro_batch_size = 1`",
            ),
            BuildError::Mismatch { output, target, requirement } => unfit(
                format!(
                    "{}: `{}` cannot compare the column `{}` with the output `{}`: with {rows} to a \
                     micro-batch, they are {target} and {output}",
                    data.files()[0].display(),
                    self.kind,
                    binding.target().column,
                    self.output,
                ),
                format!(
                    "{requirement}; `[loss]` chooses the kind, the output and the target column"
                ),
            ),
        };
        let Built { graph, mixer, counts_filler } = objective.build(call_model).map_err(explain)?;
        // The counts stay in the graph until dropout has its keys, since they may read it.
        let keyed = graph.with_keyed_dropout(rows, || call_model(Graph::new(), rows + 1).ok());
        let counts = CountGraph::take(&keyed);
        let graph = if target.is_none() { keyed.with_padded_weights() } else { keyed };
        Ok(ObjectiveGraph { graph: graph.optimized(), mixer, counts_filler, counts })
    }
}
