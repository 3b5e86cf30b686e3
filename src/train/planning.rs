//! Builds a problem's graphs at the micro-batch sizes that the planner asks for.

use std::num::NonZeroUsize;

use super::error::SetupError;
use super::settings::Precision;
use crate::data::Dataset;
use crate::graph::{Mode, Origin, Port};
use crate::objective::Target;
use crate::optimizer::Optimizer;
use crate::plan::{
    CostModel, Entry, Instrument, MOST_MICRO_BATCHES, Passes, Placement, Plan, PlanError, Planner,
    Workload, micro_batch_sizes,
};
use crate::problem::{self, CountGraph, Length, ObjectiveGraph, Problem, ProblemError, unfit};

type Result<T, E = ProblemError> = std::result::Result<T, E>;

pub struct Planning<'a> {
    pub problem: &'a Problem,
    pub batch_size: usize,
    pub optimizer: &'a Optimizer,
    pub precision: Precision,
    pub deterministic: bool,
    /// Whether some steps are inspected.
    pub inspects: bool,
    /// The tokens that all rows are cut to, if they are.
    pub shortened: Option<usize>,
}

/// What a plan is for, which decides its entries.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Training,
    /// Only the planner's estimates, which need no entry but training.
    Estimate,
    /// Steps of one micro-batch, with probes.
    Probing,
}

/// A problem's graphs in f32, for micro-batches of `rows`.
pub struct Graphs {
    pub rows: usize,
    training: ObjectiveGraph,
    /// The same for shorter rows, longest first.
    shorter: Vec<(Length, ObjectiveGraph)>,
    evaluation: Option<ObjectiveGraph>,
}

