//! The file and the line that each row of a table came from.

/// Each row's file and line. Rows mostly follow each other line by line, so only the start of each
/// such run is kept.
#[derive(Default)]
pub struct Origins {
    runs: Vec<LineRun>,
    rows: usize,
}

struct LineRun {
    first_row: usize,
    file: usize,
    first_line: u64,
}

impl Origins {
    pub fn push(&mut self, file: usize, line: u64) {
        if self.runs.last().is_none_or(|run| run.locate(self.rows) != (file, line)) {
            self.runs.push(LineRun { first_row: self.rows, file, first_line: line });
        }
        self.rows += 1;
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn rows_before(&self, file: usize) -> usize {
        let later = self.runs.get(self.runs.partition_point(|run| run.file < file));
        later.map_or(self.rows, |run| run.first_row)
    }

    /// The row's file and line.
    pub fn locate(&self, row: usize) -> (usize, u64) {
        self.runs[self.runs.partition_point(|run| run.first_row <= row) - 1].locate(row)
    }
}

impl LineRun {
    fn locate(&self, row: usize) -> (usize, u64) {
        (self.file, self.first_line + (row - self.first_row) as u64)
    }
}
