//! Pads the matrices whose rows matmul libraries are slow on. No result changes.

use crate::graph::{Binary, Graph, Leaf, Move, Op, Value, padded_shape};

impl Graph {
    /// The graph with awkward matrices, such as a vocabulary of 50,257, widened by zeros. Each
    /// such `Op::Weight` gets its [`padded_shape`], and the padding is sliced off as late as can be.
    pub fn with_padded_weights(&self) -> Graph {
        self.rewrite(|value| padded_weight(value).or_else(|| sliced_later(value)))
    }
}

fn padded_weight(value: Value) -> Option<Value> {
    let Op::Weight(leaf) = value.op() else { return None };
    let shape = Some(padded_shape(&leaf.shape)).filter(|shape| *shape != leaf.shape)?;
    let padded = value.graph().apply(Op::Weight(Leaf { shape, ..leaf }), &[]);
    Some(padded.slice(0, 0..value.size(0)).slice(1, 0..value.size(1)))
}

/// Carries padding through a linear layer: the transpose, the product, its reshape and its bias.
fn sliced_later(value: Value) -> Option<Value> {
    let last = value.rank().checked_sub(1)?;
    let wide = match (value.op(), &value.inputs()[..]) {
        (Op::Move(Move::Permute(_)), &[x]) if last == 1 => {
            let (Move::Slice { axis: 0, start: 0, step: 1, .. }, tall) = x.as_move()? else {
                return None;
            };
            tall.transpose()
        }
        (Op::MatMul, &[a, b]) => value.graph().apply(Op::MatMul, &[a, b.as_unpadded()?]),
        (Op::Move(Move::Reshape(mut shape)), &[x]) if x.shape().last() == shape.last() => {
            let wide = x.as_unpadded()?;
            shape[last] = wide.size(wide.rank() - 1);
            wide.reshape(&shape)
        }
        (Op::Binary(Binary::Add), &[x, bias])
            if bias.unexpanded().elements() == value.size(last) =>
        {
            let wide = x.as_unpadded()?;
            let bias = bias.unexpanded();
            let extra = wide.size(last) - value.size(last);
            (bias.size(last) == value.size(last)).then(|| wide + bias.pad(last, 0, extra, 0.0))?
        }
        _ => return None,
    };
    Some(wide.slice(last, 0..value.size(last)))
}
