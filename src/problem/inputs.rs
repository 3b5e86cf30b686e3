//! Decides which column feeds each of the model's inputs, and what the loss compares.

use std::collections::BTreeMap;

use super::error::{ProblemError, unfit};
use crate::data::{AugmentationSeed, Column, DataError, Dataset};
use crate::graph::Port;
use crate::names::{listed, nearest};
use crate::signature::{Dimension, INPUT_IDS, Input, POSITION_IDS, Signature};
use crate::tensor::{DType, Shape, Tensor};

/// Where each of a graph's inputs comes from, by its port.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InputBinding(pub BTreeMap<Port, ColumnSource>);

#[derive(Clone, Debug, PartialEq)]
pub struct ColumnSource {
    pub column: String,
    /// The element type that the graph takes, to which the column is converted.
    pub dtype: DType,
    pub row_shape: Shape,
}

/// The inputs that a model is given for this data: those that it needs, and the optional ones that
/// the data calls for.
pub fn in_use(signature: &Signature, data: &Dataset) -> Result<Vec<Input>, ProblemError> {
    let mut inputs = signature.inputs.clone();
    for input in &signature.optional_inputs {
        // Unpacked text is padded on the right, where a causal model cannot see it.
        let is_supplied = !data.is_text() && data.columns().contains_key(&input.name);
        let is_used = match input.name.as_str() {
            POSITION_IDS if is_supplied => {
                return Err(unfit(
                    format!(
                        "{} has a column `{POSITION_IDS}`, which would be ignored",
                        data.files()[0].display()
                    ),
                    "remove it, or give troupe the documents as text, which it packs itself",
                ));
            }
            POSITION_IDS => data.documents().is_some(),
            _ => is_supplied,
        };
        inputs.extend(is_used.then(|| input.clone()));
    }
    Ok(inputs)
}

impl InputBinding {
    pub fn new(
        inputs: &[Input],
        target: Option<&str>,
        data: &Dataset,
    ) -> Result<Self, ProblemError> {
        let columns = data.columns();
        let file = data.files()[0].display();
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
        let unmatched = inputs.iter().filter(|input| !columns.contains_key(&input.name)).count();
        let takes_tokens =
            data.is_text() && unmatched == 1 && inputs.iter().all(|x| x.name != INPUT_IDS);
        let mut sources = BTreeMap::new();
        for input in inputs {
            let name = if takes_tokens && !columns.contains_key(&input.name) {
                INPUT_IDS
            } else {
                &input.name
            };
            let column = find(name, "the model takes as an input")?;
            if let Some(advice) = misfit(input, column, data.is_text()) {
                let Column { dtype, row_shape } = column;
                let wanted = describe(input);
                let rows = data.rows();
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

    /// The binding for padded text whose rows are cut to their first `tokens` tokens.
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
        augmentation: Option<AugmentationSeed>,
    ) -> Result<Tensor, DataError> {
        let mut tensor = data.gather(&self.column, rows, augmentation)?;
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
