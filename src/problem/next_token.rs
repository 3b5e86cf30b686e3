//! Checks that a loss on tokens asks for a token that the model cannot see.
//!
//! Whether a model that does not declare itself causal looks ahead is found by trying it: masks,
//! padded convolutions and recurrences can each be causal in too many ways to tell from the
//! graph's form.

use std::collections::BTreeMap;

use ndarray::{Array2, ArrayD, Axis, Ix2, Slice};

use super::error::{ProblemError, unfit};
use super::inputs::{ColumnSource, InputBinding};
use super::probe::Probe;
use super::standalone::Standalone;
use crate::data::Dataset;
use crate::device;
use crate::graph::{Graph, Mode, Op, Port, Rows, Value, random};
use crate::model::Call;
use crate::objective::{self, IGNORED, Kind};
use crate::tensor::{DType, Encoding, Stored, Tensor};

/// The number of rows in which labels are compared with tokens.
const SAMPLED_ROWS: usize = 64;
/// The tokens that a trial keeps after the position that it watches.
const LATER_TOKENS: usize = 8;
/// The relative change of a score that counts as none. A causal model's scores change only by
/// rounding, as in a convolution by FFT.
const ROUNDING: f32 = 2e-5;
/// The most weights of a model that is tried, since a trial holds them in host memory. A larger
/// model is trusted if its attention is causal.
const MOST_WEIGHTS_TRIED: usize = 1 << 28;
/// The inputs that transformers' encoders and decoders take beside `input_ids`.
const COMPANIONS: [&str; 4] =
    ["attention_mask", "token_type_ids", "position_ids", "cache_position"];

/// A model's output, and the data that a loss compares it with.
pub struct NextTokenCheck<'a> {
    pub probe: &'a Probe<'a>,
    pub data: &'a Dataset,
    pub binding: &'a InputBinding,
}

/// The first rows of the data, as `[rows, positions]`.
struct Sample<'a> {
    labels: Array2<i64>,
    /// The integer inputs of the labels' shape, by name.
    inputs: BTreeMap<&'a str, Array2<i64>>,
}

fn unshifted(kind: Kind, data: &Dataset) -> ProblemError {
    let file = data.files()[0].display();
    unfit(
        format!(
            "`{kind}` would compare each token of {file} with itself, and not with the next one"
        ),
        "set `loss.kind = \"causal_lm\"`, which trains the model to predict the next token",
    )
}

