//! `troupe train`.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clap::Args;
use miette::{IntoDiagnostic, miette};

use super::origin::{Asked, Origin, Taken};
use super::plan::{Overview, disk_bytes};
use super::{Exit, JobArguments, Result, failed, launched, notes, signals};
use crate::api::{Error, Trainer};
use crate::cluster::{Cluster, Launch};
use crate::console::say;
use crate::format;
use crate::job::Job;
use crate::names::listed;
use crate::observe::{Metrics, Scope, Watcher, targets, unix_seconds};
use crate::plan::Report;
use crate::run::{
    self, Checkpoint, Claim, Locked, OnDisk, RunAt, RunFolder, Standings, State, Status, check_room,
};
use crate::runtime::{Start, Stop};
use crate::train::{Outcome, Setup, catch_panic};

const AFTER_A_PANIC: &str = "this is a bug in troupe; the same command resumes";

#[derive(Args)]
pub struct Train {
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

/// What a job changes of the run that it carries on.
#[derive(Clone, Copy, PartialEq)]
enum Changed {
    Nothing,
    Training,
    /// Whatever else, the meaning of an evaluation's figures.
    Evaluation,
}

impl Train {
    pub fn run(self) -> Result {
        let stop = Stop { after_step: self.stop_after, ..Stop::default() };
        let is_loading = signals::catch(&stop).into_diagnostic()?;
        let default =
            self.job.job.with_file_name("runs").join(self.job.job.file_stem().unwrap_or_default());
        let folder = RunFolder::new(self.out.clone().unwrap_or(default));
        let Some(launch) = Launch::read(|name| std::env::var(name).ok())? else {
            return self.lead(&folder, None, &stop, &is_loading);
        };
        let part = |cluster: &Cluster, is_loading: &AtomicBool| match cluster.rank() {
            0 => self.lead(&folder, Some(cluster), &stop, is_loading),
            _ => launched::take_part(cluster, &self.job, &folder),
        };
        launched::run(launch, &self.job, (&stop, &is_loading), part)
    }

