//! Linear layers that read the same input, such as q, k and v, as one wider matmul.
//!
//! Their weights lie end to end in a stage's memory, so the graph sees one taller weight, under the
//! name of the first. Nothing is copied, and checkpoints still hold each under its own name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::graph::{Graph, Leaf, Linear, Op, Value, needing_gradients};

/// Runs of weights that lie end to end, each by the name of its first.
#[derive(Debug, Default)]
pub struct Siblings {
    runs: BTreeMap<String, Vec<Leaf>>,
    /// The run that each weight is in, and its rows there.
    places: BTreeMap<String, (String, Range<usize>)>,
}

impl Siblings {
    /// Finds the layers of one module that can be merged, because they are alike in every way and
    /// nothing else reads their weights. `loss` is the value that is differentiated, and `group_of`
    /// tells apart the weights that the optimizer treats differently.
    pub fn find<Group: Ord>(
        graph: &Graph,
        loss: Option<Value>,
        frozen: &BTreeSet<String>,
        group_of: impl Fn(&str) -> Group,
    ) -> Self {
        let live = graph.live();
        let uses = graph.uses();
        let needed = needing_gradients(&live, |leaf| leaf.is_weight_outside(frozen));
        let reached = Value::ancestors_until(loss, |value| !needed.contains(&value));
        let trained: FxHashSet<_> = reached.into_iter().filter(|x| needed.contains(x)).collect();

        // A biased layer comes after its own matmul, and takes its place.
        let layers: BTreeMap<_, _> =
            live.iter().filter_map(|&x| mergeable(x)).map(|x| (x.matmul, x)).collect();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for layer in layers.into_values() {
            let is_private = |x: Value| Value::ancestors([x]).iter().all(|part| uses[part] == 1);
            let path = layer.matmul.origin().layer;
            let module = path.rsplit_once('.').map(|(module, _)| module.to_owned());
            if module.is_some()
                && is_private(layer.matmul.input(1))
                && layer.bias.is_none_or(|x| uses[&x] == 1)
            {
                let group =
                    |x: Value| Some(group_of(&x.weight_name().filter(|_| trained.contains(&x))?));
                let kinds: Vec<_> = layer.leaves().map(group).collect();
                groups.entry((layer.matmul.input(0), module, kinds)).or_default().push(layer);
            }
        }

        let mut siblings = Self::default();
        for group in groups.into_values().filter(|group| group.len() > 1) {
            siblings.add(group.iter().map(|layer| layer.weight));
            siblings.add(group.iter().filter_map(|layer| layer.bias));
        }
        siblings
    }

    fn add<'g>(&mut self, weights: impl Iterator<Item = Value<'g>>) {
        let run: Vec<_> = weights.filter_map(Value::leaf).collect();
        let Some(first) = run.first().map(|leaf| leaf.name().to_owned()) else { return };
        let mut start = 0;
        for leaf @ Leaf { shape, .. } in &run {
            self.places.insert(leaf.name().into(), (first.clone(), start..start + shape[0]));
            start += shape[0];
        }
        self.runs.insert(first, run);
    }

    /// The weights that a merged graph's weight stands for, in order.
    pub fn members(&self, name: &str) -> Vec<String> {
        let names = |run: &Vec<Leaf>| run.iter().map(|leaf| leaf.name().to_owned()).collect();
        self.runs.get(name).map_or_else(|| vec![name.to_owned()], names)
    }

    /// `graph`, which may be any graph of the same model, with each run as one weight.
    pub fn merge(&self, graph: &Graph) -> Graph {
        graph.rebuild(|graph, old, inputs| {
            if let Some((run, rows)) = self.locate(graph, old) {
                return run.slice(0, rows);
            }
            let new = graph.apply(old.op(), inputs);
            self.widened(old, new).unwrap_or(new)
        })
    }

    /// The copy `new` of the layer `old`, as its columns of the whole run's product.
    fn widened<'g>(&self, old: Value, new: Value<'g>) -> Option<Value<'g>> {
        let layer = mergeable(old)?;
        let graph = new.graph();
        let (weights, columns) = self.locate(graph, layer.weight)?;
        // Under a bias lies a slice of the product, which has been widened already.
        let mut products = [new].into_iter().chain(new.inputs()).map(Value::unmoved);
        let x = products.find(|x| x.op() == Op::MatMul)?.input(0);
        let mut wide = x.matmul(weights.cast(layer.matmul.dtype()).transpose());
        if let Some(bias) = layer.bias {
            let (biases, rows) = self.locate(graph, bias)?;
            wide = (rows == columns && biases.size(0) == weights.size(0)).then(|| wide + biases)?;
        }
        Some(wide.slice(1, columns).reshape(&new.shape()))
    }

    /// The run that `weight` is in, as a weight of `graph`, and its rows there.
    fn locate<'g>(&self, graph: &'g Graph, weight: Value) -> Option<(Value<'g>, Range<usize>)> {
        let Op::Weight(Leaf { port, mut shape, .. }) = weight.op() else { return None };
        let (first, rows) = self.places.get(port.name()?)?;
        shape[0] = self.runs[first].iter().map(|leaf| leaf.shape[0]).sum();
        Some((graph.weight(first, &shape), rows.clone()))
    }
}

/// The layer that computes `value`, if it stores its weight as `[outputs, inputs]`, so that several
/// such weights can be stacked.
fn mergeable(value: Value) -> Option<Linear> {
    Linear::of(value).filter(|layer| !layer.is_transposed)
}
