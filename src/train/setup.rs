//! `[train]`, and all that is settled before a device is opened: the length of the run, the
//! micro-batch size, the precision and the plan.

use std::collections::BTreeSet;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::crew::Deployment;
use super::error::{ProblemError, unfit};
use super::feed::Counts;
use super::planning::{Planning, Purpose};
use super::problem::Problem;
use super::profile;
use crate::cluster::Cluster;
use crate::device::{self, Device, cpu};
use crate::graph::{Mode, Origin};
use crate::observe::Outline;
use crate::optimizer::Optimizer;
use crate::plan::{self, Clock, Placement, Plan, ScheduleKind, Site};
use crate::tensor::DType;
use crate::words;

/// A batch's row numbers and schedule are held in memory; a larger one is a slip of the keyboard.
const MOST_ROWS: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Exactly one of `steps`, `epochs` and `tokens` sets the length of the run.
    pub steps: Option<NonZeroU64>,
    pub epochs: Option<f64>,
    pub tokens: Option<f64>,
    pub batch_size: NonZeroUsize,
    pub micro_batch_size: Option<NonZeroUsize>,
    #[serde(default)]
    pub precision: Precision,
    #[serde(default)]
    pub seed: u64,
    /// Picks the rows that a share in `data.eval` holds out, in place of `seed`.
    pub holdout_seed: Option<u64>,
    /// Bit-for-bit repeats on a GPU too, at some cost. The CPU always has them.
    #[serde(default)]
    pub deterministic: bool,
    pub eval_every: Option<NonZeroU64>,
    /// So many evaluations in a row with no gain end the run.
    pub patience: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// bf16 if every device is a GPU that has it, else f32.
    #[default]
    Auto,
    F32,
    Bf16,
    /// With dynamic loss scaling.
    F16,
}

#[derive(Clone)]
pub struct Setup {
    pub problem: Arc<Problem>,
    pub plan: Arc<Plan>,
    pub optimizer: Optimizer,
    pub pipeline: plan::Settings,
    pub steps: u64,
    pub batch_size: usize,
    pub micro_batch_size: usize,
    /// Never `Auto`.
    pub precision: Precision,
    pub seed: u64,
    pub eval_every: Option<NonZeroU64>,
    /// The node that makes one row's loss depend on another row, and so the result on the
    /// micro-batch size.
    pub mixer: Option<Origin>,
    /// The lengths that a batch of labelled text is padded to if it fits one, longest first.
    pub shorter_lengths: Vec<usize>,
    /// Opens a stage's device, on its own thread. A benchmark may put stand-ins here.
    pub open_device: fn(&Plan, usize) -> device::Result<Box<dyn Device>>,
    /// What the loss needs worked out before a step, and before an evaluation.
    pub(super) counts: (Counts, Option<Counts>),
    /// The other processes, if the plan is for several.
    pub(super) cluster: Option<Cluster>,
    placement: Placement,
}

impl Precision {
    /// The type of the activations, once it is not `Auto`.
    pub fn dtype(self) -> DType {
        match self {
            Self::Auto | Self::F32 => DType::F32,
            Self::Bf16 => DType::Bf16,
            Self::F16 => DType::F16,
        }
    }

    /// What it comes to on these devices: never `Auto`.
    pub(super) fn on(self, placement: &Placement) -> Result<Self, ProblemError> {
        match (self, placement.without_bf16()) {
            (Self::Bf16, Some(gpu)) => Err(unfit(
                format!("`train.precision` is bf16, which the {gpu} does not have"),
                "use f16, f32 or auto",
            )),
            (Self::Auto, _) if placement.prefers_bf16() => Ok(Self::Bf16),
            (Self::Auto, _) => Ok(Self::F32),
            (chosen, _) => Ok(chosen),
        }
    }
}

impl Settings {
    /// The seed that picks the held-out rows.
    pub fn seed_of_share(&self) -> u64 {
        self.holdout_seed.unwrap_or(self.seed)
    }