    /// All that the coordinator's process does, with any others of a `cluster`.
    fn lead(
        &self,
        folder: &RunFolder,
        cluster: Option<&Cluster>,
        stop: &Stop,
        is_loading: &AtomicBool,
    ) -> Result {
        folder.check()?;
        Origin::check(self.origin(), folder)?;
        let mut locked = cluster.map(|_| folder.lock()).transpose()?;
        let convened = cluster.map(|cluster| cluster.convene(&folder.rendezvous()));
        convened.transpose().map_err(launched::failure_to_meet)?;
        let mut claim_folder = || locked.take().map_or_else(|| folder.claim(), Locked::claim);

        let mut job = Job::resolve(&self.job.job, &self.job.overrides)?;
        let mut runs = [folder].into_iter().chain(self.origin().map(|origin| &origin.run.folder));
        if let Some(earlier) = runs.find_map(|run| Job::load(&run.job(), &[]).ok()) {
            job.inherit(&earlier);
        }
        let mut placement = match cluster {
            Some(cluster) => launched::placement(cluster, &job)?,
            None => job.placement()?,
        };
        let basis = job.plan_basis(&placement);
        placement.kept = Overview::kept_choice(folder, &basis);
        let problem = job.problem()?;
        cluster.map(|cluster| launched::brief(cluster, &job)).transpose()?;
        let setup = job.training_setup(problem, &placement)?.in_cluster(cluster);
        let fingerprints = job.fingerprints(&setup.problem)?;
        let accepts_changes = self.accept_changes;
        let asked =
            Asked { job: &job, setup: &setup, fingerprints: &fingerprints, accepts_changes };
        let place = folder.path().display();
        if let Some(step) = already_reached(folder, asked, stop)? {
            say(format_args!("resuming {place} at step {step}"));
            let is_early = has_stopped_early(folder, &job, step)?;
            if is_early || step == setup.steps {
                settle_status(folder, claim_folder, step);
            }
            let state = if is_early { "stopped early," } else { "is" };
            say(format_args!("nothing to do: the run {state} at step {step} of {}", setup.steps));
            return Ok(());
        }

        // A new folder is made only once the stages are up, so a job that cannot start leaves none.
        let claim = folder.job().exists().then(&mut claim_folder).transpose()?;
        let resumed = claim.as_ref().and_then(Claim::checkpoint);
        let changes = claim.as_ref().map(|_| accepted_changes(folder, resumed, asked));
        let changes = changes.transpose()?.unwrap_or(Changed::Nothing);
        // A run that has begun may always finish as it is.
        if resumed.is_none() || changes != Changed::Nothing {
            setup.optimizer.schedule.check_length(setup.steps)?;
        }
        if let Some(own) = resumed.filter(|_| changes == Changed::Evaluation) {
            asked.check_evaluation(own, Some(&Job::load(&folder.job(), &[])?))?;
        }
        let job_record = job.to_record()?;
        let origin = self.origin().filter(|_| resumed.is_none());
        let start = starting_point(folder, resumed, origin, asked)?;
        let step = start.position.step;
        match &start.checkpoint {
            Some(_) if resumed.is_some() => say(format_args!("resuming {place} at step {step}")),
            Some(other) => say(format_args!("new run in {place}, from {}", other.path().display())),
            None => say(format_args!("new run in {place}")),
        }
        for damage in claim.iter().flat_map(Claim::damaged) {
            say(format_args!("warning: {damage}; it is set aside, and an earlier one is used"));
        }

        let overview = Overview::new(&job, &setup, basis);
        let (steps, outline) = (step..setup.steps, setup.outline(step));
        let on_disk =
            OnDisk { retirable: folder.retirable_checkpoints()?, needs_copy: origin.is_some() };
        check_room(folder.path(), disk_bytes(&job, &setup, step, on_disk))?;
        let scope = Scope::of_process(&setup.plan, 0, cluster.map_or(0, Cluster::local_rank));
        let metrics = Metrics::start(&job.metrics, &folder.name(), scope)?;
        describe(&setup);
        metrics.show(folder);
        if let Some(address) = metrics.address() {
            say(format_args!("watch at http://{address}/"));
            say(format_args!("metrics at http://{address}/metrics"));
        }
        let assign = |x| launched::assign(x, (&placement, &setup, &fingerprints), &start, origin);
        let other_targets = cluster.map(assign).transpose()?.unwrap_or_default();
        let has_new_evaluation = resumed.is_some() && changes == Changed::Evaluation;
        let model = setup.problem.model.clone();
        let trainer = match Trainer::start(job.clone(), setup, start, &metrics) {
            Ok(trainer) => trainer,
            Err(error) => {
                let exit = launched::failure_to_start(error);
                if let (Some(claim), Exit::Failed(error) | Exit::Unusable(error)) = (claim, &exit) {
                    record_failure_to_start(claim, steps, cause(error, cluster));
                }
                return Err(exit);
            }
        };

        let run = claim.map_or_else(|| require_new(claim_folder()?, folder), Ok)?.begin()?;
        origin.map(|origin| run.write_origin(&origin.to_string())).transpose()?;
        if has_new_evaluation {
            // Before the job is written, which would hide the change from the next start.
            let standing = Standings::read(folder, None, step)?.latest();
            run.write_standing(step, standing.on_another_set())?;
            say("the evaluation has changed, so earlier figures are not compared with its own");
        }
        job.keep_model_in(folder, &model)?;
        if steps.is_empty() || has_stopped_early(folder, &job, step)? {
            // The job may have been cut short, and the model be that of a still shorter one.
            run.remove_model()?;
        }
        run.write_job(&job_record)?;
        run.write_plan(&overview.to_json())?;
        run.write_targets(&targets([metrics.target()].into_iter().chain(other_targets)))?;
        is_loading.store(false, Ordering::SeqCst);
        let watcher = Watcher::start(&metrics, run.clone(), outline, self.trace);
        let outcome = catch_panic(|| trainer.finish(run, fingerprints, &metrics, stop.clone()));
        let outcome = outcome.unwrap_or_else(|message| {
            Err(miette!(help = AFTER_A_PANIC, "troupe panicked: {message}").into())
        });
        let summary = watcher.finish(match &outcome {
            Ok(Outcome::Finished) => Ok(State::Finished),
            Ok(_) => Ok(State::Stopped),
            Err(error) => Err(cause(error, cluster)),
        });
        let outcome = outcome.map_err(failed)?;
        summary.iter().for_each(say);
        match outcome {
            Outcome::Finished => {
                let model = folder.model().unwrap_or_default();
                say(format_args!("done: the model is {}", model.display()));
                if folder.has_adapter() && model != folder.adapter() {
                    say(format_args!("its adapter alone is {}", folder.adapter().display()));
                }
            }
            Outcome::Stopped => {
                say("stopped with a checkpoint; the same command without `--stop-after` carries on")
            }
            Outcome::Signalled(signal) => {
                say("stopped with a checkpoint; the same command carries on");
                return Err(Exit::Signalled(signal));
            }
        }
        Ok(())
    }

