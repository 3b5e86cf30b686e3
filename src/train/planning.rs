//! Builds a problem's graphs at the micro-batch sizes that the planner asks for.

use std::cell::OnceCell;
use std::num::NonZeroUsize;

use super::entries::EntryKind;
use super::error::SetupError;
use super::settings::Precision;
use crate::data::Dataset;
use crate::graph::{Mode, Op, Origin, Port, Value};
use crate::objective::Target;
use crate::optimizer::Optimizer;
use crate::plan::{
    CostModel, Entry, Instrument, MOST_MICRO_BATCHES, Passes, Placement, Plan, PlanError, Planner,
    Workload, micro_batch_sizes,
};
use crate::problem::{
    self, Capacity, CountGraph, Length, Narrowing, ObjectiveGraph, Problem, ProblemError, unfit,
};

type Result<T, E = ProblemError> = std::result::Result<T, E>;

/// Tensor groups and sharded weights talk within every layer, so each must gain more than this.
const WORTH_DIVIDING: f64 = 1.05;

pub struct Planning<'a> {
    pub problem: &'a Problem,
    pub batch_size: usize,
    pub optimizer: &'a Optimizer,
    pub precision: Precision,
    pub deterministic: bool,
    /// The devices that share each layer.
    pub tensor: usize,
    /// Whether the planner may choose more of them.
    pub may_divide: bool,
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
    /// The same with heads for few targets, smallest first.
    few_targets: Vec<(Capacity, ObjectiveGraph)>,
    evaluation: Option<ObjectiveGraph>,
}

/// The choices that are made before the stages and the replicas.
#[derive(Clone, Copy, PartialEq)]
struct Mesh {
    tensor: usize,
    /// If not, they are sharded only where the job says so or nothing else fits.
    shards_weights: bool,
}

/// Gives [`Planning::probe`], which is built on first use, unless the model cannot take two rows.
type Probe<'a> = &'a dyn Fn() -> Option<&'a Graphs>;

impl Mesh {
    fn on(self, placement: &Placement) -> Placement {
        let placement = placement.with_tensor(self.tensor);
        placement.sharding_weights().filter(|_| self.shards_weights).unwrap_or(placement)
    }
}

