//! Times work on a stream without waiting for it.
//!
//! Events give only the time from one to another. So each interval is laid after the one before, and
//! then kept between two readings of the host's clock: when it was asked for, and when it was seen
//! to have ended. That keeps the two clocks from drifting apart.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::vec::Drain;

use super::driver::{Event, Stream};
use crate::device::Result;

#[derive(Default)]
pub struct Stopwatch {
    /// When each interval not yet counted was asked for, and its start and end; oldest first.
    running: VecDeque<(Instant, [Event; 2])>,
    /// When the last interval that was counted ended, and its events.
    last: Option<(Instant, [Event; 2])>,
    spare: Vec<[Event; 2]>,
    ended: Vec<Range<Instant>>,
}

impl Stopwatch {
    pub fn time(&mut self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let [start, end] = match self.spare.pop() {
            Some(events) => events,
            None => [Event::timed(stream.context)?, Event::timed(stream.context)?],
        };
        let asked = Instant::now();
        stream.record(&start)?;
        enqueue()?;
        stream.record(&end)?;
        self.running.push_back((asked, [start, end]));
        Ok(())
    }

    pub fn take_intervals(&mut self) -> Result<Drain<'_, Range<Instant>>> {
        let has_ended = |(_, [_, end]): &(_, [Event; 2])| end.has_passed();
        while self.running.front().map_or(Ok(false), has_ended)? {
            let (asked, [start, end]) = self.running.pop_front().expect("it has ended");
            let began = match &self.last {
                Some((ended, [_, event])) => asked.max(*ended + between(event, &start)?),
                None => asked,
            };
            let ended = (began + between(&start, &end)?).min(Instant::now());
            self.ended.push(began.min(ended)..ended);
            self.spare.extend(self.last.replace((ended, [start, end])).map(|(_, events)| events));
        }
        Ok(self.ended.drain(..))
    }
}

fn between(from: &Event, to: &Event) -> Result<Duration> {
    Ok(Duration::from_secs_f64(to.seconds_since(from)?.max(0.0)))
}
