//! The layers that families are made of. Each is a method of the [`Module`] that holds its weights,
//! so names of weights and of layers are those of transformers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;

use super::tokens::{TokenBatch, TokenLayout};
use crate::graph::{
    Attend, Bounds, DropoutSite, Gelu, Graph, Mode, Origin, PackedDocuments, Value,
};
use crate::signature::{ATTENTION_MASK, INPUT_IDS, LOGITS, POSITION_IDS};
use crate::tensor::{DType, Shape};

/// A place in the model's tree, such as `model.layers.3.mlp`.
pub struct Module<'b, 'g> {
    build: &'b BuildContext<'g>,
    path: String,
}

/// What all the modules of one graph share.
struct BuildContext<'g> {
    graph: &'g Graph,
    tokens: TokenBatch,
    mode: Mode,
    parameters: RefCell<BTreeMap<String, Parameter>>,
}

/// A weight that building a model asked for.
pub struct Parameter {
    pub shape: Shape,
    pub initializer: Initializer,
}

/// A weight's value in a fresh model.
#[derive(Clone, Copy)]
pub enum Initializer {
    All(f32),
    /// Normal with a mean of zero, except that `zero_row` is all zeros.
    Normal {
        deviation: f64,
        zero_row: Option<usize>,
    },
}

impl<'g> Module<'_, 'g> {
    /// Builds a model in `graph` by calling `logits` on the root module. Returns the weights that
    /// it used.
    pub fn build(
        graph: &'g Graph,
        tokens: TokenBatch,
        mode: Mode,
        logits: impl FnOnce(&Module<'_, 'g>) -> Value<'g>,
    ) -> BTreeMap<String, Parameter> {
        let build = BuildContext { graph, tokens, mode, parameters: RefCell::default() };
        graph.set_output(LOGITS, logits(&Module { build: &build, path: String::new() }));
        build.parameters.into_inner()
    }

    pub fn child(&self, name: impl Display) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { build: self.build, path: format!("{}{dot}{name}", self.path) }
    }

    /// Makes this the layer of the nodes that follow.
    pub fn enter(&self) {
        self.build.graph.enter(Origin { layer: self.path.clone(), node: self.path.clone() });
    }

    /// As [`Module::enter`], for work that a module does between its children.
    pub fn enter_at(&self, step: &str) {
        self.build.graph.enter(Origin { layer: self.path.clone(), node: self.child(step).path });
    }

    fn parameter(&self, name: &str, shape: &[usize], initializer: Initializer) -> Value<'g> {
        let name = self.child(name).path;
        let weight = self.build.graph.weight(&name, shape);
        self.build
            .parameters
            .borrow_mut()
            .insert(name, Parameter { shape: shape.into(), initializer });
        weight
    }

    fn matrix(&self, shape: [usize; 2], deviation: f64) -> Value<'g> {
        self.parameter("weight", &shape, Initializer::Normal { deviation, zero_row: None })
    }

    fn biased(&self, x: Value<'g>) -> Value<'g> {
        x + self.parameter("bias", &[x.size(x.rank() - 1)], Initializer::All(0.0))
    }

    fn gained(&self, x: Value<'g>) -> Value<'g> {
        x * self.parameter("weight", &[x.size(x.rank() - 1)], Initializer::All(1.0))
    }

    fn input(&self, name: &str) -> Value<'g> {
        let TokenBatch { rows, length, .. } = self.build.tokens;
        self.build.graph.input(name, &[rows, length], DType::I64)
    }

    /// Each token's position in its document: `[rows or 1, length]`.
    pub fn positions(&self) -> Value<'g> {
        let TokenBatch { length, layout, .. } = self.build.tokens;
        match layout {
            TokenLayout::Plain | TokenLayout::Padded => self.build.graph.iota(length).unsqueeze(0),
            TokenLayout::Packed { .. } => {
                self.input(POSITION_IDS).within(Bounds { count: length, ignored: None })
            }
        }
    }

    /// The rate and the site of a dropout here, if dropout is on. The site, which keys the mask, is
    /// the current origin's number.
    fn dropping(&self, rate: f64) -> Option<DropoutSite> {
        let site = || self.build.graph.origins().len() as u32 - 1;
        (self.build.mode == Mode::Training && rate > 0.0)
            .then(|| DropoutSite { rate, site: site() })
    }
}

