//! How a node is identified: by its index in a graph, and by its origin in the source model.

/// A node's index in its graph.
pub type Id = usize;

/// The node of the source model that a value comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// A dotted path such as `transformer.h.3.mlp`; empty if the source does not say.
    pub layer: String,
    pub node: String,
}

impl Origin {
    /// Its layer or, if it has none, its node.
    pub fn name(&self) -> &str {
        if self.layer.is_empty() { &self.node } else { &self.layer }
    }
}
