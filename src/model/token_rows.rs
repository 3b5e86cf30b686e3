//! Some rows of a frozen embedding or head that train beside adapters: peft's trainable tokens.
//!
//! A table's trained rows are a weight of their own, which takes the place of the table's rows
//! wherever the table is looked up or multiplied by.

use std::collections::BTreeMap;

use ndarray::{Array1, Axis, Slice};
use serde::{Deserialize, Serialize};

use super::layers::adaptable;
use crate::graph::{Op, Value};
use crate::tensor::{DType, Shape, Stored, Tensor};

/// What peft puts after a module's name. Despite the last word, it holds the rows themselves.
pub(super) const ROWS: &str = ".token_adapter.trainable_tokens_delta";

/// The ids of the trained rows, by the name of their table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct TokenRows(pub BTreeMap<String, Vec<u32>>);

impl TokenRows {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Appends each of the `ids` that the table does not train yet.
    pub fn add(&mut self, table: &str, ids: &[u32]) {
        for id in ids {
            let trained = self.0.entry(table.into()).or_default();
            if !trained.contains(id) {
                trained.push(*id);
            }
        }
    }

    /// The table whose rows the weight `name` holds.
    pub fn table_of(&self, name: &str) -> Option<&str> {
        self.0.keys().find(|table| rows_name(table) == name).map(String::as_str)
    }

    pub fn shapes(&self, base: &BTreeMap<String, Shape>) -> impl Iterator<Item = (String, Shape)> {
        self.0.iter().map(|(table, ids)| (rows_name(table), vec![ids.len(), base[table][1]]))
    }

    /// The first values of a table's trained rows: the `given` ones, and then the table's own.
    pub fn initial(&self, table: &str, values: &Stored, given: Option<&Stored>) -> Stored {
        let ids = Vec::from_iter(self.0[table].iter().map(|&id| id as usize));
        let mut rows = select_rows(values, &ids).floats();
        if let Some(given) = given {
            rows.slice_axis_mut(Axis(0), Slice::from(..given.shape()[0])).assign(&given.floats());
        }
        Stored::encode(&Tensor::F32(rows))
    }

    /// `y` with the trained rows, if it is a lookup in one of the tables or a product with one.
    pub fn insert<'g>(&self, y: Value<'g>) -> Option<Value<'g>> {
        let is_lookup = y.op() == Op::Gather;
        let table = if is_lookup { y.input(0) } else { adaptable(y)?.weight };
        let Op::Weight(leaf) = table.op() else { return None };
        let ids = Array1::from_iter(self.0.get(leaf.name())?.iter().map(|&id| i64::from(id)));
        let graph = y.graph();
        let rows = graph.weight(&rows_name(leaf.name()), &[ids.len(), table.size(1)]);
        let ids = graph.constant(&Tensor::I64(ids.into_dyn()));
        let change = rows - table.gather(0, ids);
        // One-hot products keep the gradient as small as the rows, where the table's would be
        // whole.
        let one_hot =
            |tokens: Value<'g>| tokens.unsqueeze(tokens.rank()).equal(ids).cast(DType::F32);
        Some(match is_lookup {
            true => y + one_hot(y.input(1)).matmul(change),
            false => {
                let columns = one_hot(graph.iota(table.size(0))).transpose();
                y + y.input(0).matmul(change.transpose()).matmul(columns)
            }
        })
    }

    /// `table` with its trained rows, in f32, if it has any.
    pub fn merged(&self, table: &str, values: impl Fn(&str) -> Stored) -> Option<Stored> {
        let ids = self.0.get(table)?;
        let mut merged = values(table).floats();
        for (&id, row) in ids.iter().zip(values(&rows_name(table)).floats().outer_iter()) {
            merged.index_axis_mut(Axis(0), id as usize).assign(&row);
        }
        Some(Stored::encode(&Tensor::F32(merged)))
    }
}

/// The name of the weight that holds a table's trained rows.
pub(super) fn rows_name(table: &str) -> String {
    format!("{}{ROWS}", table.trim_end_matches(".weight"))
}

/// Some rows of a matrix. The others are not read.
pub(super) fn select_rows(matrix: &Stored, rows: &[usize]) -> Stored {
    let width = matrix.shape()[1];
    let row_bytes = width * matrix.encoding().bytes();
    let bytes = rows.iter().flat_map(|row| &matrix.bytes()[row * row_bytes..][..row_bytes]);
    Stored::new(matrix.encoding(), vec![rows.len(), width], bytes.copied().collect())
        .expect("the rows are whole")
}
