//! Takes apart a loss that the model computes itself.
//!
//! Such a loss is a small *formula* of sums over rows. A sum that reads no weight is a *count*: it is
//! worked out for the whole batch beforehand, and given as an input. If the formula is affine in the
//! other sums, the batch's loss is the mean of its rows' losses, where a row's loss is the formula for
//! a batch made of copies of that row. So a micro-batch scales its sums up to the batch's size, applies
//! the batch's formula, and counts the result once for each of its rows.

use rustc_hash::{FxHashMap, FxHashSet};

use super::figures::{Terms, enter_loss, real_rows};
use crate::graph::{Binary, Mode, Op, Port, Reduction, Rows, Unary, Value};
use crate::tensor::DType;

/// What attaching a loss found out.
#[derive(Default)]
pub struct Findings<'g> {
    /// The first node that still makes one row's loss depend on another row.
    pub mixer: Option<Value<'g>>,
    /// Whether the rows that fill up a micro-batch count in its loss.
    pub counts_filler: bool,
    /// The inputs that take a whole batch's counts, each with this micro-batch's part.
    pub counts: Vec<(Port, Value<'g>)>,
}

/// Publishes the figures of an output that is the loss, in a step of `batch_rows`. `whole` is
/// the same output for that many rows, if the model takes them. Both graphs must keep their sums.
pub fn attach_own<'g>(
    output: Value<'g>,
    rows: &Rows<'g>,
    whole: Option<Value<'g>>,
    batch_rows: usize,
    mode: Mode,
) -> Findings<'g> {
    let own = Source::new(output, rows.count);
    let whole = whole.map(|output| Source::new(output, batch_rows));
    let read = |source: &Source<'g>, batch_rows| Reader::new(source, &own, batch_rows).read();
    let (terms, findings) =
        read(whole.as_ref().unwrap_or(&own), Some(batch_rows)).unwrap_or_else(|| {
            // The micro-batch stands for itself, if possible without the rows that fill it up.
            let (terms, counts_filler) = match read(&own, None) {
                Some((terms, _)) => (terms, false),
                None => (for_each_row(own.loss, own.loss.full_like(1)), true),
            };
            let mixer = Some(rows.mixers.first().copied().unwrap_or(output));
            (terms, Findings { mixer, counts_filler, counts: Vec::new() })
        });
    terms.publish(mode);
    findings
}

/// Counts `loss` once for each real row, if `has_target`.
fn for_each_row<'g>(loss: Value<'g>, has_target: Value<'g>) -> Terms<'g> {
    let rows = real_rows(loss.graph()).cast(DType::F32);
    Terms { loss: loss * rows, targets: has_target.cast(DType::F32) * rows, correct: None }
}

/// The model's loss, as built for some number of rows.
struct Source<'g> {
    loss: Value<'g>,
    rows: Rows<'g>,
    sums: Vec<Value<'g>>,
}

impl<'g> Source<'g> {
    fn new(output: Value<'g>, rows: usize) -> Self {
        enter_loss(output.graph());
        let (output, elements) = (output.cast(DType::F32), output.elements());
        // An output with axes stands for the mean of its elements.
        let mean = output.reshape(&[elements]).total() / elements as f64;
        let values = Value::ancestors([mean]);
        let is_sum = |x: &Value| matches!(x.op(), Op::Reduce(Reduction::Sum, _)) && x.reads_input();
        Self {
            loss: if output.rank() == 0 { output } else { mean },
            rows: Rows::follow(&values, rows),
            sums: values.into_iter().filter(is_sum).collect(),
        }
    }

    /// With one row there is no telling, so the outermost sums are taken to be those over rows.
    fn is_row_sum(&self, value: Value<'g>) -> bool {
        self.sums.contains(&value) && (self.rows.count == 1 || self.rows.mixers.contains(&value))
    }

