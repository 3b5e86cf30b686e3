//! What a run shows of itself while it trains: Prometheus series, and progress on stderr.
//!
//! Nothing here can fail once it has started, and recording a figure never waits for a reader.

mod handles;
mod page;
mod progress;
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
pub use scope::Scope;
pub use series::{Metrics, targets};
pub use server::ListenError;
pub use settings::{Listen, Settings};
pub use span::{Span, SpanLabel};
pub use tensorboard::TensorBoard;
pub use watcher::{RunInfo, Watcher};

pub fn unix_seconds() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
