//! Recognises linear layers in a graph, by their structure.
//!
//! [`Linear`] is the exact form, for rewrites that must name a layer's weight and rebuild its
//! product. [`weight_of_layer`] and [`is_layer`] are looser, and take in convolutions too.

use crate::graph::{Binary, Move, Op, Value};

/// `x · Wᵀ + bias` or `x · W + bias`, for a matrix `x`.
#[derive(Clone, Copy)]
pub struct Linear<'g> {
    pub matmul: Value<'g>,
    pub weight: Value<'g>,
    pub bias: Option<Value<'g>>,
    /// Whether the weight is stored as `[inputs, outputs]`, which is the transpose of PyTorch's
    /// form.
    pub is_transposed: bool,
    /// Whether the weight is cast to another type before the product.
    pub is_cast: bool,
}

impl<'g> Linear<'g> {
    /// The layer that computes `value`, which is its product or that plus its bias.
    pub fn of(value: Value<'g>) -> Option<Self> {
        match value.as_binary(Binary::Add) {
            Some((a, b)) => Self::of_sum(a, b).or_else(|| Self::of_sum(b, a)),
            None => Self::of_product(value),
        }
    }

    /// The layer whose product is `value`, without its bias.
    pub fn of_product(value: Value<'g>) -> Option<Self> {
        let (Op::MatMul, 2) = (value.op(), value.rank()) else { return None };
        let (stored, is_transposed) = match value.input(1).as_move() {
            Some((Move::Permute(_), stored)) => (stored, false),
            _ => (value.input(1), true),
        };
        let is_cast = matches!(stored.op(), Op::Cast(_));
        let weight = if is_cast { stored.input(0) } else { stored };
        is_weight(&weight).then_some(Self {
            matmul: value,
            weight,
            bias: None,
            is_transposed,
            is_cast,
        })
    }

    fn of_sum(product: Value<'g>, addend: Value<'g>) -> Option<Self> {
        let layer = Self::of(product.unreshaped())?;
        let row = addend.unexpanded();
        let bias = Some(row.unreshaped()).filter(is_weight)?;
        let width = [layer.weight.size(usize::from(layer.is_transposed))];
        let fits = bias.shape() == width && row.shape().ends_with(&width) && layer.bias.is_none();
        fits.then_some(Self { bias: Some(bias), ..layer })
    }

    /// The weight, and then the bias if there is one.
    pub fn leaves(self) -> impl Iterator<Item = Value<'g>> {
        [self.weight].into_iter().chain(self.bias)
    }
}

/// The weight of `value`, if that is a product or a convolution of data with any view of a weight.
pub fn weight_of_layer(value: Value) -> Option<Value> {
    let takes_data = is_product(value) && value.input(0).reads_input();
    takes_data.then(|| value.input(1).unmoved()).filter(is_weight)
}

/// Whether `value` is a product or a convolution with an operand that is computed from weights
/// alone.
pub fn is_layer(value: Value) -> bool {
    is_product(value) && value.inputs().iter().any(|x| x.reads_weight() && !x.reads_input())
}

fn is_product(value: Value) -> bool {
    matches!(value.op(), Op::MatMul | Op::Convolution(_))
}

fn is_weight(value: &Value) -> bool {
    matches!(value.op(), Op::Weight(_))
}
