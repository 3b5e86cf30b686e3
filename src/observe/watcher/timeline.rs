//! Keeps the spans of the last few steps, to show one of them.

use std::collections::VecDeque;
use std::time::Instant;

use crate::observe::{Span, SpanLabel};
use crate::run::{Interval, Occupation, State};

/// How many steps' spans are kept. No stage is further ahead than this of the step that is shown.
const STEPS_KEPT: u64 = 4;

const MOST_INTERVALS: usize = 4096;

/// A wait that is a smaller share of the step than this is left out. Such waits could not be seen,
/// and would be half of the intervals.
const LEAST_WAIT_SHARE: f64 = 1e-3;

pub(super) struct RecentSpans {
    stages: Vec<Track>,
}

#[derive(Clone, Default)]
struct Track {
    spans: VecDeque<Span>,
    latest_step: u64,
}

impl RecentSpans {
    pub fn new(stages: usize) -> Self {
        Self { stages: vec![Track::default(); stages] }
    }

    pub fn add(&mut self, stage: usize, spans: Vec<Span>) {
        let Track { spans: kept, latest_step } = &mut self.stages[stage];
        for span in spans.into_iter().filter(|span| span.label.nccl.is_none()) {
            let Some(step) = span.label.step else { continue };
            *latest_step = step.max(*latest_step);
            kept.push_back(span);
        }
        let oldest = Some(latest_step.saturating_sub(STEPS_KEPT));
        while kept.pop_front_if(|span| span.label.step < oldest).is_some() {}
    }

    /// The intervals of the last whole step, from its first work to its last. While the run goes
    /// on, a step is known to be whole only once every stage has begun the next.
    pub fn last_step(&self, state: State) -> Vec<Interval> {
        let begun = self.stages.iter().map(|track| track.latest_step).min().unwrap_or(0);
        let whole = begun.saturating_sub((state == State::Running).into());
        let Some((first, last)) = self.bounds(whole).or_else(|| self.bounds(begun)) else {
            return Vec::new();
        };
        let seconds = |time: Instant| (time.clamp(first, last) - first).as_secs_f64();
        let interval = |(stage, span): (usize, &Span)| Interval {
            stage,
            kind: span.label.kind,
            micro_batch: span.label.action.map(|action| action.micro_batch),
            chunk: span.label.action.map(|action| action.chunk),
            start_seconds: seconds(span.start),
            end_seconds: seconds(span.end),
        };
        let shows = |x: &Interval| {
            let least = if x.kind == Occupation::Wait { LEAST_WAIT_SHARE } else { 0.0 };
            x.end_seconds - x.start_seconds > least * seconds(last)
        };
        let mut intervals: Vec<_> = self.spans().map(interval).filter(shows).collect();
        intervals.sort_by(|a, b| a.start_seconds.total_cmp(&b.start_seconds));
        intervals.truncate(MOST_INTERVALS);
        intervals
    }

    fn bounds(&self, step: u64) -> Option<(Instant, Instant)> {
        let is_its_work = |x: SpanLabel| x.step == Some(step) && x.kind != Occupation::Wait;
        let work = || self.spans().map(|(_, span)| span).filter(|span| is_its_work(span.label));
        work().map(|span| span.start).min().zip(work().map(|span| span.end).max())
    }

    fn spans(&self) -> impl Iterator<Item = (usize, &Span)> {
        let tracks = self.stages.iter().enumerate();
        tracks.flat_map(|(stage, track)| track.spans.iter().map(move |span| (stage, span)))
    }
}
