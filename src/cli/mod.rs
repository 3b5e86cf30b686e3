//! The commands. Results go to stdout, and everything else to stderr.

mod doctor;
mod eval;
mod export;
mod init;
mod inspect;
mod launched;
mod origin;
mod plan;
mod prepare;
mod profile;
mod report;
mod rows;
mod sample;
mod signals;
mod train;
mod verify;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, Parser};
use miette::miette;

use crate::api::Error;
use crate::console::say;
use crate::format::printable;
use crate::job::{Job, Override};
use crate::plan::Placement;
use crate::run::{Checkpoint, RunAt};
use crate::train::Setup;

/// Trains an ONNX or Hugging Face model through a pipeline of stages, on CPUs or GPUs.
#[derive(Parser)]
#[command(name = "troupe", version)]
enum Command {
    /// Writes a small complete project: a job file, a model and real data.
    Init(init::Init),
    /// Trains, or carries on from the run folder's newest checkpoint.
    Train(train::Train),
    /// Trains nothing; shows the weights, cuts, schedule, memory, disk, steps and time.
    Plan(plan::Plan),
    /// Runs a few steps split and unsplit, and compares the losses and weights.
    Verify(verify::Verify),
    /// Tokenises a job's text into the cache, with no GPU. `train` does so too when needed.
    Prepare(prepare::Prepare),
    /// Times each kernel, and lists them by their share of a step.
    Profile(profile::Profile),
    /// Shows each layer's values and each weight's update, at a step that was inspected.
    Inspect(inspect::Inspect),
    /// Evaluates a checkpoint, and prints one JSON object.
    Eval(eval::Eval),
    /// Generates text with a checkpoint of a language model.
    Sample(sample::Sample),
    /// Writes a checkpoint as a model.
    Export(export::Export),
    /// Writes a run's curves, stages and timeline as one HTML file.
    Report(report::Report),
    /// Shows the devices, libraries and links found, and how to get what is missing.
    Doctor,
}

/// Runs the command line, and returns the exit status.
pub fn main() -> i32 {
    let result = match Command::parse() {
        Command::Init(command) => command.run(),
        Command::Train(command) => command.run(),
        Command::Plan(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Prepare(command) => command.run(),
        Command::Profile(command) => command.run(),
        Command::Inspect(command) => command.run(),
        Command::Eval(command) => command.run(),
        Command::Sample(command) => command.run(),
        Command::Export(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Doctor => doctor::run(),
    };
    let (status, failure) = result.map_or_else(Exit::into_parts, |()| (0, None));
    failure.inspect(|failure| say(format_args!("error: {failure}")));
    status
}

/// Why a command did not simply finish.
enum Exit {
    /// The job, the model or the data cannot be used. Any error is this, unless it is marked.
    Unusable(Error),
    /// Something went wrong after the work began, or may go right on another try.
    Failed(Error),
    Signalled(i32),
}

impl Exit {
    /// The exit status, and what went wrong.
    fn into_parts(self) -> (i32, Option<String>) {
        match self {
            Self::Signalled(signal) => (128 + signal, None),
            Self::Unusable(error) => (2, Some(format!("{error:?}"))),
            Self::Failed(error) => (1, Some(format!("{error:?}"))),
        }
    }
}

impl<E: Into<Error>> From<E> for Exit {
    fn from(error: E) -> Self {
        let error = error.into();
        if error.is_transient() { Self::Failed(error) } else { Self::Unusable(error) }
    }
}

fn failed(error: impl Into<Error>) -> Exit {
    Exit::Failed(error.into())
}

type Result<T = ()> = std::result::Result<T, Exit>;

#[derive(Args)]
struct JobArguments {
    /// The job file.
    job: PathBuf,
    /// Overrides a key of the job file. The value is TOML, or else a bare string.
    #[arg(long = "set", value_name = "TABLE.KEY=VALUE")]
    overrides: Vec<Override>,
}

impl JobArguments {
    /// The job as it would be run, and its plan.
    fn prepare(&self) -> Result<(Job, Setup)> {
        self.prepare_on(|job| Ok(job.placement()?))
    }

    /// `place` sees the job as it was written.
    fn prepare_on(
        &self,
        place: impl FnOnce(&mut Job) -> Result<Placement>,
    ) -> Result<(Job, Setup)> {
        let mut job = Job::resolve(&self.job, &self.overrides)?;
        let (placement, problem) = (place(&mut job)?, job.problem()?);
        let setup = job.training_setup(problem, &placement)?;
        Ok((job, setup))
    }
}

/// What the user may not expect of a job.
fn notes(setup: &Setup) -> Vec<String> {
    let untied = setup.problem.model.untied().into_iter().map(|(original, copy)| {
        format!(
            "`{copy}` is a transposed copy of `{original}`, and the two train apart, since \
             `model.tie` has no group [{original:?}, {copy:?}]"
        )
    });
    let mixer = setup.mixer.iter().map(|origin| {
        let rows = setup.micro_batch_size;
        format!(
            "the node `{}` mixes rows, so the result depends on the micro-batch size, {rows}",
            origin.node
        )
    });
    let data = prepare::reports(&setup.problem.training, setup.problem.evaluation.as_ref());
    let lengths = Vec::from_iter(setup.shorter_lengths.iter().rev().map(usize::to_string));
    let lengths = (!lengths.is_empty()).then(|| {
        format!("a batch whose rows fit is padded to only {} tokens", lengths.join(" or "))
    });
    let (replicas, count) = (setup.plan.replicas(), setup.plan.micro_batches);
    let idle_replicas = (count < replicas).then(|| {
        format!("the batch has micro-batches for only {count} of the {replicas} replicas")
    });
    let [idle, devices] = setup.idle_devices();
    let idle_devices =
        (idle > 0).then(|| format!("no stage runs on {idle} of the {devices} devices"));
    let notes = untied.chain(mixer).chain(data).chain(lengths);
    let notes = notes.chain(idle_replicas).chain(idle_devices);
    notes.map(|note| format!("note: {note}")).collect()
}

/// A run's job, and one of its checkpoints.
fn open_run(run: &RunAt, overrides: &[Override]) -> Result<(Job, Checkpoint)> {
    if run.folder.path().is_file() {
        let help = "name the folder that `troupe train` wrote, such as `runs/job`";
        let path = run.folder.path().display();
        return Err(miette!(help = help, "{path} is a file, not a run folder").into());
    }
    let checkpoint = run.open()?;
    let mut job = Job::load(&run.folder.job(), overrides)?;
    if !overrides.is_empty() {
        job.keep_share_of(&Job::load(&run.folder.job(), &[])?);
    }
    Ok((job, checkpoint))
}

/// Prints a command's result, made [`printable`]. A reader that has gone, such as `head`, is not an error.
fn print(result: impl Display) -> Result {
    match writeln!(io::stdout(), "{}", printable(result)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed(miette!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}
