//! The part of a file that an output needs, and the operators there that troupe lacks.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::operators;
use super::proto::{FunctionProto, GraphProto, NodeProto, standard_opset};

pub struct Needed<'a> {
    /// Whether each node is needed.
    pub nodes: Vec<bool>,
    /// The names of the needed values.
    pub values: FxHashSet<&'a str>,
}

impl<'a> Needed<'a> {
    pub fn by(outputs: impl IntoIterator<Item = &'a str>, graph: &'a GraphProto) -> Self {
        let stored = graph.initializers();
        let mut values = FxHashSet::from_iter(outputs);
        let mut nodes = vec![false; graph.node.len()];
        for (node, needed) in graph.node.iter().zip(&mut nodes).rev() {
            let is_wanted = |name: &str| values.contains(name) && !stored.contains_key(name);
            *needed = node.output.iter().any(|name| is_wanted(name));
            if *needed {
                values.extend(node.reads().into_iter().filter(|name| !name.is_empty()));
            }
        }
        Self { nodes, values }
    }
}

/// A file's own functions, by domain, name and overload.
pub struct Functions<'a>(FxHashMap<[&'a str; 3], &'a FunctionProto>);

impl<'a> Functions<'a> {
    pub fn new(functions: &'a [FunctionProto]) -> Self {
        Self(functions.iter().map(|f| ([&*f.domain, &*f.name, &*f.overload], f)).collect())
    }

    pub fn called_by(&self, node: &'a NodeProto) -> Option<&'a FunctionProto> {
        self.0.get(&[&*node.domain, &*node.op_type, &*node.overload]).copied()
    }

    /// The unsupported operators among these nodes and the functions that they call, each with
    /// its nodes. The branches of an `If` wait until it is known which one is taken.
    pub fn unsupported(
        &self,
        nodes: Vec<&'a NodeProto>,
        opset: i64,
    ) -> BTreeMap<String, Vec<String>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        let mut bodies = vec![(nodes, opset)];
        let mut seen = FxHashSet::default();
        while let Some((nodes, opset)) = bodies.pop() {
            for node in nodes {
                if let Some(function) = self.called_by(node) {
                    if seen.insert(std::ptr::from_ref(function)) {
                        let opset = standard_opset(&function.opset_import).unwrap_or(opset);
                        bodies.push((function.node.iter().collect(), opset));
                    }
                } else if let Err(operator) = operators::find(node, opset) {
                    found.entry(operator).or_default().push(node.label().into());
                }
            }
        }
        found
    }
}
