//! Times work on a stream without waiting for it.
//!
//! CUDA events give only the time from one to another. So each interval is placed relative to the
//! one before, and then clamped between two readings of the host's clock: when it was enqueued, and
//! when it was seen to have ended. That keeps the two clocks from drifting apart.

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
                Some((ended, last)) => asked.max(*ended + between(&last.end, &events.start)?),
                None => asked,
            };
            let ended = (began + between(&events.start, &events.end)?).min(Instant::now());
            self.ended.push(began.min(ended)..ended);
            self.spare.extend(self.last.replace((ended, events)).map(|(_, events)| events));
        }
        Ok(self.ended.drain(..))
    }
}

fn between(from: &CudaEvent, to: &CudaEvent) -> Result<Duration> {
    Ok(Duration::from_secs_f64(to.seconds_since(from)?.max(0.0)))
}
