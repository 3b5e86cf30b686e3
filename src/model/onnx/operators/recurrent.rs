//! Recurrent layers, unrolled. The inputs of all steps are projected at once, which leaves each
//! step one product and one kernel.

use super::activation::{elu, leaky, saturate, softsign};
use super::row::{Operator, many};
use crate::graph::{Bounds, Value};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;

const LIMITS: &str = "at most 4,096 steps";
const STEPS: usize = 1 << 12;

pub const OPERATORS: &[Operator] = &[
    many("RNN", 7, |node| unroll(node, Cell::Plain)).only(LIMITS),
    many("GRU", 7, |node| {
        unroll(node, Cell::Gru { resets_last: node.flag_or("linear_before_reset", false)? })
    })
    .only(LIMITS),
    many("LSTM", 7, |node| {
        unroll(node, Cell::Lstm { is_coupled: node.flag_or("input_forget", false)? })
    })
    .only(LIMITS),
];

#[derive(Clone, Copy)]
enum Cell {
    Plain,
    Gru { resets_last: bool },
    Lstm { is_coupled: bool },
}

impl Cell {
    /// The cell's number of gates, its number of states, and its default activations.
    fn parts(self) -> (usize, usize, &'static [&'static str]) {
        match self {
            Self::Plain => (1, 1, &["tanh"]),
            Self::Gru { .. } => (3, 1, &["sigmoid", "tanh"]),
            Self::Lstm { .. } => (4, 2, &["sigmoid", "tanh", "tanh"]),
        }
    }
}

type Activation<'g> = Box<dyn Fn(Value<'g>) -> Value<'g> + 'g>;

/// A layer's parameters for one direction through the sequence.
struct Direction<'g> {
    cell: Cell,
    width: usize,
    /// The matrix that multiplies the state: `[width, gates · width]`.
    recurrence: Value<'g>,
    /// What is added to the state's product, rather than to the input's.
    late_bias: Value<'g>,
    peepholes: Option<Value<'g>>,
    activations: Vec<Activation<'g>>,
    clip: f64,
}

/// Gives the output of every step, and then the last of each state.
fn unroll<'g>(node: &Node<'g>, cell: Cell) -> Result<Vec<Value<'g>>> {
    let is_batch_first = node.flag_or("layout", false)?;
    let swapped = |x: Value<'g>| if is_batch_first { x.move_axis(0, 1) } else { x };
    let x = swapped(checks::at_least(3, node.float(0)?)?);
    let [steps, batch, features] = checks::sizes(x)?;
    require!((1..=STEPS).contains(&steps), "it has {steps} steps, but may have 1 to {STEPS}");
    let reversals = match node.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false][..],
        "reverse" => &[true],
        _ => &[false, true],
    };

    let (gates, state_count, usual) = cell.parts();
    let ways = reversals.len();
    let width = checks::sizes::<3>(node.float(2)?)?[2];
    require!(node.int_or("hidden_size", width as i64)? == width as i64, "`hidden_size` is not R's");
    checks::sized(vec![ways, steps, batch, gates, width])?;
    let operand = |index, shape: &[usize]| match node.optional(index, Node::float)? {
        Some(x) => checks::shaped(x, shape),
        None => Ok(node.graph.full(shape, 0.0)),
    };
    let weights = checks::shaped(node.float(1)?, &[ways, gates * width, features])?;
    let recurrences = operand(2, &[ways, gates * width, width])?;
    let biases = operand(3, &[ways, 2 * gates * width])?;
    let state_shape = if is_batch_first { [batch, ways, width] } else { [ways, batch, width] };
    let first_states = (5..5 + state_count).map(|index| operand(index, &state_shape).map(swapped));
    let first_states: Vec<_> = first_states.collect::<Result<_>>()?;
    let peepholes = (state_count == 2 && node.has(7)).then(|| operand(7, &[ways, 3 * width]));
    let peepholes = peepholes.transpose()?;
    let running = running(node, steps, batch)?;
    let mut activations = activations(node, &usual.repeat(ways))?.into_iter();

    let mut results = Vec::new();
    for (way, &is_reversed) in reversals.iter().enumerate() {
        let own = |x: Value<'g>| x.slice(0, way..way + 1).squeeze(0);
        let [early, late] = parts(own(biases), gates * width);
        let (bias, late_bias) = match cell {
            Cell::Gru { resets_last: true } => (early, late),
            _ => (early + late, late.full_like(0.0)),
        };
        let direction = Direction {
            cell,
            width,
            recurrence: own(recurrences).transpose(),
            late_bias,
            peepholes: peepholes.map(own),
            activations: activations.by_ref().take(usual.len()).collect(),
            clip: node.float_or("clip", f64::INFINITY)?,
        };
        let projected =
            x.reshape(&[steps * batch, features]).matmul(own(weights).transpose()) + bias;
        let states = first_states.iter().copied().map(own).collect();
        results.push(direction.run(projected, states, running, is_reversed));
    }
    let joined = |index: usize, axis| {
        Value::concat(&Vec::from_iter(results.iter().map(|x| x[index].unsqueeze(axis))), axis)
    };
    let outputs = if is_batch_first { joined(0, 1).move_axis(2, 0) } else { joined(0, 1) };
    Ok([outputs].into_iter().chain((1..=state_count).map(|i| swapped(joined(i, 0)))).collect())
}