impl NextTokenCheck<'_> {
    pub fn check(&self, kind: Kind) -> Result<(), ProblemError> {
        // Text comes with labels that are its own tokens, which only `causal_lm` shifts.
        if self.data.is_text() && !matches!(kind, Kind::CausalLm | Kind::Output) {
            return Err(unshifted(kind, self.data));
        }
        let is_language_model = self.probe.signature.is_language_model();
        let is_on_tokens =
            kind == Kind::CausalLm || (kind == Kind::CrossEntropy && is_language_model);
        let Some(sample) = is_on_tokens.then(|| self.sample()).transpose()?.flatten() else {
            return Ok(());
        };
        let predicted = sample.inputs_that_are_labels(0);
        if kind == Kind::CrossEntropy {
            let is_shifted = predicted.is_empty() || !sample.inputs_that_are_labels(1).is_empty();
            return is_shifted.then_some(()).ok_or_else(|| unshifted(kind, self.data));
        }
        if let ([], [tokens, ..]) = (&predicted[..], &sample.inputs_that_are_labels(1)[..]) {
            let labels = &self.binding.target().column;
            return Err(unfit(
                format!(
                    "the column `{labels}` already holds each next token of `{tokens}`, and \
                     `causal_lm` would shift it again"
                ),
                "set `loss.kind = \"cross_entropy\"`, which takes the labels as they are",
            ));
        }
        if is_language_model { Ok(()) } else { self.check_causal(&sample, predicted) }
    }

    /// Fails if the model looks ahead in all of the `predicted` inputs. One causal input is enough,
    /// since an encoder-decoder may be given the answer to read.
    fn check_causal<'s>(
        &self,
        sample: &Sample<'s>,
        mut predicted: Vec<&'s str>,
    ) -> Result<(), ProblemError> {
        let mut others = sample.inputs.keys().filter(|name| !COMPANIONS.contains(name));
        let has_one_text =
            self.binding.0.keys().filter_map(Port::name).all(|x| !x.starts_with("decoder_"));
        if let (Some(&"input_ids"), None, true) = (others.next(), others.next(), has_one_text) {
            predicted = vec!["input_ids"];
        }
        for input in &predicted {
            if !self.looks_ahead(sample, input)? {
                return Ok(());
            }
        }
        let Some(input) = predicted.first() else { return Ok(()) };
        Err(unfit(
            format!(
                "{} is not causal: each position reads later tokens of `{input}`, so under \
                 `causal_lm` it sees the token that it is to predict",
                self.probe.model.name()
            ),
            "export a decoder, with a causal mask; or train this encoder with \
             `loss.kind = \"cross_entropy\"`, on arrays of masked `input_ids` and their `labels`",
        ))
    }

    fn sample(&self) -> Result<Option<Sample<'_>>, ProblemError> {
        let rows = Vec::from_iter(0..self.data.rows().min(SAMPLED_ROWS));
        let target = self.binding.target();
        let is_tokens = |source: &ColumnSource| {
            source.dtype == DType::I64 && source.row_shape == target.row_shape
        };
        let mut labels = None;
        let mut inputs = BTreeMap::new();
        for (port, source) in self.binding.0.iter().filter(|(_, source)| is_tokens(source)) {
            let Tensor::I64(ids) = source.gather(self.data, &rows, None)? else { continue };
            let Ok(ids) = ids.into_dimensionality::<Ix2>() else { continue };
            match port.name() {
                Some(name) => inputs.extend([(name, ids)]),
                None => labels = Some(ids),
            }
        }
        Ok(labels.map(|labels| Sample { labels, inputs }))
    }

    /// Whether the scores for the sample's earliest target change with the later tokens of `input`.
    /// Only a target is watched, since a prefix that has none may well be read both ways.
    fn looks_ahead(&self, sample: &Sample, input: &str) -> Result<bool, ProblemError> {
        let targets = sample.labels.indexed_iter().filter(|&((_, at), &x)| at > 0 && x != IGNORED);
        let Some((target, row)) = targets.map(|((row, at), _)| (at, row)).min() else {
            return Ok(false);
        };
        // A model that takes no shorter rows, or not one row, is tried as it is.
        let whole = sample.labels.ncols();
        let lengths = [whole.min(target + LATER_TOKENS), whole];
        let counts = self.probe.signature.fixed_rows().map_or(vec![1, 2], |rows| vec![rows]);
        let mut sizes = lengths.iter().flat_map(|&length| counts.iter().map(move |&x| [x, length]));
        let Some((graph, [rows, length])) =
            sizes.find_map(|size| Some((self.scores_at(target - 1, size)?, size)))
        else {
            return Ok(false);
        };
        if self.is_trusted(&graph) {
            return Ok(false);
        }

        let mut feed = BTreeMap::new();
        for (name, source) in &self.shortened(length).0 {
            feed.insert(name.clone(), source.gather(self.data, &vec![row; rows], None)?);
        }
        let failed = |error| unfit(format!("cannot try the model: {error}"), "free some memory");
        let before = self.run(&graph, &feed).map_err(failed)?;
        let ids = &sample.inputs[input];
        if let Some(Tensor::I64(tokens)) = feed.get_mut(&input.into()) {
            let another = |token| ids.iter().copied().find(|&id| id != token).unwrap_or(token);
            tokens.slice_axis_mut(Axis(1), Slice::from(target..)).mapv_inplace(another);
        }
        let after = self.run(&graph, &feed).map_err(failed)?;
        // A model may give a token that it never predicts a score of −∞, or a huge negative one.
        let scale =
            before.iter().fold(0.0, |most, x| if *x > -1e4 { x.abs().max(most) } else { most });
        Ok(before.iter().zip(after).any(|(old, new)| (old - new).abs() > ROUNDING * scale))
    }

    /// The binding for rows of `length` tokens. Inputs of other lengths, an encoder's, stay whole.
    fn shortened(&self, length: usize) -> InputBinding {
        let mut binding = self.binding.clone();
        for source in binding.0.values_mut() {
            if source.row_shape == self.binding.target().row_shape {
                source.row_shape = vec![length];
            }
        }
        binding
    }

    /// A graph whose only output is the first row's scores at `position`, if the model takes this
    /// size.
    fn scores_at(&self, position: usize, [rows, length]: [usize; 2]) -> Option<Graph> {
        let shapes = &self.shortened(length).shapes(rows);
        let documents = self.data.documents();
        let call = Call { shapes, documents, output: self.probe.output, mode: Mode::Evaluation };
        let graph = self.probe.model.graph(&call).ok()?;
        let output = graph.output(self.probe.output);
        let target = graph.input(Port::Target, &[rows, length], DType::I64);
        let tracked = Rows::follow(&Value::ancestors([output]), rows);
        let scores = objective::scores_by_target(output, target, &tracked)?;
        let watched = scores.slice(0, position..position + 1).extract(self.probe.output);
        Some(watched.with_attention_recovered().with_channels_last())
    }

    fn is_trusted(&self, graph: &Graph) -> bool {
        let values = graph.live();
        let weights = values.iter().filter(|x| matches!(x.op(), Op::Weight(_)));
        let reads_ahead = |x: &Value| matches!(x.op(), Op::Attention(settings) if !settings.causal);
        weights.map(|x| x.elements()).sum::<usize>() > MOST_WEIGHTS_TRIED
            && !values.iter().any(reads_ahead)
    }

    fn run(&self, graph: &Graph, feed: &BTreeMap<Port, Tensor>) -> device::Result<Vec<f32>> {
        let mut standalone = Standalone::new(graph)?;
        for leaf in graph.live().into_iter().filter_map(Value::leaf) {
            let values = match feed.get(&leaf.port) {
                Some(tensor) => Stored::encode(tensor),
                None => nonzero(self.probe.model.weight(leaf.name()).converted(Encoding::F32)),
            };
            standalone.set(leaf.name(), &values)?;
        }
        standalone.run(self.probe.output, graph.output(self.probe.output).elements())
    }
}

impl<'a> Sample<'a> {
    /// The inputs whose token `ahead` positions later is the label, wherever there is one.
    fn inputs_that_are_labels(&self, ahead: usize) -> Vec<&'a str> {
        let agrees = |ids: &Array2<i64>| {
            let labelled = self.labels.indexed_iter().filter(|(_, label)| **label != IGNORED);
            let pairs =
                labelled.filter_map(|((row, at), x)| Some((x, ids.get((row, at + ahead))?)));
            pairs.map(|(label, id)| label == id).min() == Some(true)
        };
        self.inputs.iter().filter(|(_, ids)| agrees(ids)).map(|(name, _)| *name).collect()
    }
}

/// A weight that starts at zero would hide a path that training opens, so it gets small values.
fn nonzero(weight: Stored) -> Stored {
    if weight.bytes().iter().any(|&byte| byte != 0) {
        return weight;
    }
    let count = weight.shape().iter().product::<usize>() as i64;
    let values = (0..count).map(|index| 0.2 * random(count, index) - 0.1);
    let values = ArrayD::from_shape_vec(weight.shape(), values.collect()).expect("it is filled");
    Stored::encode(&Tensor::F32(values))
}
