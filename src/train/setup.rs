//! All that is settled before a device is opened: the length of the run, the
//! micro-batch size, the precision and the plan.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::entries::Entries;
use super::error::SetupError;
use super::planning::{Planning, Purpose};
use super::settings::{Precision, Settings};
use crate::cluster::Cluster;
use crate::data::Dataset;
use crate::device::{self, Device, cpu};
use crate::format;
use crate::graph::{Mode, Origin};
use crate::observe::RunInfo;
use crate::optimizer::Optimizer;
use crate::plan::{self, CostModel, Placement, Plan, ScheduleEstimate, Site};
use crate::problem::{BatchBuilder, CountGraph, Problem, ProblemError, unfit};
use crate::runtime::{Deployment, Rehearsal, Start, Timing, TrainError, open_device};

/// A batch's row numbers and schedule are held in memory; a larger one is a typing error.
const MOST_ROWS: usize = 1 << 24;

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
    pub(crate) entries: Entries,
    /// What the loss needs worked out before a step, and before an evaluation.
    pub(crate) training_counts: CountGraph,
    pub(crate) evaluation_counts: Option<CountGraph>,
    /// The other processes, if the plan is for several.
    pub(crate) cluster: Option<Cluster>,
    placement: Placement,
}

/// How many devices a job offers, and how many of those have no stage.
pub struct DeviceCounts {
    pub offered: usize,
    pub idle: usize,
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
    ) -> Result<Self, SetupError> {
        let (steps, batch_size) = (settings.steps(&problem)?, settings.batch_size.get());
        if batch_size > MOST_ROWS {
            return Err(unfit(
                format!("`train.batch_size` is past the limit of {MOST_ROWS}"),
                "it counts rows, not tokens",
            )
            .into());
        }
        check_batch_memory(&problem, batch_size)?;
        if settings.eval_every.is_some() && problem.evaluation.is_none() {
            return Err(unfit(
                "`train.eval_every` is set, but there is nothing to evaluate on",
                "set `data.eval`",
            )
            .into());
        }
        if settings.patience.is_some() && settings.eval_every.is_none() {
            return Err(unfit(
                "`train.patience` counts evaluations, but the run makes none on its way",
                "set `train.eval_every` and `data.eval`",
            )
            .into());
        }
        optimizer.check_groups(&Vec::from_iter(problem.model.weight_shapes().keys()))?;
        let precision = settings.precision.on(placement)?;
        let may_divide = match check_tensor_parallelism(precision, &optimizer) {
            Err(refusal) if placement.tensor > 1 => return Err(refusal.into()),
            verdict => verdict.is_ok(),
        };

        let mut planning = Planning {
            problem: &problem,
            batch_size,
            optimizer: &optimizer,
            precision,
            deterministic: settings.deterministic,
            tensor: placement.tensor,
            may_divide,
            inspects: inspect_every.is_some(),
            shortened: None,
        };
        let (plan, graphs) = planning.with_best_mesh(settings.micro_batch_size, placement)?;
        planning.tensor = plan.choice.layout.tensor;
        let placement = &placement.with_tensor(planning.tensor);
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
            entries: Entries {
                kinds: graphs.entry_kinds(inspect_every.is_some()).into(),
                inspect_every,
            },
            training_counts: graphs.counts(Mode::Training).expect("there is training data"),
            evaluation_counts: graphs.counts(Mode::Evaluation),
            open_device,
            cluster: None,
            placement: placement.clone(),
        };
        if pipeline.measure && placement.kept.as_ref() != Some(&setup.plan.choice) {
            let cost_model = setup.measure().map_err(Box::new)?;
            let placement = placement.afresh().with_layout(setup.plan.choice.layout);
            let plan = planning
                .with_planner(&graphs, &cost_model, Purpose::Training, |x| x.plan(&placement))?;
            setup.plan = Arc::new(plan);
        }
        Ok(setup)
    }

    /// For one of the processes that the plan was made for.
    pub fn in_cluster(self, cluster: Option<&Cluster>) -> Self {
        Self { cluster: cluster.cloned(), ..self }
    }

    pub fn device_counts(&self) -> DeviceCounts {
        let offered = BTreeSet::from_iter(self.placement.offered());
        let used = BTreeSet::from_iter(self.plan.stages.iter().map(|stage| stage.site()));
        DeviceCounts { offered: offered.len(), idle: offered.difference(&used).count() }
    }

    /// An estimate for each schedule, with the plan's layout.
    pub fn schedules(&self) -> Result<Vec<ScheduleEstimate>, ProblemError> {
        let (planning, cost_model) = (self.planning(), CostModel::default());
        let graphs = planning.graphs(self.micro_batch_size, Purpose::Estimate)?;
        let placement = self.placement.with_layout(self.plan.choice.layout);
        Ok(planning
            .with_planner(&graphs, &cost_model, Purpose::Estimate, |x| x.schedules(&placement)))
    }

    /// For those who observe a run that has done `first_step` steps.
    pub fn run_info(&self, first_step: u64) -> RunInfo {
        let dtype = self.precision.dtype();
        // Another process's devices count as being like this one's first.
        let like =
            |site: Site| if site.rank == 0 { site } else { self.plan.stages[0].site() }.device;
        let sites = BTreeSet::from_iter(self.plan.stages.iter().map(|stage| stage.site()));
        RunInfo {
            plan: self.plan.clone(),
            model: self.problem.model.name(),
            precision: self.precision.to_string(),
            decodes_images: self.problem.training.is_decoded(),
            first_step,
            total_steps: self.steps,
            peak_flops_per_second: sites
                .into_iter()
                .map(|x| like(x).peak_flops_per_second(dtype))
                .sum(),
        }
    }

    /// Times each task of the first micro-batch and of an update, `rounds` times.
    pub fn profile(&self, rounds: usize) -> Result<Vec<Timing<'_>>, TrainError> {
        self.rehearsal()?.timings(rounds)
    }

    fn measure(&self) -> Result<CostModel, TrainError> {
        self.rehearsal()?.cost_model()
    }

    fn rehearsal(&self) -> Result<Rehearsal<'_>, TrainError> {
        let data = &self.problem.training;
        let rows = Vec::from_iter((0..self.micro_batch_size).map(|row| row % data.rows()));
        let builder = self.builder(data, Mode::Training, 0);
        let counts = self.training_counts.for_batch(builder, &rows, self.batch_size)?;
        let inputs = builder.micro_batches(&rows, &counts, |_, _| true)?.remove(0);
        Rehearsal::new(&self.plan, &self.deployment(), &self.pipeline, inputs)
    }

    pub(super) fn builder<'a>(
        &'a self,
        data: &'a Dataset,
        mode: Mode,
        key: i64,
    ) -> BatchBuilder<'a> {
        let (_, binding) = self.problem.data(mode).expect("the mode has data");
        BatchBuilder { data, binding, size: self.micro_batch_size, key, mode }
    }

    /// The number of the shortest length that fits these training rows: 0 for the data's own.
    pub(crate) fn length_for(&self, rows: &[usize]) -> usize {
        let tokens = |&row: &usize| self.problem.training.real_tokens(&[row]);
        let fits = |&length: &usize| rows.iter().all(|row| tokens(row) <= Some(length));
        self.shorter_lengths.partition_point(fits)
    }

    /// The same split with probes, for steps of one micro-batch whose rows may be `shortened`.
    pub(crate) fn probed(&self, shortened: Option<usize>) -> Result<Self, SetupError> {
        let planning = Planning { shortened, ..self.planning() };
        let placement = self.placement.repeating(&self.plan.choice);
        let graphs = planning.graphs(self.micro_batch_size, Purpose::Probing)?;
        let plan =
            planning.with_planner(&graphs, &CostModel::default(), Purpose::Probing, |x| {
                x.plan(&placement)
            })?;
        Ok(Self { plan: Arc::new(plan), ..self.clone() })
    }

    /// `start`, with the position that follows from this job's optimizer and precision.
    pub(crate) fn fitted(&self, start: Start) -> Start {
        start.fitted_to(self.optimizer.state(), self.scale_divisor().is_some())
    }

    pub(crate) fn scale_divisor(&self) -> Option<f64> {
        self.planning().scale_divisor()
    }

    pub(crate) fn deployment(&self) -> Deployment {
        let (plan, model) = (self.plan.clone(), self.problem.model.clone());
        Deployment { plan, model, open_device: self.open_device, cluster: self.cluster.clone() }
    }

    pub(crate) fn planning(&self) -> Planning<'_> {
        let Self { batch_size, ref optimizer, precision, .. } = *self;
        Planning {
            problem: &self.problem,
            batch_size,
            optimizer,
            precision,
            deterministic: self.plan.stages[0].deterministic,
            tensor: self.placement.tensor,
            may_divide: false,
            inspects: self.entries.inspect_every.is_some(),
            shortened: None,
        }
    }
}

/// Refuses the formats whose rounding would depend on how a weight is divided.
fn check_tensor_parallelism(
    precision: Precision,
    optimizer: &Optimizer,
) -> Result<(), ProblemError> {
    let (setting, instead) = if precision == Precision::Fp8 {
        ("`train.precision = \"fp8\"`", "train in bf16")
    } else if optimizer.is_stochastic() {
        ("`optimizer.state = \"8bit\"` or `optimizer.master = \"bf16\"`", "keep both in f32")
    } else {
        return Ok(());
    };
    Err(unfit(
        format!(
            "`pipeline.tensor` cannot be combined with {setting}: dividing a weight would change how it is rounded"
        ),
        format!("{instead}, or split the model with `pipeline.stages`"),
    ))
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
    let [needed, free] = [needed, free].map(format::bytes);
    Err(unfit(
        format!(
            "two batches of {batch_size} rows take {needed} of host memory, and {free} is free"
        ),
        "lower `train.batch_size`, which counts rows, not tokens",
    ))
}