    /// The sums that come from the same node of the model as `sum`, and look the same.
    fn sums_like(&self, sum: Value) -> Vec<Value<'g>> {
        let look = |x: Value| (x.position(), x.op(), x.shape(), x.reads_weight());
        self.sums.iter().copied().filter(|&x| look(x) == look(sum)).collect()
    }

    /// `sum` without the rows that fill up the micro-batch.
    fn real_part(&self, sum: Value<'g>) -> Option<Value<'g>> {
        let (terms, graph) = (sum.input(0), sum.graph());
        if self.rows.count == 1 {
            return Some(sum);
        }
        let by_row = terms.reshape(&self.rows.around(terms)?);
        let is_real = by_row.index_along(1).less(real_rows(graph));
        Some(is_real.select(by_row, 0).reshape(&terms.shape()).then(sum.op()))
    }
}

/// The most that a part of the formula depends on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reads {
    NoRow,
    Counts,
    Sums,
}

/// Where in the formula a part lies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Bare,
    /// In a division by a count, on either side.
    Ratio,
}

/// Copies the formula of `source` into the graph of `own`, with the sums of `own`.
struct Reader<'a, 'g> {
    source: &'a Source<'g>,
    own: &'a Source<'g>,
    /// `None` reads a micro-batch's own loss, which has no counts and need not be affine.
    batch_rows: Option<usize>,
    copies: FxHashMap<(Value<'g>, Place), (Value<'g>, Reads)>,
    /// What each sum adds up, in `source` and in `own`.
    terms: Vec<(Value<'g>, Value<'g>)>,
    /// Each count's input, and this micro-batch's part of it.
    counts: Vec<(Value<'g>, Value<'g>)>,
    has_bare_sum: bool,
}

impl<'a, 'g> Reader<'a, 'g> {
    fn new(source: &'a Source<'g>, own: &'a Source<'g>, batch_rows: Option<usize>) -> Self {
        let (copies, terms, counts) = Default::default();
        Self { source, own, batch_rows, copies, terms, counts, has_bare_sum: false }
    }

    fn read(mut self) -> Option<(Terms<'g>, Findings<'g>)> {
        let (loss, _) = self.copy(self.source.loss, Place::Bare)?;
        let any_count = self.counts.iter().map(|(input, _)| (!input.equal(0.0)).cast(DType::F32));
        let any_count =
            any_count.map(Value::total).reduce(|a, b| a + b).filter(|_| !self.has_bare_sum);
        let has_target = any_count.map_or(loss.full_like(1), |count| count.greater(0.0));

        let within_rows = Value::ancestors(self.terms.iter().map(|&(_, ours)| ours));
        let mixer = self.own.rows.mixers.iter().copied().find(|x| within_rows.contains(x));
        let theirs = Value::ancestors(self.terms.iter().map(|&(theirs, _)| theirs));
        let mixer = mixer.or_else(|| scaled_by_batch_size(&theirs, &within_rows));
        let named = |(index, (_, part))| (Port::BatchCount(index), part);
        let counts = self.counts.into_iter().enumerate().map(named).collect();
        Some((for_each_row(loss, has_target), Findings { mixer, counts_filler: false, counts }))
    }

    fn copy(&mut self, value: Value<'g>, place: Place) -> Option<(Value<'g>, Reads)> {
        if let Some(&known) = self.copies.get(&(value, place)) {
            return Some(known);
        }
        let copy = match self.source.is_row_sum(value) {
            true => self.copy_sum(value, place)?,
            false => self.copy_operation(value, place)?,
        };
        self.copies.insert((value, place), copy);
        Some(copy)
    }

