//! What a model and its loss require of the data, so that columns with other names can be matched
//! to their inputs and target.

use std::path::Path;

use super::DataError;
use super::read::canonical;
use crate::names::listed;
use crate::signature::{Dimension, Input, Signature};

/// What a column of targets is usually called, the likeliest first.
pub const LABEL_NAMES: [&str; 5] = ["labels", "label", "target", "class", "y"];

pub struct Needs<'a> {
    /// The model's inputs, other than `label_input`. Empty for a language model, which takes
    /// only tokens.
    pub(crate) inputs: Vec<&'a Input>,
    /// The input in which a model that computes its own loss takes its targets.
    pub(crate) label_input: Option<&'a Input>,
    pub(crate) has_own_loss: bool,
    /// `loss.target`. If the job leaves it out, the first dataset that has a target fills it in.
    pub target: Option<String>,
    /// Set if the target was chosen on the assumption that the model is a classifier: the error to
    /// give if it is not.
    pub unless_classifier: Option<DataError>,
}

impl<'a> Needs<'a> {
    pub fn new(signature: &'a Signature, target: Option<String>, has_own_loss: bool) -> Self {
        let inputs = if signature.is_language_model() { &[] } else { &signature.inputs[..] };
        let is_label = |input: &&Input| has_own_loss && is_label_name(&input.name);
        let label_input = inputs.iter().find(is_label).filter(|_| inputs.len() > 1);
        let inputs = inputs.iter().filter(|&input| Some(input) != label_input).collect();
        Self { inputs, label_input, has_own_loss, target, unless_classifier: None }
    }

    /// How many axes `label_input` has, if the model has one and declares them.
    pub fn label_rank(&self) -> Option<usize> {
        Some(self.label_input?.axes.as_ref()?.len())
    }

    /// The name by which the model or the loss will look for targets that a file calls `column`.
    pub(crate) fn name_target(&mut self, column: &str) -> String {
        match self.label_input {
            Some(input) => input.name.clone(),
            None if self.has_own_loss => column.into(),
            None => self.target.get_or_insert_with(|| column.into()).clone(),
        }
    }

    /// Whether the loss compares the output with one of the inputs, as an autoencoder's does.
    pub(crate) fn targets_an_input(&self) -> bool {
        self.inputs.iter().any(|input| Some(&input.name) == self.target.as_ref())
    }

    /// The model's only input. The error for any other model says that `what`, such as "the
    /// images", of `file` can feed only one.
    pub(crate) fn only_input(&self, file: &Path, what: &str) -> Result<&'a Input, DataError> {
        let has = match &self.inputs[..] {
            [only] => return Ok(only),
            [] => "only tokens".into(),
            several => listed(several.iter().map(|input| &input.name)),
        };
        Err(DataError::at(
            file.display(),
            format!("{what} make up a model's only input, but this model takes {has}"),
            "export a model with one input, or save a column for each input under its name",
        ))
    }
}

pub fn is_label_name(name: &str) -> bool {
    LABEL_NAMES.contains(&&*canonical(name))
}

/// The size of each axis of an input's row, where the model fixes it. Empty if it gives no axes.
pub fn row_sizes(input: &Input) -> Vec<Option<usize>> {
    let size = |axis: &Dimension| if let Dimension::Fixed(n) = axis { Some(*n) } else { None };
    input.axes.iter().flatten().skip(1).map(size).collect()
}
