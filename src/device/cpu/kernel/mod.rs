//! Runs a [`Kernel`] a tile at a time: each instruction is one vector loop over a tile that stays
//! in the first-level cache.
//!
//! A register is a [`Grid`] with one row if it does not vary by row, and one column if it does not
//! vary by column. It lies in scratch memory or, if that is laid out suitably, in an argument.

mod arithmetic;
mod loop_nest;
mod tiling;

use std::ops::Range;

use pulp::{Simd, WithSimd};

use self::loop_nest::{LoopNest, Statement, StatementKind};
use self::tiling::Tiling;
use super::copy::{copy, fill};
use super::grid::{Grid, piece};
use super::lanes::ARCH;
use super::loops::fold;
use super::memory::{ByteSpan, bytes_for};
use super::runnable::Runnable;
use super::workers::{Worker, WorkspaceSize};
use crate::compile::{Access, Extent, Kernel, Store, Varies, Write};
use crate::graph::Reduction;
use crate::tensor::{Axis, Scalar};

/// A reduction moves its running total into a second one after this many tiles, so that a long
/// row's last terms are not lost beside the sum of all before them.
const TILES_PER_SUBTOTAL: usize = 64;
const ZERO: Scalar = Scalar::Float(0.0);

pub struct CpuKernel {
    kernel: Kernel,
    tiling: Tiling,
    loop_nest: LoopNest,
    /// The stores that are column sums.
    column_sums: Vec<usize>,
}

impl CpuKernel {
    pub fn new(kernel: Kernel) -> Self {
        let tiling = Tiling::new(&kernel);
        let loop_nest = LoopNest::new(&kernel, &tiling);
        let is_sum = |&store: &usize| kernel.stores[store].extent == Extent::ColumnSum;
        let column_sums = (0..kernel.stores.len()).filter(is_sum).collect();
        Self { kernel, tiling, loop_nest, column_sums }
    }

    /// A column sum has a row of partial sums for each band of rows.
    fn partial_sums_shape(&self) -> [usize; 2] {
        [self.tiling.jobs[0].max(1), self.kernel.columns]
    }

    fn partial_sums(&self, mut shared: ByteSpan, store: usize) -> Grid {
        let earlier = self.column_sums.iter().take_while(|&&other| other != store).count();
        let [bands, columns] = self.partial_sums_shape();
        shared.take([(earlier + 1) * bands, columns]).rows(earlier * bands..(earlier + 1) * bands)
    }
}

impl Runnable for CpuKernel {
    fn workspace(&self) -> WorkspaceSize {
        let [bands, columns] = self.partial_sums_shape();
        WorkspaceSize {
            scratch_bytes: self.loop_nest.scratch_bytes,
            registers: self.kernel.instructions.len(),
            shared_bytes: bytes_for([self.column_sums.len() * bands, columns]),
        }
    }

    fn cycles(&self) -> usize {
        self.kernel.rows * self.kernel.columns * self.kernel.instructions.len() / 4
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let shared = worker.shared;
        let [bands, across] = self.tiling.jobs;
        worker.run_jobs(bands * across, |job, memory| {
            let scratch = memory.scratch.span();
            let registers = &mut memory.registers[..];
            let band = job / across;
            let tile = [0..1, 0..1];
            KernelJob { prepared: self, arguments, scratch, shared, registers, band, tile }
                .run(job % across);
        });
        worker.run_jobs(self.column_sums.len(), |job, _| {
            let sums = self.partial_sums(shared, self.column_sums[job]);
            if bands == 0 {
                fill(sums, ZERO);
            }
            fold(Reduction::Sum, sums.rows(1..bands.max(1)).transposed(), sums.row(0).transposed());
            let store = &self.kernel.stores[self.column_sums[job]];
            write(&self.kernel, arguments, store, &[0..1, 0..self.kernel.columns], sums.row(0));
        });
    }
}

/// Some rows and columns of a kernel's grid.
type Tile = [Range<usize>; 2];

struct KernelJob<'a> {
    prepared: &'a CpuKernel,
    arguments: &'a [ByteSpan],
    scratch: ByteSpan,
    shared: ByteSpan,
    registers: &'a mut [Grid],
    band: usize,
    tile: Tile,
}

