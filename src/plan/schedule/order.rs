//! One order for all the passes and messages of a step, which NCCL needs of the GPUs that it joins.
//!
//! Passes come in the order in which they start in a simulation, and a message comes where the pass that
//! sends it ends. Its receiver posts the receive at that same point, which may be long before it reads
//! the message. So the stages would not deadlock even if each operation blocked until it was matched.

use super::{Action, Schedule, Simulator};
use crate::compile::Pass;

/// A point in a step. Its action comes with how many steps ahead of that step it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    Pass(u64, Action),
    /// The messages of a pass.
    Messages(u64, Action),
    /// After a stage's last pass: its messages with the gradients of the weights that it borrows.
    BorrowedGradients,
}

impl Schedule {
    /// The turns of all stages, each after its stage. The arguments are those of
    /// [`Self::actions_to_step_end`].
    pub fn turns(&self, begun: bool, followed: bool) -> Vec<(usize, Turn)> {
        let simulator = Simulator::of_step(self, begun, followed);
        let timeline = simulator.play(&self.even_seconds());
        let mut timed = Vec::new();
        for stage in 0..self.stages.len() {
            let mut now = 0.0;
            for turn in self.own_turns(stage, begun, followed) {
                now = match turn {
                    Turn::Pass(ahead, action) => timeline.span_ahead(ahead, action)[0],
                    Turn::Messages(ahead, action) => timeline.span_ahead(ahead, action)[1],
                    Turn::BorrowedGradients => now,
                };
                // The times are whole numbers.
                timed.push((now as u64, matches!(turn, Turn::Pass(..)), stage, turn));
            }
        }
        timed.sort_by_key(|&(time, is_pass, stage, _)| (time, is_pass, stage));
        timed.into_iter().map(|(.., stage, turn)| (stage, turn)).collect()
    }

    /// Those of one stage, which take no simulation.
    pub fn own_turns(&self, stage: usize, begun: bool, followed: bool) -> Vec<Turn> {
        let actions = self.actions_to_step_end(stage, begun, followed).into_iter();
        let turns = actions.flat_map(|(ahead, x)| [Turn::Pass(ahead, x), Turn::Messages(ahead, x)]);
        turns.chain([Turn::BorrowedGradients]).collect()
    }

    /// The turns of a first step, one in the middle of a run, and a last one.
    pub(crate) fn turns_of_a_run(&self) -> Vec<Turn> {
        let overlaps = self.kind.versions() > 1;
        let steps = [(false, overlaps), (overlaps, overlaps), (overlaps, false)].into_iter();
        steps.flat_map(|(begun, followed)| self.turns(begun, followed)).map(|x| x.1).collect()
    }

    /// The time of each chunk's passes, if all chunks are alike.
    pub(crate) fn even_seconds(&self) -> Vec<[f64; 3]> {
        vec![if self.kind.splits_backward() { [1.0; 3] } else { [1.0, 2.0, 0.0] }; self.chunks]
    }
}

/// The most messages of a `pass` from one chunk that another has yet to read, in this order.
pub fn most_unread(turns: &[Turn], pass: Pass, [from, to]: [usize; 2]) -> usize {
    let (mut unread, mut most) = (0, 0);
    for turn in turns {
        match *turn {
            Turn::Messages(_, x) if (x.pass, x.chunk) == (pass, from) => unread += 1,
            Turn::Pass(_, x) if (x.pass, x.chunk) == (pass, to) => unread -= 1,
            _ => {}
        }
        most = most.max(unread);
    }
    most
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::schedule::Kind;

    /// `most_unread` would overflow if a pass came before its message.
    #[test]
    fn each_stage_keeps_its_own_order_and_no_message_is_read_before_it_is_sent() {
        let shapes = (1..=5).flat_map(|stages| [1, 2, 3, 7].map(|count| (stages, count)));
        for ((stages, count), kind) in shapes.flat_map(|x| Kind::ALL.map(|kind| (x, kind))) {
            let chunks = if matches!(kind, Kind::Interleaved | Kind::Zbv) { 2 } else { 1 };
            let schedule = Schedule::new(kind, stages, chunks, count);
            let overlaps = kind == Kind::Async;
            for stage in 0..stages {
                let all = schedule.turns(overlaps, overlaps).into_iter();
                let own = Vec::from_iter(all.filter(|x| x.0 == stage).map(|x| x.1));
                assert_eq!(own, schedule.own_turns(stage, overlaps, overlaps));
            }
            let turns = schedule.turns_of_a_run();
            for (from, to) in (0..schedule.chunks).flat_map(|to| (0..to).map(move |x| (x, to))) {
                assert!((1..=2 * count).contains(&most_unread(&turns, Pass::Forward, [from, to])));
                assert!((1..=count).contains(&most_unread(&turns, Pass::Backward, [to, from])));
            }
        }
    }
}
