//! The innermost part of a matrix product: a tile of sums that stays in vector registers.
//!
//! The right-hand matrix is first copied into panels one tile wide, which the tiles then read in
//! order. The left-hand one is read where it lies, an element at a time.

use pulp::Simd;

use super::copy::{copy, fill};
use super::grid::{Grid, pieces};
use super::lanes::{ARCH, Lanes, vectorized};
use super::memory::{ByteSpan, LINE_FLOATS, bytes_for, prefetch};
use crate::compile::Write;
use crate::tensor::{DType, Scalar};

pub const TILE_ROWS: usize = 6;
/// A multiple of the tile's width, whatever the processor.
pub const WIDEST_TILE: usize = 64;
const PREFETCH_ROWS: isize = 4;

/// How many vectors wide a tile is: its sums fill three quarters of the registers.
const fn tile_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

fn tile_columns() -> usize {
    struct TileColumns;
    impl pulp::WithSimd for TileColumns {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            tile_vectors::<S>() * Lanes::<S>::COUNT
        }
    }
    ARCH.dispatch(TileColumns)
}

/// An f32 matrix, cut into narrow panels that lie one below the other.
#[derive(Clone, Copy)]
pub struct Panels {
    stack: Grid,
    shape: [usize; 2],
    /// The rows of `stack` from one panel to the next. A spare one keeps them from sharing cache sets.
    pitch: usize,
}

impl Panels {
    /// Room for a matrix of this shape or less.
    pub fn take(scratch: &mut ByteSpan, shape: [usize; 2]) -> Self {
        Self { stack: scratch.take(Self::stack_shape(shape)), shape, pitch: shape[0] + 1 }
    }

    pub fn bytes(shape: [usize; 2]) -> usize {
        bytes_for(Self::stack_shape(shape))
    }

    fn stack_shape([depth, columns]: [usize; 2]) -> [usize; 2] {
        [(depth + 1) * columns.div_ceil(tile_columns()), tile_columns()]
    }

    pub fn pack(self, matrix: Grid) -> Self {
        let packed = Self { shape: matrix.shape(), pitch: matrix.shape()[0] + 1, ..self };
        let columns = matrix.shape()[1];
        let width = self.stack.shape()[1];
        let plain = matrix.dtype() == DType::F32 && matrix.has_dense_rows();
        let dense_panels = if plain { columns / width } else { 0 };
        pack_dense(matrix, packed, dense_panels);
        for (index, columns) in pieces(columns, width).enumerate().skip(dense_panels) {
            let panel = packed.panel(index);
            let used = columns.len();
            copy(matrix.columns(columns), panel.columns(0..used), Write::Overwrite);
            if used < width {
                // Nothing reads these sums, but stale subnormal numbers would slow them.
                fill(panel.columns(used..width), Scalar::Float(0.0));
            }
        }
        packed
    }

    /// The matrix without its first `rows` and `columns`. `columns` is a multiple of
    /// [`WIDEST_TILE`].
    pub fn skipping(self, [rows, columns]: [usize; 2]) -> Self {
        let [height, width] = self.stack.shape();
        assert!(columns.is_multiple_of(width));
        let stack = self.stack.rows(columns / width * self.pitch + rows..height);
        Self { stack, shape: [self.shape[0] - rows, self.shape[1] - columns], ..self }
    }

    #[inline(always)]
    fn panel(self, index: usize) -> Grid {
        let top = index * self.pitch;
        self.stack.rows(top..top + self.shape[0])
    }
}

vectorized! {
    /// Fills the first `count` panels from dense rows. It reads them in the order of memory, which
    /// matters because weights are seldom in cache.
    fn pack_dense<S>(simd, matrix: Grid, panels: Panels, count: usize) {
        let lanes = Lanes::<S>::COUNT;
        let depth = matrix.shape()[0];
        let width = tile_vectors::<S>() * lanes;
        if count == 0 {
            return;
        }
        assert!(matrix.has_dense_rows() && count * width <= matrix.shape()[1]);
        assert!(count * (depth + 1) <= panels.stack.shape()[0] && panels.stack.shape()[1] == width);
        for row in 0..depth {
            let from = matrix.pointer::<f32>(row);
            let to = panels.stack.pointer::<f32>(row);
            let ahead = from.wrapping_offset(PREFETCH_ROWS * matrix.strides()[0]);
            for panel in 0..count {
                for column in (0..tile_vectors::<S>()).map(|vector| vector * lanes) {
                    if column % LINE_FLOATS == 0 {
                        prefetch(ahead.wrapping_add(panel * width + column));
                    }
                    // SAFETY: both places were just found to be in range.
                    unsafe {
                        let values = Lanes::read(simd, from.add(panel * width + column));
                        values.write(to.add(panel * (depth + 1) * width + column));
                    }
                }
            }
        }
    }
}