    /// The number of steps in the run.
    pub fn steps(&self, problem: &Problem) -> Result<u64, ProblemError> {
        let batch = self.batch_size.get() as f64;
        let (key, steps) = match (self.steps, self.epochs, self.tokens) {
            (Some(steps), None, None) => return Ok(steps.get()),
            (None, Some(epochs), None) => {
                ("epochs", epochs * problem.training.rows() as f64 / batch)
            }
            (None, None, Some(tokens)) => {
                let length = problem.tokens_per_row.ok_or_else(|| {
                    unfit(
                        "`train.tokens` is set, but the rows are not sequences of tokens",
                        "set `train.steps` or `train.epochs`",
                    )
                })?;
                ("tokens", tokens / length as f64 / batch)
            }
            _ => {
                return Err(unfit(
                    "the length of the run is not clear",
                    "set exactly one of `train.steps`, `train.epochs` and `train.tokens`",
                ));
            }
        };
        match steps.is_finite() && steps > 0.0 {
            // 1.1 × 100 is a hair over 110.
            true => Ok((steps * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64),
            false => Err(unfit(
                format!("`train.{key}` must be a positive number"),
                "it sets the length of the run",
            )),
        }
    }
}

impl Setup {
    /// A plan that trains, and evaluates if there is data for that.
    pub fn new(
        problem: Arc<Problem>,
        settings: &Settings,
        optimizer: Optimizer,
        pipeline: &plan::Settings,
        placement: &Placement,
        inspect_every: Option<NonZeroU64>,
    ) -> Result<Self, ProblemError> {
        let (steps, batch_size) = (settings.steps(&problem)?, settings.batch_size.get());
        if batch_size > MOST_ROWS {
            return Err(unfit(
                format!("`train.batch_size` is past the limit of {MOST_ROWS}"),
                "it counts rows, not tokens",
            ));
        }
        check_batch_memory(&problem, batch_size)?;
        if settings.eval_every.is_some() && problem.evaluation.is_none() {
            return Err(unfit(
                "`train.eval_every` is set, but there is nothing to evaluate on",
                "set `data.eval`",
            ));
        }
        if settings.patience.is_some() && settings.eval_every.is_none() {
            return Err(unfit(
                "`train.patience` counts evaluations, but the run makes none on its way",
                "set `train.eval_every` and `data.eval`",
            ));
        }
        optimizer.check_groups(&Vec::from_iter(problem.model.weight_shapes().keys()))?;
        let precision = settings.precision.on(placement)?;

        let planning = Planning {
            problem: &problem,
            batch_size,
            optimizer: &optimizer,
            precision,
            deterministic: settings.deterministic,
            inspect_every,
            shortened: None,
        };
        let (plan, graphs) = planning.first_that_fits(settings.micro_batch_size, placement)?;
        graphs.check_data(&problem)?;
        let Settings { seed, eval_every, .. } = *settings;
        let mut setup = Self {
            problem: problem.clone(),
            plan: Arc::new(plan),
            optimizer: optimizer.clone(),
            pipeline: pipeline.clone(),
            steps,
            batch_size,
            micro_batch_size: graphs.rows,
            precision,
            seed,
            eval_every,
            mixer: graphs.mixer(),
            shorter_lengths: graphs.shorter_lengths(),
            counts: graphs.counts(),
            open_device,
            cluster: None,
            placement: placement.clone(),
        };
        if pipeline.measure && placement.kept.as_ref() != Some(&setup.plan.choice) {
            let clock = profile::measure(&setup).map_err(Box::new)?;
            let placement = placement.afresh().with_layout(setup.plan.choice.layout);
            let plan = planning
                .with_planner(&graphs, &clock, Purpose::Training, |x| x.plan(&placement))?;
            setup.plan = Arc::new(plan);
        }
        Ok(setup)
    }

    /// For one of the processes that the plan was made for.
    pub fn in_cluster(self, cluster: Option<&Cluster>) -> Self {
        Self { cluster: cluster.cloned(), ..self }
    }

    /// How many of the job's devices have no stage, and how many there are.
    pub fn idle_devices(&self) -> [usize; 2] {
        let offered = BTreeSet::from_iter(self.placement.offered());
        let used = BTreeSet::from_iter(self.plan.stages.iter().map(|stage| stage.site()));
        [offered.difference(&used).count(), offered.len()]
    }

