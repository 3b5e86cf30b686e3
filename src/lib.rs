//! troupe trains a model that is too large or too slow for one device. It reads the model as a
//! graph, cuts the graph into stages, compiles each stage, and runs each as an actor on its own
//! device.
//!
//! A [`Trainer`] runs the same job file as the `troupe` command, a step at a time:
//!
//! ```no_run
//! use troupe::ndarray::{Array1, Array2};
//! use troupe::{Batch, Trainer};
//!
//! let mut trainer = Trainer::load("job.toml")?;
//! trainer.train(100)?; // On the job's own data.
//!
//! let (x, labels) = (Array2::<f32>::zeros([32, 4]), Array1::<i64>::zeros(32));
//! let batch = Batch::new().with("x", &x).with("labels", &labels);
//! println!("loss {}", trainer.step(&batch)?.loss);
//!
//! trainer.checkpoint("runs/mine")?;
//! trainer.export("trained.onnx")?;
//! # Ok::<(), troupe::Error>(())
//! ```

// A module uses only those declared above it; `tests/pipeline/layering.rs` enforces that, and
// `docs/architecture.md` is the map. The hidden ones are public only for tests and benchmarks.

mod archive;

mod panics;

mod names;

mod format;

mod environment;

#[doc(hidden)]
pub mod console;

#[doc(hidden)]
pub mod tensor;

#[doc(hidden)]
pub mod graph;

#[doc(hidden)]
pub mod objective;

#[doc(hidden)]
pub mod optimizer;

#[doc(hidden)]
pub mod signature;

#[doc(hidden)]
pub mod hub;

#[doc(hidden)]
pub mod data;

#[doc(hidden)]
pub mod model;

#[doc(hidden)]
pub mod compile;

#[doc(hidden)]
pub mod device;

#[doc(hidden)]
pub mod problem;

#[doc(hidden)]
pub mod plan;

#[doc(hidden)]
pub mod cluster;

#[doc(hidden)]
pub mod run;

#[doc(hidden)]
pub mod observe;

#[doc(hidden)]
pub mod runtime;

#[doc(hidden)]
pub mod train;

#[doc(hidden)]
pub mod generate;

#[doc(hidden)]
pub mod job;

#[doc(hidden)]
pub mod runner;

mod api;

#[doc(hidden)]
pub mod cli;

pub use api::{Batch, Element, Error, Options, Result, Trainer};
pub use ndarray;
#[doc(inline)]
pub use run::{EvalRecord, StepRecord};
