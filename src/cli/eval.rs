//! `troupe eval`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use miette::miette;

use super::{Result, failed, open_run, print};
use crate::api::Trainer;
use crate::console::say;
use crate::data::{Dataset, Evaluation, Files};
use crate::job::{Override, require_same_model};
use crate::run::RunAt;
use crate::runtime::Start;

#[derive(Args)]
pub struct Eval {
    /// The run folder; the newest checkpoint unless a step is given.
    #[arg(value_name = "RUN[@STEP]")]
    run: RunAt,
    /// The data to evaluate on [default: the job's `data.eval`].
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
    /// Overrides a key of the run's job, such as `pipeline.devices`.
    #[arg(long = "set", value_name = "TABLE.KEY=VALUE")]
    overrides: Vec<Override>,
}

impl Eval {
    pub fn run(self) -> Result {
        let (mut job, checkpoint) = open_run(&self.run, &self.overrides)?;
        let given = Some(Files::new(self.data)).filter(|files| !files.is_empty());
        let help = "name some with `--data FILE`";
        let asked = given.map(Evaluation::Files).or(job.data.eval.clone());
        let asked =
            asked.ok_or_else(|| miette!(help = help, "the run's job has no evaluation data"))?;

        // Nothing is trained, so no weight needs state, and only a share needs the training data.
        if let Evaluation::Files(files) = asked {
            (job.data.train, job.data.eval) = (files.resolve("--data", Path::new("."))?, None);
        }
        job.data = job.data.resolve(Path::new("."))?;
        (job.pipeline.measure, job.metrics.inspect_every) = (false, None);
        (job.train.patience, job.checkpoint.best) = (None, None);
        job.model.freeze = vec!["*".into()];
        let mut problem = job.problem()?;
        if problem.evaluation.is_none() {
            problem.evaluate_on_training_data();
        }
        let summary = problem.evaluation.as_ref().and_then(Dataset::summary);
        summary.inspect(|summary| say(format_args!("note: {summary}")));
        require_same_model(&checkpoint, &problem.model)?;

        let setup = job.setup(Arc::new(problem), &job.placement_of_one_replica()?)?;
        let record =
            Trainer::unobserved(job, setup, Start::at(&checkpoint)?)?.evaluate().map_err(failed)?;
        print(serde_json::to_string(&record).expect("it holds only numbers"))
    }
}