    fn origin(&self) -> Option<Origin<'_>> {
        let whole = self.from.as_ref().map(|run| Origin { run, taken: Taken::Everything });
        whole.or(self.weights_from.as_ref().map(|run| Origin { run, taken: Taken::Weights }))
    }
}

/// The run's step, if it has come as far as this command would take it. This takes no lock, so
/// that running a finished job again changes nothing, and works in a read-only folder.
fn already_reached(folder: &RunFolder, asked: Asked, stop: &Stop) -> Result<Option<u64>> {
    let (Ok(newest), Ok(earlier)) = (folder.open(None), Job::load(&folder.job(), &[])) else {
        return Ok(None);
    };
    let Asked { job, setup, .. } = asked;
    let step = newest.step();
    let has_same_end = earlier.train.steps(&setup.problem).is_ok_and(|end| end == setup.steps)
        && (earlier.train.patience, earlier.checkpoint.best)
            == (job.train.patience, job.checkpoint.best)
        && earlier.output == job.output;
    let is_early = step < setup.steps && has_stopped_early(folder, job, step)?;
    let is_reached = match step < setup.steps && !is_early {
        true => stop.is_reached(step),
        false => step <= setup.steps && has_same_end && folder.model().is_some(),
    };
    if !is_reached || newest.verify().is_err() {
        return Ok(None);
    }
    let changes = accepted_changes(folder, Some(&newest), asked)?;
    let regains_patience = is_early && changes == Changed::Evaluation;
    Ok((!regains_patience).then_some(step))
}

/// The run's own newest checkpoint, or else that of its `origin`, or else the model.
fn starting_point(
    folder: &RunFolder,
    resumed: Option<&Checkpoint>,
    origin: Option<Origin>,
    asked: Asked,
) -> Result<Start> {
    let start = match (resumed, origin) {
        (Some(own), _) => Start::at(own)?,
        (None, _) if folder.model().is_some() => {
            let help = "training would overwrite it: start a new run with `--out NEW_FOLDER`";
            let path = folder.path().display();
            let what = miette!(help = help, "{path} has a trained model but no checkpoint");
            return Err(what.into());
        }
        (None, Some(origin)) => origin.start(asked)?,
        (None, None) => Start::default(),
    };
    let steps = asked.setup.steps;
    if let Some(checkpoint) = &start.checkpoint
        && start.position.step + u64::from(resumed.is_none()) > steps
    {
        let path = checkpoint.path().display();
        let help = "steps go on counting from the checkpoint's: make the run longer, or start a new \
                    one at step 0 with `--weights-from`";
        let what = format!("the job ends at step {steps}, which leaves nothing to do after {path}");
        return Err(miette!(help = help, "{what}").into());
    }
    Ok(start)
}

