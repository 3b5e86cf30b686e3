//! The transposed operand of an FP8 product, a square at a time through f32.

use super::copy::{copy, fill, rescale};
use super::grid::piece;
use super::memory::{ByteSpan, bytes_for, section};
use super::runnable::Runnable;
use super::workers::{Worker, WorkspaceSize};
use crate::compile::{Fp8Transpose, Write};
use crate::tensor::Scalar;

const SIDE: usize = 64;

impl Runnable for Fp8Transpose {
    fn workspace(&self) -> WorkspaceSize {
        WorkspaceSize { scratch_bytes: 2 * bytes_for([SIDE; 2]), ..WorkspaceSize::default() }
    }

    fn cycles(&self) -> usize {
        self.out.view.elements()
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let [height, width] = [0, 1].map(|axis| self.matrix.view.axes[axis].size);
        let padded_height = self.out.view.axes[1].size;
        worker.run_jobs(width.div_ceil(SIDE), |job, memory| {
            let grid = |operand| section(arguments, operand, [0, 1], &[]);
            let columns = piece(width, SIDE, job);
            let matrix = grid(&self.matrix).columns(columns.clone());
            let out = grid(&self.out).rows(columns.clone());
            for rows in (0..height.div_ceil(SIDE)).map(|index| piece(height, SIDE, index)) {
                let mut scratch = memory.scratch.span();
                let square = scratch.take([rows.len(), columns.len()]);
                let turned = scratch.take([columns.len(), rows.len()]);
                copy(matrix.rows(rows.clone()), square, Write::Overwrite);
                if let Some(factors) = &self.factors {
                    rescale(square, grid(factors).rows(rows.clone()));
                }
                copy(square.transposed(), turned, Write::Overwrite);
                copy(turned, out.columns(rows), Write::Overwrite);
            }
            if padded_height > height {
                fill(out.columns(height..padded_height), Scalar::Float(0.0));
            }
        });
    }
}
