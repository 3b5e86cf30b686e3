//! The table of operators. Each is a formula over the graph's primitives, and so needs no gradient
//! and no kernel of its own.

mod activation;
mod attention;
mod batch_norm;
mod constant;
mod control;
mod convolution;
mod einsum;
mod elementwise;
mod gather;
mod loss;
mod matrix;
mod norm;
mod pool;
mod recurrent;
mod reduction;
mod resize;
mod row;
mod shape;
mod signal;
mod warp;
mod windows;

use std::fmt::Write;
use std::sync::LazyLock;

pub use row::Formula;
use row::Operator;
use rustc_hash::FxHashMap;

use super::proto::NodeProto;

/// The operators, under the headings of the reference page.
const GROUPS: &[(&str, &[Operator])] = &[
    ("Elementwise", elementwise::OPERATORS),
    ("Activations and dropout", activation::OPERATORS),
    ("Reductions", reduction::OPERATORS),
    ("Constants", constant::OPERATORS),
    ("Shapes", shape::OPERATORS),
    ("Resampling", resize::OPERATORS),
    ("Warping", warp::OPERATORS),
    ("Signals", signal::OPERATORS),
    ("Gather and scatter", gather::OPERATORS),
    ("Matrices", matrix::OPERATORS),
    ("Convolutions", convolution::OPERATORS),
    ("Pools", pool::OPERATORS),
    ("Softmax and norms", norm::OPERATORS),
    ("Batch norm", batch_norm::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Losses", loss::OPERATORS),
    ("Sequences and branches", control::OPERATORS),
];

/// The last opset whose changes the formulas follow. A later one could change a meaning.
const NEWEST_OPSET: i64 = 29;

/// The node's operator. If that is not supported, the error is its name for a list of missing ones.
pub fn find(node: &NodeProto, opset: i64) -> Result<&'static Operator, String> {
    static BY_NAME: LazyLock<FxHashMap<&str, &Operator>> = LazyLock::new(|| {
        GROUPS.iter().flat_map(|(_, rows)| *rows).map(|row| (row.name, row)).collect()
    });
    let name =
        node.standard_operator().ok_or_else(|| format!("{}.{}", node.domain, node.op_type))?;
    let operator = BY_NAME.get(name).ok_or(name)?;
    if !(operator.since..=NEWEST_OPSET).contains(&opset) {
        Err(format!("{name} at opset {opset} (only {} to {NEWEST_OPSET})", operator.since))
    } else {
        Ok(operator)
    }
}

pub fn operator_names() -> impl Iterator<Item = &'static str> {
    GROUPS.iter().flat_map(|(_, rows)| *rows).map(|row| row.name)
}

/// The text of `docs/reference/operators.md`, up to its counts of ONNX's own tests.
pub fn reference() -> String {
    let mut page = format!(
        "# ONNX operators\n\n\
         <!-- Generated from src/model/onnx/operators by `UPDATE_DOCS=1 cargo test --test onnx`; \
         tests/onnx/standard.rs writes the counts. -->\n\n\
         Each operator is supported from the opset shown to opset {NEWEST_OPSET}. A file's own \
         functions are inlined.\nNodes that the loss does not need may be of any kind. A needed \
         node with any other operator, or with an\nattribute that troupe does not know, is an \
         error. That includes loops, and random numbers other than Dropout's.\n\n\
         An input that decides a shape or an axis must be a *constant*: it may depend on the \
         shapes of the\nmodel's inputs, but not on their values or on weights. Every float type \
         is computed as f32. Integers wrap\naround as their type does, but a uint64 of 2⁶³ or \
         more compares and divides as a negative number.\n"
    );
    for (group, rows) in GROUPS {
        let _ = write!(
            page,
            "\n## {group}\n\n| operator | from opset | limits |\n| --- | --- | --- |\n"
        );
        let mut rows = Vec::from_iter(*rows);
        rows.sort_by_key(|row| row.name);
        for Operator { name, since, limits, .. } in rows {
            let _ = writeln!(page, "| {name} | {since} | {limits} |");
        }
    }
    page
}
