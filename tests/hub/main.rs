//! Hugging Face models: against transformers and peft, with damaged folders, and from a mock hub.
//!
//! `generate.py` writes the cases. Like `tests/pipeline`, whose harness it shares, this binary also
//! runs on a machine with a GPU and no Rust: `hub-… gpu --ignored`.

mod case;
mod chat;
#[path = "../onnx/file.rs"]
pub mod file;
mod mock;
#[path = "../pipeline/project.rs"]
pub mod project;
#[path = "../pipeline/tolerance.rs"]
mod tolerance;

mod adapters;
mod download;
mod download_commands;
mod folders;
mod graphs;
mod quantized;
mod saving;
mod training;
mod users_files;
