//! `troupe train` under a launcher: how rank 0 brings the other processes to the start of the run,
//! and how all of them leave.
//!
//! ```text
//! rank 0                                   each other rank
//!   locks the run folder        ◄──────      joins, and offers its Resources
//!   opens the model and data    ─ Brief ►    does the same, from the caches that rank 0 has filled
//!   plans, finds a checkpoint   ─ Part ─►    checks its files, makes the same plan
//!   lists the metrics' targets  ◄ Serving
//! ```

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};
use std::{env, thread};

use miette::{IntoDiagnostic, miette};
use rkyv::{Archive, Deserialize, Serialize};

use super::origin::{Origin, Taken};
use super::{Exit, JobArguments, Result, failed};
use crate::cluster::{Cluster, ClusterError, Ending, Launch};
use crate::console::say;
use crate::device::cpu;
use crate::job::Job;
use crate::observe::{Metrics, Scope};
use crate::plan::{Choice, Placement, Resources};
use crate::run::{Checkpoint, RunFolder};
use crate::runtime::{Fingerprints, Start, Stop, TrainError};
use crate::train::{Setup, follow};

/// How long a process may take to leave a job that has ended. It may be stuck in a driver.
const LAST_WORDS: Duration = Duration::from_secs(3);

const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// A process that has waited this long for the others says so.
const QUIET_WAIT: Duration = Duration::from_secs(5);

/// Rank 0's job, with all that it worked out from the model and the data.
#[derive(Archive, Serialize, Deserialize)]
struct Brief(String);

/// What a process needs to start its stages.
#[derive(Archive, Serialize, Deserialize)]
struct Part {
    /// As JSON.
    fingerprints: String,
    processes: Vec<Resources>,
    choice: Choice,
    digest: u64,
    checkpoint: Option<FirstCheckpoint>,
}

/// The checkpoint that the stages start from.
#[derive(Archive, Serialize, Deserialize)]
struct FirstCheckpoint {
    step: u64,
    /// The path of its run, if that is not this one.
    other_run: Option<String>,
    taken: Taken,
}

/// Where a process serves its metrics.
#[derive(Archive, Serialize, Deserialize)]
struct Serving(Option<String>);

/// Runs `part` as one of the launcher's processes, and exits as the whole job does. `is_loading`
/// makes a signal end this process at once; `part` gets a flag that makes one end them all.
pub fn run(
    launch: Launch,
    job: &JobArguments,
    (stop, is_loading): (&Stop, &AtomicBool),
    part: impl FnOnce(&Cluster, &AtomicBool) -> Result,
) -> Result {
    widen_gpu_queues();
    let timeout = Job::load(&job.job, &job.overrides)?.pipeline.timeout;
    let cluster = Cluster::new(launch, timeout, stop.signal.clone())?;
    let is_job_loading = Arc::new(AtomicBool::new(true));
    let watched = (cluster.clone(), stop.clone(), is_job_loading.clone());
    thread::spawn(move || watch(&watched.0, &watched.1, &watched.2));
    is_loading.store(false, Ordering::SeqCst);
    let outcome = part(&cluster, &is_job_loading);
    let (status, failure) = outcome.map_or_else(Exit::into_parts, |()| (0, None));
    exit(&cluster.leave(Ending { status, failure }))
}

/// Does what the main thread cannot, while that is loading, waiting or stuck.
fn watch(cluster: &Cluster, stop: &Stop, is_loading: &AtomicBool) -> ! {
    let mut remark_at = Some(Instant::now() + QUIET_WAIT);
    loop {
        if let Some(ending) = cluster.ending_within(WATCH_INTERVAL) {
            thread::sleep(LAST_WORDS);
            exit(ending);
        }
        if let Some(signal) = stop.signal()
            && is_loading.load(Ordering::SeqCst)
            && cluster.decides()
        {
            exit(&cluster.leave(Ending { status: 128 + signal, failure: None }));
        }
        if remark_at.take_if(|time| *time < Instant::now()).is_some() && !cluster.have_all_joined()
        {
            let (me, count) = (cluster.me(), cluster.processes());
            say(format_args!(
                "{me} is waiting for all {count} processes to meet in the run folder"
            ));
        }
    }
}

/// A process that is late or out of reach does not make the job unusable.
pub fn failure_to_meet(error: ClusterError) -> Exit {
    if error.may_pass() { failed(error) } else { error.into() }
}

/// For rank 0: the devices of all the processes.
pub fn placement(cluster: &Cluster, job: &Job) -> Result<Placement> {
    if job.pipeline.measure {
        let help = "run `troupe plan` with it on one machine, and paste the tables that it prints, without their `device` lines";
        return Err(miette!(help = help, "`pipeline.measure` cannot time several processes").into());
    }
    let processes = [vec![resources(cluster, job)?], cluster.gather()?].concat();
    Ok(Placement::among(processes, &job.pipeline, &job.stages)?)
}

/// For rank 0, once it has opened the model and the data.
pub fn brief(cluster: &Cluster, job: &Job) -> Result {
    cluster.send(&Brief(job.to_toml()?));
    Ok(())
}

