//! `troupe plan`.

use clap::Args;
use indicatif::BinaryBytes;
use serde::Serialize;

use super::{JobArguments, Result, notes, print};
use crate::console::say;
use crate::format::duration;
use crate::job::Job;
use crate::plan::{Choice, HypotheticalGpus, Placement, Report};
use crate::run::{OnDisk, RunFolder};
use crate::train::{Precision, Setup};

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    job: JobArguments,
    /// Prints the whole plan as JSON.
    #[arg(long)]
    json: bool,
    /// Plans for GPUs that are not here, such as 8x80GiB.
    #[arg(long, value_name = "COUNTxMEMORY")]
    devices: Option<HypotheticalGpus>,
    /// Prints the first rows of text that training reads, as the model sees them, and no plan.
    #[arg(long, value_name = "N")]
    show_rows: Option<usize>,
}

/// The plan, with what the job adds to it.
#[derive(Serialize)]
pub struct Overview {
    #[serde(flatten)]
    report: Report,
    /// Pairs of an embedding table and the exporter's transposed copy of it, which train apart.
    untied: Vec<(String, String)>,
    precision: Precision,
    micro_batch_size: usize,
    steps: u64,
    /// The most that the run folder takes at once.
    disk_bytes: u64,
    /// A hash of what the plan was made for.
    basis: String,
}

impl Plan {
    pub fn run(self) -> Result {
        if let Some(count) = self.show_rows {
            return super::rows::show(&self.job, count, self.json);
        }
        let mut basis = String::new();
        let (job, setup) = self.job.prepare_on(|job| {
            job.pipeline.measure &= self.devices.is_none();
            let placement = match self.devices {
                Some(gpus) => Placement::hypothetical(&job.pipeline, &job.stages, gpus)?,
                None => job.placement()?,
            };
            basis = job.plan_basis(&placement);
            Ok(placement)
        })?;
        setup.optimizer.schedule.check_length(setup.steps)?;
        let overview = Overview::new(&job, &setup, basis);
        if self.json {
            notes(&setup).iter().for_each(say);
            return print(overview.to_json());
        }

        let Overview { report, micro_batch_size, steps, disk_bytes, .. } = overview;
        let Report { schedule, micro_batches, step_seconds, idle_share, .. } = report;
        print(format_args!(
            "{report}\n{schedule} over {micro_batches} micro-batch{}: \
             F forward, B backward, W weight gradients, . idle\n{}",
            if micro_batches == 1 { "" } else { "es" },
            setup.plan.drawing()
        ))?;
        print("schedule      idle    a step, at nominal speeds and its own best cuts")?;
        for (kind, seconds, idle, fits) in setup.schedules()? {
            let remark = if fits { "" } else { "  would not fit" };
            print(format_args!(
                "{:<11} {:>5.1}% {:>9}{remark}",
                kind.to_string(),
                100.0 * idle,
                duration(seconds)
            ))?;
        }

        let length = match step_seconds * steps as f64 {
            seconds @ ..3600.0 => duration(seconds),
            seconds => format!("{:.1} hours", seconds / 3600.0),
        };
        let precision = setup.precision.dtype();
        let speeds = if job.pipeline.measure { "measured" } else { "nominal" };
        print(format_args!(
            "\n{steps} steps of {} rows, {micro_batch_size} to a micro-batch, in {precision}\n\
             at {speeds} speeds, {} a step, {:.0}% of it idle: about {length} in all\n\
             up to {} of disk",
            setup.batch_size,
            duration(step_seconds),
            100.0 * idle_share,
            BinaryBytes(disk_bytes),
        ))?;
        notes(&setup).iter().try_for_each(print)?;
        let replicas = (report.replicas > 1)
            .then(|| format!("# Set pipeline.replicas = {} too.\n", report.replicas));
        print(format_args!(
            "\n# To keep this split, put these in place of pipeline.stages and pipeline.devices.\n{}{}",
            replicas.unwrap_or_default(),
            report.stage_tables().trim_end()
        ))
    }
}

impl Overview {
    pub fn new(job: &Job, setup: &Setup, basis: String) -> Self {
        let Setup { precision, micro_batch_size, steps, .. } = *setup;
        let (model, report) = (&setup.problem.model, setup.plan.report());
        let disk_bytes = disk_bytes(job, setup, 0, OnDisk::default());
        Self {
            report,
            untied: model.untied(),
            precision,
            micro_batch_size,
            steps,
            disk_bytes,
            basis,
        }
    }

    /// The choices of the run's own plan, if that was made for the same job and devices.
    pub fn kept_choice(folder: &RunFolder, basis: &str) -> Option<Choice> {
        let mut plan: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.plan()).ok()?).ok()?;
        (plan.get("basis")? == basis).then(|| serde_json::from_value(plan["choice"].take()).ok())?
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it holds only names and numbers")
    }
}

/// The most that a run folder grows by, from `step` on.
pub fn disk_bytes(job: &Job, setup: &Setup, step: u64, on_disk: OnDisk) -> u64 {
    /// How many times longer than its estimate a step may take, on an old or a busy device.
    const SLACK: f64 = 10.0;
    let added =
        job.checkpoint.most_added(step..setup.steps, on_disk, SLACK * setup.plan.step_seconds);
    setup.problem.model.written_bytes(setup.precision.dtype())
        + added * setup.plan.checkpoint_bytes()
}
