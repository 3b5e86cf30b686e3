//! BatchNormalization.

use super::row::{Operator, many};
use super::shape::as_matrix;
use crate::graph::{Moments, Op, Value};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;

pub const OPERATORS: &[Operator] = &[many("BatchNormalization", 7, batch_norm)
    .only("[the export and the job decide](exporting.md#batchnorm) whether it trains")];

/// Exporters write `training_mode = 0` for a layer that trains, so the attribute decides only where
/// the running statistics are not weights.
fn batch_norm<'g>(node: &Node<'g>) -> Result<Vec<Value<'g>>> {
    let input = checks::at_least(2, node.float(0)?)?;
    // Before opset 9, each place in a channel may have statistics of its own.
    let is_by_place = !node.flag_or("spatial", true)? && node.float(1)?.rank() > 1;
    let x = if is_by_place { as_matrix(input, 1) } else { input };
    let shape = if is_by_place { input.shape().split_off(1) } else { vec![x.size(1)] };
    let channels = x.size(1);
    let count = x.elements() / x.size(1).max(1);
    let vector = |index| checks::shaped(node.float(index)?, &shape).map(|x| x.reshape(&[channels]));
    let affine = [vector(1)?, vector(2)?];
    let running = Moments { mean: vector(3)?, variance: vector(4)? };
    let epsilon = node.float_or("epsilon", 1e-5)?;
    let momentum = node.float_or("momentum", 0.9)?;
    let is_flagged = node.flag_or("training_mode", node.opset < 14 && node.output_count > 1)?;

    let x = x.channels_last();
    let statistics = [running.mean, running.variance];
    let is_weight = |x: Value| matches!(x.unreshaped().op(), Op::Weight(_));
    let moments = if statistics.into_iter().all(|x| node.moves(x)) {
        require!(
            count > 1,
            "it needs more than one value of each channel in a micro-batch; raise \
             `train.micro_batch_size`, or name its running statistics in `model.freeze`"
        );
        let batch = Moments::of(x);
        running.follow(batch, count, momentum).ok_or(fault!(
            "it shares one of its running statistics; export with `dynamo=True, optimize=False`"
        ))?;
        batch
    } else if is_flagged && count > 0 && !statistics.into_iter().any(is_weight) {
        Moments::of(x)
    } else {
        let [mean, variance] = statistics.map(|x| if is_weight(x) { x.detach() } else { x });
        Moments { mean, variance }
    };
    let blend = |old: Value<'g>, new: Value<'g>| (old * momentum + new * (1.0 - momentum)).detach();
    Ok(vec![
        moments.normalise(x, affine, epsilon).channels_first().reshape(&input.shape()),
        blend(running.mean, moments.mean),
        blend(running.variance, moments.variance),
        // Before opset 14, the last outputs are what a backward pass would need, as in onnxruntime.
        moments.mean.detach(),
        1.0 / (moments.variance.detach() + epsilon).sqrt(),
    ])
}
