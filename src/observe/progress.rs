//! Progress on stderr: a bar on a terminal, and a few plain lines anywhere else.

use std::fmt::Display;
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};

use crate::console::{self, say};
use crate::run::{EvalRecord, StepRecord};

/// The least training time between two plain lines. The last step's line is printed regardless.
const LINE_INTERVAL_SECONDS: f64 = 10.0;

/// The time over which throughput is averaged.
const MEMORY_SECONDS: f64 = 20.0;

/// Shows how far training has come. When it is dropped, the last step stays as a plain line.
pub struct Progress {
    /// `None` unless stderr is a terminal.
    bar: Option<ProgressBar>,
    state: ProgressState,
}

impl Progress {
    /// `done_steps` is the step that the run resumes at, or 0.
    pub fn new(done_steps: u64, total_steps: u64) -> Self {
        let style = ProgressStyle::with_template("{bar:20} {wide_msg}").expect("it is well formed");
        let bar = ProgressBar::new(total_steps).with_style(style).with_position(done_steps);
        let bar = (!bar.is_hidden()).then_some(bar);
        if let Some(bar) = &bar {
            bar.set_message(format!("step {done_steps}/{total_steps}"));
            console::print_above(bar);
        }
        Self { bar, state: ProgressState { total_steps, ..ProgressState::default() } }
    }

    pub fn step(&mut self, record: &StepRecord) {
        self.state.update(record);
        if let Some(bar) = &self.bar {
            bar.set_position(record.step);
            bar.set_message(self.state.line());
        } else if self.state.is_line_due() {
            self.flush();
        }
    }

    /// Prints an evaluation's figures.
    pub fn evaluation(&mut self, record: &EvalRecord) {
        if record.step == self.state.total_steps {
            self.finish();
        }
        say(describe(record));
    }

    /// Ends the display at the last step shown, with no estimate of the time left.
    pub fn end_early(&mut self) {
        self.state.has_ended_early = true;
        self.finish();
    }

    fn finish(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
        self.flush();
    }

    fn flush(&mut self) {
        if let Some(line) = self.state.take_line() {
            say(line);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.finish();
    }
}

/// The figures that the progress line shows. No clock is read: time is the sum of the steps'
/// durations.
#[derive(Default)]
struct ProgressState {
    total_steps: u64,
    has_ended_early: bool,
    step: u64,
    loss: f64,
    rows: u64,
    tokens: Option<u64>,
    updates: u64,
    /// Exponentially decayed sums of the steps and of their seconds. Their ratio is the recent
    /// pace.
    recent_steps: f64,
    recent_seconds: f64,
    seconds: f64,
    last_line: Option<PrintedLine>,
}

/// When a plain line was printed.
#[derive(Clone, Copy)]
struct PrintedLine {
    step: u64,
    seconds: f64,
}

impl ProgressState {
    fn update(&mut self, record: &StepRecord) {
        // The first step pays for warming up, so it is forgotten once there is a second.
        let decay =
            if self.updates < 2 { 0.0 } else { (-record.step_seconds / MEMORY_SECONDS).exp() };
        self.updates += 1;
        self.recent_steps = self.recent_steps * decay + 1.0;
        self.recent_seconds = self.recent_seconds * decay + record.step_seconds;
        self.seconds += record.step_seconds;
        self.step = record.step;
        self.loss = record.loss;
        self.rows = record.rows;
        self.tokens = record.tokens;
    }

    fn is_line_due(&self) -> bool {
        self.step == self.total_steps
            || self
                .last_line
                .is_none_or(|last| self.seconds - last.seconds >= LINE_INTERVAL_SECONDS)
    }

    /// The line for the last step, unless it has been taken already.
    fn take_line(&mut self) -> Option<String> {
        let is_new = self.step > self.last_line.map_or(0, |last| last.step);
        is_new.then(|| {
            self.last_line = Some(PrintedLine { step: self.step, seconds: self.seconds });
            self.line()
        })
    }

