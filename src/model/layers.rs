//! Layers that are recognised in a model's graph by their structure.

use std::collections::BTreeSet;

use crate::graph::{Binary, Linear, Op, Value, weight_of_layer};

/// A table with more rows than this embeds tokens, and one with fewer embeds segments or the like.
const MOST_SEGMENTS: usize = 16;

/// The linear layer whose product is `value`, if an adapter can stand beside it: one that
/// multiplies data by a weight as it is stored.
pub(super) fn adaptable(value: Value) -> Option<Linear> {
    Linear::of_product(value).filter(|layer| !layer.is_cast && value.input(0).reads_input())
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
    let tables =
        lookups.map(|lookup| lookup.input(0)).filter(|x| x.unmoved().weight_name().is_some());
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
    let between = Value::ancestors_until([value], |x| weight_of_layer(x).is_some());
    let products = Vec::from_iter(between.iter().filter(|x| weight_of_layer(**x).is_some()));
    let earlier = Value::ancestors(products.iter().map(|product| product.input(0)));
    if products.iter().any(|product| earlier.contains(product)) {
        return Vec::new();
    }
    let sums = Vec::from_iter(between.iter().filter_map(|x| x.as_binary(Binary::Add)));
    let layer = |&product: &Value<'_>| {
        let mut orders = sums.iter().flat_map(|&(a, b)| [(a, b), (b, a)]);
        let bias = orders
            .find_map(|(x, bias)| bias.unmoved().weight_name().filter(|_| x.unmoved() == product));
        let weight = weight_of_layer(product).and_then(Value::weight_name).expect("it is a layer");
        HeadLayer { weight, bias, inputs: product.input(1).size(0) }
    };
    products.into_iter().map(|product| (*product, layer(product))).collect()
}