/// `[steps, batch, 1]`: whether each sequence reaches each step.
fn running<'g>(node: &Node<'g>, steps: usize, batch: usize) -> Result<Value<'g>> {
    let Some(mut lengths) = node.optional(4, Node::integer)? else {
        return Ok(node.graph.full(&[steps, batch, 1], true));
    };
    if lengths.reads_input() && !lengths.reads_weight() {
        lengths = lengths.within(Bounds { count: steps + 1, ignored: None });
    }
    let lengths = checks::shaped(lengths, &[batch])?.unsqueeze(1);
    Ok(node.graph.iota(steps).reshape(&[steps, 1, 1]).less(lengths))
}

/// The node's activations. Each takes the next of `activation_alpha` and of `activation_beta` only
/// if it has a use for it.
fn activations<'g>(node: &Node<'g>, usual: &[&str]) -> Result<Vec<Activation<'g>>> {
    let names = node.texts("activations")?;
    let names = names.unwrap_or_else(|| usual.iter().map(|&name| name.into()).collect());
    require!(names.len() >= usual.len(), "it needs {} activations", usual.len());
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().into_iter();
    let activation = |name: &String| -> Result<Activation<'g>> {
        let mut alpha = |default| alphas.next().unwrap_or(default);
        let mut beta = |default| betas.next().unwrap_or(default);
        let (a, b, formula): (_, _, fn(Value<'g>, f64, f64) -> Value<'g>) =
            match &*name.to_ascii_lowercase() {
                "sigmoid" => (0.0, 0.0, |x, _, _| x.sigmoid()),
                "tanh" => (0.0, 0.0, |x, _, _| x.tanh()),
                "relu" => (0.0, 0.0, |x, _, _| x.relu()),
                "softsign" => (0.0, 0.0, |x, _, _| softsign(x)),
                "softplus" => (0.0, 0.0, |x, _, _| x.softplus()),
                "elu" => (alpha(1.0), 0.0, |x, a, _| elu(x, a, 1.0)),
                "leakyrelu" => (alpha(0.01), 0.0, |x, a, _| leaky(x, x.graph().scalar(a))),
                "thresholdedrelu" => (alpha(1.0), 0.0, |x, a, _| x.greater(a).select(x, 0.0)),
                "affine" => (alpha(1.0), beta(0.0), |x, a, b| x * a + b),
                "scaledtanh" => (alpha(1.0), beta(1.0), |x, a, b| (x * b).tanh() * a),
                "hardsigmoid" => (alpha(0.2), beta(0.5), |x, a, b| saturate(x * a + b)),
                _ => return Err(fault!("there is no activation {name:?}")),
            };
        Ok(Box::new(move |x| formula(x, a, b)))
    };
    names[..usual.len()].iter().map(activation).collect()
}

/// The first `N` runs of `width` along the last axis.
fn parts<const N: usize>(x: Value, width: usize) -> [Value; N] {
    std::array::from_fn(|part| x.slice(x.rank() - 1, part * width..(part + 1) * width))
}

impl<'g> Direction<'g> {
    /// Every step's output, then the last states. Past its end, a sequence gives zeros and keeps
    /// its states; so in reverse, it starts from its own end.
    fn run(
        &self,
        projected: Value<'g>,
        mut states: Vec<Value<'g>>,
        running: Value<'g>,
        is_reversed: bool,
    ) -> Vec<Value<'g>> {
        let steps = running.size(0);
        let batch = running.size(1);
        let mut outputs = vec![states[0]; steps];
        for step in (0..steps).map(|at| if is_reversed { steps - 1 - at } else { at }) {
            let next = self.step(projected.slice(0, step * batch..(step + 1) * batch), &states);
            let is_running = running.slice(0, step..step + 1).squeeze(0);
            states.iter_mut().zip(next).for_each(|(old, new)| *old = is_running.select(new, *old));
            outputs[step] = states[0];
        }
        let outputs = Value::concat(&outputs, 0).reshape(&[steps, batch, self.width]);
        [vec![running.select(outputs, 0.0)], states].concat()
    }

    /// The next states, given this step's projected input.
    fn step(&self, x: Value<'g>, states: &[Value<'g>]) -> Vec<Value<'g>> {
        let h = states[0];
        let width = self.width;
        let [f, g] = [0, 1].map(|index| move |x| self.activations[index](self.clipped(x)));
        match self.cell {
            Cell::Plain => vec![f(x + h.matmul(self.recurrence))],
            Cell::Gru { resets_last } => {
                let early = if resets_last { 3 * width } else { 2 * width };
                let product = h.matmul(self.recurrence.slice(1, 0..early));
                let [xz, xr, xn] = parts(x, width);
                let [bz, br, bn] = parts(self.late_bias, width);
                let [hz, hr] = parts(product, width);
                let update = f(xz + hz + bz);
                let reset = f(xr + hr + br);
                let recalled = match resets_last {
                    true => reset * (product.slice(1, 2 * width..early) + bn),
                    false => (reset * h).matmul(self.recurrence.slice(1, early..3 * width)),
                };
                vec![(1.0 - update) * g(xn + recalled) + update * h]
            }
            Cell::Lstm { is_coupled } => {
                let [input, output, forget, news] = parts(x + h.matmul(self.recurrence), width);
                let peek = |gate: Value<'g>, index: usize, c| match self.peepholes {
                    Some(peepholes) => f(gate + parts::<3>(peepholes, width)[index] * c),
                    None => f(gate),
                };
                let input = peek(input, 0, states[1]);
                let forget = if is_coupled { 1.0 - input } else { peek(forget, 2, states[1]) };
                let c = forget * states[1] + input * g(news);
                vec![peek(output, 1, c) * self.activations[2](c), c]
            }
        }
    }

    fn clipped(&self, x: Value<'g>) -> Value<'g> {
        if self.clip.is_finite() { x.maximum(-self.clip).minimum(self.clip) } else { x }
    }
}
