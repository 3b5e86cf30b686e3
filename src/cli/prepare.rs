//! `troupe prepare`.

use clap::Args;

use super::{JobArguments, Result, print};
use crate::data::Dataset;
use crate::job::Job;
use crate::model::Init;
use crate::problem::Problem;

#[derive(Args)]
pub struct Prepare {
    #[command(flatten)]
    job: JobArguments,
}

impl Prepare {
    pub fn run(self) -> Result {
        let (_, problem) = open(&self.job)?;
        let reports = reports(&problem.training, problem.evaluation.as_ref());
        match reports.is_empty() {
            true => print("nothing to prepare: safetensors and NumPy columns are used as they are"),
            false => print(reports.join("\n")),
        }
    }
}

/// A job and its data. A Hugging Face model's weights are neither fetched nor read.
pub(super) fn open(arguments: &JobArguments) -> Result<(Job, Problem)> {
    let mut job = Job::resolve(&arguments.job, &arguments.overrides)?;
    if job.model.path.as_ref().is_none_or(|path| path.is_dir()) {
        job.model.init = Init::Random;
    }
    let problem = job.problem()?;
    Ok((job, problem))
}

/// What became of each data set, but for arrays, which are used as they are.
pub fn reports(training: &Dataset, evaluation: Option<&Dataset>) -> Vec<String> {
    let named = ["data.train", "data.eval"].into_iter().zip([Some(training), evaluation]);
    named.filter_map(|(key, data)| Some(format!("{key}: {}", data?.summary()?))).collect()
}
