//! A row's cells by troupe's names for them, with a record of which were read.

use std::cell::Cell;

use minijinja::Value;

use crate::data::error::Flaw;
use crate::data::read::{ColumnNames, duplicate_column, is_blank, items, parsed, text};

pub struct TrackedRow<'a>(Vec<TrackedCell<'a>>);

struct TrackedCell<'a> {
    /// The column's name as the file spells it.
    name: &'a str,
    meaning: Option<&'static str>,
    value: Value,
    is_read: Cell<bool>,
}

impl<'a> TrackedRow<'a> {
    pub fn new(names: &'a [String], cells: Vec<Value>, known: &ColumnNames) -> Result<Self, Flaw> {
        let renamed = names.iter().filter(|name| known.renames(name));
        let taken = Vec::from_iter(renamed.map(|name| known.meaning(name)));
        let mut row = Self(Vec::with_capacity(names.len()));
        for (name, value) in names.iter().zip(cells) {
            // A column that the job names takes the place of one that has troupe's name already.
            let meaning = known.meaning(name);
            let meaning = meaning.filter(|_| !taken.contains(&meaning) || known.renames(name));
            if let Some(meaning) = meaning.filter(|meaning| row.peek(meaning).is_some()) {
                return Err(duplicate_column(meaning));
            }
            row.0.push(TrackedCell { name, meaning, value, is_read: Cell::new(false) });
        }
        Ok(row)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|column| is_blank(&column.value))
    }

    /// The cell of column `name`, without marking it as read.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.column(name).map(|column| &column.value)
    }

    pub fn is_filled(&self, name: &str) -> bool {
        self.peek(name).is_some_and(|value| !is_blank(value))
    }

    /// The cell of column `name`, unless it is blank.
    pub fn filled(&self, name: &str) -> Option<&Value> {
        self.read(name).filter(|value| !is_blank(value))
    }

    /// The cell of column `name` as text, which is empty if the row lacks that column.
    pub fn text(&self, name: &str) -> Result<String, Flaw> {
        self.read(name).map_or(Ok(String::new()), |value| text(name, value))
    }

    /// The cell of column `name` as a list, which is empty if the row lacks that column.
    pub fn list(&self, name: &str) -> Result<Vec<Value>, Flaw> {
        let Some(value) = self.filled(name).map(parsed) else { return Ok(Vec::new()) };
        items(&value).or(value.is_none().then(Vec::new)).ok_or_else(|| {
            Flaw::new(
                format!("`{name}` is not a list"),
                "write it as a JSON array, whose strings are in double quotes",
            )
        })
    }

    /// The file's names of the columns that nothing has read, except known columns that are blank.
    pub fn unread(&self) -> impl Iterator<Item = &'a str> {
        let is_lost = |column: &&TrackedCell| {
            let is_spare = column.meaning.is_some() || column.name.trim().is_empty();
            !(column.is_read.get() || is_spare && is_blank(&column.value))
        };
        self.0.iter().filter(is_lost).map(|column| column.name)
    }

    fn read(&self, name: &str) -> Option<&Value> {
        self.column(name).inspect(|column| column.is_read.set(true)).map(|column| &column.value)
    }

    fn column(&self, name: &str) -> Option<&TrackedCell<'a>> {
        self.0.iter().find(|column| column.meaning == Some(name))
    }
}