    /// For each schedule: the estimated seconds of a step, the idle share, and whether it fits.
    pub fn schedules(&self) -> Result<Vec<(ScheduleKind, f64, f64, bool)>, ProblemError> {
        let (planning, clock) = (self.planning(), Clock::default());
        let graphs = planning.graphs(self.micro_batch_size, Purpose::Estimate)?;
        let placement = self.placement.with_layout(self.plan.choice.layout);
        Ok(planning.with_planner(&graphs, &clock, Purpose::Estimate, |x| x.schedules(&placement)))
    }

    /// For the watcher of a run that has done `first_step` steps.
    pub fn outline(&self, first_step: u64) -> Outline {
        let dtype = self.precision.dtype();
        // Another process's devices count as being like this one's first.
        let like =
            |site: Site| if site.rank == 0 { site } else { self.plan.stages[0].site() }.device;
        let sites = BTreeSet::from_iter(self.plan.stages.iter().map(|stage| stage.site()));
        Outline {
            plan: self.plan.clone(),
            model: self.problem.model.name(),
            precision: dtype,
            first_step,
            total_steps: self.steps,
            peak_flops_per_second: sites
                .into_iter()
                .map(|x| like(x).peak_flops_per_second(dtype))
                .sum(),
        }
    }

    /// The number of the shortest length that fits these training rows: 0 for the data's own.
    pub(super) fn length_for(&self, rows: &[usize]) -> usize {
        let tokens = |&row: &usize| self.problem.training.real_tokens(&[row]);
        let fits = |&length: &usize| rows.iter().all(|row| tokens(row) <= Some(length));
        self.shorter_lengths.partition_point(fits)
    }

    /// The tokens of the length with this number, unless it is the data's own.
    pub(super) fn shorter(&self, length: usize) -> Option<usize> {
        length.checked_sub(1).map(|index| self.shorter_lengths[index])
    }

    /// The same split with probes, for steps of one micro-batch of the length with this number.
    pub(super) fn probed(&self, length: usize) -> Result<Self, ProblemError> {
        let planning = Planning { shortened: self.shorter(length), ..self.planning() };
        let placement = self.placement.repeating(&self.plan.choice);
        let graphs = planning.graphs(self.micro_batch_size, Purpose::Probing)?;
        let plan = planning
            .with_planner(&graphs, &Clock::default(), Purpose::Probing, |x| x.plan(&placement))?;
        Ok(Self { plan: Arc::new(plan), ..self.clone() })
    }

    pub(super) fn scale_divisor(&self) -> Option<f64> {
        self.planning().scale_divisor()
    }

    pub(super) fn deployment(&self) -> Deployment {
        let (plan, model) = (self.plan.clone(), self.problem.model.clone());
        Deployment { plan, model, open_device: self.open_device, cluster: self.cluster.clone() }
    }

    pub(super) fn planning(&self) -> Planning<'_> {
        let Self { batch_size, ref optimizer, precision, .. } = *self;
        Planning {
            problem: &self.problem,
            batch_size,
            optimizer,
            precision,
            deterministic: self.plan.stages[0].deterministic,
            inspect_every: self.plan.stages[0].inspect_every,
            shortened: None,
        }
    }
}

/// A whole batch lies in host memory, whatever the micro-batch size, and the next one beside it.
fn check_batch_memory(problem: &Problem, batch_size: usize) -> Result<(), ProblemError> {
    let sources =
        problem.data(Mode::Training).into_iter().flat_map(|(_, binding)| binding.0.values());
    let row_bytes = sources.map(|x| x.row_shape.iter().product::<usize>() * x.dtype.bytes());
    let needed = (row_bytes.sum::<usize>() as u64).saturating_mul(2 * batch_size as u64);
    let free = cpu::free_bytes();
    if needed <= free {
        return Ok(());
    }
    let [needed, free] = [needed, free].map(words::bytes);
    Err(unfit(
        format!(
            "two batches of {batch_size} rows take {needed} of host memory, and {free} is free"
        ),
        "lower `train.batch_size`, which counts rows, not tokens",
    ))
}

pub(super) fn open_device(plan: &Plan, stage: usize) -> device::Result<Box<dyn Device>> {
    let stage = &plan.stages[stage];
    let mut device = stage.processor.device.open(stage.processor.cpu_threads)?;
    if stage.deterministic {
        device.require_determinism();
    }
    Ok(device)
}
