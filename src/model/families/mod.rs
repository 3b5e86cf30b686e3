//! The mathematics of Hugging Face language models: from a `config.json` to a graph.
//!
//! A family is a row of the table in `registry`, and a function that reads a [`Config`] into an
//! [`Architecture`]. Config keys stop here. A config is untrusted: whatever it could get wrong is
//! checked when it is read, so building a graph cannot fail.

mod architecture;
mod blocks;
mod config;
mod error;
mod gpt2;
mod known_keys;
mod llama;
mod random;
mod registry;
mod rotary;
mod tokens;

pub(super) use architecture::{Architecture, HEAD};
pub(super) use blocks::{Module, Parameter};
pub(super) use config::{Config, DTYPES};
pub use error::ConfigError;
pub(super) use error::unreadable;
pub(super) use known_keys::{GENERATION_KEYS, require_known};
pub(super) use random::draw;
pub(super) use registry::{QUANTIZATION, architecture};
pub use tokens::{TokenBatch, TokenLayout};
