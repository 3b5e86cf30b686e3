//! The job file: one TOML table for each module's settings, assembled into something to train.
//!
//! A job passes through four types, and each says how much is known:
//!
//! | type | holds |
//! | --- | --- |
//! | [`JobSource`] | where the TOML is, in a file or in memory, and the keys to override |
//! | [`Job`] | the settings as they were written. Only these may still be changed |
//! | [`ResolvedJob`] | the open model and data, and settings with nothing left to work out from them |
//! | [`PlannedJob`] | also the plan for particular devices |
//!
//! For a job that goes on from an earlier run, `inherit` has what it takes from that run,
//! `compatible` what it must share with the checkpoint, and `changes` how the two jobs differ.
//! `lineage` has the data that the earlier runs trained on, which the job must not evaluate on.

mod advice;
mod changes;
mod compatible;
mod inherit;
mod lineage;
mod parse;
mod planned;
mod resolved;
mod settings;
mod source;

pub use changes::Changes;
pub use compatible::{adopt_adapters, require_same_model};
pub use inherit::run_that_wrote;
pub use lineage::Lineage;
pub use parse::{JobError, Override};
pub use planned::PlannedJob;
pub use resolved::ResolvedJob;
pub use settings::Job;
pub use source::JobSource;
