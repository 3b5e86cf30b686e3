//! A model, its data and its loss, checked against each other: all that a job says of *what* is
//! to be learned, and nothing of where or how fast.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::batches::{self, Length};
use super::datasets::{self, Consumer};
use super::error::{ProblemError, unfit};
use super::inference;
use super::inputs::{self, InputBinding};
use super::next_token::Task;
use crate::data::{self, Dataset, Needs};
use crate::graph::{Graph, Mode, Op, Value};
use crate::model::{Call, LoraSettings, Model};
use crate::objective::{self, Kind};
use crate::signature::Input;

pub struct Problem {
    pub model: Arc<Model>,
    pub frozen: BTreeSet<String>,
    pub training: Dataset,
    pub evaluation: Option<Dataset>,
    /// Whether a plan must evaluate even with no such data, on batches shaped like the training rows.
    pub always_evaluates: bool,
    pub shuffle: bool,
    pub kind: Kind,
    pub(crate) smoothing: f64,
    /// The length of the training rows, if they are sequences of tokens.
    pub tokens_per_row: Option<usize>,
    /// The model's, for the training data.
    pub inputs: Vec<Input>,
    pub(crate) output: String,
    /// Evaluation rows may have another length, and so another binding.
    bindings: [InputBinding; 2],
    /// The batch size that the file was exported for, if it takes no other.
    pub(crate) fixed_rows: Option<usize>,
}

impl Problem {
    /// Fills in what the settings leave to be worked out. The paths in `data` are resolved.
    pub fn new(
        mut model: Model,
        lora: Option<&mut LoraSettings>,
        data: &mut data::Settings,
        loss: &mut objective::Settings,
        seed: u64,
    ) -> Result<Self, ProblemError> {
        let (source, language) = (&model.source, model.source.language());
        if language.is_some() {
            loss.kind.get_or_insert(Kind::CausalLm);
        }
        let output = inference::output(loss, source.outputs())?;
        let declared = source.as_onnx().map(|file| file.inputs_of(&output)).unwrap_or_default();
        let [fixed_rows, fixed_length] = [0, 1].map(|axis| inputs::fixed_size(&declared, axis));
        let bind = |data: &Dataset, target: Option<&str>| {
            InputBinding::new(&Vec::from_iter(&source.inputs_of(&output, data)?), target, data)
        };
        // A bare `squeeze()` fails with one row, and a 1 left in a reshape fails with two.
        let probe = |data: &Dataset| -> Result<Graph, ProblemError> {
            let (binding, documents) = (bind(data, None)?, data.documents());
            let import = |rows| {
                let shapes = &binding.shapes(rows);
                model.graph(&Call { shapes, documents, output: &output, mode: Mode::Evaluation })
            };
            Ok(fixed_rows.map_or_else(|| import(2).or_else(|_| import(1)), import)?)
        };
        let has_own_loss = loss.kind.map_or(output == "loss", |kind| kind == Kind::Output);
        let mut consumer = Consumer {
            needs: Needs::new(&declared, loss.target.clone(), has_own_loss),
            kind: loss.kind,
            language: language.as_ref(),
            fixed_length,
            output_for: &|data| Some(probe(data).ok()?.output(&output).shape()),
        };
        let (training, evaluation) = datasets::open(data, &mut consumer, seed)?;
        loss.target = consumer.needs.target;

        let (probed, inputs) = (probe(&training)?, source.inputs_of(&output, &training)?);
        let (output_shape, tokens_per_row) =
            (probed.output(&output).shape(), tokens_per_row(&probed));
        if loss.kind.is_none() && loss.target.is_none() && output_shape.is_empty() {
            loss.kind = Some(Kind::Output);
        }
        if loss.kind != Some(Kind::Output) {
            loss.target = Some(inference::target(loss, &Vec::from_iter(&inputs), &training)?);
        } else if loss.target.is_some() {
            return Err(unfit(
                "`loss.target` has no use when the model computes its own loss",
                "remove it",
            ));
        }
        let bind = |data: &Dataset| bind(data, loss.target.as_deref());
        let bindings =
            [bind(&training)?, evaluation.as_ref().map(bind).transpose()?.unwrap_or_default()];
        let classes = data.classes.as_deref().unwrap_or_default();
        let kind =
            match loss.kind.or(inference::kind_for_classes(classes, &output_shape, &training)?) {
                Some(kind) => kind,
                None => inference::implied_kind(&output_shape, bindings[0].target(), &training)?,
            };
        Task { model: &model, output: &output, data: &training, binding: &bindings[0], fixed_rows }
            .check(kind)?;
        (loss.kind, loss.output) = (Some(kind), Some(output.clone()));
        lora.map(|lora| model.adapt(lora, probed.output(&output), &training, kind)).transpose()?;
        model.source.describe(data.metadata());
        let (shuffle, frozen) = (data.shuffle, model.frozen()?);
        Ok(Self {
            model: Arc::new(model),
            frozen,
            training,
            evaluation,
            always_evaluates: false,
            shuffle,
            kind,
            smoothing: smoothing(kind, loss.label_smoothing)?,
            tokens_per_row,
            inputs,
            output,
            bindings,
            fixed_rows,
        })
    }

    pub fn evaluate_on_training_data(&mut self) {
        (self.evaluation, self.bindings[1]) =
            (Some(self.training.clone()), self.bindings[0].clone());
    }

    pub(crate) fn data(&self, mode: Mode) -> Option<(&Dataset, &InputBinding)> {
        match mode {
            Mode::Training => Some((&self.training, &self.bindings[0])),
            Mode::Evaluation => match &self.evaluation {
                Some(data) => Some((data, &self.bindings[1])),
                None => self.data(Mode::Training).filter(|_| self.always_evaluates),
            },
        }
    }

    /// The lengths below its own that some batches of the training rows could be padded to.
    pub(crate) fn shorter_lengths(&self, batch_rows: usize) -> Vec<Length> {
        let is_free = inputs::fixed_size(&Vec::from_iter(&self.inputs), 1).is_none();
        let Some(longest) = self.training.masked_length().filter(|_| is_free) else {
            return Vec::new();
        };
        let tokens = (0..self.training.rows()).filter_map(|row| self.training.real_tokens(&[row]));
        batches::shorter(tokens.collect(), longest, batch_rows)
    }
}

fn smoothing(kind: Kind, share: f64) -> Result<f64, ProblemError> {
    match kind {
        _ if !(0.0..=1.0).contains(&share) => {
            Err(unfit("`loss.label_smoothing` must be from 0 to 1", "the usual value is 0.1"))
        }
        Kind::Mse | Kind::BceWithLogits | Kind::Output if share > 0.0 => Err(unfit(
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
