//! ONNX's own operator tests. `dump_node_tests.py` writes them to a folder:
//!
//! ```sh
//! python tests/onnx/dump_node_tests.py target/node-tests
//! ONNX_NODE_TESTS=target/node-tests cargo test --test onnx standard -- --ignored
//! ```
//!
//! With `UPDATE_DOCS=1`, this also writes their counts into `docs/reference/operators.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};

use half::f16;
use rayon::prelude::*;
use troupe::graph::Array;
use troupe::model::onnx::{OnnxError, OnnxModel, operator_names};
use troupe::tensor::{Encoding, Scalar, Stored, file};

use crate::file::{Feed, agree, run};
use crate::page;

/// Each reason to refuse a case, as the page gives it, and the words by which an error names it.
const LIMITS: &[(&str, &[&str])] = &[
    ("has strings, 8-bit floats or types narrower than a byte", &["element type"]),
    (
        "takes or gives a sequence or an optional",
        &["is not a tensor", "is a sequence", "Optional is"],
    ),
    ("pools integers, or over more than three axes", &["(MaxPool, of u8", "1 to 3 spatial axes"]),
    ("has settings on whose meaning runtimes disagree", &["runtimes disagree"]),
    ("takes the mean of integers", &["the mean of integers"]),
    ("needs an operator that is not listed", &["does not support", "cannot train", "): Scan is"]),
];
/// Its inputs were rounded to four decimals as well, after its result was computed.
const ROUNDED_INPUTS: &str = "test_averagepool_2d_ceil_last_window_starts_on_pad";
const PASSES: &str = "passes";
const RANDOM: &str = "expects the dropout masks of NumPy's generator, and is not run";

/// The reference evaluator takes f64 values whole, where `decode` would round them.
fn exactly(stored: &Stored) -> Array {
    if stored.encoding() != Encoding::F64 {
        return stored.decode().to_scalars();
    }
    let values = stored.bytes().as_chunks().0.iter().map(|&x| Scalar::Float(f64::from_le_bytes(x)));
    Array::from_shape_vec(stored.shape(), values.collect()).unwrap()
}

/// A few cases have their expected values typed in, to four decimals.
fn as_printed(values: &Array) -> Array {
    values
        .mapv(|x| if let Scalar::Float(x) = x { Scalar::Float((x * 1e4).round() / 1e4) } else { x })
}

/// Panics unless every output is the expected one, or the file is refused.
fn check(path: &Path) -> Result<(), OnnxError> {
    let model = OnnxModel::open(path)?;
    let [inputs, outputs] = ["inputs.safetensors", "outputs.safetensors"]
        .map(|x| file::read(&path.with_file_name(x)).unwrap());
    let feed: Feed = inputs.into_iter().map(|(name, x)| (name, exactly(&x))).collect();
    for name in model.outputs() {
        let mut got = run(&model, &feed, &name)?;
        let expected = &outputs[&name];
        // troupe computes in a wider type, while the expected values round at every step.
        let (relative, absolute) = match expected.encoding() {
            Encoding::Bf16 => (2.0 / 128.0, 1e-3),
            Encoding::F16 => {
                got.mapv_inplace(|x| Scalar::Float(f16::from_f64(x.as_f64()).into()));
                (2.0 / 1024.0, 1e-3)
            }
            _ if path.parent().unwrap().ends_with(ROUNDED_INPUTS) => (0.0, 1e-4),
            _ => (1e-4, 1e-5),
        };
        let is_right = agree(&got, &exactly(expected), relative, absolute)
            || agree(&as_printed(&got), &exactly(expected), 1e-7, 0.0);
        assert!(is_right, "`{name}` is wrong");
    }
    Ok(())
}

/// A line of the page's table, or what is amiss.
fn outcome(case: &Path) -> Result<&'static str, String> {
    let name = case.file_name().unwrap().to_string_lossy();
    if name.contains("training_dropout") && !name.contains("zero_ratio") {
        return Ok(RANDOM);
    }
    let files = ["model.onnx", "fixed.onnx"].map(|x| case.join(x));
    let results =
        catch_unwind(|| Vec::from_iter(files.iter().filter(|x| x.exists()).map(|x| check(x))));
    let mut results = results.map_err(|_| format!("{name}: a wrong value, or a panic"))?;
    if results.iter().any(Result::is_ok) {
        return Ok(PASSES);
    }
    let error = results.pop().unwrap().unwrap_err().to_string();
    let limit = LIMITS.iter().find(|(_, words)| words.iter().any(|x| error.contains(x)));
    limit.map(|(limit, _)| *limit).ok_or(format!("{name}: no listed limit explains: {error}"))
}

#[test]
#[ignore = "needs ONNX's operator tests"]
fn each_of_onnxs_cases_passes_or_is_refused_for_a_listed_limit() {
    let folder = PathBuf::from(std::env::var_os("ONNX_NODE_TESTS").expect("it names the folder"));
    let index = std::fs::read(folder.join("index.json")).unwrap();
    let (version, operators): (String, BTreeMap<String, String>) =
        serde_json::from_slice(&index).unwrap();
    let outcomes: Vec<_> =
        operators.par_iter().map(|(case, _)| outcome(&folder.join(case))).collect();
    let failures = Vec::from_iter(outcomes.iter().filter_map(|x| x.as_ref().err()));
    assert!(failures.is_empty(), "{failures:#?}");

    let (listed, cases) =
        (BTreeSet::from_iter(operator_names()), outcomes.iter().flatten().zip(operators.values()));
    let (own, others): (Vec<_>, Vec<_>) =
        cases.partition(|(_, operator)| listed.contains(operator.as_str()));
    let mut text = format!(
        "The onnx package {version} has {} cases, and none gives a wrong value. A case is run as \
         it is, and\nagain with its shapes, axes and scales as initializers. Those that spell an \
         operator out as others count\nwith that operator. The {} operators above have {} of \
         them.\n\n| a case that | of a listed operator | of another | the listed operators |\n\
         | --- | --- | --- | --- |\n",
        operators.len(),
        listed.len(),
        own.len(),
    );
    for line in [PASSES].into_iter().chain(LIMITS.iter().map(|(limit, _)| *limit)).chain([RANDOM]) {
        let [own, others] =
            [&own, &others].map(|x| Vec::from_iter(x.iter().filter(|x| *x.0 == line)));
        let names =
            BTreeSet::from_iter(own.iter().filter(|_| line != PASSES).map(|x| x.1.as_str()));
        let names = Vec::from_iter(names).join(", ");
        let refusal = if [PASSES, RANDOM].contains(&line) { "" } else { ", and is refused" };
        writeln!(text, "| {line}{refusal} | {} | {} | {names} |", own.len(), others.len()).unwrap();
    }
    page::assert_current(Some(&text));
}