vectorized! {
    /// `out = a·b + addend`, from as many of `b`'s rows and columns as `a` and `out` call for.
    /// The rows of `out` and `addend` are dense. `addend` may be one row, or `out` itself.
    pub fn multiply<S>(simd, a: Grid, b: Panels, addend: Option<Grid>, out: Grid) {
        let [rows, columns] = out.shape();
        assert!(a.shape()[0] == rows && a.shape()[1] <= b.shape[0] && columns <= b.shape[1]);
        let addend = addend.map(|addend| addend.stretched(out.shape()));
        let mut first = 0;
        while first < rows {
            // Fewer than four rows have too few sums to keep the multipliers busy.
            let count = match rows - first {
                6 | 9.. => 6,
                4 | 5 | 7 | 8 => 4,
                left => left.min(2),
            };
            let range = first..first + count;
            let (a, out) = (a.rows(range.clone()), out.rows(range.clone()));
            let addend = addend.map(|addend| addend.rows(range));
            match count {
                6 => multiply_rows::<S, TILE_ROWS>(simd, a, b, addend, out),
                4 => multiply_rows::<S, 4>(simd, a, b, addend, out),
                2 => multiply_rows::<S, 2>(simd, a, b, addend, out),
                _ => multiply_rows::<S, 1>(simd, a, b, addend, out),
            }
            first += count;
        }
    }
}

#[inline(always)]
fn multiply_rows<S: Simd, const ROWS: usize>(
    simd: S,
    a: Grid,
    b: Panels,
    addend: Option<Grid>,
    out: Grid,
) {
    let vectors = tile_vectors::<S>();
    let lanes = Lanes::<S>::COUNT;
    let columns = out.shape()[1];
    let width = vectors * lanes;
    assert!(out.has_dense_rows() && addend.is_none_or(Grid::has_dense_rows));
    for panel in 0..columns.div_ceil(width) {
        let (first, mut sums) = (panel * width, tile::<S, ROWS>(simd, a, b.panel(panel)));
        if first + width > columns {
            // Lending a copy lets the sums stay in registers.
            finish_edge(&{ sums }, first, addend, out);
            continue;
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            for (vector, sum) in sums[..vectors].iter_mut().enumerate() {
                let column = first + vector * lanes;
                // SAFETY: the rows are dense, and the tile lies within them.
                unsafe {
                    if let Some(addend) = addend {
                        *sum = *sum + Lanes::read(simd, addend.pointer::<f32>(row).add(column));
                    }
                    sum.write(out.pointer::<f32>(row).add(column));
                }
            }
        }
    }
}

/// `a·panel`, in the first [`tile_vectors`] of each row.
#[inline(always)]
fn tile<S: Simd, const ROWS: usize>(simd: S, a: Grid, panel: Grid) -> [[Lanes<S>; 4]; ROWS] {
    let vectors = tile_vectors::<S>();
    let lanes = Lanes::<S>::COUNT;
    let ([rows, depth], [down, across]) = (a.shape(), a.strides());
    assert!(rows == ROWS && depth <= panel.shape()[0] && panel.shape()[1] == vectors * lanes);
    let zero = Lanes::splat(simd, 0.0);
    let mut sums = [[zero; 4]; ROWS];
    let (mut left, mut right) = (a.pointer::<f32>(0), panel.pointer::<f32>(0));
    for _ in 0..depth {
        let mut factors = [zero; 4];
        for (vector, factor) in factors[..vectors].iter_mut().enumerate() {
            // SAFETY: `right` is at one of the panel's rows, which are dense and have no gaps.
            *factor = unsafe { Lanes::read(simd, right.wrapping_add(vector * lanes)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `left` is at the top of one of `a`'s columns.
            let x = zero.all(unsafe { *left.wrapping_offset((row as isize).wrapping_mul(down)) });
            for vector in 0..vectors {
                sums[vector] = x.mul_add(factors[vector], sums[vector]);
            }
        }
        (left, right) = (left.wrapping_offset(across), right.wrapping_add(vectors * lanes));
    }
    sums
}

/// Writes a tile that overhangs the last column.
#[inline(never)]
fn finish_edge<S: Simd>(sums: &[[Lanes<S>; 4]], first: usize, addend: Option<Grid>, out: Grid) {
    for (row, sums) in sums.iter().enumerate() {
        for (column, sum) in (first..out.shape()[1]).zip(sums.iter().flat_map(Lanes::floats)) {
            out.set(
                row,
                column,
                addend.map_or(*sum, |addend| sum + addend.get::<f32>(row, column)),
            );
        }
    }
}
