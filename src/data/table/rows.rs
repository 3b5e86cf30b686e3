//! A table that has been read, as the content of a dataset.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::origins::Origins;
use crate::data::arrays::Columns;
use crate::data::content::{AugmentationSeed, Column, Content};
use crate::data::error::DataError;
use crate::data::files::Place;
use crate::data::phrases::{counted, quoted};
use crate::names::listed;
use crate::tensor::Tensor;

/// A table's inputs and targets in memory, with where each row came from.
pub struct Table {
    pub(super) columns: Columns,
    pub(super) files: Vec<PathBuf>,
    pub(super) origins: Origins,
    /// The summary's words on which columns are the features and which the target.
    pub(super) roles: String,
}

impl Table {
    pub(crate) fn roles(features: &[String], target: Option<&str>, classes: usize) -> String {
        let from = listed(features.iter().map(|name| quoted(name)));
        match (target.map(quoted), classes) {
            (None, _) => format!("of {from}"),
            (Some(target), 0) => format!("that give `{target}` from {from}"),
            (Some(target), _) => format!("that give `{target}`, of {classes} classes, from {from}"),
        }
    }
}

impl Content for Table {
    fn rows(&self) -> usize {
        self.origins.rows()
    }

    fn rows_before(&self, file: usize) -> usize {
        self.origins.rows_before(file)
    }

    fn schema(&self) -> BTreeMap<String, Column> {
        self.columns.schema()
    }

    fn gather(
        &self,
        column: &str,
        rows: &[usize],
        _: Option<AugmentationSeed>,
    ) -> Result<Tensor, DataError> {
        self.columns.gather(column, rows, None)
    }

    fn place(&self, row: usize, _: usize) -> Place<'_> {
        let (file, line) = self.origins.locate(row);
        Place::in_file(&self.files[file], line)
    }

    fn summary(&self) -> Option<String> {
        Some(format!("{} {}", counted(self.rows() as u64, "row"), self.roles))
    }
}