impl KernelJob<'_> {
    fn run(&mut self, across: usize) {
        let CpuKernel { kernel, tiling, loop_nest, column_sums } = self.prepared;
        let rows = piece(kernel.rows, tiling.job[0], self.band);
        let columns = piece(kernel.columns, tiling.job[1], across);
        for &store in column_sums {
            let sums = self.prepared.partial_sums(self.shared, store);
            fill(sums.row(self.band).columns(columns.clone()), ZERO);
        }
        let [height, width] = tiling.tile;
        self.tile[1] = columns.clone();
        self.run_all(&loop_nest.setup);
        for top in rows.clone().step_by(height) {
            self.tile[0] = top..rows.end.min(top + height);
            for pass in &loop_nest.passes {
                self.run_all(&pass.before);
                let mut left = columns.start;
                while left < columns.end && !pass.each_tile.is_empty() {
                    self.tile[1] = left..columns.end.min(left + width);
                    self.run_all(&pass.each_tile);
                    left += width;
                }
            }
        }
    }

    fn run_all(&mut self, statements: &[Statement]) {
        struct Dispatch<'a, 'b>(&'a mut KernelJob<'b>, &'a [Statement]);
        impl WithSimd for Dispatch<'_, '_> {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                for statement in self.1 {
                    self.0.execute(simd, statement);
                }
            }
        }
        ARCH.dispatch(Dispatch(self, statements));
    }

    #[inline(always)]
    fn execute<S: Simd>(&mut self, simd: S, statement: &Statement) {
        let kernel = &self.prepared.kernel;
        let tile = self.part(statement.varies);
        let [a, b, c] = statement.operands;
        match statement.kind {
            StatementKind::Load { argument, ref access, in_place } => {
                self.registers[statement.register] = match self.in_place(argument, access, &tile) {
                    Some(found) if in_place => found,
                    _ => self.load(argument, access, &tile, self.room(statement, &tile, 0)),
                };
            }
            StatementKind::Index(ref access) => {
                self.registers[statement.register] = self.room(statement, &tile, 0);
                for_each_block(
                    access,
                    &tile,
                    self.registers[statement.register],
                    arithmetic::count,
                );
            }
            StatementKind::Constant(value) => {
                self.registers[statement.register] = self.room(statement, &tile, 0);
                fill(self.registers[statement.register], value);
            }
            StatementKind::Compute { operation, into } => {
                let target = into.map(|store| &kernel.stores[store]);
                let direct = target.and_then(|to| self.in_place(to.argument, &to.access, &tile));
                let out = if let Some(out) = direct { out } else { self.room(statement, &tile, 0) };
                self.registers[statement.register] = out;
                let operands = [self.registers[a], self.registers[b], self.registers[c]];
                arithmetic::compute(simd, operation, operands, out);
                if let (Some(store), None) = (target, direct) {
                    write(kernel, self.arguments, store, &tile, self.registers[statement.register]);
                }
            }
            StatementKind::Reduce(reduction) => {
                let totals = self.room(statement, &tile, 0);
                let subtotals = self.room(statement, &tile, 1);
                self.reduce(reduction, self.registers[a], totals, subtotals);
            }
            StatementKind::Store(index) if kernel.stores[index].extent == Extent::ColumnSum => {
                let values = self.registers[a].stretched(shape(&tile));
                let sums = self.prepared.partial_sums(self.shared, index).row(self.band);
                fold(
                    Reduction::Sum,
                    values.transposed(),
                    sums.columns(tile[1].clone()).transposed(),
                );
            }
            StatementKind::Store(index) => {
                write(kernel, self.arguments, &kernel.stores[index], &tile, self.registers[a]);
            }
        }
    }

    /// The part of the current tile over which a value must be computed.
    #[inline(always)]
    fn part(&self, varies: Varies) -> Tile {
        let [rows, columns] = self.tile.clone();
        [if varies.by_row { rows } else { 0..1 }, if varies.by_column { columns } else { 0..1 }]
    }

    /// The statement's scratch grid with this index. Only a reduction has two.
    #[inline(always)]
    fn room(&self, statement: &Statement, tile: &Tile, index: usize) -> Grid {
        let [rows, columns] = shape(tile);
        let strides = match self.prepared.tiling.vector_axis {
            0 => [1, rows as isize],
            _ => [columns as isize, 1],
        };
        let span = self.scratch.part(statement.room.start, statement.room.len());
        span.grid(statement.dtype, index * rows * columns, [rows, columns], strides)
    }

    /// A tile of an argument, if vector loops can use it where it lies.
    #[inline(always)]
    fn in_place(&self, argument: usize, access: &Access, tile: &Tile) -> Option<Grid> {
        let (rows, columns) = (run(&access.rows, &tile[0]), run(&access.columns, &tile[1]));
        let offset = access.offset.wrapping_add_signed(rows.shift + columns.shift);
        let size = [rows.size, columns.size];
        let dtype = self.prepared.kernel.arguments[argument];
        let grid =
            self.arguments[argument].grid(dtype, offset, size, [rows.stride, columns.stride]);
        (size == shape(tile) && grid.strides()[self.prepared.tiling.vector_axis] == 1)
            .then_some(grid)
    }

    fn load(&self, argument: usize, access: &Access, tile: &Tile, out: Grid) -> Grid {
        let span = self.arguments[argument];
        let dtype = self.prepared.kernel.arguments[argument];
        for_each_block(access, tile, out, |offset, strides, to| {
            copy(span.grid(dtype, offset, to.shape(), strides), to, Write::Overwrite);
        });
        out
    }

    fn reduce(&self, reduction: Reduction, values: Grid, totals: Grid, subtotals: Grid) {
        let values = values.stretched(shape(&self.tile));
        let columns = &self.tile[1];
        let width = self.prepared.tiling.tile[1];
        let all = self.prepared.kernel.columns;
        if all <= TILES_PER_SUBTOTAL * width {
            return fold(reduction, values, totals);
        }
        let position = columns.start / width % TILES_PER_SUBTOTAL;
        if position == 0 {
            fill(subtotals, reduction.identity(totals.dtype()));
        }
        fold(reduction, values, subtotals);
        if position == TILES_PER_SUBTOTAL - 1 || columns.end == all {
            fold(reduction, subtotals, totals);
        }
    }
}

