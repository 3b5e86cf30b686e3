//! Layers that are recognised in a model's graph by their structure.

use std::collections::BTreeSet;

use crate::graph::{Binary, Move, Op, Value};

/// A table with more rows than this embeds tokens, and one with fewer embeds segments or the like.
const MOST_SEGMENTS: usize = 16;

/// The weight of `x·Wᵀ` or `x·W`, and whether it is the latter.
pub(super) fn as_linear(value: Value) -> Option<(Value, bool)> {
    let (Op::MatMul, 2) = (value.op(), value.rank()) else { return None };
    let (weight, is_transposed) = match value.input(1).as_move() {
        Some((Move::Permute(_), weight)) => (weight, false),
        _ => (value.input(1), true),
    };
    (matches!(weight.op(), Op::Weight(_)) && value.input(0).reads_input())
        .then_some((weight, is_transposed))
}

/// A linear layer or a convolution, by the names of its weights.
pub(super) struct HeadLayer {
    pub weight: String,
    pub bias: Option<String>,
    /// The number of inputs that each of its outputs sums.
    pub inputs: usize,
}

/// The weights of a classifier's head: the last layers before `output`, and those just before them
/// that are `fresh`. A head ends at a layer that is `adapted`. A layer that scores tokens is not a
/// classifier's head.
pub(super) fn classifier_head(
    output: Value,
    is_adapted: impl Fn(&str) -> bool,
    is_fresh: impl Fn(&HeadLayer) -> bool,
) -> BTreeSet<String> {
    let values = Value::ancestors([output]);
    let lookups = values.iter().filter(|value| value.op() == Op::Gather);
    let tables = lookups.map(|lookup| lookup.input(0)).filter(|x| weight_name(*x).is_some());
    let tables = Vec::from_iter(tables);
    let scores_tokens = |product: Value| {
        let classes = product.size(product.rank() - 1);
        tables.iter().any(|table| {
            table.unmoved() == product.input(1).unmoved()
                || (classes > MOST_SEGMENTS && table.size(0) == classes)
        })
    };

    let mut weights = BTreeSet::new();
    let nearest = layers_before(output);
    let mut layers = Vec::from_iter(nearest.into_iter().filter(|(x, _)| !scores_tokens(*x)));
    while let Some((product, layer)) = layers.pop() {
        if !is_adapted(&layer.weight) && weights.insert(layer.weight) {
            weights.extend(layer.bias);
            let earlier = layers_before(product.input(0));
            layers.extend(earlier.into_iter().filter(|(_, layer)| is_fresh(layer)));
        }
    }
    weights
}

/// The layers that reach `value` through no other. There are none if one of them feeds another, as
/// along a residual stream, since `value` then comes from the body of the model.
fn layers_before(value: Value) -> Vec<(Value, HeadLayer)> {
    let between = Value::ancestors_until([value], |x| product_weight(x).is_some());
    let products = Vec::from_iter(between.iter().filter(|x| product_weight(**x).is_some()));
    let earlier = Value::ancestors(products.iter().map(|product| product.input(0)));
    if products.iter().any(|product| earlier.contains(product)) {
        return Vec::new();
    }
    let sums = Vec::from_iter(between.iter().filter_map(|x| x.as_binary(Binary::Add)));
    let layer = |&product: &Value<'_>| {
        let mut orders = sums.iter().flat_map(|&(a, b)| [(a, b), (b, a)]);
        let bias =
            orders.find_map(|(x, bias)| weight_name(bias).filter(|_| x.unmoved() == product));
        let weight = product_weight(product).expect("it is a product");
        HeadLayer { weight, bias, inputs: product.input(1).size(0) }
    };
    products.into_iter().map(|product| (*product, layer(product))).collect()
}

fn product_weight(value: Value) -> Option<String> {
    let is_product = matches!(value.op(), Op::MatMul | Op::Convolution(_));
    (is_product && value.input(0).reads_input()).then(|| weight_name(value.input(1))).flatten()
}

/// The name of the weight of which `value` is a view.
fn weight_name(value: Value) -> Option<String> {
    let Op::Weight(leaf) = value.unmoved().op() else { return None };
    Some(leaf.name().to_string())
}
