//! Work that follows indices or runs along rows: gather, scatter-add and running totals.

use super::copy::{copy, fill};
use super::grid::{Grid, GridElement, piece};
use super::memory::{ByteSpan, section, vector};
use super::runnable::Runnable;
use super::workers::{Worker, WorkspaceSize};
use crate::compile::{Operand, Write};
use crate::tensor::{DType, Scalar};

const JOB_ELEMENTS: usize = 1 << 15;
/// Jobs of a scatter take columns, not indices, so that each sum keeps its order.
const SCATTER_JOB_COLUMNS: usize = 256;

pub struct Gather {
    pub table: Operand,
    pub indices: Operand,
    pub out: Operand,
}

pub struct ScatterAdd {
    pub table: Operand,
    pub indices: Operand,
    pub updates: Operand,
}

pub struct CumulativeSum {
    pub input: Operand,
    pub out: Operand,
}

impl Runnable for Gather {
    fn workspace(&self) -> WorkspaceSize {
        WorkspaceSize::default()
    }

    fn cycles(&self) -> usize {
        self.out.view.elements()
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let [table, out] = [&self.table, &self.out].map(|x| section(arguments, x, [0, 1], &[]));
        let indices = vector(arguments, &self.indices);
        let missing = Scalar::Float(if out.dtype().is_float() { f64::NAN } else { 0.0 });
        for_each_row(worker, out, |row| match row_at(table, indices.get(0, row)) {
            Some(found) => copy(found, out.row(row), Write::Overwrite),
            None => fill(out.row(row), missing),
        });
    }
}

impl Runnable for ScatterAdd {
    fn workspace(&self) -> WorkspaceSize {
        WorkspaceSize::default()
    }

    fn cycles(&self) -> usize {
        self.updates.view.elements()
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let [table, updates] =
            [&self.table, &self.updates].map(|x| section(arguments, x, [0, 1], &[]));
        let indices = vector(arguments, &self.indices);
        let [rows, columns] = updates.shape();
        worker.run_jobs(columns.div_ceil(SCATTER_JOB_COLUMNS), |job, _| {
            let [table, updates] =
                [table, updates].map(|x| x.columns(piece(columns, SCATTER_JOB_COLUMNS, job)));
            for row in 0..rows {
                if let Some(found) = row_at(table, indices.get(0, row)) {
                    copy(updates.row(row), found, Write::Add);
                }
            }
        });
    }
}

impl Runnable for CumulativeSum {
    fn workspace(&self) -> WorkspaceSize {
        WorkspaceSize::default()
    }

    fn cycles(&self) -> usize {
        4 * self.out.view.elements()
    }

    fn run(&self, arguments: &[ByteSpan], worker: &mut Worker) {
        let [input, out] = [&self.input, &self.out].map(|x| section(arguments, x, [0, 1], &[]));
        for_each_row(worker, out, |row| match out.dtype() {
            DType::I64 => scan(input.row(row), out.row(row), i64::wrapping_add, |total| total),
            _ => scan(input.row(row), out.row(row), |a: f64, b| a + f64::from(b), |x| x as f32),
        });
    }
}

fn scan<T: GridElement, Total: Copy + Default>(
    input: Grid,
    out: Grid,
    add: impl Fn(Total, T) -> Total,
    round: impl Fn(Total) -> T,
) {
    let mut total = Total::default();
    for column in 0..out.shape()[1] {
        total = add(total, input.get(0, column));
        out.set(0, column, round(total));
    }
}

/// The row that `index` names, counting from the end if it is negative.
fn row_at(table: Grid, index: i64) -> Option<Grid> {
    let rows = table.shape()[0] as i64;
    let row = if index < 0 { index + rows } else { index };
    (0..rows).contains(&row).then(|| table.row(row as usize))
}

fn for_each_row(worker: &mut Worker, grid: Grid, visit: impl Fn(usize)) {
    let [rows, columns] = grid.shape();
    let size = JOB_ELEMENTS.div_ceil(columns.max(1));
    worker.run_jobs(rows.div_ceil(size), |job, _| piece(rows, size, job).for_each(&visit));
}
