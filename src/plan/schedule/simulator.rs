//! Plays a schedule through: how long a step takes, how full each link gets, and whether it ends.

use super::{Action, Kind, Schedule};
use crate::compile::Pass::{self, Backward, Forward, WeightGradient};

/// How many steps of `async` are played. The middle ones show its steady pace.
const ASYNC_STEPS: usize = 6;

/// A bound on the messages under way between two chunks in one pass.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub pass: Pass,
    pub from: usize,
    pub to: usize,
    pub capacity: usize,
}

/// A schedule's actions in an order in which they can run. Micro-batches count on through the steps.
pub struct Simulator<'s> {
    schedule: &'s Schedule,
    /// Each action, its stage, and the indices of the actions that must end before it starts.
    order: Vec<(Action, usize, Vec<usize>)>,
}

/// When each action starts and ends.
pub struct Timeline<'a> {
    simulator: &'a Simulator<'a>,
    spans: Vec<[f64; 2]>,
}

impl<'s> Simulator<'s> {
    /// `None` if the schedule deadlocks on links with this much room.
    pub fn new(schedule: &'s Schedule, rooms: &[Room]) -> Option<Self> {
        let blank = Self { schedule, order: Vec::new() };
        let lists = Vec::from_iter((0..schedule.stages.len()).map(|s| blank.unrolled(s).collect()));
        blank.ordering(lists, rooms)
    }

    /// Of one step, as [`Schedule::actions_to_step_end`] has it, on links with any room.
    pub(super) fn of_step(schedule: &'s Schedule, begun: bool, followed: bool) -> Self {
        let list = |stage| {
            let actions = schedule.actions_to_step_end(stage, begun, followed).into_iter();
            actions.map(|(ahead, action)| counted_on(schedule, ahead as usize, action)).collect()
        };
        let lists = (0..schedule.stages.len()).map(list).collect();
        Self { schedule, order: Vec::new() }.ordering(lists, &[]).expect("no schedule deadlocks")
    }

    /// Actions that no stage lists count as ended.
    fn ordering(self, lists: Vec<Vec<Action>>, rooms: &[Room]) -> Option<Self> {
        let mut simulator = self;
        let mut ended = vec![true; simulator.action_count()];
        lists.iter().flatten().for_each(|&action| ended[simulator.index(action)] = false);
        let mut lists = Vec::from_iter(lists.into_iter().map(|list| list.into_iter().peekable()));
        let mut order = Vec::new();
        loop {
            let before = order.len();
            for (stage, list) in lists.iter_mut().enumerate() {
                while let Some(&action) = list.peek() {
                    let needs = simulator.needs(action, rooms);
                    if !needs.iter().all(|&index| ended[index]) {
                        break;
                    }
                    ended[simulator.index(action)] = true;
                    order.extend(list.next().map(|action| (action, stage, needs)));
                }
            }
            if order.len() == before {
                simulator.order = order;
                return lists.iter_mut().all(|list| list.peek().is_none()).then_some(simulator);
            }
        }
    }

    /// `seconds` holds the time of each chunk's passes.
    pub fn play(&self, seconds: &[[f64; 3]]) -> Timeline<'_> {
        let mut spans = vec![[0.0; 2]; self.action_count()];
        let mut clocks = vec![0.0f64; self.schedule.stages.len()];
        for (action, stage, needs) in &self.order {
            let start = needs.iter().map(|&index| spans[index][1]).fold(clocks[*stage], f64::max);
            clocks[*stage] = start + seconds[action.chunk][action.pass as usize];
            spans[self.index(*action)] = [start, clocks[*stage]];
        }
        Timeline { simulator: self, spans }
    }

    fn steps(&self) -> usize {
        if self.schedule.kind == Kind::Async { ASYNC_STEPS } else { 1 }
    }

    fn action_count(&self) -> usize {
        self.steps() * self.schedule.micro_batches * self.schedule.chunks * Pass::ALL.len()
    }

    fn index(&self, Action { pass, chunk, micro_batch }: Action) -> usize {
        (micro_batch * self.schedule.chunks + chunk) * Pass::ALL.len() + pass as usize
    }

    fn unrolled(&self, stage: usize) -> impl Iterator<Item = Action> + use<'s> {
        let (schedule, steps) = (self.schedule, self.steps());
        (0..steps).flat_map(move |step| {
            let actions = schedule.actions_to_step_end(stage, step > 0, step + 1 < steps);
            actions
                .into_iter()
                .map(move |(ahead, x)| counted_on(schedule, step + ahead as usize, x))
        })
    }

    /// A value that skips chunks adds nothing to this, as it is ready before those in between.
    fn needs(&self, action: Action, rooms: &[Room]) -> Vec<usize> {
        let Action { pass, chunk, micro_batch } = action;
        let on = |pass, chunk| Some(Action { pass, chunk, micro_batch });
        let (chunks, step) = (self.schedule.chunks, self.schedule.micro_batches);
        let inputs = match pass {
            Forward => {
                // The update from two steps ago waits for the first chunk's last backward pass.
                let decision =
                    micro_batch.checked_sub(step + 1).filter(|_| micro_batch % step == 0);
                let decision =
                    decision.map(|micro_batch| Action { pass: Backward, chunk: 0, micro_batch });
                [chunk.checked_sub(1).and_then(|before| on(Forward, before)), decision]
            }
            Backward => {
                [on(Forward, chunk), on(Backward, chunk + 1).filter(|_| chunk + 1 < chunks)]
            }
            WeightGradient => [on(Backward, chunk), None],
        };
        let rooms = rooms.iter().filter(|room| (room.pass, room.from) == (pass, chunk));
        let making_room = rooms.filter_map(|room| {
            Some(Action {
                pass,
                chunk: room.to,
                micro_batch: micro_batch.checked_sub(room.capacity)?,
            })
        });
        inputs.into_iter().flatten().chain(making_room).map(|need| self.index(need)).collect()
    }
}

