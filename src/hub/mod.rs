//! Fetches files from the Hugging Face hub, into the cache that the hub's other clients share.
//!
//! This module never reads what it fetches. A caller whose next file depends on the last one, as
//! shards depend on their index, drives a [`Download`] itself.

mod blob;
mod cache;
mod client;
mod download;
mod error;
mod files;
mod proxy;
mod token;
mod variables;

pub use download::{Download, Hub, Snapshot};
pub use error::{HubError, NoConfig, Refusal};
pub use files::{
    ADDED_TOKENS, COMPANIONS, CONFIG, GENERATION_CONFIG, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
};