/// Layers. Activations are `[rows, length, width]`.
impl<'g> Module<'_, 'g> {
    /// Looks up `input_ids` in a table of `shape`. As in `nn.Embedding`, the `padding` token's row
    /// gets no gradient.
    pub fn embed_tokens(
        &self,
        shape: [usize; 2],
        padding: Option<usize>,
        deviation: f64,
    ) -> Value<'g> {
        self.enter();
        let ids = self.input(INPUT_IDS).within(Bounds { count: shape[0], ignored: None });
        let initializer = Initializer::Normal { deviation, zero_row: padding };
        let x = self.parameter("weight", &shape, initializer).gather(0, ids);
        padding.map_or(x, |id| ids.equal(id as i64).unsqueeze(2).select(x.detach(), x))
    }

    pub fn embed_positions(&self, shape: [usize; 2], deviation: f64) -> Value<'g> {
        self.enter();
        let positions = match self.build.tokens.layout {
            TokenLayout::Packed { .. } => {
                self.positions().within(Bounds { count: shape[0], ignored: None })
            }
            _ => self.positions(),
        };
        self.matrix(shape, deviation).gather(0, positions)
    }

    pub fn linear(&self, x: Value<'g>, width: usize, has_bias: bool, deviation: f64) -> Value<'g> {
        self.enter();
        let product = x.matmul(self.matrix([width, x.size(2)], deviation).transpose());
        if has_bias { self.biased(product) } else { product }
    }

    /// A linear layer whose matrix is stored `[inputs, outputs]`: transformers' `Conv1D`.
    pub fn transposed_linear(&self, x: Value<'g>, width: usize, deviation: f64) -> Value<'g> {
        self.enter();
        self.biased(x.matmul(self.matrix([x.size(2), width], deviation)))
    }

    pub fn rms_norm(&self, x: Value<'g>, epsilon: f64) -> Value<'g> {
        self.enter();
        self.gained(x.rms_normalise(&[x.rank() - 1], epsilon))
    }

    pub fn layer_norm(&self, x: Value<'g>, epsilon: f64) -> Value<'g> {
        self.enter();
        self.biased(self.gained(x.standardise(&[x.rank() - 1], epsilon)))
    }

    pub fn activation(&self, x: Value<'g>, activation: Activation) -> Value<'g> {
        self.enter();
        activation(x)
    }

    pub fn dropout(&self, x: Value<'g>, rate: f64) -> Value<'g> {
        self.enter();
        self.dropping(rate).map_or(x, |DropoutSite { rate, site }| x.dropout(rate, site))
    }

    /// A residual connection.
    pub fn add(&self, step: &str, x: Value<'g>, branch: Value<'g>) -> Value<'g> {
        self.enter_at(step);
        x + branch
    }

    /// Causal attention within each document, over heads `[rows, length, heads, size]`. A query
    /// sees at most `window` keys, its own included.
    pub fn attention(
        &self,
        [q, k, v]: [Value<'g>; 3],
        scale: f64,
        window: Option<usize>,
        dropout: f64,
    ) -> Value<'g> {
        self.enter_at("attention");
        let TokenBatch { rows, length, layout } = self.build.tokens;
        let (documents, key_bias) = match layout {
            TokenLayout::Plain => (None, None),
            TokenLayout::Padded => {
                (None, Some(self.input(ATTENTION_MASK).equal(0).select(f64::NEG_INFINITY, 0.0)))
            }
            TokenLayout::Packed { documents } => (
                Some(PackedDocuments { positions: self.positions(), most_per_row: documents }),
                None,
            ),
        };
        let window = window.filter(|&keys| keys < length);
        let dropout = self.dropping(dropout);
        let heads = q.attend(k, v, Attend { scale, window, documents, key_bias, dropout });
        heads.reshape(&[rows, length, q.size(2) * q.size(3)])
    }
}

/// `[rows, length, heads · size]` as `[rows, length, heads, size]`.
pub fn split_heads(x: Value, size: usize) -> Value {
    x.reshape(&[x.size(0), x.size(1), x.size(2) / size, size])
}

pub type Activation = for<'g> fn(Value<'g>) -> Value<'g>;

/// The activations, by their names in a config.
pub const ACTIVATIONS: &[(&str, Activation)] = &[
    ("silu", SILU),
    ("swish", SILU),
    ("gelu", |x| x.gelu(Gelu::Exact)),
    ("gelu_new", TANH_GELU),
    ("gelu_fast", TANH_GELU),
    ("gelu_pytorch_tanh", TANH_GELU),
    ("quick_gelu", |x| x.swish(1.702)),
    ("relu", |x| x.relu()),
    ("relu2", |x| x.relu() * x.relu()),
];

pub const SILU: Activation = |x| x.silu();
pub const TANH_GELU: Activation = |x| x.gelu(Gelu::Tanh);
