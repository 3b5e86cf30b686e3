//! Accounts for every moment of a stage's time.
//!
//! A device says only when it worked. This remembers what for, and counts the gaps as waiting. A
//! host's own waits would not do, since it runs far ahead of a GPU.

use std::collections::VecDeque;
use std::time::Instant;

use crate::device::BusyInterval;
use crate::observe::{Span, SpanLabel};
use crate::run::Occupation;

pub struct SpanRecorder {
    /// Of the work that the device has been given and has not yet reported, oldest first.
    labels: VecDeque<SpanLabel>,
    accounted_until: Instant,
    nccl_busy_until: Instant,
}

impl SpanRecorder {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { labels: VecDeque::new(), accounted_until: now, nccl_busy_until: now }
    }

    /// Must follow each call that gives the device an interval.
    pub fn note(&mut self, label: SpanLabel) {
        self.labels.push_back(label);
    }

    /// The time so far is not to count as waiting.
    pub fn start_now(&mut self) {
        self.accounted_until = Instant::now();
    }

    /// Each interval, after the wait that led up to it.
    pub fn spans(&mut self, intervals: impl ExactSizeIterator<Item = BusyInterval>) -> Vec<Span> {
        let mut spans = Vec::with_capacity(2 * intervals.len());
        for BusyInterval { start, end } in intervals {
            let label = self.labels.pop_front().expect("it was noted");
            if label.nccl.is_some() {
                // Each interval is placed by the one before it on either stream, with some rounding.
                let start = start.max(self.nccl_busy_until);
                self.nccl_busy_until = end.max(start);
                spans.push(Span { label, start, end: self.nccl_busy_until });
                continue;
            }
            let start = start.max(self.accounted_until.min(end));
            let since = std::mem::replace(&mut self.accounted_until, end);
            if since < start {
                let label = SpanLabel { kind: Occupation::Wait, ..label };
                spans.push(Span { label, start: since, end: start });
            }
            spans.push(Span { label, start, end });
        }
        spans
    }
}
