//! Checks before the first step that the data's ids and labels are in range, and that there is a
//! target at all. On a device, a stray id could only show as a skipped step, hours later.

use super::batches::{BatchBuilder, CountGraph};
use super::error::{ProblemError, unfit};
use super::graphs::ObjectiveGraph;
use super::inputs::InputBinding;
use crate::data::{DataError, Dataset};
use crate::graph::{Array, Bounds, Mode, Op, Port, Rows, Value};
use crate::names::listed;
use crate::objective::{IGNORED, LOSS};
use crate::tensor::DType;

/// How many tokens of a text are checked where its index does not settle the matter. Its columns
/// follow one pattern in every row, and it may be far too large to read at each start.
const CHECKED_TOKENS: usize = 1 << 18;

/// How many targets are read at once.
const CHECKED_VALUES: usize = 1 << 16;

/// The graph was built for micro-batches of `rows`.
pub fn check(
    ObjectiveGraph { graph, counts, .. }: &ObjectiveGraph,
    rows: usize,
    data: &Dataset,
    binding: &InputBinding,
) -> Result<(), ProblemError> {
    let scan = Scan { rows, data, binding, counts };
    for value in graph.live() {
        if let Op::Within(bounds) = value.op()
            && !value.reads_weight()
            && !scan.is_plainly_within(value.input(0), bounds)
        {
            scan.check_each_row(value, bounds)?;
        }
    }
    let count = graph.output(Port::Count(LOSS));
    if count.reads_weight() {
        return Ok(());
    }
    for found in scan.values_of(count) {
        if found?.1.iter().any(|count| count.as_bool()) {
            return Ok(());
        }
    }
    Err(unfit(
        format!("no row of {} has a target", data.files()[0].display()),
        format!("a label of {IGNORED} is ignored, and `causal_lm` also ignores each row's first"),
    ))
}

/// With a target outside 0 to 1, binary cross-entropy falls without limit.
pub fn check_probabilities(data: &Dataset, binding: &InputBinding) -> Result<(), ProblemError> {
    let target = binding.target();
    let row_values: usize = target.row_shape.iter().product();
    let block_rows = CHECKED_VALUES.div_ceil(row_values);
    for first in (0..data.rows()).step_by(block_rows) {
        let rows = Vec::from_iter(first..data.rows().min(first + block_rows));
        let values = target.gather(data, &rows, None)?.to_scalars();
        let stray = values.iter().enumerate().find(|(_, x)| !(0.0..=1.0).contains(&x.as_f64()));
        if let Some((index, value)) = stray {
            let row = first + index / row_values;
            return Err(unfit(
                format!(
                    "{}: the column `{}` gives {value}, but `bce_with_logits` takes only 0 to 1",
                    data.place(row, 0),
                    target.column,
                ),
                "rows count from 0; a target is 0 for no, 1 for yes, or a probability",
            ));
        }
    }
    Ok(())
}

struct Scan<'a> {
    rows: usize,
    data: &'a Dataset,
    binding: &'a InputBinding,
    counts: &'a CountGraph,
}

impl Scan<'_> {
    /// Whether `value` only rearranges columns and constants whose every element is in bounds.
    /// That is nearly always so, and takes one quick pass over each column.
    fn is_plainly_within(&self, value: Value, bounds: Bounds) -> bool {
        let all = |inputs: &[Value]| inputs.iter().all(|&x| self.is_plainly_within(x, bounds));
        match value.op() {
            Op::Scalar(x) => bounds.contains(x.as_i64()),
            Op::Input(leaf) if leaf.dtype == DType::I64 => {
                self.binding.0.get(&leaf.port).is_some_and(|source| {
                    let is_integer = self.data.columns()[&source.column].dtype == DType::I64;
                    let extremes = || self.data.extremes(&source.column, bounds.ignored);
                    is_integer
                        && extremes().iter().flatten().all(|extreme| bounds.contains(extreme.value))
                })
            }
            Op::Move(_) | Op::Concat(_) | Op::Within(_) => all(&value.inputs()),
            Op::Select => all(&value.inputs()[1..]),
            _ => false,
        }
    }

    fn check_each_row(&self, value: Value, bounds: Bounds) -> Result<(), ProblemError> {
        let sources = Value::ancestors([value]);
        let stride =
            Rows::follow(&sources, self.rows).around(value).map_or(usize::MAX, |[.., after]| after);
        for found in self.values_of(value) {
            let (first_row, indices) = found?;
            let Some((at, index)) =
                indices.iter().enumerate().find(|(_, x)| !bounds.contains(x.as_i64()))
            else {
                continue;
            };
            let row = (first_row + at / stride % self.rows).min(self.data.rows() - 1);
            let place = self.data.place(row, at % stride);
            let columns =
                sources.iter().filter_map(|x| Some(&self.binding.0.get(&x.leaf()?.port)?.column));
            let ignored = bounds
                .ignored
                .map(|label| format!(", or {label} for no target"))
                .unwrap_or_default();
            return Err(unfit(
                format!(
                    "{place}: the column {} gives {index}, but `{}` takes only 0 to {}{ignored}",
                    listed(columns),
                    value.origin().name(),
                    bounds.count - 1,
                ),
                match self.data.is_text() {
                    true => {
                        "check that the tokenizer is this model's, and that the model takes \
                         `data.sequence_length` positions"
                    }
                    false => {
                        "rows count from 0, and so do classes; check that the data was made for this model's \
                         vocabulary or classes, or give it other classes with `model.classes`"
                    }
                },
            ));
        }
        Ok(())
    }

    /// Where the micro-batches to check start. For text, those with its extreme ids come first.
    fn first_rows(&self) -> impl Iterator<Item = usize> + use<> {
        let (mut suspects, mut rows) = (Vec::new(), self.data.rows());
        if let Some(report) = self.data.report() {
            suspects.extend(self.data.extremes("input_ids", None).iter().flatten().map(|x| x.row));
            rows = rows.min(CHECKED_TOKENS.div_ceil(report.length as usize));
        }
        suspects.into_iter().chain((0..rows).step_by(self.rows))
    }

    /// What `value` is for each micro-batch that is checked, with that micro-batch's first row.
    fn values_of(&self, value: Value) -> impl Iterator<Item = Result<(usize, Array), DataError>> {
        let graph = value.extract(Port::Numbered(0));
        self.first_rows().map(move |first| {
            let rows: Vec<_> = (first..self.data.rows().min(first + self.rows)).collect();
            let Self { data, binding, rows: size, .. } = *self;
            let builder = BatchBuilder { data, binding, size, key: 0, mode: Mode::Evaluation };
            let counts = self.counts.for_batch(builder, &rows, rows.len())?;
            let mut outputs = builder.evaluate(&graph, &rows, 0, &counts)?;
            Ok((first, outputs.remove(&Port::Numbered(0)).expect("it is the output")))
        })
    }
}
