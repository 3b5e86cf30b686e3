//! Decides which of a table's columns feed which of the model's inputs.

use std::path::PathBuf;

use super::group::ColumnGroup;
use super::heading::Heading;
use super::rows::Table;
use super::scan::TableScan;
use crate::data::error::DataError;
use crate::data::inferred::{Inferred, Opened};
use crate::data::needs::Needs;
use crate::data::read::{hold_text, items};
use crate::data::settings::Settings;

impl Table {
    /// Reads a table. Each of the model's inputs comes from the column of its name, or else the
    /// only input comes from the feature columns. Infers the features and the classes.
    pub fn read(
        files: &[PathBuf],
        settings: &Settings,
        needs: &mut Needs,
    ) -> Result<Opened<Self>, DataError> {
        let heading = Heading::read(&files[0], settings, needs)?;
        let given = settings.features.clone();
        let inputs = Vec::from_iter(needs.inputs.iter().map(|input| input.name.clone()));
        // A point's `x` and `y` are two features, though the model may call its input `x`.
        let is_by_name = given.is_none()
            && match &inputs[..] {
                [only] => heading.find(only).is_some_and(|name| {
                    items(heading.first(name)).is_some() || heading.names().count() == 1
                }),
                _ => true,
            };
        if given.is_none() && hold_text(heading.names()) {
            return Err(DataError::NoTokenizer(files[0].clone()));
        }
        let known = if is_by_name { inputs } else { given.clone().unwrap_or_default() };
        let target = heading.target(&known, settings, needs)?;

        let (groups, features) = if is_by_name {
            let group = |&input| ColumnGroup::feeding(input, vec![input.name.clone()]);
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
            (vec![ColumnGroup::feeding(input, features.clone())], features)
        };
        let scan = TableScan::new(&heading, groups, &features, target, settings, needs)?;
        let Opened { data, inferred } = scan.run(files, None)?;
        let features = (!is_by_name).then_some(features);
        Ok(Opened { data, inferred: Inferred { features, ..inferred } })
    }
}
