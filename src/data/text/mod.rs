//! Text to rows of tokens, for language models and for encoders.
//!
//! Labelled text is tokenised into memory. Text for a language model goes through these steps, and
//! the shards and the packings are cached:
//!
//! ```text
//! files ─reader─► Examples ─Codec─► Shards of tokens ─Packing─► rows ─Text─► columns
//! ```

mod cache;
mod chat;
mod codec;
mod corpus;
mod cutting;
mod example;
mod extremes;
mod labelled;
mod packing;
mod passages;
mod prepare;
mod reader;
mod report;
mod rows;
mod shard;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use codec::Codec;
pub use corpus::Corpus;
pub use labelled::Labelled;
pub use report::Report;
pub use shard::{DocumentKeys, NO_TARGET, TokenShard};
pub use tokenizer::{tokenizer_file, whole_tokenizer};
