//! What the page keeps of a run's logs.

use std::io;
use std::path::PathBuf;

use miette::Diagnostic;
use serde::Serialize;
use thiserror::Error;

use super::chart::{Chart, CurveKind, Scale};
use super::curve::{Curve, Trend};
use crate::observe::tail::{EvalLine, StepLine, Tail};
use crate::run::RunFolder;

pub struct History {
    steps: Tail,
    evaluations: Tail,
    curves: Curves,
    latest: LogSummary,
}

#[derive(Default)]
struct Curves {
    loss: Curve,
    grad_norm: Curve,
    lr: Curve,
    throughput: Curve,
    /// 1 at a step that made no update, and otherwise 0.
    skipped: Curve,
    eval_loss: Curve,
    accuracy: Curve,
    perplexity: Curve,
}

#[derive(Clone, Default, Serialize)]
pub struct LogSummary {
    /// The last step logged, and its figures.
    pub step: u64,
    pub step_seconds: f64,
    loss: Option<f64>,
    throughput: f64,
    unit: &'static str,
    evaluation: Option<EvalLine>,
    /// Totals over the run.
    seconds: f64,
    skipped: u64,
    unreadable: u64,
}

impl History {
    pub fn new(run: &RunFolder) -> Self {
        Self {
            steps: Tail::new(run.metrics()),
            evaluations: Tail::new(run.evaluations()),
            curves: Curves::default(),
            latest: LogSummary::default(),
        }
    }

    /// Reads what has been logged since the last call.
    pub fn update(&mut self, run: &RunFolder) -> Result<(), ReadError> {
        if self.steps.is_cut() || self.evaluations.is_cut() {
            *self = Self::new(run);
        }
        let Self { steps, evaluations, curves, latest } = self;
        let unreadable =
            |log: &Tail, cause: io::Error| ReadError { path: log.path().into(), cause };
        let read = steps.read(|line: StepLine| {
            curves.step(&line);
            latest.step(&line);
            Ok(())
        });
        read.map_err(|cause| unreadable(steps, cause))?;
        let read = evaluations.read(|line: EvalLine| {
            curves.evaluation(&line);
            latest.evaluation = Some(line);
            Ok(())
        });
        latest.unreadable = steps.unreadable + evaluations.unreadable;
        read.map_err(|cause| unreadable(evaluations, cause))
    }

    pub fn summary(&self) -> &LogSummary {
        &self.latest
    }

    pub fn trend(&self) -> Option<Trend> {
        self.curves.loss.trend()
    }

    /// The charts that have something to show, all over the same steps.
    pub fn charts(&self) -> Vec<Chart> {
        let Curves { loss, grad_norm, lr, throughput, skipped, eval_loss, accuracy, perplexity } =
            &self.curves;
        let first = [loss, eval_loss].map(|curve| curve.buckets.first());
        let first = first.into_iter().flatten().map(|bucket| bucket.first_step).min();
        let steps = first.unwrap_or(0)..=self.latest.step;
        let chart = |title, scale, curves: &[_]| Chart::new(title, steps.clone(), scale, curves);
        let rate = format!("{}/s", self.latest.unit);
        let losses = [
            ("training", CurveKind::Training, loss),
            ("evaluation", CurveKind::Evaluation, eval_loss),
        ];
        let charts = [
            chart("Loss", Scale::Fitted, &losses).map(|chart| chart.marking_skipped(skipped)),
            chart("Accuracy", Scale::Share, &[("evaluation", CurveKind::Evaluation, accuracy)]),
            chart(
                "Perplexity",
                Scale::Fitted,
                &[("evaluation", CurveKind::Evaluation, perplexity)],
            ),
            chart("Throughput", Scale::FromZero, &[(&rate, CurveKind::Training, throughput)]),
            chart("Learning rate", Scale::FromZero, &[("rate", CurveKind::Training, lr)]),
            chart(
                "Gradient norm",
                Scale::Fitted,
                &[("before clipping", CurveKind::Training, grad_norm)],
            ),
        ];
        charts.into_iter().flatten().collect()
    }
}

impl Curves {
    fn step(&mut self, line: &StepLine) {
        self.loss.push(line.step, line.loss);
        self.grad_norm.push(line.step, line.grad_norm);
        self.lr.push(line.step, line.lr);
        self.skipped.push(line.step, Some(f64::from(line.skipped)));
        // Each rate is weighted by its time, so that their mean is the total work over the total
        // time.
        self.throughput.push_weighted(line.step, Some(line.throughput().0), line.step_seconds);
    }

    fn evaluation(&mut self, line: &EvalLine) {
        self.eval_loss.push(line.step, line.loss);
        self.accuracy.push(line.step, line.accuracy);
        self.perplexity.push(line.step, line.perplexity);
    }
}

impl LogSummary {
    fn step(&mut self, line: &StepLine) {
        self.step = line.step;
        self.step_seconds = line.step_seconds;
        self.loss = line.loss;
        (self.throughput, self.unit) = line.throughput();
        self.seconds += line.step_seconds;
        self.skipped += u64::from(line.skipped);
    }
}

#[derive(Debug, Error, Diagnostic)]
#[error("cannot read {path}: {cause}")]
pub struct ReadError {
    path: PathBuf,
    cause: io::Error,
}
