//! Which of a table's columns are its features and its target, as its header and first row tell.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::Path;

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::data::error::{DataError, Flaw};
use crate::data::needs::{LABEL_NAMES, Needs};
use crate::data::phrases::quoted;
use crate::data::read::{self, Wanted, canonical, check_row_size, is_number, parse_boolean};
use crate::data::settings::Settings;
use crate::names::{listed, nearest};

/// The header and the first row of a table's first file.
pub struct Heading<'a> {
    pub path: &'a Path,
    /// Each column's name and first cell. Index columns, as pandas and R save them, are left out.
    columns: Vec<(String, Value)>,
}

/// How strong the evidence is that a column is the target, when `loss.target` names none.
enum Evidence {
    Enough,
    /// Enough if the model has an output for each class.
    ForClassifier,
    TooLittle,
}

impl<'a> Heading<'a> {
    pub fn read(path: &'a Path, settings: &Settings, needs: &Needs) -> Result<Self, DataError> {
        // A lone `y` is too often a label itself to mark the header.
        let usual = LABEL_NAMES.into_iter().filter(|&name| name != "y");
        let given = settings.features.iter().flatten().chain(&needs.target).map(String::as_str);
        let hints = BTreeSet::from_iter(usual.chain(given).map(canonical));
        check_row_size(path).map_err(|flaw| flaw.at(path.display()))?;
        let mut columns = Vec::new();
        read::rows(path, Wanted::All(&hints), &mut |_, row| {
            let names = row.names.iter().map(|name| name.trim().to_owned());
            columns.extend(names.zip(row.cells).filter(|(name, _)| !is_index(name)));
            Ok(if columns.is_empty() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        match columns.is_empty() {
            true => Err(no_rows(path)),
            false => Ok(Self { path, columns }),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|(name, _)| &**name)
    }

    /// The file's own spelling of `name`.
    pub fn find(&self, name: &str) -> Option<&str> {
        let exact = self.names().find(|&own| own == name);
        exact.or_else(|| self.names().find(|own| canonical(own) == canonical(name)))
    }

    /// The first cell of the column that the file calls `name`, which must exist.
    pub fn first(&self, name: &str) -> &Value {
        let column = self.columns.iter().find(|(own, _)| own == name);
        &column.expect("the name is the file's own").1
    }

    /// The columns whose first cell is words, and not a number or a Boolean.
    pub fn textual(&self) -> impl Iterator<Item = &str> {
        let is_textual =
            |text: &str| !is_number(text) && parse_boolean(text).is_none() && !text.is_empty();
        let textual = self.columns.iter().filter(move |(_, cell)| {
            cell.kind() == ValueKind::String && cell.as_str().map(str::trim).is_some_and(is_textual)
        });
        textual.map(|(name, _)| &**name)
    }

    /// The column that has a target's usual name, and is not one of `features`.
    pub fn labels(&self, features: &[String]) -> Option<&str> {
        let mut usual = LABEL_NAMES.iter().filter_map(|name| self.find(name));
        usual.find(|name| !is_among(name, features))
    }

    /// The target column: the one that the job names, or one with a usual name, or the only
    /// candidate beside the known `features`. If the choice holds only for a classifier, `needs` is
    /// given the error to raise for any other model.
    pub fn target(
        &self,
        features: &[String],
        settings: &Settings,
        needs: &mut Needs,
    ) -> Result<Option<&str>, DataError> {
        if needs.targets_an_input() || (needs.has_own_loss && needs.label_input.is_none()) {
            return Ok(None);
        }
        if let Some(name) = &needs.target {
            let missing = || missing(name, self.names()).at(self.path.display());
            return self.find(name).map(Some).ok_or_else(missing);
        }
        let is_spare = |name: &&str| !is_among(name, features);
        let spare = Vec::from_iter(self.names().filter(is_spare));
        let textual = Vec::from_iter(self.textual().filter(is_spare));
        let doubt = || {
            let role = format!("is the target{}", self.first_words(&textual));
            self.unclear(&role, "name it in `loss.target`")
        };
        let (name, evidence) = match (self.labels(features), &spare[..], &textual[..]) {
            (_, &[name], _) => (name, Evidence::Enough),
            (Some(name), ..) => (name, self.evidence_of_name(name, &spare)),
            (.., &[name]) if spare.last() == Some(&name) => (name, Evidence::ForClassifier),
            (.., &[name]) => (name, Evidence::TooLittle),
            _ => return Err(doubt()),
        };
        match evidence {
            _ if settings.is_settled => {}
            Evidence::Enough => {}
            Evidence::ForClassifier => needs.unless_classifier = Some(doubt()),
            Evidence::TooLittle => return Err(doubt()),
        }
        Ok(Some(name))
    }

    /// How far a usual `name` shows that its column, among the `spare` ones, is the target.
    fn evidence_of_name(&self, name: &str, spare: &[&str]) -> Evidence {
        let has = |other: &str| spare.iter().any(|own| canonical(own) == other);
        match &*canonical(name) {
            // Beside `x` or `z`, `y` is a coordinate.
            "y" if has("z") || (has("x") && spare.len() > 2) => Evidence::TooLittle,
            // `class` may be a feature, such as a passenger's or a vehicle's.
            "class" if spare.last() != Some(&name) => Evidence::ForClassifier,
            _ if ["labels", "label", "target"].into_iter().filter(|x| has(x)).count() > 1 => {
                Evidence::TooLittle
            }
            _ => Evidence::Enough,
        }
    }

    /// A clause for an error, which shows the first cells of the `textual` columns. A stray word
    /// among numbers may be all that is wrong.
    fn first_words(&self, textual: &[&str]) -> String {
        let cell = |&name: &&str| {
            format!("`{}` is `{}`", quoted(name), quoted(&self.first(name).to_string()))
        };
        let cells = Vec::from_iter(textual.iter().take(4).map(cell)).join(" and ");
        if cells.is_empty() { cells } else { format!("; in the first row {cells}") }
    }

    pub fn unclear(&self, role: &str, advice: &'static str) -> DataError {
        let names = listed(self.names().map(quoted));
        DataError::at(
            self.path.display(),
            format!("it is not clear which of {names} {role}"),
            advice,
        )
    }
}

pub fn missing<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> Flaw {
    let names = Vec::from_iter(names.map(|name| quoted(name.trim())));
    let nearest = nearest(name, &names).unwrap_or_default();
    let name = quoted(name);
    Flaw::new(
        format!("there is no column `{name}` among {}; the nearest is `{nearest}`", listed(names)),
        "`data.features` and `loss.target` name the columns, which every file must have",
    )
}

pub fn no_rows(path: &Path) -> DataError {
    DataError::at(path.display(), "it has no rows", "a table has a header, and rows below it")
}

fn is_among(name: &str, names: &[String]) -> bool {
    names.iter().any(|other| canonical(other) == canonical(name))
}

fn is_index(name: &str) -> bool {
    name.is_empty() || name.starts_with("Unnamed: ") || name.starts_with("__index_level_")
}