/// The user may have meant a new run, so a job that would change this one is refused by name.
fn accepted_changes(
    folder: &RunFolder,
    resumed: Option<&Checkpoint>,
    Asked { job, setup, fingerprints, accepts_changes }: Asked,
) -> Result<Changed> {
    let Some(changes) = job.changes_to_run((folder, resumed), setup, fingerprints)? else {
        return Ok(Changed::Nothing);
    };
    if !accepts_changes {
        let help =
            "start a new run with `--out NEW_FOLDER`, or carry this one on with `--accept-changes`";
        return Err(miette!(help = help, "{changes}").into());
    }
    // Data that is corrected in place leaves the run's length as it was.
    let has_same_length = folder.read_status().is_ok_and(|last| last.total_steps == setup.steps);
    if let Some(checkpoint) = resumed.filter(|_| !has_same_length) {
        let earlier = Job::load(&folder.job(), &[])?;
        job.require_known_length(checkpoint, Some(&earlier), fingerprints)?;
    }
    Ok(if changes.alter_evaluation() { Changed::Evaluation } else { Changed::Training })
}

/// The message that the command will end with. Another process may have failed first.
fn cause(error: &Error, cluster: Option<&Cluster>) -> String {
    let first = cluster.and_then(|cluster| cluster.ending_within(Duration::ZERO)?.failure.clone());
    first.unwrap_or_else(|| format!("{error:?}"))
}

/// For a run that was to take these `steps`, and whose stages did not come up.
fn record_failure_to_start(claim: Claim, steps: Range<u64>, error: String) {
    let status = Status {
        step: steps.start,
        total_steps: steps.end,
        state: State::Failed,
        error: Some(error),
        updated: unix_seconds(),
        ..Status::default()
    };
    // The failure itself is the one to report.
    _ = claim.begin().and_then(|run| run.write_status(&status));
}

/// Whether the run's evaluations up to `step` exhaust the job's patience.
fn has_stopped_early(folder: &RunFolder, job: &Job, step: u64) -> Result<bool> {
    Ok(Standings::read(folder, job.checkpoint.best, step)?.exhaust(job.train.patience))
}

/// A kill just after the model was written leaves a finished run's status at `running`. It stays so
/// if the folder is read-only, or its trainer is still there to write the last status itself.
fn settle_status(folder: &RunFolder, claim: impl FnOnce() -> run::Result<Claim>, step: u64) {
    if let Ok(status @ Status { state: State::Running, .. }) = folder.read_status()
        && let Ok(run) = claim().and_then(Claim::begin)
    {
        _ = run.write_status(&Status { state: State::Finished, step, seconds_left: 0.0, ..status });
    }
}

/// For the claim of a folder that held no run a moment ago.
fn require_new(claim: Claim, folder: &RunFolder) -> Result<Claim> {
    if folder.job().exists() || claim.checkpoint().is_some() {
        let help = "if it is another trainer's, choose another folder with `--out`";
        return Err(miette!(
            help = help,
            "{} holds part of a run that this command did not begin",
            folder.path().display()
        )
        .into());
    }
    Ok(claim)
}

fn describe(setup: &Setup) {
    let plan = &setup.plan;
    if plan.replicas() > 1 {
        say(format_args!("{} replicas, of which the first has:", plan.replicas()));
    }
    for (index, stage) in plan.pipeline().iter().enumerate() {
        let (device, starts) = (stage.processor.device, stage.starts_at());
        let rank = if plan.processes > 1 { format!(" of rank {}", stage.rank) } else { "".into() };
        say(format_args!("stage {index} on {device}{rank}, from {starts}"));
    }
    let shapes = setup.problem.model.weight_shapes();
    let tally = |names: &BTreeSet<String>| {
        let sizes =
            names.iter().filter_map(|name| Some(shapes.get(name)?.iter().product::<usize>()));
        format::count(sizes.sum::<usize>() as u64)
    };
    let Report { trained, frozen, .. } = &plan.report();
    say(format_args!(
        "weights: {} trained, {} frozen ({} and {} parameters)",
        trained.len(),
        frozen.len(),
        tally(trained),
        tally(frozen)
    ));
    launched::warn_of_few_cores(setup, 0);
    if let Some((_, why)) = setup.plan.unfused.first() {
        let layers = listed(setup.plan.unfused.iter().map(|(layer, _)| layer));
        say(format_args!("note: the attention in {layers} is not fused: {why}"));
    }
    notes(setup).iter().for_each(say);
}
