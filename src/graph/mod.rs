//! The intermediate representation: a graph of static-shaped tensor operations, with its builder,
//! rewrites, gradients and reference evaluator.
//!
//! A graph holds no weight's values, and knows nothing of files, stages or devices. Nodes are
//! hash-consed and never change, so equal handles mean equal computations, and a node's inputs
//! always come before it.
//!
//! | part | its job |
//! | --- | --- |
//! | `id`, `port`, `ops/`, `scalar` | plain data: what a node can do, and what that means on numbers |
//! | `ir` | [`Graph`], and [`Value`], the handle to a node |
//! | `infer`, `fold`, `builder` | adding a node: its type, a simpler form of it, and the primitives |
//! | `overloads`, `math`, `padding`, `nn/` | formulas over the primitives |
//! | `rewrite`, `gradient`, `evaluate`, `print` | walks over a whole graph |
//! | `analysis/`, `passes/` | facts about a graph, and the rewrites in their order |

mod analysis;
mod builder;
mod evaluate;
mod fold;
mod gradient;
mod id;
mod infer;
mod ir;
mod math;
mod nn;
mod ops;
mod overloads;
mod padding;
mod passes;
mod port;
mod print;
mod rewrite;
mod scalar;

pub use analysis::{Linear, Rows, is_layer, weight_of_layer};
pub use builder::IntoValue;
pub use evaluate::{Array, evaluate, evaluate_ports};
pub use gradient::{gradients, needing_gradients};
pub use id::{Id, Origin};
pub use ir::{Graph, Value};
pub use nn::{Attend, DropoutSite, Gelu, Mode, Moments, PackedDocuments};
pub use ops::{
    Attention, Bias, Binary, Bounds, Collective, CollectiveKind, Convolution, Dropout, Leaf,
    MaskedRow, MeshAxis, Move, Op, Pool, Pooling, Reduction, Running, Side, Slide, Unary, Windows,
};
pub use padding::{ALIGNED, padded_shape};
pub use passes::{LayerOutputs, SavedResults, Siblings, TensorSplit, WeightLayout, Widest};
pub use port::{Port, ReadingId, ReadingPart, StepInput};
pub use scalar::{binade, random, round_to_bf16};
