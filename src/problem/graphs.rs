//! Builds the graph of a problem's objective, for one micro-batch.

use super::batches::CountGraph;
use super::definition::Problem;
use super::error::{ProblemError, unfit};
use crate::graph::{Graph, Mode, Origin, Port, Rows, Value};
use crate::model::Call;
use crate::objective::{self, Kind, Reading};

/// A graph for one micro-batch.
pub struct ObjectiveGraph {
    pub graph: Graph,
    /// The first node that makes one row's loss depend on another row.
    pub mixer: Option<Origin>,
    /// Whether the rows that fill up a micro-batch count in its loss.
    pub counts_filler: bool,
    pub counts: CountGraph,
}

impl Problem {
    /// The model and its loss for `rows` of a batch of `batch_rows`, in f32, and ready to be cut.
    /// The rows may be `shortened` to so many tokens.
    pub(crate) fn build(
        &self,
        rows: usize,
        batch_rows: usize,
        mode: Mode,
        shortened: Option<usize>,
    ) -> Result<ObjectiveGraph, ProblemError> {
        let (data, binding) = self.data(mode).expect("the mode has data");
        let binding =
            &shortened.map_or_else(|| binding.clone(), |tokens| binding.shortened(tokens));
        let import_in = |graph, rows| {
            let (shapes, documents) = (&binding.shapes(rows), data.documents());
            self.model.graph_in(graph, &Call { shapes, documents, output: &self.output, mode })
        };
        let import = |rows| import_in(Graph::new(), rows);
        let with_sums = |rows| import_in(Graph::keeping_sums(), rows);
        let is_own = self.kind == Kind::Output;
        let graph = if is_own { with_sums(rows)? } else { import(rows)?.with_padded_weights() };
        let needs_whole = is_own && self.fixed_rows.is_none() && rows != batch_rows;
        let whole = needs_whole.then(|| with_sums(batch_rows).ok()).flatten();
        let output = graph.take_output(&self.output).expect("the model gave its output");

        let model = Value::ancestors([output]);
        let tracked = Rows::follow(&model, rows);
        let loses_rows = !tracked.mixers.is_empty() || output.shape().first() == Some(&1);
        if let Some(reshape) = tracked.merged_by(&model).filter(|_| loses_rows) {
            return Err(unfit(
                format!(
                    "the node `{}` reshapes {rows} rows into one, {:?}",
                    reshape.origin().node,
                    reshape.shape()
                ),
                "the export kept a batch size of 1 there: export from an example with two rows, or set \
                 `train.micro_batch_size = 1`",
            ));
        }
        let Reading { mixer, counts_filler, counts } = if is_own {
            let whole = whole.as_ref().map(|graph| graph.output(&self.output));
            objective::attach_own(output, &tracked, whole, batch_rows, mode)
        } else {
            let source = binding.target();
            let target =
                graph.input(Port::Target, &[&[rows], &source.row_shape[..]].concat(), source.dtype);
            objective::attach(self.kind, self.smoothing, output, target, &tracked, mode).map_err(|needs| {
                let [gives, holds] = [output, target].map(|x| format!("{} {:?}", x.dtype(), x.shape()));
                unfit(
                    format!(
                        "{}: `{}` cannot compare the column `{}` with the output `{}`: with {rows} to a \
                         micro-batch, they are {holds} and {gives}",
                        data.files()[0].display(),
                        self.kind,
                        source.column,
                        self.output,
                    ),
                    format!("{needs}; `[loss]` chooses the kind, the output and the target column"),
                )
            })?;
            Reading { mixer: tracked.mixers.first().copied(), ..Reading::default() }
        };
        let mixer = mixer.map(Value::origin);
        // The counts stay in the graph until dropout has its keys, since they may read it.
        counts.into_iter().for_each(|(port, part)| graph.set_output(port, part));
        let keyed = graph.with_keyed_dropout(rows, || import(rows + 1).ok());
        let counts = CountGraph::take(&keyed);
        let graph = if is_own { keyed.with_padded_weights() } else { keyed };
        let graph = graph.optimized();
        Ok(ObjectiveGraph { graph, mixer, counts_filler, counts })
    }
}
