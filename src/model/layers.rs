//! Layers that are recognised in a model's graph by their structure.

use std::collections::{BTreeMap, BTreeSet};

use crate::graph::{Binary, Linear, Op, Value, weight_of_layer};

/// A table with more rows than this embeds tokens, and one with fewer embeds segments or the like.
const MOST_SEGMENTS: usize = 16;

/// The linear layer whose product is `value`, if an adapter can stand beside it: one that
/// multiplies data by a weight as it is stored.
pub(super) fn adaptable(value: Value) -> Option<Linear> {
    Linear::of_product(value).filter(|layer| !layer.is_cast && value.input(0).reads_input())
}

/// A linear layer of the model.
pub(super) struct LinearLayer {
    pub name: String,
    pub weight: String,
    /// Whether the layer's weight is stored as `[in, out]`, as GPT-2's are.
    pub is_transposed: bool,
    /// Whether every other linear layer reaches the output only through this one.
    pub is_head: bool,
    /// Whether the layer's weight is also read in some other way, as by an embedding.
    pub is_tied: bool,
}

/// The [`adaptable`] layers that `output` depends on, one for each weight.
pub(super) fn linear_layers(output: Value) -> Vec<LinearLayer> {
    let values = Value::ancestors([output]);
    let mut products = BTreeMap::<_, Vec<Linear>>::new();
    let mut readers = BTreeMap::<_, usize>::new();
    for &value in values.iter().filter(|value| value.as_move().is_none()) {
        value.inputs().into_iter().for_each(|x| *readers.entry(x.unmoved()).or_default() += 1);
        if let Some(layer) = adaptable(value) {
            products.entry(layer.weight).or_default().push(layer);
        }
    }
    let is_linear = |x: &Value| adaptable(*x).is_some();
    let last = Vec::from_iter(
        Value::ancestors_until([output], |x| is_linear(&x)).into_iter().filter(is_linear),
    );
    let mut layers = BTreeMap::<_, usize>::new();
    products
        .values()
        .for_each(|uses| *layers.entry(uses[0].matmul.origin().layer).or_default() += 1);

    let layer = |(&leaf, uses): (&Value, &Vec<Linear>)| {
        let weight = leaf.weight_name()?;
        let Linear { matmul: product, is_transposed, .. } = uses[0];
        // A module with several linear layers of its own cannot name them all.
        let own = Some(product.origin().layer).filter(|x| !x.is_empty() && layers[x] == 1);
        let name = own.unwrap_or_else(|| weight.trim_end_matches(".weight").into());
        let alike = uses.iter().filter(|other| other.is_transposed == is_transposed).count();
        let is_head = last.iter().map(|x| x.id()).eq([product.id()]);
        Some(LinearLayer { name, weight, is_transposed, is_head, is_tied: readers[&leaf] > alike })
    };
    products.iter().filter_map(layer).collect()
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