    fn line(&self) -> String {
        let Self { step, total_steps, loss, rows, tokens, .. } = self;
        let step_seconds = (self.recent_seconds / self.recent_steps).max(1e-9);
        let per_second = |count: u64| count as f64 / step_seconds;
        let rate = throughput(per_second(*rows), tokens.map(per_second));
        let line = format!("step {step}/{total_steps}  loss {}  {rate}", figure(*loss));
        match total_steps.saturating_sub(*step) {
            steps @ 1.. if !self.has_ended_early => {
                format!("{line}  {} left", rounded(steps as f64 * step_seconds))
            }
            _ => line,
        }
    }
}

/// The throughput as text: in tokens if the rows have any, and otherwise in rows.
pub(super) fn throughput(rows_per_second: f64, tokens_per_second: Option<f64>) -> String {
    match tokens_per_second.map_or((rows_per_second, "rows"), |tokens| (tokens, "tokens")) {
        (rate, unit) if rate < 100.0 => format!("{rate:.2} {unit}/s"),
        (rate, unit) => format!("{} {unit}/s", HumanCount(rate.round() as u64)),
    }
}

fn describe(&EvalRecord { step, loss, accuracy, perplexity }: &EvalRecord) -> String {
    let accuracy = accuracy.map(|share| format!("  accuracy {:.2}%", share * 100.0));
    let perplexity = perplexity.map(|value| format!("  perplexity {value:.2}"));
    let others: String = accuracy.into_iter().chain(perplexity).collect();
    format!("evaluation at step {step}: loss {}{others}", figure(loss))
}

fn figure(value: f64) -> String {
    let is_plain = value == 0.0 || (1e-3..1e6).contains(&value.abs());
    if is_plain { format!("{value:.4}") } else { format!("{value:.2e}") }
}

/// A duration to the second, or from an hour on to the minute.
fn rounded(seconds: f64) -> impl Display {
    let seconds = seconds.ceil() as u64;
    let seconds = if seconds < 3600 { seconds } else { seconds / 60 * 60 };
    humantime::format_duration(Duration::from_secs(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plain lines of a run whose steps take these times.
    fn lines(rows: u64, tokens: Option<u64>, step_seconds: &[f64]) -> String {
        let mut state =
            ProgressState { total_steps: step_seconds.len() as u64, ..ProgressState::default() };
        let mut lines = Vec::new();
        for (step, &step_seconds) in (1..).zip(step_seconds) {
            let loss = 1.0 / step as f64;
            let record =
                StepRecord { step, loss, step_seconds, rows, tokens, ..StepRecord::default() };
            state.update(&record);
            if state.is_line_due() {
                lines.extend(state.take_line());
            }
        }
        assert_eq!(state.take_line(), None);
        lines.join("\n")
    }

    #[test]
    fn plain_lines_are_the_first_the_last_and_one_every_ten_seconds() {
        insta::assert_snapshot!(lines(32, None, &[1.0 / 64.0; 1500]), @r"
        step 1/1500  loss 1.0000  2,048 rows/s  24s left
        step 641/1500  loss 0.0016  2,048 rows/s  14s left
        step 1281/1500  loss 7.81e-4  2,048 rows/s  4s left
        step 1500/1500  loss 6.67e-4  2,048 rows/s
        ");
    }

    #[test]
    fn a_slow_first_step_does_not_count_in_the_throughput() {
        insta::assert_snapshot!(lines(1, Some(512), &[2000.0, 0.5, 0.5]), @r"
        step 1/3  loss 1.0000  0.26 tokens/s  1h 6m left
        step 3/3  loss 0.3333  1,024 tokens/s
        ");
    }

    #[test]
    fn an_evaluation_shows_only_the_figures_that_apply() {
        let record = EvalRecord { step: 9, loss: 0.05, accuracy: Some(0.9833), perplexity: None };
        assert_eq!(describe(&record), "evaluation at step 9: loss 0.0500  accuracy 98.33%");
    }
}
