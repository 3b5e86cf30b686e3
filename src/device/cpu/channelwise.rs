//! Windows in which channels do not mix: pools and depthwise convolutions. For each tap, vector
//! loops run along the channels of a block of rows.

use std::ops::Range;

use super::copy::{copy, fill};
use super::grid::{Grid, piece, pieces};
use super::lanes::vectorized;
use super::loops::{fold, map};
use super::memory::{Span, bytes_for, matrix};
use super::runnable::Routine;
use super::runs::{Run, Runs};
use super::team::{Needs, Worker};
use crate::compile::{ConvolutionWork, Operand, PoolWork, Write};
use crate::graph::{Pooling, Reduction, Side, Windows};
use crate::tensor::{DType, Scalar};

const BLOCK_ELEMENTS: usize = 1 << 13;
const FEWEST_ROWS: usize = 32;
const ZERO: Scalar = Scalar::Float(0.0);

pub struct Plan {
    formula: Formula,
    runs: Runs,
    taps: usize,
    /// What it reads and what it gives, each with the side that it is on.
    inputs: Vec<(Side, Operand)>,
    out: (Side, Operand),
    /// The rows that it works on at once, and the channels.
    block: [usize; 2],
}

/// What each tap does to the result.
#[derive(Clone, Copy, PartialEq)]
enum Formula {
    Add,
    /// If the second input names the tap.
    AddWinner,
    AddProduct,
    Compete,
}

impl Plan {
    pub fn pool(PoolWork { settings, input, winners, out }: PoolWork) -> Self {
        let formula = match (settings.kind, &winners) {
            (Pooling::Winner, _) => Formula::Compete,
            (_, Some(_)) => Formula::AddWinner,
            (_, None) => Formula::Add,
        };
        let ([from, to], channels) = (settings.sides(), input.view.axes[1].size);
        let inputs = [(from, input)].into_iter().chain(winners.map(|x| (Side::Output, x)));
        Self::new(formula, &settings.windows, inputs.collect(), (to, out), channels)
    }

    /// `None` unless each group is one channel and one feature.
    pub fn depthwise(ConvolutionWork { settings, sides }: &ConvolutionWork) -> Option<Self> {
        let operand = |side: Side| (side, sides[side as usize].clone());
        let (inputs, out) =
            (settings.result.others().map(operand).into(), operand(settings.result));
        let weights = settings.groups * settings.windows.count(Side::Filter);
        (sides[Side::Filter as usize].view.elements() == weights).then(|| {
            Self::new(Formula::AddProduct, &settings.windows, inputs, out, settings.groups)
        })
    }

    fn new(
        formula: Formula,
        windows: &Windows,
        inputs: Vec<(Side, Operand)>,
        out: (Side, Operand),
        channels: usize,
    ) -> Self {
        let (runs, taps) = (Runs::new(windows), windows.count(Side::Filter));
        let block = [(BLOCK_ELEMENTS / channels).max(FEWEST_ROWS), channels];
        Self { formula, runs, taps, inputs, out, block }
    }

    /// With a column for each channel. A filter has a row for each tap.
    fn grid(&self, arguments: &[Span], (side, operand): &(Side, Operand)) -> Grid {
        match side {
            Side::Filter => matrix(arguments, operand, self.taps).transposed(),
            _ => matrix(arguments, operand, self.block[1]),
        }
    }

    /// The rows of the image that jobs are cut from.
    fn rows(&self) -> usize {
        let (_, image) = if self.out.0 == Side::Filter { &self.inputs[1] } else { &self.out };
        image.view.elements() / self.block[1]
    }

    /// Takes one tap into `sums` and `best`, which stand for these `rows` of `side`.
    fn take_tap(
        &self,
        arguments: &[Span],
        tap: usize,
        (side, rows): (Side, &Range<usize>),
        [sums, best, rooms @ ..]: [Grid; 4],
    ) {
        let widened = |grid: Grid, room: Grid| {
            let room = room.corner(grid.shape());
            copy(grid, room, Write::Overwrite);
            room
        };
        let inputs = [0, 1].map(|index| {
            let input = &self.inputs[index.min(self.inputs.len() - 1)];
            match (input.0, self.grid(arguments, input)) {
                (Side::Filter, filter) => (Side::Filter, widened(filter.row(tap), rooms[index])),
                image => image,
            }
        });
        let read = |run: Run, index: usize| match inputs[index] {
            (Side::Filter, weights) => weights,
            (side, image) if image.dtype() == DType::F32 => run.of(side, image, 0),
            (side, image) => widened(run.of(side, image, 0), rooms[index]),
        };
        // With one channel, vectors would run down the rows, and they cannot skip any.
        let longest = if self.block[1] == 1 { 1 } else { usize::MAX };
        self.runs.each(tap, side, rows, |run| {
            for run in run.pieces(longest) {
                let [sums, best] = [sums, best].map(|block| run.of(side, block, rows.start));
                apply(self.formula, tap as f32, [read(run, 0), read(run, 1), sums, best]);
            }
        });
    }
}

impl Routine for Plan {
    fn needs(&self) -> Needs {
        Needs { scratch_bytes: 4 * bytes_for(self.block), ..Needs::default() }
    }

    fn cycles(&self) -> usize {
        self.rows() * self.block[1] * self.taps / 4
    }

    fn run(&self, arguments: &[Span], worker: &mut Worker) {
        let (side, all, height) = (self.out.0, self.rows(), self.block[0]);
        let jobs = if side == Side::Filter { self.taps } else { all.div_ceil(height) };
        worker.share(jobs, |job, desk| {
            let (mut scratch, out) = (desk.scratch.span(), self.grid(arguments, &self.out));
            let blocks @ [sums, ..] = [(); 4].map(|()| scratch.take(self.block));
            fill(sums, if self.formula == Formula::Compete { Scalar::Float(-1.0) } else { ZERO });
            if side == Side::Filter {
                pieces(all, height)
                    .for_each(|rows| self.take_tap(arguments, job, (Side::Output, &rows), blocks));
                fold(Reduction::Sum, sums.rows(1..height).transposed(), sums.row(0).transposed());
                copy(sums.row(0), out.row(job), Write::Overwrite);
            } else {
                let rows = piece(all, height, job);
                (0..self.taps).for_each(|tap| self.take_tap(arguments, tap, (side, &rows), blocks));
                copy(sums.rows(0..rows.len()), out.rows(rows), Write::Overwrite);
            }
        });
    }
}

vectorized! {
    fn apply<S>(simd, formula: Formula, tap: f32, grids: [Grid; 4]) {
        let [a, b, out, best] = grids;
        match formula {
            Formula::Add => map!(simd, out, |a, out| out + a),
            Formula::AddWinner => map!(simd, out, |a, b, out| b.equal(tap).select(out + a, out)),
            Formula::AddProduct => map!(simd, out, |a, b, out| a.mul_add(b, out)),
            Formula::Compete => {
                map!(simd, out, |a, best, out| {
                    let unless_nan = best.equal(best).select(tap, out);
                    out.less(0.0).select(tap, a.less_or_equal(best).select(out, unless_nan))
                });
                map!(simd, best, |a, best, out| out.equal(tap).select(a, best));
            }
        }
    }
}
