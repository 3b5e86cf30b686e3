//! The sums from which every rate and share is worked out.

use std::array;

use crate::observe::handles::{Delay, Observation};
use crate::observe::span::{OccupationSeconds, add_up};
use crate::run::Occupation;

#[derive(Clone, Debug, Default)]
pub(super) struct RunTotals {
    pub steps: u64,
    pub step_seconds: f64,
    pub rows: u64,
    pub tokens: Option<u64>,
    pub delay_seconds: [f64; Delay::ALL.len()],
    pub stages: Vec<OccupationSeconds>,
}

impl RunTotals {
    pub fn new(stages: usize) -> Self {
        Self { stages: vec![OccupationSeconds::default(); stages], ..Self::default() }
    }

    pub fn add(&mut self, observation: &Observation) {
        match observation {
            Observation::Step(record) => {
                self.steps += 1;
                self.step_seconds += record.step_seconds;
                self.rows += record.rows;
                self.tokens = record.tokens.map(|tokens| tokens + self.tokens.unwrap_or(0));
            }
            Observation::Delay(delay, seconds) => self.delay_seconds[*delay as usize] += seconds,
            Observation::Spans { stage, spans } => {
                self.stages[*stage] = add_up(spans, self.stages[*stage]);
            }
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            steps: self.steps - earlier.steps,
            step_seconds: self.step_seconds - earlier.step_seconds,
            rows: self.rows - earlier.rows,
            tokens: self.tokens.map(|tokens| tokens - earlier.tokens.unwrap_or(0)),
            delay_seconds: difference((&self.delay_seconds, &earlier.delay_seconds)),
            stages: self.stages.iter().zip(&earlier.stages).map(difference).collect(),
        }
    }

    pub fn per_second(&self, count: u64) -> f64 {
        quotient(count as f64, self.step_seconds)
    }

    pub fn seconds_per_step(&self) -> f64 {
        quotient(self.step_seconds, self.steps as f64)
    }

    pub fn share(&self, stage: usize, kind: Occupation) -> f64 {
        quotient(self.stages[stage][kind as usize], self.stages[stage].iter().sum())
    }

    pub fn busy_share(&self, stage: usize) -> f64 {
        let kinds = Occupation::ALL.into_iter().filter(|&kind| kind != Occupation::Wait);
        kinds.map(|kind| self.share(stage, kind)).sum()
    }

    pub fn idle_share(&self) -> f64 {
        let stages = self.stages.len();
        (0..stages).map(|stage| self.share(stage, Occupation::Wait)).sum::<f64>() / stages as f64
    }

    /// The delay's share of the stages' time. Unlike the steps' time, that includes the evaluation
    /// after the last step.
    pub fn delay_share(&self, delay: Delay) -> f64 {
        let longest = self.stages.iter().map(|seconds| seconds.iter().sum()).fold(0.0, f64::max);
        quotient(self.delay_seconds[delay as usize], longest).min(1.0)
    }
}

fn difference<const N: usize>((later, earlier): (&[f64; N], &[f64; N])) -> [f64; N] {
    array::from_fn(|index| later[index] - earlier[index])
}

/// `part / whole`, or zero while there is nothing to divide by.
fn quotient(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}
