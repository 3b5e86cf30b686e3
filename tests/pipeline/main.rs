//! The product from end to end: job files in, and losses, weights and messages out.
//!
//! Fixtures are found from the working directory, and `TROUPE_BINARY` names another build to test.
//! So this binary also runs on a machine with a GPU and no Rust: `pipeline-… gpu --ignored`.

#[path = "../onnx/file.rs"]
pub mod file;
mod learn;
mod net;
mod project;
mod tolerance;

mod alterations;
mod arrays;
mod batch_norm;
mod commands;
mod compact;
mod data_files;
mod exports;
mod figures;
mod fp8;
mod holdout;
mod images;
mod inputs;
mod inspection;
mod labelled;
mod layering;
mod library;
mod lineage;
mod lora;
mod losses;
mod memory;
mod nccl;
mod next_token;
mod optimizers;
mod outputs;
mod planner;
mod precision;
mod rates;
mod refusals;
mod replicas;
mod safeguards;
mod sampling;
mod scaling;
mod schedules;
mod sharding;
mod splits;
mod stopping;
mod tables;
mod tensor;
mod text;
mod updates;
mod zoo;
