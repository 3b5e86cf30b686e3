//! Works out the output, the target and the kind of loss that a job leaves open.

use super::error::{ProblemError, unfit};
use super::inputs::ColumnSource;
use crate::data::Dataset;
use crate::names::listed;
use crate::objective::{self, Kind};
use crate::signature::Input;
use crate::tensor::{DType, Scalar};

/// The output that the loss reads: the one named, or else the only one that it could be.
pub fn output(
    settings: &objective::Settings,
    outputs: Vec<String>,
) -> Result<String, ProblemError> {
    let advice = format!("set `loss.output` to one of {}", listed(&outputs));
    let usual = match settings.kind {
        Some(Kind::Output) => &["loss"][..],
        Some(_) => &["logits"],
        None => &["loss", "logits"],
    };
    let usual = usual.iter().find_map(|name| outputs.iter().find(|output| output == name));
    match (&settings.output, &outputs[..]) {
        (Some(name), _) if outputs.contains(name) => Ok(name.clone()),
        (Some(name), _) => {
            Err(unfit(format!("`loss.output`: the model has no output `{name}`"), advice))
        }
        (None, [only]) => Ok(only.clone()),
        (None, _) => usual.cloned().ok_or_else(|| unfit("the model has several outputs", advice)),
    }
}

/// The column that the loss compares the output with. `None` if the model computes its own loss.
pub fn target(
    settings: &objective::Settings,
    output: &[usize],
    inputs: &[Input],
    data: &Dataset,
) -> Result<Option<String>, ProblemError> {
    match (settings.kind, &settings.target) {
        (Some(Kind::Output), Some(_)) => {
            Err(unfit("`loss.target` has no use when the model computes its own loss", "remove it"))
        }
        (Some(Kind::Output), None) => Ok(None),
        (None, None) if output.is_empty() => Ok(None),
        _ => target_column(settings, inputs, data).map(Some),
    }
}

/// The kind of loss: the one named, or else the only one that fits the output, the data's `classes`
/// and the `target`. A loss with no target is the model's own.
pub fn kind(
    named: Option<Kind>,
    classes: &[String],
    output: &[usize],
    target: Option<&ColumnSource>,
    data: &Dataset,
) -> Result<Kind, ProblemError> {
    // The classes must fit the output even if the job names the kind.
    let for_classes = kind_for_classes(classes, output, data)?;
    match (named.or(for_classes), target) {
        (_, None) => Ok(Kind::Output),
        (Some(kind), _) => Ok(kind),
        (None, Some(target)) => implied_kind(output, target, data),
    }
}

/// The column that `loss.target` names, or else the only one that it could be.
fn target_column(
    settings: &objective::Settings,
    inputs: &[Input],
    data: &Dataset,
) -> Result<String, ProblemError> {
    let columns = data.columns();
    let spare: Vec<_> =
        columns.keys().filter(|&name| inputs.iter().all(|x| x.name != *name)).collect();
    match (&settings.target, &spare[..], inputs) {
        (Some(name), ..) => Ok(name.clone()),
        _ if columns.contains_key("labels") => Ok("labels".into()),
        (None, [only], _) => Ok((*only).clone()),
        (None, [], [tokens]) if settings.kind == Some(Kind::CausalLm) => Ok(tokens.name.clone()),
        (None, [], _) => Err(unfit(
            format!(
                "{} has no column for the loss's target, only the model's inputs: {}",
                data.files()[0].display(),
                listed(columns.keys())
            ),
            "add a column `labels`; to predict one of the inputs, name it in `loss.target`",
        )),
        _ => Err(unfit(
            format!("it is not clear which column of {} is the target", data.files()[0].display()),
            format!("set `loss.target` to one of {}", listed(columns.keys())),
        )),
    }
}

/// The loss that an output of this shape leaves for named classes. It must have a score for each.
fn kind_for_classes(
    classes: &[String],
    output: &[usize],
    data: &Dataset,
) -> Result<Option<Kind>, ProblemError> {
    let count = classes.len();
    let scores = output.iter().skip(1).product::<usize>();
    let is_a_row_of_scores = output.iter().skip(1).filter(|&&size| size > 1).count() <= 1;
    match (count, scores) {
        _ if count == 0 || output.is_empty() || !is_a_row_of_scores => Ok(None),
        (2, 1) => Ok(Some(Kind::BceWithLogits)),
        (2.., _) if count == scores => Ok(Some(Kind::CrossEntropy)),
        _ => Err(unfit(
            format!(
                "{} has {count} class(es), {}, but the model has {scores} output(s)",
                data.files()[0].display(),
                listed(classes.iter().map(|name| name.escape_debug().to_string())),
            ),
            match count {
                1 => "a model learns to tell classes apart, so add rows of another".into(),
                _ => format!(
                    "`model.classes = {count}` gives the model a fresh output layer of that size; \
                     if the data lacks some of its classes, list them all in `data.classes`"
                ),
            },
        )),
    }
}

/// The only kind of loss that an output of this shape and the target leave.
fn implied_kind(
    output: &[usize],
    target: &ColumnSource,
    data: &Dataset,
) -> Result<Kind, ProblemError> {
    let size = |shape: &[usize]| shape.iter().product::<usize>();
    let is_one_class = target.dtype == DType::I64 && size(&target.row_shape) == 1;
    let some_rows: Vec<_> = (0..data.rows().min(256)).collect();
    let values = target.gather(data, &some_rows, None)?;
    let is_no_probability = || {
        let is_beyond = |x: &Scalar| !(0.0..=1.0).contains(&x.as_f64());
        target.dtype.is_float() && values.to_scalars().iter().any(is_beyond)
    };
    match output {
        [_, _, _] if data.is_text() => Ok(Kind::CausalLm),
        [_, classes] if is_one_class && *classes > 1 => Ok(Kind::CrossEntropy),
        _ if is_no_probability() => Ok(Kind::Mse),
        _ => Err(unfit(
            format!("more than one loss would fit the model and the column `{}`", target.column),
            format!("set `loss.kind` to {}", Kind::names()),
        )),
    }
}
