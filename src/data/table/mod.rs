//! Tables of numbers and labels, from CSV, Parquet or JSON. They are read once, into memory.

mod group;
mod heading;
mod notation;
mod origins;
mod scan;

use std::collections::BTreeMap;
use std::path::PathBuf;

use group::Group;
pub use heading::Heading;
pub use notation::is_number;
use origins::Origins;
pub use scan::Scan;

use super::columns::Columns;
use super::example::{self, quoted};
use super::needs::Needs;
use super::{AugmentationSeed, Column, Content, DataError, Place, Settings};
use crate::names::listed;
use crate::tensor::Tensor;

pub struct Table {
    columns: Columns,
    files: Vec<PathBuf>,
    origins: Origins,
    /// Which columns were taken for what.
    roles: String,
}

impl Table {
    /// Each of the model's inputs comes from the column of its name, or else its only one from the
    /// features. Fills in those, and the classes.
    pub fn read(
        files: &[PathBuf],
        settings: &mut Settings,
        needs: &mut Needs,
    ) -> Result<Self, DataError> {
        let (heading, given) =
            (Heading::read(&files[0], settings, needs)?, settings.features.clone());
        let inputs = Vec::from_iter(needs.inputs.iter().map(|input| input.name.clone()));
        // A point's `x` and `y` are two features, though the model may call its input `x`.
        let is_by_name = given.is_none()
            && match &inputs[..] {
                [only] => heading.find(only).is_some_and(|name| {
                    example::items(heading.first(name)).is_some() || heading.names().count() == 1
                }),
                _ => true,
            };
        if given.is_none() && example::suffice(heading.names()) {
            return Err(DataError::NoTokenizer(files[0].clone()));
        }
        let known = if is_by_name { inputs } else { given.clone().unwrap_or_default() };
        let target = heading.target(&known, settings, needs)?;

        let (groups, features) = if is_by_name {
            let group = |&input| Group::feeding(input, vec![input.name.clone()]);
            (needs.inputs.iter().map(group).collect(), known)
        } else {
            let others = || heading.names().filter(|&name| Some(name) != target).map(String::from);
            let features = given.unwrap_or_else(|| others().collect());
            if features.is_empty() {
                return Err(
                    heading.unclear("are features", "a table needs a column beside its target")
                );
            }
            let input = needs.only_input(&files[0], "a table's features")?;
            settings.features = Some(features.clone());
            (vec![Group::feeding(input, features.clone())], features)
        };
        Scan::new(&heading, groups, &features, target, settings, needs)?.run(files, settings, None)
    }

    fn roles(features: &[String], target: Option<&str>, classes: usize) -> String {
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
        Some(format!("{} {}", super::counted(self.rows() as u64, "row"), self.roles))
    }
}

/// A yes or a no, as a spreadsheet writes it.
fn truth(text: &str) -> Option<bool> {
    [false, true]
        .into_iter()
        .find(|&it| text.eq_ignore_ascii_case(if it { "true" } else { "false" }))
}