    fn copy_sum(&mut self, sum: Value<'g>, place: Place) -> Option<(Value<'g>, Reads)> {
        let (theirs, ours) = (self.source.sums_like(sum), self.own.sums_like(sum));
        let ours = ours.iter().zip(&theirs).find(|(_, x)| **x == sum && ours.len() == theirs.len());
        let (ours, graph) = (*ours?.0, self.own.loss.graph());
        let part = self.own.real_part(ours)?.cast(DType::F32);
        self.terms.push((sum.input(0), ours.input(0)));
        // A file with a fixed batch size has only its own formula, whose means divide by that size.
        let rows = self.batch_rows.filter(|_| place == Place::Ratio);
        let rows = rows.unwrap_or(self.source.rows.count) as f64;
        match self.batch_rows {
            Some(batch_rows) if !sum.reads_weight() => {
                let count =
                    graph.input(Port::BatchCount(self.counts.len()), &sum.shape(), DType::F32);
                self.counts.push((count, part));
                Some((count * (rows / batch_rows as f64), Reads::Counts))
            }
            _ => {
                self.has_bare_sum |= place == Place::Bare;
                Some((part * (rows / real_rows(graph).cast(DType::F32)), Reads::Sums))
            }
        }
    }

    fn copy_operation(&mut self, value: Value<'g>, place: Place) -> Option<(Value<'g>, Reads)> {
        let (op, graph) = (value.op(), self.own.loss.graph());
        if value.reads_input() && !works_on_fractions(value) {
            return None;
        }
        let is_ratio = value.as_binary(Binary::Div).is_some_and(|(_, x)| is_count(x));
        let place = if is_ratio { Place::Ratio } else { place };
        let copies = value.inputs().into_iter().map(|x| self.copy(x, place));
        let (mut inputs, reads): (Vec<_>, Vec<_>) = copies.collect::<Option<_>>()?;
        if self.batch_rows.is_some() && !is_affine(&op, &reads) {
            return None;
        }
        let integers = inputs.iter_mut().filter(|x| value.reads_input() && x.dtype() == DType::I64);
        integers.for_each(|x| *x = x.cast(DType::F32));
        Some((graph.apply(op, &inputs), reads.into_iter().max().unwrap_or(Reads::NoRow)))
    }
}

/// A value of `whole` whose constant factor is nowhere in `part`, the same terms for fewer rows. That
/// is `(x / len(x)).sum()`, whose parts do not add up.
fn scaled_by_batch_size<'g>(whole: &[Value<'g>], part: &[Value<'g>]) -> Option<Value<'g>> {
    let factor = |value: &Value| {
        let (a, b) = value.as_binary(Binary::Mul).or(value.as_binary(Binary::Div))?;
        b.as_scalar().or(a.as_scalar()).filter(|_| value.reads_weight())
    };
    let known = FxHashSet::from_iter(part.iter().filter_map(factor));
    whole.iter().copied().find(|value| factor(value).is_some_and(|x| !known.contains(&x)))
}

fn is_count(value: Value) -> bool {
    value.reads_input() && !value.reads_weight()
}

/// Whether `op` is affine in those of its inputs that read sums.
fn is_affine(op: &Op, inputs: &[Reads]) -> bool {
    let is_free = |side: usize| inputs[side] != Reads::Sums;
    match op {
        Op::Move(_) | Op::Concat(_) | Op::Reduce(Reduction::Sum, _) | Op::Cast(DType::F32) => true,
        Op::Unary(Unary::Neg) | Op::Binary(Binary::Add | Binary::Sub) => true,
        Op::Select => is_free(0),
        Op::Binary(Binary::Mul) => is_free(0) || is_free(1),
        Op::Binary(Binary::Div) => is_free(1),
        _ => (0..inputs.len()).all(is_free),
    }
}

/// Whether `value` can be part of a formula, in which scaling makes fractions of whole numbers.
fn works_on_fractions(value: Value) -> bool {
    use Binary::{Add, Max, Min, Mul, Sub};
    match value.op() {
        Op::Move(_) | Op::Concat(_) | Op::Reduce(..) | Op::Select | Op::Detach => true,
        Op::Binary(Add | Sub | Mul | Max | Min) => true,
        op => op.is_elementwise() && value.dtype() != DType::I64,
    }
}