impl Planning<'_> {
    /// The plan that `placement` keeps, if that still fits, or else a new one.
    pub fn first_that_fits(
        &self,
        asked: Option<NonZeroUsize>,
        placement: &Placement,
    ) -> Result<(Plan, Graphs), SetupError> {
        if let Some(found) = placement
            .kept
            .as_ref()
            .and_then(|kept| self.plan(kept.micro_batch_size, placement).ok())
        {
            return Ok(found);
        }
        let placement = &placement.afresh();
        let (mut rows, may_shrink) = self.rows(asked, placement)?;
        // Estimates chose the size, but only a compiled plan shows whether it fits.
        loop {
            let outcome = self.plan(rows, placement);
            if !(may_shrink
                && matches!(outcome, Err(SetupError::Plan(PlanError::DoesNotFit { .. }))))
            {
                return outcome;
            }
            let mut sizes = micro_batch_sizes(self.batch_size).into_iter();
            match self.takeable(sizes.find(|&smaller| 4 * smaller <= 3 * rows).unwrap_or(rows)) {
                smaller if smaller < rows => rows = smaller,
                _ => return outcome,
            }
        }
    }

    /// `rows`, or 2 if that is 1 and the model cannot take a single row, as after `squeeze()`.
    fn takeable(&self, rows: usize) -> usize {
        let takes_one = || self.build(1, Mode::Training).is_ok_and(|built| built.mixer.is_none());
        if rows > 1 || takes_one() { rows } else { 2 }
    }

    fn plan(&self, rows: usize, placement: &Placement) -> Result<(Plan, Graphs), SetupError> {
        let count = self.batch_size.div_ceil(rows);
        if count > MOST_MICRO_BATCHES {
            return Err(unfit(
                format!(
                    "`train.batch_size` makes {count} micro-batches of {rows}, and the limit is {MOST_MICRO_BATCHES}"
                ),
                "lower it, or raise `train.micro_batch_size`; both count rows, not tokens",
            ).into());
        }
        let graphs = self.graphs(rows, Purpose::Training)?;
        let plan = self.with_planner(&graphs, &CostModel::default(), Purpose::Training, |x| {
            x.plan(placement)
        })?;
        Ok((plan, graphs))
    }

    /// The micro-batch size, and whether a smaller one would give the same result and is allowed.
    fn rows(
        &self,
        asked: Option<NonZeroUsize>,
        placement: &Placement,
    ) -> Result<(usize, bool), SetupError> {
        let batch = self.batch_size;
        match (asked.map(|rows| rows.get().min(batch)), self.problem.fixed_rows) {
            (Some(rows), Some(fixed)) if rows != fixed.min(batch) => {
                let input = &self.problem.inputs[0].name;
                Err(unfit(
                    format!(
                        "`train.micro_batch_size` is {rows}, but the model's input `{input}` has a fixed batch size of {fixed}"
                    ),
                    "leave `train.micro_batch_size` out, or export the model with a dynamic batch axis",
                ).into())
            }
            (_, Some(rows)) | (Some(rows), None) => Ok((rows, false)),
            // Two rows show whether rows mix. A model that cannot take two may still take one.
            (None, None) => match self.build(2, Mode::Training) {
                Ok(ObjectiveGraph { mixer: Some(_), .. }) => Ok((batch, false)),
                Ok(training) => {
                    let probe = Graphs { rows: 2, training, shorter: Vec::new(), evaluation: None };
                    let best = |planner: &Planner| planner.best_rows(placement);
                    let best =
                        self.with_planner(&probe, &CostModel::default(), Purpose::Estimate, best)?;
                    Ok((self.takeable(best), true))
                }
                Err(error) => {
                    self.build(1, Mode::Training).map(|_| (1, false)).map_err(|_| error.into())
                }
            },
        }
    }

    pub fn graphs(&self, rows: usize, purpose: Purpose) -> Result<Graphs> {
        let (batch, mut training) = (self.batch_size, self.build(rows, Mode::Training)?);
        // A lone row has none to mix with, but its result is still not that of the whole batch.
        if rows == 1 && batch > 1 && self.problem.fixed_rows.is_none() {
            let probe = self.build(2, Mode::Training).ok();
            training.mixer = probe.and_then(|probe| probe.mixer).or(training.mixer);
        }
        if let Some(Origin { node, .. }) =
            training.mixer.as_ref().filter(|_| !batch.is_multiple_of(rows))
        {
            return Err(unfit(
                format!(
                    "the node `{node}` mixes rows, so micro-batches of {rows} cannot be filled up to make a batch of {batch}"
                ),
                "make `train.batch_size` a multiple of `train.micro_batch_size`",
            ));
        }
        let evaluates =
            purpose == Purpose::Training && self.problem.data(Mode::Evaluation).is_some();
        let evaluation = evaluates.then(|| self.build(rows, Mode::Evaluation)).transpose()?;
        // An export may have kept its example's length somewhere, and then takes no other.
        let build = |length: Length| {
            Some((
                length,
                self.problem.build(rows, batch, Mode::Training, Some(length.tokens)).ok()?,
            ))
        };
        let lengths = (purpose == Purpose::Training).then(|| self.problem.shorter_lengths(batch));
        let shorter = lengths.into_iter().flatten().filter_map(build).collect();
        Ok(Graphs { rows, training, shorter, evaluation })
    }

    pub fn with_planner<T>(
        &self,
        graphs: &Graphs,
        cost_model: &CostModel,
        purpose: Purpose,
        ask: impl FnOnce(&Planner) -> T,
    ) -> T {
        let dtype = self.precision.dtype();
        let optimizer = self.optimizer.fitted_to(&graphs.training.graph);
        let workload = Workload {
            entries: &self.entries(graphs, purpose),
            rows: graphs.rows,
            batch_rows: if purpose == Purpose::Probing { graphs.rows } else { self.batch_size },
            weights: self.problem.model.weight_shapes(),
            frozen: &self.problem.frozen,
            optimizer: Some(&optimizer),
            dtype,
            scale_divisor: self.scale_divisor(),
            deterministic: self.deterministic,
        };
        ask(&Planner::new(&workload, cost_model))
    }

    /// In the order that [`Entries`](super::entries::Entries) states.
    fn entries(&self, graphs: &Graphs, purpose: Purpose) -> Vec<Entry> {
        let entry = |built: &ObjectiveGraph, passes| {
            Entry::new(built.graph.in_precision(self.precision.dtype()), passes)
        };
        let shorter = graphs.shorter.iter().map(|(length, built)| (built, length.fits));
        let lengths = Vec::from_iter([(&graphs.training, 1.0)].into_iter().chain(shorter));
        let training = |(index, &(built, fits)): (usize, &(_, f64))| Entry {
            instrument: (purpose == Purpose::Probing).then_some(Instrument::Probes),
            // A batch takes the shortest length that it fits.
            share_of_steps: fits - lengths.get(index + 1).map_or(0.0, |&(_, fits)| fits),
            ..entry(built, Passes::Training)
        };
        let inspection = |&(built, _): &(_, f64)| Entry {
            instrument: Some(Instrument::Taps),
            ..entry(built, Passes::Training)
        };
        let mut entries = Vec::from_iter(lengths.iter().enumerate().map(training));
        entries.extend(graphs.evaluation.iter().map(|built| entry(built, Passes::Forward)));
        if self.inspects && purpose == Purpose::Training {
            entries.extend(lengths.iter().map(inspection));
        }
        entries
    }

    /// A graph gives the sum of its losses, and the loss scale is meant for their mean. So in f16 it
    /// is divided by the most targets that a batch can have, as a power of two, which rounds nothing.
    pub fn scale_divisor(&self) -> Option<f64> {
        let (_, binding) = self.problem.data(Mode::Training)?;
        let in_a_row: usize =
            binding.0.get(&Port::Target).map_or(1, |x| x.row_shape.iter().product());
        let most = (self.batch_size * in_a_row).next_power_of_two();
        (self.precision == Precision::F16).then_some(most as f64)
    }

    fn build(&self, rows: usize, mode: Mode) -> Result<ObjectiveGraph> {
        self.problem.build(rows, self.batch_size, mode, self.shortened)
    }
}