/// The `action` of a later step, with its micro-batch counted on from the first step's.
fn counted_on(schedule: &Schedule, steps: usize, action: Action) -> Action {
    Action { micro_batch: steps * schedule.micro_batches + action.micro_batch, ..action }
}

impl Timeline<'_> {
    /// The time from one step's start to the next's, apart from the update.
    pub fn step_seconds(&self) -> f64 {
        let count = self.simulator.schedule.micro_batches;
        let end_of = |steps: usize| {
            self.span(Action { pass: Backward, chunk: 0, micro_batch: steps * count - 1 })[1]
        };
        match self.simulator.steps() {
            1 => self.spans.iter().map(|span| span[1]).fold(0.0, f64::max),
            steps => (end_of(steps - 1) - end_of(steps - 3)) / 2.0,
        }
    }

    /// The room that a link needs if its sender is never to wait.
    pub fn room(&self, pass: Pass, from: usize, to: usize) -> Room {
        let span = |chunk, micro_batch| self.span(Action { pass, chunk, micro_batch });
        let (mut received, mut capacity) = (0, 1);
        for sent in 0..self.simulator.steps() * self.simulator.schedule.micro_batches {
            while received < sent && span(to, received)[1] <= span(from, sent)[0] {
                received += 1;
            }
            capacity = capacity.max(sent + 1 - received);
        }
        Room { pass, from, to, capacity }
    }

    /// A line for each stage, at most `width` wide. Odd micro-batches are in lower case, and idle
    /// time is dots. For `async` it shows two steps, of which the first starts from empty.
    pub fn drawing(&self, width: usize) -> String {
        let Simulator { schedule, order } = self.simulator;
        let shown =
            order.iter().filter(|(action, ..)| action.micro_batch < 2 * schedule.micro_batches);
        let end = shown.map(|&(action, ..)| self.span(action)[1]).fold(f64::MIN_POSITIVE, f64::max);
        let mut lines = vec![vec!['.'; width]; schedule.stages.len()];
        for &(action, stage, _) in order {
            let [first, last] = self
                .span(action)
                .map(|time| width.min((time / end * width as f64).round() as usize));
            let letter = action.pass.letter();
            lines[stage][first..last].fill(if action.micro_batch % 2 == 0 {
                letter
            } else {
                letter.to_ascii_lowercase()
            });
        }
        let line = |(stage, cells): (usize, Vec<char>)| {
            format!("{stage:>5}  {}\n", String::from_iter(cells))
        };
        lines.into_iter().enumerate().map(line).collect()
    }

    /// The start and the end of an action, so many steps `ahead` of the first.
    pub(super) fn span_ahead(&self, ahead: u64, action: Action) -> [f64; 2] {
        self.span(counted_on(self.simulator.schedule, ahead as usize, action))
    }

    fn span(&self, action: Action) -> [f64; 2] {
        self.spans[self.simulator.index(action)]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::proptest;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Each kind with its number of chunks a stage.
    const SHAPES: [(Kind, usize); 7] = [
        (Kind::Gpipe, 1),
        (Kind::OneFOneB, 1),
        (Kind::Interleaved, 2),
        (Kind::Interleaved, 3),
        (Kind::ZeroBubble, 1),
        (Kind::Zbv, 2),
        (Kind::Async, 1),
    ];

    /// The time of each chunk's passes, if a whole stage takes `f`, `b` and `w`.
    fn even(schedule: &Schedule, [f, b, w]: [f64; 3]) -> Vec<[f64; 3]> {
        let whole = if schedule.kind.splits_backward() { [f, b, w] } else { [f, b + w, 0.0] };
        vec![
            whole.map(|time| time * schedule.stages.len() as f64 / schedule.chunks as f64);
            schedule.chunks
        ]
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::with_cases(150) })]

        #[test]
        fn every_action_runs_once_on_bounded_links_within_its_memory(p in 1..=16usize, m in 1..=64usize, skip in 2..9usize) {
            for (kind, slot) in SHAPES {
                let schedule = Schedule::new(kind, p, slot, m);
                let actions = schedule.stages.concat();
                let passes = if kind.splits_backward() { 3 } else { 2 };
                assert_eq!(actions.len(), passes * p * slot * m);
                assert_eq!(HashSet::<&Action>::from_iter(&actions).len(), actions.len());

                let unbounded = Simulator::new(&schedule, &[]).unwrap();
                let (timeline, seconds) = (unbounded.play(&even(&schedule, [1.0; 3])), even(&schedule, [1.0; 3]));
                let edges = (0..p * slot).flat_map(|a| [(a, a + 1), (a, a + skip)]).filter(|edge| edge.1 < p * slot);
                let both = |(a, b)| [timeline.room(Forward, a, b), timeline.room(Backward, b, a)];
                let bounded = Simulator::new(&schedule, &Vec::from_iter(edges.flat_map(both))).unwrap();
                assert_eq!(bounded.play(&seconds).step_seconds(), timeline.step_seconds());

                for (stage, actions) in schedule.stages.iter().enumerate() {
                    assert!(actions.iter().all(|action| schedule.stage_of(action.chunk) == stage));
                    let last = Pass::ALL[passes - 1];
                    let change = |action: &Action| i64::from(action.pass == Forward) - i64::from(action.pass == last);
                    let held_now = actions.iter().scan(0, |sum, action| { *sum += change(action); Some(*sum as usize) });
                    let bound = match kind {
                        Kind::Gpipe => m,
                        Kind::OneFOneB | Kind::Async => m.min(p - stage),
                        Kind::Interleaved => (m * slot).min(2 * (p - 1 - stage) + (slot - 1) * p + 1),
                        Kind::ZeroBubble => m.min(p),
                        Kind::Zbv => 2 * p,
                    };
                    assert!(held_now.max() <= Some(bound), "{kind} on stage {stage}");
                    assert!(kind != Kind::Async || schedule.peak_in_flight(stage) <= p - stage);
                }
            }
        }

        #[test]
        fn idle_time_follows_the_published_formulas(p in 1..=16usize, m in 1..=64usize, b in 1..4u8) {
            for (kind, slot) in SHAPES {
                let [f, b, w] = [1.0, if kind == Kind::Zbv { 1.0 } else { b.into() }, 1.0];
                let (whole, others) = (f + b + w, (p - 1) as f64);
                let idle = match kind {
                    Kind::Gpipe | Kind::OneFOneB => others * whole,
                    Kind::Interleaved if m % p == 0 => others * whole / slot as f64,
                    Kind::ZeroBubble if m >= p => others * (f + b - w),
                    Kind::Zbv if m + 1 >= 2 * p => others * f / 2.0,
                    Kind::Async if m >= p => 0.0,
                    _ => continue,
                };
                let schedule = Schedule::new(kind, p, slot, m);
                let length = Simulator::new(&schedule, &[]).unwrap().play(&even(&schedule, [f, b, w])).step_seconds();
                assert!((length - m as f64 * whole - idle).abs() < 1e-9, "{kind} takes {length}");
            }
        }
    }

    #[test]
    fn a_deadlock_is_found() {
        let mut schedule = Schedule::new(Kind::Gpipe, 2, 1, 4);
        schedule.stages[1] = Schedule::new(Kind::OneFOneB, 2, 1, 4).stages.remove(1);
        assert!(Simulator::new(&schedule, &[]).is_some());
        let tight = [(Forward, 0, 1), (Backward, 1, 0)].map(|(pass, from, to)| Room {
            pass,
            from,
            to,
            capacity: 1,
        });
        assert!(Simulator::new(&schedule, &tight).is_none());
    }
}
