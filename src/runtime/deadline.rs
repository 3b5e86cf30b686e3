//! How long a pipeline may be silent before it counts as stuck.

use std::time::Duration;

use crate::device::DeviceId;
use crate::plan::Plan;

/// The silence allowed at start-up, since starting a driver and compiling kernels cannot be estimated.
const START_UP: Duration = Duration::from_secs(30 * 60);

/// The silence allowed after a signal. It is short, since schedulers kill some 30 seconds later.
const AFTER_A_SIGNAL: Duration = Duration::from_secs(5);

/// How many times its estimate a healthy pass may take.
const SLACK: f64 = 10.0;

pub struct Deadline {
    timeout: Duration,
    /// The longest silence that the plan's estimates explain.
    expected: Duration,
    /// The longest silence that has ended since start-up. `None` during start-up.
    longest: Option<Duration>,
}

impl Deadline {
    pub fn new(plan: &Plan, timeout: Duration) -> Self {
        // A CPU stage reports each pass as it ends. A GPU stage queues them all, and then waits.
        let seconds = match plan.stages.iter().all(|stage| stage.processor.device == DeviceId::Cpu)
        {
            true => (0..plan.schedule.chunks)
                .flat_map(|chunk| plan.chunk(chunk).pass_seconds)
                .fold(0.0, f64::max),
            false => plan.step_seconds,
        };
        let expected = Duration::try_from_secs_f64(SLACK * seconds).unwrap_or(Duration::MAX);
        Self { timeout, expected, longest: None }
    }

    pub fn end_start_up(&mut self) {
        self.longest = Some(Duration::ZERO);
    }

    pub fn end_silence(&mut self, silence: Duration) {
        self.longest = self.longest.map(|longest| longest.max(silence));
    }

    pub fn usual(&self) -> Duration {
        self.timeout.max(if self.longest.is_none() { START_UP } else { self.expected })
    }

    pub fn after_a_signal(&self) -> Duration {
        let known = self.expected.max(2 * self.longest.unwrap_or_default());
        self.usual().min(known.max(AFTER_A_SIGNAL))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_up_and_passes_known_to_be_long_get_more_time() {
        let seconds = Duration::from_secs;
        let limits = |deadline: &Deadline| (deadline.usual(), deadline.after_a_signal());
        let mut deadline = Deadline { timeout: seconds(60), expected: seconds(1), longest: None };
        deadline.end_silence(seconds(100));
        assert_eq!(deadline.usual(), START_UP);
        deadline.end_start_up();
        assert_eq!(limits(&deadline), (seconds(60), AFTER_A_SIGNAL));
        deadline.end_silence(seconds(20));
        assert_eq!(limits(&deadline), (seconds(60), seconds(40)));
        deadline.expected = seconds(900);
        assert_eq!(limits(&deadline), (seconds(900), seconds(900)));
    }
}