impl Graphs {
    /// The node that makes one row's loss depend on another row.
    pub fn mixer(&self) -> Option<Origin> {
        self.training.mixer.clone()
    }

    pub fn shorter_lengths(&self) -> Vec<usize> {
        self.shorter.iter().map(|(length, _)| length.tokens).collect()
    }

    /// `None` if there is no data for this mode.
    pub fn counts(&self, mode: Mode) -> Option<CountGraph> {
        self.of(mode).map(|built| built.counts.clone())
    }

    fn of(&self, mode: Mode) -> Option<&ObjectiveGraph> {
        if mode == Mode::Training { Some(&self.training) } else { self.evaluation.as_ref() }
    }

    /// Refuses data whose ids, labels or targets these graphs could not take.
    pub fn check_data(&self, problem: &Problem) -> Result<()> {
        self.check(problem, Mode::Training, &problem.training)?;
        problem.evaluation.iter().try_for_each(|data| self.check(problem, Mode::Evaluation, data))
    }

    /// The same for any `data` that has the problem's columns.
    pub fn check(&self, problem: &Problem, mode: Mode, data: &Dataset) -> Result<()> {
        let (built, (_, binding)) =
            self.of(mode).zip(problem.data(mode)).expect("the plan has this mode");
        if mode == Mode::Evaluation && built.counts_filler && !data.rows().is_multiple_of(self.rows)
        {
            return Err(unfit(
                format!(
                    "{} has {} rows, which do not fill micro-batches of {}, and the model's own loss cannot leave rows out",
                    data.files()[0].display(),
                    data.rows(),
                    self.rows,
                ),
                "evaluate on a multiple of `train.micro_batch_size` rows, or end the loss in a sum or a mean over rows",
            ));
        }
        problem::check(built, self.rows, data, binding)?;
        if problem.kind.target() == Some(Target::Probabilities) {
            problem::check_probabilities(data, binding)?;
        }
        Ok(())
    }
}