impl Planning<'_> {
    /// As [`Self::first_that_fits`], with the size of tensor groups and the sharding of weights chosen
    /// too if those are open.
    pub fn with_best_mesh(
        &self,
        asked: Option<NonZeroUsize>,
        placement: &Placement,
    ) -> Result<(Plan, Graphs), SetupError> {
        let built = OnceCell::new();
        let probe = || built.get_or_init(|| self.probe().ok()).as_ref();
        let fitting = |mesh: Mesh| {
            Self { tensor: mesh.tensor, ..*self }.first_that_fits(
                asked,
                &mesh.on(placement),
                &probe,
            )
        };
        let plain = Mesh { tensor: placement.tensor, shards_weights: false };
        let allowed = |tensor| if self.may_divide { tensor } else { placement.tensor };
        let kept = placement.kept_tensor().map(|tensor| Mesh { tensor: allowed(tensor), ..plain });
        let best = |others: &Placement| self.best_mesh(asked, [placement, others], &probe);
        // Estimates are rough for a plan that streams, so they favour no mesh that would.
        let first = kept.unwrap_or_else(|| best(&placement.without_streaming()));
        let outcome = fitting(first);
        let other = match &outcome {
            Ok((plan, _)) if plan.offloads() && placement.kept.is_none() => plain,
            // Estimates chose the mesh, perhaps for more memory than there is now.
            Err(SetupError::Plan(PlanError::DoesNotFit { .. })) => {
                Some(best(placement)).filter(|&best| best != first).unwrap_or(plain)
            }
            _ => first,
        };
        match (outcome, (other != first).then(|| fitting(other))) {
            (Ok(one), Some(Ok(two)))
                if WORTH_DIVIDING * one.0.step_seconds < two.0.step_seconds =>
            {
                Ok(one)
            }
            (_, Some(Ok(other))) => Ok(other),
            (outcome, _) => outcome,
        }
    }

    /// The mesh with the shortest estimated step. The first of the `placements` is for the plainest mesh,
    /// and the second for all others.
    fn best_mesh(
        &self,
        asked: Option<NonZeroUsize>,
        placements: [&Placement; 2],
        probe: Probe,
    ) -> Mesh {
        let [placement, for_others] = placements.map(Placement::afresh);
        let mut sizes = placement.tensor_sizes();
        let plain = Mesh { tensor: sizes[0], shards_weights: false };
        let mut best = (plain, f64::INFINITY);
        let Some(Some(probe)) = (sizes.len() > 1).then(probe) else { return best.0 };
        // cuDNN's masks depend on how the heads are divided, and the planner must not change a result.
        let drops = |x: Value| matches!(x.op(), Op::Attention(it) if it.dropout.is_some());
        if !self.may_divide || probe.training.graph.live().into_iter().any(drops) {
            sizes.truncate(1);
        }
        let whole = probe.mixer().map(|_| self.batch_size);
        let rows = asked.map(|rows| rows.get().min(self.batch_size)).or(whole);
        let sharding =
            [false, true].into_iter().take(1 + usize::from(placement.sharding_weights().is_some()));
        for tensor in sizes {
            let compare = |planner: &Planner| {
                for mesh in sharding.clone().map(|shards_weights| Mesh { tensor, shards_weights }) {
                    let placement = mesh.on(if mesh == plain { &placement } else { &for_others });
                    if let Ok(Some((_, seconds))) = planner.best_step(&placement, rows)
                        && WORTH_DIVIDING * seconds < best.1
                    {
                        best = (mesh, seconds);
                    }
                }
            };
            Self { tensor, ..*self }.with_planner(
                probe,
                &CostModel::default(),
                Purpose::Estimate,
                compare,
            );
            if best.1.is_finite() && best.0.tensor != tensor {
                break;
            }
        }
        best.0
    }

    /// A graph of two rows, which shows whether rows mix, and from which other sizes are estimated.
    fn probe(&self) -> Result<Graphs> {
        let training = self.build(2, Mode::Training)?;
        let (shorter, few_targets) = (Vec::new(), Vec::new());
        Ok(Graphs { rows: 2, training, shorter, few_targets, evaluation: None })
    }

    /// The plan that `placement` keeps, if that still fits, or else a new one.
    fn first_that_fits(
        &self,
        asked: Option<NonZeroUsize>,
        placement: &Placement,
        probe: Probe,
    ) -> Result<(Plan, Graphs), SetupError> {
        if let Some(found) = placement
            .kept
            .as_ref()
            .and_then(|kept| self.plan(kept.micro_batch_size, placement).ok())
        {
            return Ok(found);
        }
        let placement = &placement.afresh();
        let (mut rows, is_free) = self.rows(asked, placement, probe)?;
        // Estimates chose the size, but only a compiled plan shows whether it fits.
        loop {
            let outcome = self.plan(rows, placement);
            match outcome {
                Ok(found) if is_free => return Ok(self.enlarged(found, placement)),
                Err(SetupError::Plan(PlanError::DoesNotFit { .. })) if is_free => {}
                _ => return outcome,
            }
            let mut sizes = micro_batch_sizes(self.batch_size).into_iter();
            match self.takeable(sizes.find(|&smaller| 4 * smaller <= 3 * rows).unwrap_or(rows)) {
                smaller if smaller < rows => rows = smaller,
                _ => return outcome,
            }
        }
    }

    /// Each micro-batch fetches what is offloaded again, and estimates are rough about how much of
    /// that shows. So a plan that streams tries twice the rows, for as long as that gains.
    fn enlarged(&self, mut best: (Plan, Graphs), placement: &Placement) -> (Plan, Graphs) {
        while best.0.offloads()
            && best.0.schedule.micro_batches > 1
            && let Ok(larger) = self.plan((2 * best.1.rows).min(self.batch_size), placement)
            && larger.0.is_worth_more_memory_than(&best.0)
        {
            best = larger;
        }
        best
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

    /// The micro-batch size, and whether another would give the same result and is allowed.
    fn rows(
        &self,
        asked: Option<NonZeroUsize>,
        placement: &Placement,
        probe: Probe,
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
            // A model that cannot take two rows may still take one.
            (None, None) => match probe() {
                Some(probe) if probe.mixer().is_some() => Ok((batch, false)),
                Some(probe) => {
                    let best = |planner: &Planner| planner.best_rows(placement);
                    let best =
                        self.with_planner(probe, &CostModel::default(), Purpose::Estimate, best)?;
                    Ok((self.takeable(best), true))
                }
                None => {
                    let built =
                        self.build(1, Mode::Training).or_else(|_| self.build(2, Mode::Training));
                    Ok(built.map(|_| (1, false))?)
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
        let narrowed = |narrowing| self.problem.build(rows, batch, Mode::Training, narrowing).ok();
        let at_length = |length: Length| {
            Some((length, narrowed(Narrowing { shortened: Some(length.tokens), capacity: None })?))
        };
        let at_capacity = |capacity: Capacity| {
            Some((
                capacity,
                narrowed(Narrowing { shortened: None, capacity: Some(capacity.targets) })?,
            ))
        };
        let trains = purpose == Purpose::Training;
        let lengths = trains.then(|| self.problem.shorter_lengths(batch));
        let shorter = Vec::from_iter(lengths.into_iter().flatten().filter_map(at_length));
        let capacities = (trains && shorter.is_empty()).then(|| self.problem.capacities(rows));
        let few_targets = capacities.into_iter().flatten().filter_map(at_capacity).collect();
        Ok(Graphs { rows, training, shorter, few_targets, evaluation })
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
        let kinds = graphs.entry_kinds(self.inspects && purpose == Purpose::Training);
        let workload = Workload {
            is_fp8: self.precision == Precision::Fp8,
            entries: &Vec::from_iter(
                kinds.into_iter().map(|kind| self.entry(graphs, kind, purpose)),
            ),
            rows: graphs.rows,
            batch_rows: if purpose == Purpose::Probing { graphs.rows } else { self.batch_size },
            weights: self.problem.model.weight_shapes(),
            frozen: &self.problem.frozen,
            quantized: self.problem.model.quantized(),
            optimizer: Some(&optimizer),
            dtype,
            scale_divisor: self.scale_divisor(),
            deterministic: self.deterministic,
            tensor: self.tensor,
        };
        ask(&Planner::new(&workload, cost_model))
    }

    fn entry(&self, graphs: &Graphs, kind: EntryKind, purpose: Purpose) -> Entry {
        let entry = |built: &ObjectiveGraph, passes| {
            Entry::new(built.graph.in_precision(self.precision.dtype()), passes)
        };
        let shorter = |length: usize| length.checked_sub(1).map(|index| graphs.shorter.get(index));
        let at_length =
            |length| shorter(length).flatten().map_or(&graphs.training, |(_, built)| built);
        let fits =
            |length| shorter(length).map_or(1.0, |x| x.map_or(0.0, |(length, _)| length.fits));
        match kind {
            EntryKind::Training { length } => {
                let with_few_targets: f64 = graphs.few_targets.iter().map(|(x, _)| x.share).sum();
                Entry {
                    instrument: (purpose == Purpose::Probing).then_some(Instrument::Probes),
                    // A batch takes the shortest length that it fits.
                    share_of_steps: fits(length) - fits(length + 1) - with_few_targets,
                    ..entry(at_length(length), Passes::Training)
                }
            }
            EntryKind::FewTargets { capacity } => {
                let found = graphs.few_targets.iter().find(|(x, _)| x.targets == capacity);
                let (capacity, built) = found.expect("it was built");
                Entry { share_of_steps: capacity.share, ..entry(built, Passes::Training) }
            }
            EntryKind::Evaluation => {
                entry(graphs.evaluation.as_ref().expect("it was built"), Passes::Forward)
            }
            EntryKind::Inspection { length } => Entry {
                instrument: Some(Instrument::Taps),
                ..entry(at_length(length), Passes::Training)
            },
        }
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
        self.problem.build(
            rows,
            self.batch_size,
            mode,
            Narrowing { shortened: self.shortened, capacity: None },
        )
    }
}

impl Graphs {
    /// The entries of a plan for these graphs, in order.
    pub fn entry_kinds(&self, inspects: bool) -> Vec<EntryKind> {
        let lengths = 0..=self.shorter.len();
        let mut kinds =
            Vec::from_iter(lengths.clone().map(|length| EntryKind::Training { length }));
        kinds.extend(
            self.few_targets.iter().map(|(x, _)| EntryKind::FewTargets { capacity: x.targets }),
        );
        kinds.extend(self.evaluation.as_ref().map(|_| EntryKind::Evaluation));
        kinds.extend(lengths.filter(|_| inspects).map(|length| EntryKind::Inspection { length }));
        kinds
    }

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
