//! A thread that hears of a run's steps and its stages' spans, and works out how it is getting on:
//! status.json, the series that are rates, the trace and the closing summary.

mod bottleneck;
mod tally;
mod timeline;
mod trace;

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded};

use self::bottleneck::Layout;
use self::tally::Tally;
use self::timeline::Timeline;
use self::trace::Trace;
use super::handles::{News, PaceMetrics};
use super::progress::throughput;
use super::{Metrics, unix_seconds};
use crate::console::say;
use crate::format;
use crate::plan::{Memory, Plan, StagePlan};
use crate::run::{Run, StageStatus, State, Status};
use crate::tensor::DType;

/// The thread looks for news this often. To be woken by each step would slow short ones, and a
/// longer sleep would let their spans pile up.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// While the run goes on, its figures are of at least this much of its time.
const WINDOW_SECONDS: f64 = 10.0;

/// What is being trained.
pub struct RunInfo {
    pub plan: Arc<Plan>,
    pub model: String,
    pub precision: DType,
    /// The step that this process starts after, and the job's last.
    pub first_step: u64,
    pub total_steps: u64,
    /// Of all the devices together, if it is known for each.
    pub peak_flops_per_second: Option<f64>,
}

/// How a run ended: its last state, or the message of its failure.
type Ending = Result<State, String>;

pub struct Watcher {
    end: Sender<Ending>,
    thread: JoinHandle<Vec<String>>,
}

struct Watch {
    run: Run,
    outline: RunInfo,
    memory: Vec<Memory>,
    series: PaceMetrics,
    tally: Tally,
    /// The tally as it was at the start of the window, and at each report since.
    earlier: VecDeque<Tally>,
    timeline: Timeline,
    trace: Option<Trace>,
    has_warned: bool,
    error: Option<String>,
}

impl Watcher {
    /// The stages must be loaded.
    pub fn start(metrics: &Metrics, run: Run, outline: RunInfo, traces: bool) -> Self {
        metrics.describe(&outline);
        let (news, (end, ended)) = (metrics.subscribe(), bounded(1));
        let tally = Tally::new(outline.plan.stages.len());
        let watch = Watch {
            memory: metrics.memory(),
            series: metrics.pace(),
            earlier: [tally.clone()].into(),
            tally,
            timeline: Timeline::new(outline.plan.stages.len()),
            trace: traces.then(|| Trace::new(run.folder().trace(), &outline.plan)),
            has_warned: false,
            error: None,
            run,
            outline,
        };
        Self { end, thread: thread::spawn(move || watch.follow(&news, &ended)) }
    }

    /// Writes the last status, and gives the lines that sum up what this process trained.
    pub fn finish(self, ending: Ending) -> Vec<String> {
        _ = self.end.send(ending);
        self.thread.join().expect("watching does not panic")
    }
}

impl Watch {
    fn follow(mut self, news: &Receiver<News>, ended: &Receiver<Ending>) -> Vec<String> {
        self.report(State::Running);
        let (mut reported, mut has_news) = (Instant::now(), false);
        loop {
            let state = match ended.recv_timeout(POLL_INTERVAL) {
                Ok(Ok(state)) => state,
                Ok(Err(error)) => {
                    self.error = Some(error);
                    State::Failed
                }
                Err(error) if error.is_timeout() => State::Running,
                Err(_) => State::Failed,
            };
            let count = news.len();
            news.try_iter().take(count).for_each(|news| self.hear(news));
            if state != State::Running {
                let status = self.report(state);
                return self.summary(status);
            }
            // A status that grows old is the sign of a stall.
            has_news |= count > 0;
            if has_news && reported.elapsed() >= REPORT_INTERVAL {
                self.report(state);
                (reported, has_news) = (Instant::now(), false);
            }
        }
    }

    fn hear(&mut self, news: News) {
        self.tally.add(&news);
        if let News::Spans { stage, spans } = news {
            self.trace.iter_mut().for_each(|trace| trace.add(stage, &spans));
            self.timeline.add(stage, spans);
        }
    }

    fn report(&mut self, state: State) -> Status {
        let tally = if state == State::Running { self.recent() } else { self.tally.clone() };
        let status = self.status(state, &tally);
        self.series.set(&status);
        self.trace.iter_mut().for_each(Trace::flush);
        if let Err(error) = self.run.write_status(&status)
            && state != State::Failed
            && !std::mem::replace(&mut self.has_warned, true)
        {
            say(format_args!("warning: {error}; the run goes on"));
        }
        status
    }

    /// Of the window, which holds whole steps.
    fn recent(&mut self) -> Tally {
        if self.earlier.back().is_some_and(|last| last.steps < self.tally.steps) {
            self.earlier.push_back(self.tally.clone());
        }
        let start = self.tally.step_seconds - WINDOW_SECONDS;
        while self.earlier.get(1).is_some_and(|next| next.step_seconds <= start) {
            self.earlier.pop_front();
        }
        self.tally.since(&self.earlier[0])
    }

    fn status(&self, state: State, tally: &Tally) -> Status {
        let RunInfo { plan, first_step, total_steps, peak_flops_per_second, .. } = &self.outline;
        let step = first_step + self.tally.steps;
        // Early stopping finishes a run short of its last step.
        let steps_left = match state {
            State::Finished | State::Failed => 0,
            State::Running | State::Stopped => total_steps.saturating_sub(step),
        };
        let flops_per_second = tally.per_second(tally.steps) * plan.step_flops();
        let stage = |(index, stage): (usize, &Arc<StagePlan>)| StageStatus {
            replica: stage.name.replica,
            device: stage.processor.device.to_string(),
            starts_at: stage.starts_at(),
            busy_share: tally.busy_share(index),
            memory_bytes: self.memory[index],
        };
        Status {
            step,
            total_steps: *total_steps,
            state,
            error: self.error.clone(),
            updated: unix_seconds(),
            rows_per_second: tally.per_second(tally.rows),
            tokens_per_second: tally.tokens.map(|tokens| tally.per_second(tokens)),
            seconds_left: steps_left as f64 * tally.seconds_per_step(),
            idle_share: tally.idle_share(),
            flops_per_second,
            utilisation: peak_flops_per_second.map(|peak| flops_per_second / peak),
            bottleneck: bottleneck::find(tally, &Layout::of(plan)),
            stages: plan.stages.iter().enumerate().map(stage).collect(),
            timeline: self.timeline.last_step(state),
        }
    }

    fn summary(&self, status: Status) -> Vec<String> {
        let Tally { steps, step_seconds, .. } = self.tally;
        let mut lines = Vec::new();
        if steps > 0 {
            let rate = throughput(status.rows_per_second, status.tokens_per_second);
            let flops = format::flops(status.flops_per_second);
            let peak = status.utilisation.map(|share| format!(" ({} of peak)", percent(share)));
            lines.push(format!(
                "trained {steps} step{} in {}: {rate}, {flops}{}, stages idle {} of the time",
                if steps == 1 { "" } else { "s" },
                format::duration(step_seconds),
                peak.unwrap_or_default(),
                percent(status.idle_share),
            ));
            lines.extend(status.bottleneck.map(|cause| format!("bottleneck: {cause}")));
        }
        lines.extend(self.trace.as_ref().and_then(Trace::describe));
        lines
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
