//! The tensors that a module's forward pass changes, such as a moving average or spectral norm's
//! vectors. Dynamo drops those updates from the graph's outputs, but its signature still lists
//! them.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto::{GraphProto, lookup};
use super::weights::{Provenance, SIGNATURE, sources};
use crate::tensor::Stored;

/// An initializer that the forward pass changes, or that the optimizer computed from such a tensor.
#[derive(Clone, Debug)]
pub struct Mutation {
    /// The module's name for the tensor.
    pub target: String,
    /// The value that takes the initializer's place, unless the file does not compute it.
    pub update: Option<String>,
    pub is_parameter: bool,
}

/// A line of the signature's outputs: `add_1: BUFFER_MUTATION target='centre'`.
struct MutationLine<'a> {
    value: &'a str,
    target: &'a str,
    is_parameter: bool,
}

fn listed(graph: &GraphProto) -> impl Iterator<Item = MutationLine<'_>> {
    let signature = lookup(&graph.metadata_props, SIGNATURE).unwrap_or_default();
    signature.lines().filter_map(|line| {
        let (value, rest) = line.trim().split_once(": ")?;
        let (kind, rest) = rest.split_once("_MUTATION target='")?;
        Some(MutationLine {
            value,
            target: rest.split_once('\'')?.0,
            is_parameter: kind == "PARAMETER",
        })
    })
}

/// The names of the values that the forward pass stores in some tensor of the module.
pub fn stored_values(graph: &GraphProto) -> FxHashSet<&str> {
    listed(graph).map(|listed| listed.value).collect()
}

/// The mutated initializers, by name. Batch norms follow their own `statistics`, and a parameter
/// into which the optimizer folded a norm trains as it stands, so both are left out.
pub fn mutations(
    graph: &GraphProto,
    statistics: &BTreeMap<String, Stored>,
) -> BTreeMap<String, Mutation> {
    let by_target: FxHashMap<_, _> = listed(graph).map(|listed| (listed.target, listed)).collect();
    let computed: FxHashSet<_> = graph.node.iter().flat_map(|node| &node.output).collect();
    let provenance = Provenance::of(graph);
    let mut mutations = BTreeMap::new();
    for tensor in graph.initializer.iter().filter(|x| !statistics.contains_key(&x.name)) {
        let Some(listed) = sources(tensor).find_map(|source| by_target.get(source)) else {
            continue;
        };
        let is_folded = listed.target != tensor.name;
        if is_folded && provenance.is_parameter(tensor) == Some(true) {
            continue;
        }
        let update = Some(listed.value.to_owned()).filter(|x| !is_folded && computed.contains(x));
        let MutationLine { target, is_parameter, .. } = *listed;
        let mutation = Mutation { target: target.into(), update, is_parameter };
        mutations.insert(tensor.name.clone(), mutation);
    }
    mutations
}
