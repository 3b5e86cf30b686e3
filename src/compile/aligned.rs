//! Pads the factors of a large product whose rows are not a multiple of 16 bytes long. Matmul libraries
//! are several times slower on those. Zeros change no sum, and a factor's kernel writes it in place.

use crate::graph::{ALIGNED, Graph, Move, Op, Value};

/// A product with a shorter side is bound by memory, and gains less than padding costs.
const SHORTEST_SIDE: usize = 64;
/// A larger weight is left as it is, since each micro-batch would keep its padded copy.
const LARGEST_WEIGHT: usize = 1 << 20;
const LEAST_MULTIPLICATIONS: usize = 1 << 27;

pub(super) fn with_aligned_products(graph: Graph) -> Graph {
    if graph.live().into_iter().all(|x| padding(x).is_none()) {
        return graph;
    }
    graph.rebuild(|graph, old, inputs| {
        let Some([rows, depth, columns]) = padding(old) else {
            return graph.apply(old.op(), inputs);
        };
        let factors = [padded(inputs[0], [rows, depth]), padded(inputs[1], [depth, columns])];
        graph.apply(Op::MatMul, &factors).slice(0, 0..old.size(0)).slice(1, 0..old.size(1))
    })
}

/// What to add to a product's rows, depth and columns, if anything.
fn padding(product: Value) -> Option<[usize; 3]> {
    if product.op() != Op::MatMul || product.rank() != 2 || !product.dtype().is_narrow() {
        return None;
    }
    let [a, b] = [0, 1].map(|side| is_transposed(product.input(side)));
    let sides = [product.size(0), product.input(0).size(1), product.size(1)];
    let is_contiguous = [a, !a || b, true];
    let extra = [0, 1, 2].map(|side| match is_contiguous[side] {
        true => sides[side].next_multiple_of(ALIGNED) - sides[side],
        false => 0,
    });
    let is_large = sides.iter().all(|&side| side >= SHORTEST_SIDE)
        && sides.iter().product::<usize>() >= LEAST_MULTIPLICATIONS;
    // A product of two activations is taken for a weight's gradient.
    let mut factors = product.inputs().into_iter();
    let weight = factors.find(|x| !x.reads_input()).unwrap_or(product);
    (is_large && weight.elements() <= LARGEST_WEIGHT && extra != [0; 3]).then_some(extra)
}

/// A matrix and its transpose share one padded copy.
fn padded(matrix: Value, [rows, columns]: [usize; 2]) -> Value {
    match is_transposed(matrix) {
        true => padded(matrix.transpose(), [columns, rows]).transpose(),
        false => matrix.pad(0, 0, rows, 0.0).pad(1, 0, columns, 0.0),
    }
}

fn is_transposed(matrix: Value) -> bool {
    matches!(matrix.op(), Op::Move(Move::Permute(_)))
}
