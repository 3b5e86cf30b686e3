//! `troupe train`.

use std::env;
use std::path::PathBuf;

use clap::Args;
use miette::IntoDiagnostic;

use super::arguments::JobArguments;
use super::output::Result;
use crate::cluster::Launch;
use crate::run::{RunAt, RunFolder};
use crate::runner::{Controls, Outcome, RunOrigin, RunRequest, Runner, Taken};
use crate::runtime::Stop;

#[derive(Args)]
pub struct TrainCommand {
    #[command(flatten)]
    job: JobArguments,
    /// The run folder [default: runs/ and the job file's stem, beside the job file].
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Saves a checkpoint at this step, and stops.
    #[arg(long, value_name = "STEP")]
    stop_after: Option<u64>,
    /// Starts a new run from another run's checkpoint, at that checkpoint's step.
    #[arg(long, value_name = "RUN[@STEP]")]
    from: Option<RunAt>,
    /// Starts a new run at step 0, with only the weights of another run's checkpoint.
    #[arg(long, value_name = "RUN[@STEP]", conflicts_with = "from")]
    weights_from: Option<RunAt>,
    /// Carries a run on although its job or its data has changed.
    #[arg(long)]
    accept_changes: bool,
    /// Writes what each stage does when to trace.json in the run folder, for Perfetto.
    #[arg(long)]
    trace: bool,
}

impl TrainCommand {
    pub fn run(self) -> Result<Outcome> {
        let stop = Stop { after_step: self.stop_after, ..Stop::default() };
        let controls = Controls::catching_signals(stop).into_diagnostic()?;
        let runner = Runner { request: self.request(), controls };
        let Some(launch) = Launch::read(|name| env::var(name).ok())? else { return runner.run() };
        widen_gpu_queues();
        match runner.run_launched(launch)? {}
    }

    fn request(self) -> RunRequest {
        let job_file = &self.job.job;
        let default =
            job_file.with_file_name("runs").join(job_file.file_stem().unwrap_or_default());
        let whole = self.from.map(|run| RunOrigin { run, taken: Taken::Everything });
        let weights = self.weights_from.map(|run| RunOrigin { run, taken: Taken::Weights });
        RunRequest {
            job: self.job.source(),
            folder: RunFolder::new(self.out.unwrap_or(default)),
            origin: whole.or(weights),
            accepts_changes: self.accept_changes,
            traces: self.trace,
        }
    }
}

/// Starts the program again with all of a GPU's 32 work queues, or goes on as it is if it cannot.
///
/// A GPU deals its streams to eight queues unless it is told otherwise before its driver starts, and
/// a pass must not share one with a transfer that waits. So the variable is overridden even
/// where it has been set to 1, as other trainers want it.
fn widen_gpu_queues() {
    const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    #[cfg(unix)]
    if env::var_os(QUEUES).is_none_or(|count| count != "32")
        && crate::device::cuda::has_driver()
        && let Ok(program) = env::current_exe()
    {
        use std::os::unix::process::CommandExt;
        _ = std::process::Command::new(program)
            .args(env::args_os().skip(1))
            .env(QUEUES, "32")
            .exec();
    }
}
