//! The commands: arguments in, text out. Results go to stdout, and everything else to stderr. A
//! run's life is in [`crate::runner`].

mod arguments;
mod doctor;
mod eval;
mod export;
mod init;
mod inspect;
mod output;
mod plan;
mod prepare;
mod profile;
mod report;
mod rows;
mod sample;
mod train;
mod verify;

use clap::Parser;

use crate::cluster::Ending;
use crate::console::say;
use crate::runner::{Failure, Outcome, ending_of};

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
        Command::Train(command) => return exit_status(command.run()),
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
    exit_status(result.map(|()| Outcome::Finished))
}

/// Says what went wrong, if anything did, and returns the exit status.
fn exit_status(result: Result<Outcome, Failure>) -> i32 {
    let Ending { status, failure } = ending_of(result);
    failure.inspect(|failure| say(format_args!("error: {failure}")));
    status
}
