//! Decides which column feeds each of the model's inputs, and what the loss compares.

use std::collections::BTreeMap;

use super::error::{ProblemError, unfit};
use crate::data::{AugmentationSeed, Column, DataError, Dataset};
use crate::graph::Port;
use crate::names::{listed, nearest};
use crate::signature::{Dimension, Input};
use crate::tensor::{DType, Shape, Tensor};

/// The column of a text's tokens.
const TOKENS: &str = "input_ids";

/// Where each of a graph's inputs comes from, by its port.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InputBinding(pub BTreeMap<Port, ColumnSource>);

#[derive(Clone, Debug, PartialEq)]
pub struct ColumnSource {
    pub column: String,
    /// As the graph takes it.
    pub dtype: DType,
    pub row_shape: Shape,
}

impl InputBinding {
    pub fn new(
        inputs: &[&Input],
        target: Option<&str>,
        data: &Dataset,
    ) -> Result<Self, ProblemError> {
        let (columns, file) = (data.columns(), data.files()[0].display());
        let find = |name: &str, needed_by: &str| {
            columns.get(name).ok_or_else(|| {
                let nearest = nearest(name, columns.keys()).unwrap_or_default();
                unfit(
                    format!("{file} has no column `{name}`, which {needed_by}"),
                    format!(
                        "its columns are {}; the nearest is `{nearest}`",
                        listed(columns.keys())
                    ),
                )
            })
        };
        let strangers = inputs.iter().filter(|input| !columns.contains_key(&input.name)).count();
        let takes_tokens =
            data.is_text() && strangers == 1 && inputs.iter().all(|x| x.name != TOKENS);
        let mut sources = BTreeMap::new();
        for input in inputs {
            let name = if takes_tokens && !columns.contains_key(&input.name) {
                TOKENS
            } else {
                &input.name
            };
            let column = find(name, "the model takes as an input")?;
            if let Some(advice) = misfit(input, column, data.is_text()) {
                let Column { dtype, row_shape } = column;
                let (wanted, rows) = (describe(input), data.rows());
                let shape = [&[rows], &row_shape[..]].concat();
                let what = format!(
                    "{file}: the column `{name}` is {dtype} {shape:?}, but the model takes {wanted}"
                );
                return Err(unfit(what, advice));
            }
            let source = ColumnSource {
                column: name.into(),
                dtype: input.dtype,
                row_shape: column.row_shape.clone(),
            };
            sources.insert(Port::from(&input.name), source);
        }
        if let Some(name) = target {
            let Column { dtype, row_shape } = find(name, "`loss.target` names")?.clone();
            sources.insert(Port::Target, ColumnSource { column: name.into(), dtype, row_shape });
        }
        Ok(Self(sources))
    }

    /// For padded text whose rows lose all past so many `tokens`.
    pub fn shortened(&self, tokens: usize) -> Self {
        let mut binding = self.clone();
        let inputs = binding.0.iter_mut().filter(|(port, _)| **port != Port::Target);
        inputs
            .filter_map(|(_, source)| source.row_shape.first_mut())
            .for_each(|size| *size = tokens);
        binding
    }

    /// The column that the objective compares with. Panics if there is none.
    pub fn target(&self) -> &ColumnSource {
        &self.0[&Port::Target]
    }

    /// The shape of each of the model's own inputs, for this many rows.
    pub fn shapes(&self, rows: usize) -> BTreeMap<String, Shape> {
        let shape = |source: &ColumnSource| [&[rows], &source.row_shape[..]].concat();
        self.0
            .iter()
            .filter_map(|(port, source)| Some((port.name()?.into(), shape(source))))
            .collect()
    }
}

impl ColumnSource {
    pub fn gather(
        &self,
        data: &Dataset,
        rows: &[usize],
        chance: Option<AugmentationSeed>,
    ) -> Result<Tensor, DataError> {
        let mut tensor = data.gather(&self.column, rows, chance)?;
        if let [tokens] = self.row_shape[..] {
            tensor.truncate(1, tokens);
        }
        Ok(match tensor {
            tensor if tensor.dtype() == self.dtype => tensor,
            tensor => Tensor::from_scalars(&tensor.to_scalars(), self.dtype),
        })
    }
}

/// What to do if `column` cannot feed `input`.
fn misfit(input: &Input, column: &Column, is_text: bool) -> Option<&'static str> {
    let fits = |axis: &Dimension, size: &usize| !matches!(axis, Dimension::Fixed(n) if n != size);
    let same_shape = input.axes.as_ref().is_none_or(|axes| {
        axes.len() == column.row_shape.len() + 1
            && axes[1..].iter().zip(&column.row_shape).all(|(a, s)| fits(a, s))
    });
    // A mask is the same mask in any type. Ids are not floats, and raw pixels are not scaled ones.
    let same_kind =
        input.dtype.is_float() == column.dtype.is_float() || column.dtype == DType::Bool;
    match (same_shape, same_kind || is_text) {
        (false, _) if is_text => {
            Some("`data.sequence_length` must be the length that the model was exported for")
        }
        (false, _) => Some("a column's first axis is its rows, and the others must be the model's"),
        (_, false) => Some("save the column in the type that the model takes"),
        _ => None,
    }
}

fn describe(input: &Input) -> String {
    let axis = |axis: &Dimension| match axis {
        Dimension::Fixed(size) => size.to_string(),
        Dimension::Named(name) => name.clone(),
        Dimension::Unknown => "?".into(),
    };
    let axes: Vec<_> = input.axes.iter().flatten().map(axis).collect();
    format!("{} [{}]", input.dtype, axes.join(", "))
}

/// The size that the file fixes for this axis of its inputs, if it fixes one.
pub fn fixed_size(inputs: &[&Input], axis: usize) -> Option<usize> {
    inputs.iter().find_map(|input| match input.axes.as_ref()?.get(axis)? {
        Dimension::Fixed(size) => Some(*size),
        _ => None,
    })
}
