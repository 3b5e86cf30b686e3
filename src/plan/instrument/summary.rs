//! The one rewrite behind taps and probes: outputs that summarise a value on the device, and what
//! the host makes of them.

use crate::graph::{Port, ReadingId, ReadingPart, StepInput, Value};
use crate::tensor::DType;

/// How many of a value's first elements are shown.
const SHOWN: usize = 128;

/// The elements of a value that its summary covers.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    /// The value's shape, less any padding at the end of its last axis.
    pub shape: &'a [usize],
    /// The sizes before, of and after its rows, if those that only fill up the micro-batch are left out.
    pub around_rows: Option<[usize; 3]>,
}

/// Of one micro-batch's value, or of several together.
#[derive(Clone)]
pub struct Summary {
    pub counts: ElementCounts,
    /// This and the next three are of the finite elements.
    pub least: f64,
    pub greatest: f64,
    pub mean: f64,
    /// The sum of squares about the mean.
    pub squares: f64,
    pub first: Vec<f32>,
}

/// Each element is counted once. `negative`, `positive` and `zero` are finite.
#[derive(Clone, Copy)]
pub struct ElementCounts {
    pub nan: u64,
    pub positive_infinite: u64,
    pub negative_infinite: u64,
    pub negative: u64,
    pub positive: u64,
    pub zero: u64,
}

/// Makes the summary of `value` the reading `id` of its graph.
pub fn attach(value: Value, extent: Extent, id: ReadingId) {
    let graph = value.graph();
    let width = extent.shape.last().map_or(1, |&size| size);
    let lines = extent.shape.iter().product::<usize>() / width;
    let matrix = |x: Value<'_>| x.reshape(&[lines, x.elements() / lines]).slice(1, 0..width).id();
    let is_real = extent.around_rows.map_or(graph.full(&value.shape(), true), |sizes| {
        let row = value.reshape(&sizes).index_along(1);
        row.less(graph.step_input(StepInput::RealRows)).expand(&sizes)
    });
    let [x, is_real] = [value.cast(DType::F32), is_real].map(|x| graph.value(matrix(x)));

    let is_finite = is_real & x.abs().less(f64::INFINITY);
    let kinds = [
        is_real & x.is_nan(),
        is_real & x.equal(f64::INFINITY),
        is_real & x.equal(f64::NEG_INFINITY),
        is_finite & x.less(0.0),
        is_finite & x.greater(0.0),
        is_finite & x.equal(0.0),
    ];
    let counts = kinds.map(|kind| kind.cast(DType::I64).total().reshape(&[1]));
    let [.., negative, positive, zero] = counts;
    let finite = (negative + positive + zero).cast(DType::F32).maximum(1.0);
    let mean = is_finite.select(x, 0.0).total() / finite;
    let centred = is_finite.select(x - mean, 0.0);
    let [negated, greatest] =
        [-x, x].map(|x| is_finite.select(x, f64::NEG_INFINITY).largest(&[0, 1]));
    let moments = [-negated, greatest, mean, (centred * centred).total()].map(|x| x.reshape(&[1]));
    let front = x.slice(0, 0..lines.min(SHOWN.div_ceil(width)));
    let first = front.reshape(&[front.elements()]).slice(0, 0..front.elements().min(SHOWN));
    let floats = Value::concat(&[&moments[..], &[first]].concat(), 0);
    graph.set_output(Port::Reading(id, ReadingPart::Integers), Value::concat(&counts, 0));
    graph.set_output(Port::Reading(id, ReadingPart::Floats), floats);
}

impl Summary {
    /// From the two parts of a reading that [`attach`] made.
    pub fn read(integers: &[i64], floats: &[f32]) -> Self {
        let [nan, positive_infinite, negative_infinite, negative, positive, zero] =
            std::array::from_fn(|index| integers[index] as u64);
        let (moments, first) = floats.split_first_chunk().expect("a summary has four moments");
        let [least, greatest, mean, squares] = moments.map(f64::from);
        let counts =
            ElementCounts { nan, positive_infinite, negative_infinite, negative, positive, zero };
        Self { counts, least, greatest, mean, squares, first: first.into() }
    }

    /// Pools the variances as Chan, Golub and LeVeque do. The first elements stay its own.
    pub fn add(&mut self, other: &Self) {
        let [ours, theirs] = [self.counts, other.counts].map(|counts| counts.finite() as f64);
        let share = theirs / (ours + theirs).max(1.0);
        let gap = other.mean - self.mean;
        self.squares = self.squares + other.squares + gap * gap * ours * share;
        self.mean += gap * share;
        self.least = self.least.min(other.least);
        self.greatest = self.greatest.max(other.greatest);
        self.counts.nan += other.counts.nan;
        self.counts.positive_infinite += other.counts.positive_infinite;
        self.counts.negative_infinite += other.counts.negative_infinite;
        self.counts.negative += other.counts.negative;
        self.counts.positive += other.counts.positive;
        self.counts.zero += other.counts.zero;
    }
}

impl ElementCounts {
    pub fn finite(self) -> u64 {
        self.negative + self.positive + self.zero
    }

    pub fn infinite(self) -> u64 {
        self.positive_infinite + self.negative_infinite
    }
}
