//! A run as one HTML page. It is made from the run's folder alone, so the live page and the report
//! share all their code.
//!
//! The page is drawn here, and its script only shows values under the pointer and fetches the page
//! again. Text from the folder reaches it only through the template, which escapes everything.

mod chart;
mod curve;
mod history;

use std::hash::{BuildHasher, RandomState};
use std::io;

use minijinja::Environment;
use minijinja::value::Serde;
use serde::Serialize;

use self::chart::Chart;
use self::curve::Trend;
pub use self::history::ReadError;
use self::history::{History, LogSummary};
use super::unix_seconds;
use crate::format;
use crate::run::{Interval, RunFolder, State, Status};

/// A running trainer that has written no status for this long, and for five steps, may be stuck.
const SILENCE_SECONDS: f64 = 30.0;

/// A run's page. It remembers the logs, so that each rendering reads only what they have gained.
pub struct Page {
    run: RunFolder,
    history: History,
    /// When the trainer that serves the page started, in Unix seconds. `None` for a report.
    live_since: Option<f64>,
}

pub struct Document {
    pub html: String,
    /// The page's Content-Security-Policy, which the HTML also states.
    pub policy: String,
}

/// What the template reads.
#[derive(Serialize)]
struct PageView<'a> {
    name: String,
    is_live: bool,
    state: &'static str,
    now: f64,
    log: &'a LogSummary,
    trend: Option<Trend>,
    charts: Vec<Chart>,
    status: Option<&'a Status>,
    /// Why there is no status, if there is a file.
    status_error: Option<String>,
    busiest_stage: Option<usize>,
    /// Each stage's total memory.
    memory_bytes: Vec<u64>,
    timeline: Option<TimelineView>,
    nonce: &'a str,
    policy: &'a str,
}

#[derive(Serialize)]
struct TimelineView {
    seconds: f64,
    ticks: Vec<(f64, String)>,
    /// Each stage's intervals.
    tracks: Vec<Vec<Interval>>,
}

impl Page {
    pub fn report(run: RunFolder) -> Self {
        Self { history: History::new(&run), run, live_since: None }
    }

    /// A page that keeps itself up to date in the browser.
    pub(super) fn live(run: RunFolder) -> Self {
        Self { live_since: Some(unix_seconds()), ..Self::report(run) }
    }

    pub fn render(&mut self) -> Result<Document, ReadError> {
        // A trainer writes its last status before it leaves, so this is read before the status.
        let has_no_trainer = self.live_since.is_none() && self.run.is_vacated();
        // The status goes first, so that a finished run is never shown without its last steps.
        let (status, status_error) = match self.run.read_status() {
            Ok(status) => (Some(status), None),
            Err(error) if error.kind() == io::ErrorKind::NotFound => (None, None),
            Err(error) => (None, Some(error.to_string())),
        };
        self.history.update(&self.run)?;

        let nonce = format!("{:016x}", RandomState::new().hash_one(()));
        let policy = format!(
            "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; \
             img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
        );
        let view = PageView {
            name: self.run.name(),
            is_live: self.live_since.is_some(),
            state: self.state(status.as_ref(), has_no_trainer),
            now: unix_seconds(),
            log: self.history.summary(),
            trend: self.history.trend(),
            charts: self.history.charts(),
            status: status.as_ref(),
            status_error,
            busiest_stage: status.as_ref().and_then(busiest_stage),
            memory_bytes: status.iter().flat_map(memory_bytes).collect(),
            timeline: status.as_ref().and_then(TimelineView::of),
            nonce: &nonce,
            policy: &policy,
        };
        Ok(Document { html: fill(&view).expect("the template fits the view"), policy })
    }

    fn state(&self, status: Option<&Status>, has_no_trainer: bool) -> &'static str {
        let is_starting = |since| status.is_none_or(|status| status.updated < since);
        if self.live_since.is_some_and(is_starting) {
            return "starting";
        }
        let Some(status) = status else {
            return if self.run.model().is_some() { "finished" } else { "unfinished" };
        };
        let patience = SILENCE_SECONDS.max(5.0 * self.history.summary().step_seconds);
        match status.state {
            State::Running if has_no_trainer => "killed",
            State::Running if unix_seconds() - status.updated > patience => "silent",
            State::Running => "running",
            State::Stopped => "stopped",
            State::Finished => "finished",
            State::Failed => "failed",
        }
    }
}

fn busiest_stage(status: &Status) -> Option<usize> {
    let load = |&stage: &usize| status.stages[stage].busy_share;
    (0..status.stages.len()).max_by(|a, b| load(a).total_cmp(&load(b)))
}

fn memory_bytes(status: &Status) -> impl Iterator<Item = u64> {
    status.stages.iter().map(|stage| {
        let held = stage.memory_bytes;
        let kinds =
            [held.weights, held.gradients, held.optimizer, held.activations, held.workspace];
        kinds.into_iter().fold(0, usize::saturating_add) as u64
    })
}

impl TimelineView {
    fn of(status: &Status) -> Option<Self> {
        let seconds = status.timeline.iter().map(|span| span.end_seconds).fold(0.0, f64::max);
        let track = |stage| status.timeline.iter().filter(|x| x.stage == stage).copied().collect();
        (1e-9..1e9).contains(&seconds).then(|| Self {
            seconds,
            ticks: chart::ticks(0.0..seconds, format::duration),
            tracks: (0..status.stages.len()).map(track).collect(),
        })
    }
}

fn fill(view: &PageView) -> Result<String, minijinja::Error> {
    let mut templates = Environment::new();
    templates.add_filter("bytes", format::bytes);
    templates.add_filter("count", format::count);
    templates.add_filter("duration", format::duration);
    templates.add_filter("figure", format::figure);
    templates.add_filter("flops", format::flops);
    templates.add_filter("percent", format::percent);
    templates.add_global("style", include_str!("page.css"));
    templates.add_global("script", include_str!("page.js"));
    // The name's `.html` turns on the escaping.
    templates.render_named_str("page.html", include_str!("page.html"), Serde(view))
}
