//! Builds an objective's graph from a model that it can call.

use super::figures::enter_loss;
use super::kinds::Kind;
use super::own::{Findings, attach_own};
use super::pair::{Pair, Requirement};
use crate::graph::{Graph, Mode, Origin, Port, Rows, Value};
use crate::tensor::{DType, Shape};

/// A loss, as one micro-batch needs it.
pub struct Objective<'a> {
    pub kind: Kind,
    pub label_smoothing: f64,
    pub mode: Mode,
    /// The model's output that it reads.
    pub output: &'a str,
    /// The shape of one row of the target, and its type. A model's own loss has none.
    pub target: Option<(&'a [usize], DType)>,
    pub rows: usize,
    pub batch_rows: usize,
    /// Whether the model may be called for the whole batch too.
    pub takes_any_rows: bool,
    /// The most targets that a micro-batch has, if the head is to score no other token.
    pub capacity: Option<usize>,
}

/// A graph whose outputs are the figures' sums and counts, and its parts of the batch's counts.
pub struct Built {
    pub graph: Graph,
    /// The first node that makes one row's loss depend on another row.
    pub mixer: Option<Origin>,
    /// Whether the rows that fill up a micro-batch count in its loss.
    pub counts_filler: bool,
}

pub enum BuildError<E> {
    Model(E),
    /// A node reshapes the micro-batch's rows into one.
    RowsMerged {
        node: String,
        shape: Shape,
    },
    /// The loss cannot compare the output with the target. Each is given as its type and shape.
    Mismatch {
        output: String,
        target: String,
        requirement: Requirement,
    },
}

impl Objective<'_> {
    /// `call_model` adds the model to an empty graph, for a number of rows.
    pub fn build<E>(
        &self,
        call_model: impl Fn(Graph, usize) -> Result<Graph, E>,
    ) -> Result<Built, BuildError<E>> {
        let Some((row_shape, dtype)) = self.target else { return self.build_own(call_model) };
        let graph = call_model(Graph::new(), self.rows).map_err(BuildError::Model)?;
        let graph = graph.with_padded_weights();
        let (output, rows) = self.take_output(&graph)?;
        let target = graph.input(Port::Target, &[&[self.rows], row_shape].concat(), dtype);

        enter_loss(&graph);
        // Evaluation's loss stays comparable between runs, and its perplexity true.
        let smoothing = if self.mode == Mode::Training { self.label_smoothing } else { 0.0 };
        let terms = Pair::new(output, target, &rows).and_then(|mut pair| {
            pair.capacity = self.capacity;
            self.kind.terms(pair, smoothing)
        });
        let mismatch = |requirement| {
            let [output, target] =
                [output, target].map(|x| format!("{} {:?}", x.dtype(), x.shape()));
            BuildError::Mismatch { output, target, requirement }
        };
        terms.map_err(mismatch)?.publish(self.mode);
        let mixer = rows.mixers.first().map(|mixer| mixer.origin());
        Ok(Built { mixer, counts_filler: false, graph })
    }

    /// Calls the model a second time, to read the formula that it applies to a whole batch.
    fn build_own<E>(
        &self,
        call_model: impl Fn(Graph, usize) -> Result<Graph, E>,
    ) -> Result<Built, BuildError<E>> {
        let call = |rows| call_model(Graph::keeping_sums(), rows);
        let graph = call(self.rows).map_err(BuildError::Model)?;
        let needs_whole = self.takes_any_rows && self.rows != self.batch_rows;
        let whole = needs_whole.then(|| call(self.batch_rows).ok()).flatten();
        let (output, rows) = self.take_output(&graph)?;
        let whole = whole.as_ref().map(|graph| graph.output(self.output));
        let Findings { mixer, counts_filler, counts } =
            attach_own(output, &rows, whole, self.batch_rows, self.mode);
        counts.into_iter().for_each(|(port, part)| graph.set_output(port, part));
        Ok(Built { mixer: mixer.map(Value::origin), counts_filler, graph })
    }

    /// The output, and where the micro-batch's rows lie in each value that leads to it.
    fn take_output<'g, E>(&self, graph: &'g Graph) -> Result<(Value<'g>, Rows<'g>), BuildError<E>> {
        let output = graph.take_output(self.output).expect("the model gave its output");
        let model = Value::ancestors([output]);
        let rows = Rows::follow(&model, self.rows);
        let loses_rows = !rows.mixers.is_empty() || output.shape().first() == Some(&1);
        match rows.merged_by(&model).filter(|_| loses_rows) {
            Some(reshape) => Err(BuildError::RowsMerged {
                node: reshape.origin().node.to_string(),
                shape: reshape.shape(),
            }),
            None => Ok((output, rows)),
        }
    }
}
