//! Tries a model on some data, to learn what its signature does not say: whether it takes such
//! rows, and the shape of its output. Graphs are built, but nothing is computed.

use super::error::ProblemError;
use super::inputs::{self, InputBinding};
use crate::data::Dataset;
use crate::graph::{Graph, Mode};
use crate::model::{Call, Model};
use crate::signature::Signature;
use crate::tensor::Shape;

/// A model, as seen through the one output that the loss reads.
pub struct Probe<'a> {
    pub model: &'a Model,
    pub output: &'a str,
    /// With only the inputs that `output` depends on.
    pub signature: Signature,
}

impl<'a> Probe<'a> {
    pub fn new(model: &'a Model, output: &'a str) -> Self {
        Self { model, output, signature: model.signature_for(output) }
    }

    /// Finds the column of `data` for each of the model's inputs, and for the loss's `target`.
    pub fn bind(&self, data: &Dataset, target: Option<&str>) -> Result<InputBinding, ProblemError> {
        InputBinding::new(&inputs::in_use(&self.signature, data)?, target, data)
    }

    /// The model's graph for a row or two of `data`.
    pub fn graph(&self, data: &Dataset) -> Result<Graph, ProblemError> {
        let binding = self.bind(data, None)?;
        let build = |rows| {
            self.model.graph(&Call {
                shapes: &binding.shapes(rows),
                documents: data.documents(),
                output: self.output,
                mode: Mode::Evaluation,
            })
        };
        // A bare `squeeze()` fails with one row, and a 1 left in a reshape fails with two.
        Ok(self.signature.fixed_rows().map_or_else(|| build(2).or_else(|_| build(1)), build)?)
    }

    /// The output's shape for a row or two, if the model takes this data.
    pub fn output_shape(&self, data: &Dataset) -> Option<Shape> {
        Some(self.graph(data).ok()?.output(self.output).shape())
    }
}
