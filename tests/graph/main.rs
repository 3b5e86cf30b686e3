//! Gradients against finite differences, and compiled programs against the reference evaluator.

mod attention;
#[path = "../onnx/cases.rs"]
#[allow(dead_code, reason = "the ONNX tests use the rest")]
mod cases;
mod compiled;
mod epilogues;
#[path = "../onnx/file.rs"]
#[allow(dead_code, reason = "the ONNX tests use the rest")]
mod file;
mod fp8;
mod fusion;
mod gpu;
mod gradients;
mod harness;
mod operators;
mod packing;
mod random;
mod recovery;
mod updates;
mod windows;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::with_cases(cases)
    }
}
