//! Rows to the values of a graph's inputs.

mod buckets;
mod build;

pub use buckets::{Length, shorter};
pub use build::{BatchBuilder, BatchCounts, CountGraph, MicroBatch, key};
