//! A model, its data and its loss, checked against each other: all that a job says of *what* is
//! to be learned, and nothing of where or how fast.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::batches::{self, Length};
use super::datasets::{self, Datasets};
use super::error::{ProblemError, unfit};
use super::inference;
use super::inputs::{self, InputBinding};
use super::next_token::NextTokenCheck;
use super::probe::Probe;
use super::settings::ResolvedSettings;
use crate::data::{self, Dataset};
use crate::graph::{Graph, Mode, Op, Port, Value};
use crate::model::{LoraSettings, Model};
use crate::objective::{self, Kind};
use crate::signature::Input;

pub struct Problem {
    pub model: Arc<Model>,
    /// The weights that training leaves as they are.
    pub frozen: BTreeSet<String>,
    pub training: Dataset,
    pub evaluation: Option<Dataset>,
    /// Whether a plan must evaluate even with no evaluation data, on batches shaped like the
    /// training rows.
    pub always_evaluates: bool,
    pub shuffle: bool,
    pub kind: Kind,
    pub(crate) smoothing: f64,
    /// The length of the training rows, if they are sequences of tokens.
    pub tokens_per_row: Option<usize>,
    /// The inputs that the model is given for the training data.
    pub inputs: Vec<Input>,
    /// The name of the model's output that the loss reads.
    pub(crate) output: String,
    training_binding: InputBinding,
    /// Evaluation rows may have another length, and so another binding.
    evaluation_binding: InputBinding,
    /// The batch size that the model was exported for, if it takes no other.
    pub(crate) fixed_rows: Option<usize>,
    /// The length of the rows that the model was exported for, if it takes no other.
    fixed_length: Option<usize>,
    settings: ResolvedSettings,
}

impl Problem {
    /// Reads the data, and works out what the tables leave open. The paths in `data` must be
    /// resolved. `seed` picks the rows that a share holds out.
    pub fn new(
        mut model: Model,
        lora: Option<&LoraSettings>,
        data: &data::Settings,
        loss: &objective::Settings,
        seed: u64,
    ) -> Result<Self, ProblemError> {
        // Choose the output that the loss reads.
        let signature = model.signature();
        let mut loss = loss.clone();
        loss.kind = loss.kind.or(signature.is_language_model().then_some(Kind::CausalLm));
        let output = inference::output(&loss, signature.outputs)?;
        let probe = Probe::new(&model, &output);

        // Read the data, in rows that the model takes.
        let Datasets { training, evaluation, settings: data, target } =
            datasets::open(data, &loss, &probe, seed)?;
        loss.target = target;
        let graph = probe.graph(&training)?;
        let output_shape = graph.output(&output).shape();

        // Find the columns that feed the model and the loss.
        let inputs = inputs::in_use(&probe.signature, &training)?;
        loss.target = inference::target(&loss, &output_shape, &inputs, &training)?;
        let bind = |rows: &Dataset| probe.bind(rows, loss.target.as_deref());
        let training_binding = bind(&training)?;
        let evaluation_binding = evaluation.as_ref().map(bind).transpose()?.unwrap_or_default();

        // Choose the kind of loss.
        let classes = data.classes.as_deref().unwrap_or_default();
        let target = training_binding.0.get(&Port::Target);
        let kind = inference::kind(loss.kind, classes, &output_shape, target, &training)?;
        NextTokenCheck { probe: &probe, data: &training, binding: &training_binding }
            .check(kind)?;
        loss.kind = Some(kind);
        loss.output = Some(output.clone());
        let signature = probe.signature;

        // Give the model its adapters, which depend on both the data and the loss, and decide what
        // stays frozen and so can be quantised.
        let adapt = |lora| model.adapt(lora, graph.output(&output), &training, kind);
        let lora = lora.map(adapt).transpose()?;
        let frozen = model.frozen()?;
        model.quantize(graph.output(&output), &frozen)?;
        model.set_metadata(data.metadata());

        Ok(Self {
            frozen,
            training,
            evaluation,
            always_evaluates: false,
            shuffle: data.shuffle,
            kind,
            smoothing: smoothing(kind, loss.label_smoothing)?,
            tokens_per_row: tokens_per_row(&graph),
            inputs,
            output,
            training_binding,
            evaluation_binding,
            fixed_rows: signature.fixed_rows(),
            fixed_length: signature.fixed_length(),
            settings: ResolvedSettings { model: model.settings().clone(), lora, data, loss },
            model: Arc::new(model),
        })
    }

    pub fn settings(&self) -> &ResolvedSettings {
        &self.settings
    }

    pub fn evaluate_on_training_data(&mut self) {
        self.evaluation = Some(self.training.clone());
        self.evaluation_binding = self.training_binding.clone();
    }

    pub(crate) fn data(&self, mode: Mode) -> Option<(&Dataset, &InputBinding)> {
        match mode {
            Mode::Training => Some((&self.training, &self.training_binding)),
            Mode::Evaluation => match &self.evaluation {
                Some(data) => Some((data, &self.evaluation_binding)),
                None => self.data(Mode::Training).filter(|_| self.always_evaluates),
            },
        }
    }

    /// The lengths, below that of the training rows, to which some batches could be padded instead.
    pub(crate) fn shorter_lengths(&self, batch_rows: usize) -> Vec<Length> {
        let is_free = self.fixed_length.is_none();
        let Some(longest) = self.training.masked_length().filter(|_| is_free) else {
            return Vec::new();
        };
        let tokens = (0..self.training.rows()).filter_map(|row| self.training.real_tokens(&[row]));
        batches::shorter(tokens.collect(), longest, batch_rows)
    }
}

/// `loss.label_smoothing`, if it is valid for this kind of loss.
fn smoothing(kind: Kind, share: f64) -> Result<f64, ProblemError> {
    match kind {
        _ if !(0.0..=1.0).contains(&share) => {
            Err(unfit("`loss.label_smoothing` must be from 0 to 1", "the usual value is 0.1"))
        }
        _ if share > 0.0 && !kind.takes_smoothing() => Err(unfit(
            format!("`loss.label_smoothing` has no use with the loss `{kind}`"),
            "remove it: it belongs to `cross_entropy` and `causal_lm`",
        )),
        _ => Ok(share),
    }
}

/// The length of the longest input whose rows are ids for an embedding table.
fn tokens_per_row(graph: &Graph) -> Option<usize> {
    let is_table = |x: Value| x.reads_weight() && !x.reads_input();
    let lookups = graph.live().into_iter().filter(|x| x.op() == Op::Gather && is_table(x.input(0)));
    let sources = Value::ancestors(lookups.map(|lookup| lookup.input(1)));
    let ids = sources.into_iter().filter(|value| matches!(value.op(), Op::Within(_)));
    let inputs = ids.filter_map(|ids| ids.input(0).unmoved().leaf());
    inputs.filter(|leaf| leaf.shape.len() == 2).map(|leaf| leaf.shape[1]).max()
}
