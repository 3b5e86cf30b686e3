//! What all families share: a vocabulary, and a head on a decoder.

use std::collections::{BTreeMap, BTreeSet};

use super::blocks::{Module, Parameter};
use super::config::Config;
use super::error::Result;
use super::tokens::{TokenBatch, TokenLayout};
use crate::graph::{Graph, Linear, Mode, Value};

/// The most layers: far more than any real model has, and few enough to build at once.
pub const LAYER_LIMIT: usize = 1024;

/// The module that turns features into logits.
pub const HEAD: &str = "lm_head";

/// All that a config says of the mathematics.
pub struct Architecture {
    pub decoder: Box<dyn Decoder>,
    /// The decoder's module, which a checkpoint that was saved with no head leaves out of its
    /// names.
    pub prefix: &'static str,
    /// The decoder's module that embeds tokens.
    pub embedding: &'static str,
    /// Whether the head's weight is the embedding's.
    pub is_tied: bool,
    pub vocabulary: usize,
    pub position_limit: usize,
    /// The standard deviation of fresh matrices.
    pub deviation: f64,
}

/// A model without its head.
pub trait Decoder: Send + Sync {
    /// Each token's features, `[rows, length, width]`.
    fn features<'g>(&self, module: &Module<'_, 'g>) -> Value<'g>;
}

impl Architecture {
    pub fn logits<'g>(&self, root: &Module<'_, 'g>) -> Value<'g> {
        let features = self.decoder.features(&root.child(self.prefix));
        let head = root.child(HEAD);
        if !self.is_tied {
            return head.linear(features, self.vocabulary, false, self.deviation);
        }
        head.enter();
        let shape = [self.vocabulary, features.size(2)];
        features.matmul(features.graph().weight(&self.embedding_weight(), &shape).transpose())
    }

    pub fn embedding_weight(&self) -> String {
        format!("{}.{}.weight", self.prefix, self.embedding)
    }

    /// The model's weights. They are found by building it, so that no list can disagree with the
    /// graph.
    pub fn parameters(&self) -> BTreeMap<String, Parameter> {
        self.build_for_one_token(&Graph::new())
    }

    /// The weights of the linear layers that hold theirs as `[in, out]`.
    pub fn transposed_weights(&self) -> BTreeSet<String> {
        let graph = Graph::new();
        self.build_for_one_token(&graph);
        let layers = graph.live().into_iter().filter_map(Linear::of_product);
        layers.filter(|x| x.is_transposed).filter_map(|x| x.weight.weight_name()).collect()
    }

    fn build_for_one_token(&self, graph: &Graph) -> BTreeMap<String, Parameter> {
        let tokens = TokenBatch { rows: 1, length: 1, layout: TokenLayout::Plain };
        Module::build(graph, tokens, Mode::Evaluation, |root| self.logits(root))
    }
}

/// The standard deviation of fresh matrices, for which transformers reads 0 as its default.
pub fn deviation(config: &Config) -> Result<f64> {
    let read = |x: &serde_json::Value| x.as_f64().filter(|&x| x >= 0.0);
    let given = config.get("initializer_range", "a positive number", read)?;
    Ok(given.filter(|&x| x > 0.0).unwrap_or(0.02))
}