/// For rank 0, once it knows where the run starts. It gives the others' metrics addresses.
pub fn assign(
    cluster: &Cluster,
    (placement, setup, fingerprints): (&Placement, &Setup, &Fingerprints),
    start: &Start,
    origin: Option<Origin>,
) -> Result<Vec<Option<String>>> {
    let other = origin.map(|origin| std::path::absolute(origin.run.folder.path())).transpose();
    let other_run = other.into_diagnostic()?.map(|path| path.to_string_lossy().into());
    let taken = origin.map_or(Taken::Everything, |origin| origin.taken);
    let step = start.checkpoint.as_ref().map(Checkpoint::step);
    cluster.send(&Part {
        fingerprints: serde_json::to_string(fingerprints).into_diagnostic()?,
        processes: placement.processes.to_vec(),
        choice: setup.plan.choice.clone(),
        digest: setup.plan.digest(),
        checkpoint: step.map(|step| FirstCheckpoint { step, other_run, taken }),
    });
    Ok(cluster.gather::<Serving>()?.into_iter().map(|serving| serving.0).collect())
}

/// All that any other rank does.
pub fn take_part(cluster: &Cluster, arguments: &JobArguments, folder: &RunFolder) -> Result {
    cluster.join(&folder.rendezvous()).map_err(failure_to_meet)?;
    let mut job = Job::resolve(&arguments.job, &arguments.overrides)?;
    cluster.send(&resources(cluster, &job)?);

    let theirs: Job = toml::from_str(&cluster.receive::<Brief>()?.1.0).into_diagnostic()?;
    job.inherit(&theirs);
    if let Ok(stored) = Job::load(&folder.job(), &[]) {
        job.inherit(&stored);
    }
    let problem = job.problem()?;
    job.require_same_as_rank_0(&theirs)?;
    let own = job.fingerprints(&problem)?;

    let (_, Part { fingerprints, processes, choice, digest, checkpoint }) = cluster.receive()?;
    Job::require_same_files_as_rank_0(
        &own,
        &serde_json::from_str(&fingerprints).into_diagnostic()?,
    )?;
    let placement = Placement::among(processes, &job.pipeline, &job.stages)?.repeating(&choice);
    let setup = job.training_setup(problem, &placement)?.in_cluster(Some(cluster));
    if setup.plan.digest() != digest {
        let help = "start the same build of troupe everywhere, on machines of one kind";
        return Err(miette!(help = help, "its stages would not fit those of rank 0").into());
    }
    let open = |FirstCheckpoint { step, other_run, taken }| {
        let run = other_run.map_or(folder.clone(), |path| RunFolder::new(PathBuf::from(path)));
        taken.start_at(&run.open(Some(step))?)
    };
    let start = checkpoint.map(open).transpose()?.unwrap_or_default();

    let scope = Scope::of_process(&setup.plan, cluster.rank(), cluster.local_rank());
    let metrics = Metrics::start(&job.metrics, &folder.name(), scope)?;
    cluster.send(&Serving(metrics.target()));
    if let Some(address) = metrics.address() {
        say(format_args!(
            "{} has joined; its metrics are at http://{address}/metrics",
            cluster.me()
        ));
    }
    warn_of_few_cores(&setup, cluster.rank());
    let mut exit: fn(TrainError) -> Exit = failure_to_start;
    follow(&setup, start, &metrics, folder, || exit = failed).map_err(exit)
}

/// Each stage needs a core, a GPU's too: its thread spins while it waits for the device.
pub fn warn_of_few_cores(setup: &Setup, rank: usize) {
    let stages = setup.plan.stages_of(rank).count();
    let cores = cpu::cores();
    // One core is what `srun` gives unasked. More were probably chosen, or are all that there is.
    if cores == 1 && stages > 1 {
        say(format_args!(
            "warning: this process has {stages} stages but may use only 1 core, so they will wait \
             for each other; under Slurm, ask for more with `--cpus-per-task` or `--exclusive`"
        ));
    } else if cores < stages {
        say(format_args!("note: this process has {stages} stages, which share {cores} cores"));
    }
}

/// Stages that cannot start mostly show a job that is of no use on these devices.
pub fn failure_to_start(error: TrainError) -> Exit {
    match error {
        TrainError::Panicked { .. } | TrainError::Stalled { .. } => failed(error),
        TrainError::Cluster(error) => failure_to_meet(error),
        unusable => unusable.into(),
    }
}

fn resources(cluster: &Cluster, job: &Job) -> Result<Resources> {
    let (me, members) = (cluster.me(), cluster.members());
    Ok(Resources::here(&job.pipeline, &job.stages, &me.host, me.portions(members))?)
}

/// A GPU deals its streams to eight queues unless it is told otherwise before its driver starts.
/// Two transfers that wait for each other must not share one, so this starts the program again
/// with all 32, also where other trainers want the variable at 1. If it cannot, it goes on as it is.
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

/// With no exit handlers, since remote links and NCCL's own threads are still running.
fn exit(Ending { status, failure }: &Ending) -> ! {
    static SAID: Once = Once::new();
    SAID.call_once(|| failure.iter().for_each(|failure| say(format_args!("error: {failure}"))));
    signal_hook::low_level::exit(*status)
}
