//! What a run shows of itself: Prometheus series, status.json, a trace, an HTML page, TensorBoard
//! events, and progress on stderr.
//!
//! Nothing here can fail once it has started, and recording a figure never waits for a reader.

mod exposition;
mod handles;
mod page;
mod progress;
mod routes;
mod run_info;
mod scope;
mod series;
mod server;
mod settings;
mod span;
mod tail;
mod tensorboard;
mod watcher;

use std::time::UNIX_EPOCH;

pub use handles::{Delay, LinkMetrics, RunMetrics, SpanFeed, StageMetrics};
pub use page::{Document, Page, ReadError};
pub use progress::Progress;
pub use run_info::RunInfo;
pub use scope::Scope;
pub use series::{Metrics, targets};
pub use server::ListenError;
pub use settings::{Listen, Settings};
pub use span::{Span, SpanLabel};
pub use tensorboard::TensorBoard;
pub use watcher::Watcher;

pub fn unix_seconds() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
