//! Times work on a stream without waiting for it.
//!
//! CUDA events give only the time from one to another. So each interval is placed relative to the
//! one before, and then clamped between two readings of the host's clock: when it was enqueued, and
//! when it was seen to have ended. That keeps the two clocks from drifting apart. Intervals of different
//! streams may overlap.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::vec::Drain;

use super::driver::{CudaEvent, Stream};
use crate::device::Result;

#[derive(Default)]
pub struct Stopwatch {
    /// The intervals that have not been seen to end, oldest first, each with when it was enqueued.
    running: VecDeque<(Instant, EventPair)>,
    /// When the latest finished interval ended, and its events.
    last: Option<(Instant, EventPair)>,
    spare: Vec<EventPair>,
    ended: Vec<Range<Instant>>,
}

struct EventPair {
    start: CudaEvent,
    end: CudaEvent,
}

impl Stopwatch {
    /// Times the work that `enqueue` puts on `stream`, as one interval.
    pub fn time(&mut self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let events = match self.spare.pop() {
            Some(events) => events,
            None => EventPair {
                start: CudaEvent::timed(stream.context)?,
                end: CudaEvent::timed(stream.context)?,
            },
        };
        let asked = Instant::now();
        stream.record(&events.start)?;
        enqueue()?;
        stream.record(&events.end)?;
        self.running.push_back((asked, events));
        Ok(())
    }

    /// The intervals that have ended since the last call, in order.
    pub fn take_intervals(&mut self) -> Result<Drain<'_, Range<Instant>>> {
        let has_ended = |(_, events): &(_, EventPair)| events.end.has_passed();
        while self.running.front().map_or(Ok(false), has_ended)? {
            let (asked, events) = self.running.pop_front().expect("it has ended");
            let began = match &self.last {
                Some((ended, last)) => asked.max(shifted(*ended, &last.end, &events.start)?),
                None => asked,
            };
            let ended = shifted(began, &events.start, &events.end)?.max(began).min(Instant::now());
            self.ended.push(began.min(ended)..ended);
            self.spare.extend(self.last.replace((ended, events)).map(|(_, events)| events));
        }
        Ok(self.ended.drain(..))
    }
}

/// The time of the event `to`, if that of `from` is `time`.
fn shifted(time: Instant, from: &CudaEvent, to: &CudaEvent) -> Result<Instant> {
    let seconds = to.seconds_since(from)?;
    let gap = Duration::from_secs_f64(seconds.abs());
    Ok(if seconds < 0.0 { time - gap } else { time + gap })
}
