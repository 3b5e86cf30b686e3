//! Opens any bytes as an ONNX file, imports its outputs, and writes it back. Any error is fine; a
//! panic, a hang or a huge allocation is a finding. `docs/testing.md` has the command.

#![no_main]

// Only the importer and what it stands on, which builds much sooner than the whole crate.
#[path = "../../src/graph/mod.rs"]
pub mod graph;
#[path = "../../src/model"]
pub mod model {
    pub mod onnx;
}
#[path = "../../src/signature.rs"]
pub mod signature;
#[path = "../../src/tensor/mod.rs"]
pub mod tensor;

use std::collections::BTreeMap;
use std::fs;

use graph::Mode;
use model::onnx::OnnxModel;
use signature::{Dimension, Input};
use tempfile::TempDir;
use tensor::Shape;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = TempDir::new().unwrap();
    let (path, copy) = (folder.path().join("model.onnx"), folder.path().join("copy.onnx"));
    fs::write(&path, bytes).unwrap();
    let Ok(model) = OnnxModel::open(&path) else { return };
    model.untied();

    let shapes = model.inputs().iter().map(|input| (input.name.clone(), shape(input))).collect();
    for output in model.outputs().iter().take(2) {
        model.inputs_of(output);
        for mode in [Mode::Training, Mode::Evaluation] {
            _ = model.graph(&shapes, output, mode);
        }
    }
    if model.write(&BTreeMap::new(), &copy).is_ok() {
        OnnxModel::open(&copy).expect("what was written opens");
    }
});

/// The declared shape, as far as data of a test's size could have it.
fn shape(input: &Input) -> Shape {
    let size = |axis: &Dimension| match *axis {
        Dimension::Fixed(size) => size.clamp(1, 16),
        Dimension::Named(_) | Dimension::Unknown => 2,
    };
    input.axes.as_ref().map_or(vec![2, 2], |axes| axes.iter().take(6).map(size).collect())
}
