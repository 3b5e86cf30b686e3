//! Muon (Jordan et al., 2024): a matrix moves along its momentum, made nearly orthogonal.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Op, Value, is_layer};
use crate::tensor::DType;

/// How Muon scales the learning rate for a matrix's shape. The names are PyTorch's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Adjustment {
    #[default]
    Original,
    MatchRmsAdamw,
}

impl Adjustment {
    pub fn factor(self, shape: &[usize]) -> f64 {
        let [rows, columns] = [0, 1].map(|axis| shape[axis] as f64);
        match self {
            Self::Original => (rows / columns).max(1.0).sqrt(),
            Self::MatchRmsAdamw => 0.2 * rows.max(columns).sqrt(),
        }
    }
}

/// Five Newton–Schulz steps, with products in `dtype`, which bring the singular values near 1.
pub fn orthogonalised(matrix: Value, dtype: DType) -> Value {
    if matrix.size(0) > matrix.size(1) {
        return orthogonalised(matrix.transpose(), dtype).transpose();
    }
    let mut x = (matrix / norm(matrix).maximum(1e-7)).cast(dtype);
    for _ in 0..5 {
        let gram = x.matmul(x.transpose());
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram.matmul(gram)).matmul(x);
    }
    x.cast(DType::F32)
}

/// The L2 norm of all of a tensor's elements.
pub fn norm(x: Value) -> Value {
    (x * x).reshape(&[x.elements()]).total().sqrt()
}

/// The matrices of the linear layers, but for embeddings and for the layers that no other follows.
pub fn hidden_matrices(graph: &Graph) -> BTreeSet<String> {
    fn is_from_weights(value: &Value) -> bool {
        value.reads_weight() && !value.reads_input()
    }
    fn matrices<'g>(operands: impl Iterator<Item = Value<'g>>) -> BTreeSet<String> {
        let leaves =
            Value::ancestors(operands.filter(is_from_weights)).into_iter().filter_map(Value::leaf);
        leaves.filter(|leaf| leaf.shape.len() == 2).map(|leaf| leaf.name().to_owned()).collect()
    }
    let live = graph.live();
    let layers = Vec::from_iter(live.iter().copied().filter(|&x| is_layer(x)));
    let followed = BTreeSet::from_iter(Value::ancestors(layers.iter().flat_map(|x| x.inputs())));
    let heads = layers.iter().filter(|layer| !followed.contains(layer)).flat_map(|x| x.inputs());
    let tables = live.iter().filter(|x| x.op() == Op::Gather).map(|lookup| lookup.input(0));
    &matrices(layers.iter().flat_map(|layer| layer.inputs())) - &matrices(heads.chain(tables))
}
