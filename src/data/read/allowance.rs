//! A bound on the memory that compressed files may take, so that a small one cannot exhaust it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use parquet::file::metadata::{ParquetMetaDataReader, RowGroupMetaData};

use super::cell::canonical;
use crate::data::error::Flaw;
use crate::data::files::Format;
use crate::panics::catch_panic;

/// The most bytes of memory for each byte on disk. Real data seldom compresses by more.
const MOST_RATIO: u64 = 50;

/// The memory that arrays may take, however small their files are.
pub const FREE_ARRAY_BYTES: u64 = 1 << 30;

/// The memory that a table may take, however small its files are. It is less than for arrays, since
/// a table takes far longer to read.
pub const FREE_TABLE_BYTES: u64 = 256 << 20;

/// The memory that a table takes for each of its values.
pub const VALUE_BYTES: u64 = 4;

/// The most values that a Parquet file may have for each row, which is decoded whole.
const MOST_ROW_VALUES: u64 = 1 << 22;

/// How much memory is left for the content of some files.
#[derive(Clone, Copy)]
pub struct Allowance {
    total_bytes: u64,
    left_bytes: u64,
}

impl Allowance {
    pub fn new(files: &[PathBuf], free_bytes: u64) -> Self {
        let sizes = files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len());
        let total_bytes = sizes.sum::<u64>().saturating_mul(MOST_RATIO).max(free_bytes);
        Self { total_bytes, left_bytes: total_bytes }
    }

    pub fn take(&mut self, bytes: u64) -> Result<(), Flaw> {
        self.left_bytes = self.left_bytes.checked_sub(bytes).ok_or_else(|| {
            Flaw::new(
                format!(
                    "the data expands to more than {} in memory, which is over {MOST_RATIO} times \
                     its size on disk",
                    ByteSize(self.total_bytes)
                ),
                "if it is sound, save it as arrays with no compression, with `numpy.savez` or \
                 safetensors: those are mapped, and may be larger than memory",
            )
        })?;
        Ok(())
    }

    /// Takes the memory that a Parquet file's footer declares for the `wanted` columns, and nothing
    /// for any other file. A damaged footer is left for the reader to report.
    pub fn take_declared(&mut self, path: &Path, wanted: &BTreeSet<String>) -> Result<(), Flaw> {
        for group in row_groups(path) {
            let columns = group.columns().iter().filter(|column| {
                column.column_path().parts().first().is_some_and(|x| wanted.contains(&canonical(x)))
            });
            for column in columns {
                let kept_bytes = column.num_values().unsigned_abs().saturating_mul(VALUE_BYTES);
                self.take(kept_bytes.max(column.uncompressed_size().unsigned_abs()))?;
            }
        }
        Ok(())
    }
}

/// Refuses a Parquet file whose footer shows rows that are too large to decode.
pub fn check_row_size(path: &Path) -> Result<(), Flaw> {
    for group in row_groups(path) {
        let most = group.columns().iter().map(|column| column.num_values().unsigned_abs()).max();
        let row_values = most.unwrap_or(0) / group.num_rows().unsigned_abs().max(1);
        if row_values > MOST_ROW_VALUES {
            return Err(Flaw::new(
                format!("a row expands to {row_values} values, and may have {MOST_ROW_VALUES}"),
                "save rows that are so large as arrays, with `numpy.savez` or safetensors",
            ));
        }
    }
    Ok(())
}

fn row_groups(path: &Path) -> Vec<RowGroupMetaData> {
    let read = || {
        let metadata =
            ParquetMetaDataReader::new().parse_and_finish(&File::open(path).ok()?).ok()?;
        Some(metadata.row_groups().to_vec())
    };
    match Format::by_name(path) {
        Some(Format::Parquet) => catch_panic(read).ok().flatten().unwrap_or_default(),
        _ => Vec::new(),
    }
}
