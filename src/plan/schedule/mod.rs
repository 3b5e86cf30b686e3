//! Schedules, as data: the order of each stage's passes within a step.
//! `docs/reference/schedules.md` draws them.
//!
//! Each pass of each chunk takes the micro-batches in rising order, so a schedule is only a
//! sequence of (pass, chunk), and one executor runs them all. Removing the last micro-batches from
//! a valid order leaves it valid, which is how each schedule takes any number of them.

mod order;
mod simulator;

use std::fmt;
use std::iter::repeat_n;

pub use order::{Turn, most_unread};
use serde::{Deserialize, Serialize};
pub use simulator::Simulator;

use crate::compile::Pass::{self, Backward, Forward, WeightGradient};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Gpipe,
    #[default]
    #[serde(rename = "1f1b")]
    OneFOneB,
    Interleaved,
    /// ZB-H1.
    ZeroBubble,
    Zbv,
    /// 1F1B that does not drain between steps, as in PipeDream-2BW.
    Async,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Gpipe, Self::OneFOneB, Self::Interleaved, Self::ZeroBubble, Self::Zbv, Self::Async];

    /// Whether the weights' gradients are a pass of their own, which fills what would be idle time.
    pub fn splits_backward(self) -> bool {
        matches!(self, Self::ZeroBubble | Self::Zbv)
    }

    /// The pass that adds the products to the weights' gradients.
    pub fn last_pass(self) -> Pass {
        if self.splits_backward() { WeightGradient } else { Backward }
    }

    /// How many versions of the weights, and of their gradients, are in use at once.
    pub fn versions(self) -> usize {
        if self == Self::Async { 2 } else { 1 }
    }

    /// The stage that runs `chunk`.
    pub fn stage_of(self, chunk: usize, stages: usize) -> usize {
        if self == Self::Zbv { chunk.min(2 * stages - 1 - chunk) } else { chunk % stages }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// What each stage does in a step, in order.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub kind: Kind,
    pub stages: Vec<Vec<Action>>,
    pub chunks: usize,
    pub micro_batches: usize,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Action {
    pub pass: Pass,
    pub chunk: usize,
    pub micro_batch: usize,
}

/// An action before it has its micro-batch: a pass, and its chunk.
type Unnumbered = (Pass, usize);

impl Schedule {
    /// Only `interleaved` may have any number of `chunks_per_stage`: `zbv` has two, the others one.
    pub fn new(kind: Kind, stages: usize, chunks_per_stage: usize, micro_batches: usize) -> Self {
        let chunks = stages * chunks_per_stage;
        let actions = |stage: usize| {
            let order = match kind {
                Kind::Gpipe => alternating(micro_batches, micro_batches, |_| [stage; 2]),
                Kind::OneFOneB | Kind::Async => one_f_one_b(stage, stages, micro_batches),
                Kind::Interleaved => interleaved(stage, stages, chunks_per_stage, micro_batches),
                Kind::ZeroBubble => zero_bubble(stage, stages, micro_batches),
                Kind::Zbv => zbv(stage, stages, micro_batches),
            };
            let mut taken = vec![[0; Pass::ALL.len()]; chunks];
            let numbered = order.into_iter().map(|(pass, chunk)| {
                taken[chunk][pass as usize] += 1;
                Action { pass, chunk, micro_batch: taken[chunk][pass as usize] - 1 }
            });
            numbered.filter(|action| action.micro_batch < micro_batches).collect()
        };
        Self { kind, stages: (0..stages).map(actions).collect(), chunks, micro_batches }
    }

    pub fn stage_of(&self, chunk: usize) -> usize {
        self.kind.stage_of(chunk, self.stages.len())
    }

    /// The actions of `stage` up to the end of a step, each with how many steps ahead of that one it
    /// is. Under `async`, a step that is to be `followed` starts the next one's first forward passes
    /// among its own last backward passes, and a step that has been `begun` so leaves them out.
    pub fn actions_to_step_end(
        &self,
        stage: usize,
        begun: bool,
        followed: bool,
    ) -> Vec<(u64, Action)> {
        let actions = &self.stages[stage];
        let lead = self.micro_batches.min(self.stages.len() - 1 - stage);
        let mut due = Vec::new();
        for (index, &action) in actions.iter().enumerate().skip(if begun { lead } else { 0 }) {
            let early = (index + lead).checked_sub(actions.len()).filter(|_| followed);
            due.extend(early.map(|index| (1, actions[index])));
            due.push((0, action));
        }
        due
    }

    /// The most micro-batches whose activations `chunk` holds at once.
    pub fn peak_in_flight(&self, chunk: usize) -> usize {
        let last = self.kind.last_pass();
        let (mut in_flight, mut peak) = (0, 0);
        for (_, action) in
            self.actions_to_step_end(self.stage_of(chunk), false, self.kind == Kind::Async)
        {
            in_flight += usize::from((action.chunk, action.pass) == (chunk, Forward));
            peak = peak.max(in_flight);
            in_flight -= usize::from((action.chunk, action.pass) == (chunk, last));
        }
        peak
    }
}

/// `count` forward and as many backward passes: `lead` forward ones, and then each kind in turn.
/// `chunks` gives the chunks of the forward and of the backward pass with some number.
fn alternating(count: usize, lead: usize, chunks: impl Fn(usize) -> [usize; 2]) -> Vec<Unnumbered> {
    let lead = lead.min(count);
    let turn = |i: usize| {
        let forward = (i < count).then(|| (Forward, chunks(i)[0]));
        forward.into_iter().chain(i.checked_sub(lead).map(|i| (Backward, chunks(i)[1])))
    };
    (0..count + lead).flat_map(turn).collect()
}

/// Just enough forward passes to fill the pipeline after this stage.
fn one_f_one_b(stage: usize, stages: usize, micro_batches: usize) -> Vec<Unnumbered> {
    alternating(micro_batches, stages - 1 - stage, |_| [stage; 2])
}

/// Takes its chunks in rounds of `stages` micro-batches: forward in order, and backward in reverse.
fn interleaved(
    stage: usize,
    stages: usize,
    chunks_held: usize,
    micro_batches: usize,
) -> Vec<Unnumbered> {
    let lead = 2 * (stages - 1 - stage) + (chunks_held - 1) * stages;
    alternating(micro_batches.next_multiple_of(stages) * chunks_held, lead, |i| {
        let local = i / stages % chunks_held;
        [local, chunks_held - 1 - local].map(|local| local * stages + stage)
    })
}

/// 1F1B, with each weight gradient put off by as many micro-batches as there are earlier stages.
fn zero_bubble(stage: usize, stages: usize, micro_batches: usize) -> Vec<Unnumbered> {
    let (mut order, mut backward) = (Vec::new(), 0);
    for turn in one_f_one_b(stage, stages, micro_batches) {
        backward += usize::from(turn.0 == Backward);
        order.push(turn);
        order.extend((turn.0 == Backward && backward > stage).then_some((WeightGradient, stage)));
    }
    order.extend(repeat_n((WeightGradient, stage), stage));
    order
}

/// The model goes down the stages and back up, so each holds an early chunk and a late one.
fn zbv(stage: usize, stages: usize, micro_batches: usize) -> Vec<Unnumbered> {
    let [f, b, w] = Pass::ALL.map(|pass| (pass, stage));
    let [late_f, late_b, late_w] = Pass::ALL.map(|pass| (pass, 2 * stages - 1 - stage));
    let (before, rest) = (stage, stages - stage);
    let phases: [(&[Unnumbered], usize); 8] = [
        (&[f], 2 * rest - 1),
        (&[late_f, f], before),
        (&[late_f, late_b, late_w], rest),
        (&[f, b, w, late_f, late_b, late_w], micro_batches.max(2 * stages - 1) - stages),
        (&[b, late_b], before),
        (&[b, w], rest),
        (&[late_w], before),
        (&[w], before),
    ];
    phases.into_iter().flat_map(|(order, times)| order.repeat(times)).collect()
}

/// A prime marks each later chunk of a stage.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (stage, actions) in self.stages.iter().enumerate() {
            write!(f, "stage {stage}:")?;
            for Action { pass, chunk, micro_batch } in actions {
                write!(
                    f,
                    " {}{}{micro_batch}",
                    pass.letter(),
                    "′".repeat(chunk / self.stages.len())
                )?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use insta::assert_snapshot;

    use super::*;

    #[test]
    fn one_f_one_b_alternates_once_the_pipeline_is_full() {
        assert_snapshot!(Schedule::new(Kind::OneFOneB, 2, 1, 4), @r"
        stage 0: F0 F1 B0 F2 B1 F3 B2 B3
        stage 1: F0 B0 F1 B1 F2 B2 F3 B3
        ");
    }

    #[test]
    fn later_stages_put_their_weight_gradients_off() {
        assert_snapshot!(Schedule::new(Kind::ZeroBubble, 2, 1, 3), @r"
        stage 0: F0 F1 B0 W0 F2 B1 W1 B2 W2
        stage 1: F0 B0 F1 B1 W0 F2 B2 W1 W2
        ");
    }

    #[test]
    fn interleaving_takes_a_count_that_the_stages_do_not_divide() {
        assert_snapshot!(Schedule::new(Kind::Interleaved, 2, 2, 3), @r"
        stage 0: F0 F1 F′0 F′1 F2 B′0 B′1 F′2 B0 B1 B′2 B2
        stage 1: F0 F1 F′0 B′0 F′1 B′1 F2 B0 B1 F′2 B′2 B2
        ");
    }
}
