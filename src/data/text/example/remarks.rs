//! What the files hold that is not trained on, to be told to the user once.

use std::collections::{BTreeMap, BTreeSet};

use crate::data::phrases::{counted, quoted};
use crate::names::listed;

/// The most names that a set keeps, since a file could give every row columns of its own.
const MOST_NAMES: usize = 256;

#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Remarks {
    /// The canonical names of the columns that the job names and the files have.
    pub renamed_columns: BTreeSet<String>,
    pub unused_columns: NameSet,
    /// The keys of messages, and the variables, that the chat template never mentions.
    pub unused_keys: NameSet,
    pub unused_variables: NameSet,
    /// How many rows each column says not to train on.
    pub switched_off: BTreeMap<String, u64>,
    /// How many items of each kind the chat template leaves out, by the kind's noun in the
    /// singular.
    pub omitted: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct NameSet(BTreeSet<String>);

impl NameSet {
    pub fn insert(&mut self, name: &str) {
        if self.0.len() < MOST_NAMES && !self.0.contains(name) {
            self.0.insert(name.into());
        }
    }

    fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|name| self.insert(name));
    }

    fn listed_after(&self, words: &str) -> Option<String> {
        let names = listed(self.0.iter().map(|name| quoted(name)));
        (!self.0.is_empty()).then(|| format!("{words} {names}"))
    }
}

impl Remarks {
    pub fn add(&mut self, other: &Self) {
        self.renamed_columns.extend(other.renamed_columns.iter().cloned());
        self.unused_columns.add(&other.unused_columns);
        self.unused_keys.add(&other.unused_keys);
        self.unused_variables.add(&other.unused_variables);
        for (column, count) in &other.switched_off {
            *self.switched_off.entry(column.clone()).or_default() += count;
        }
        for (kind, count) in &other.omitted {
            *self.omitted.entry(kind.clone()).or_default() += count;
        }
    }

    /// A clause of the data's summary for each remark.
    pub fn clauses(&self) -> Vec<String> {
        let switched_off = self.switched_off.iter().map(|(column, &count)| {
            format!("{} not trained on, as `{column}` says", counted(count, "row"))
        });
        let omitted =
            Vec::from_iter(self.omitted.iter().map(|(kind, &count)| counted(count, kind)));
        let omitted = (!omitted.is_empty())
            .then(|| format!("the chat template leaves out {}", omitted.join(", ")));
        let unused = [
            self.unused_columns.listed_after("unused columns:"),
            self.unused_keys.listed_after("unused keys of messages:"),
            self.unused_variables.listed_after("variables that the chat template does not use:"),
        ];
        switched_off.chain(omitted).chain(unused.into_iter().flatten()).collect()
    }
}