fn write(kernel: &Kernel, arguments: &[ByteSpan], store: &Store, tile: &Tile, values: Grid) {
    let span = arguments[store.argument];
    let dtype = kernel.arguments[store.argument];
    for_each_block(&store.access, tile, values.stretched(shape(tile)), |offset, strides, from| {
        copy(from, span.grid(dtype, offset, from.shape(), strides), store.write);
    });
}

#[inline(always)]
fn shape([rows, columns]: &Tile) -> [usize; 2] {
    [rows.len(), columns.len()]
}

/// Cuts a tile into blocks within which `access` has plain strides. Visits each with its offset,
/// those strides, and its part of `register`.
fn for_each_block(
    access: &Access,
    [rows, columns]: &Tile,
    register: Grid,
    visit: impl Fn(usize, [isize; 2], Grid),
) {
    let mut top = 0;
    while top < rows.len() {
        let down = run(&access.rows, &(rows.start + top..rows.end));
        let mut left = 0;
        while left < columns.len() {
            let across = run(&access.columns, &(columns.start + left..columns.end));
            let offset = access.offset.wrapping_add_signed(down.shift + across.shift);
            let part = register.rows(top..top + down.size).columns(left..left + across.size);
            visit(offset, [down.stride, across.stride], part);
            left += across.size;
        }
        top += down.size;
    }
}

/// Evenly spaced elements, the first of which is `shift` from an access's offset.
struct StridedRun {
    shift: isize,
    stride: isize,
    size: usize,
}

/// The longest run with which these `indices` over `axes` begin.
#[inline(always)]
fn run(axes: &[Axis], indices: &Range<usize>) -> StridedRun {
    match *axes {
        [] => StridedRun { shift: 0, stride: 0, size: indices.len() },
        [Axis { stride, .. }] => {
            StridedRun { shift: indices.start as isize * stride, stride, size: indices.len() }
        }
        [.., Axis { size, stride }] => StridedRun {
            shift: Axis::displacement(axes, indices.start),
            stride,
            size: indices.len().min(size - indices.start % size),
        },
    }
}
