//! The PyTorch module that each node came from, as either exporter records it.

use super::proto::{NodeProto, lookup, python_strings};
use crate::graph::Origin;

/// An origin for each node. One with no scope, such as a constant, belongs with the next node that
/// has one, so that it never makes a layer start early.
pub fn origins(nodes: &[NodeProto]) -> Vec<Origin> {
    let scopes: Vec<_> = nodes.iter().map(|node| listed(node).or_else(|| named(node))).collect();
    let mut layer = scopes.iter().flatten().next_back().cloned().unwrap_or_default();
    let mut origins = Vec::new();
    for (node, scope) in nodes.iter().zip(scopes).rev() {
        layer = scope.unwrap_or(layer);
        origins.push(Origin { layer: layer.clone(), node: node.label().into() });
    }
    origins.reverse();
    origins
}

/// Dynamo lists the enclosing modules, then the operation: `['', 'h.0', 'h.0.attn', 'softmax']`.
fn listed(node: &NodeProto) -> Option<String> {
    let scopes = lookup(&node.metadata_props, "pkg.torch.onnx.name_scopes")?;
    python_strings(scopes).nth_back(1).map(String::from)
}

/// The legacy exporter's names are paths, in which a numbered child repeats its parent's name:
/// `/encoder/mlp/mlp.0/Gemm`.
fn named(node: &NodeProto) -> Option<String> {
    let (scope, _operation) = node.name.rsplit_once('/')?;
    let mut modules: Vec<&str> = Vec::new();
    for module in scope.split('/').filter(|module| !module.is_empty()) {
        modules.pop_if(|parent| module.strip_prefix(*parent).is_some_and(|n| n.starts_with('.')));
        modules.push(module);
    }
    Some(modules.join("."))
}
