//! How rank 0 brings the other processes to the start of the run: both sides of each message.
//!
//! ```text
//! rank 0                                      each other rank
//!   locks the run folder       ◄ Resources      joins, and offers its devices
//!   opens the model and data   ─ LeadersJob ►   does the same, from the caches that rank 0 has filled
//!   plans, finds a checkpoint  ─ Assignment ►   checks its files, makes the same plan
//!   lists the metrics' targets ◄ MetricsTarget  serves its metrics, and starts its stages
//! ```

use miette::{IntoDiagnostic, miette};
use rkyv::{Archive, Deserialize, Serialize};

use super::error::{Failure, Result, failed};
use super::notes::warn_of_few_cores;
use super::origin::{RunOrigin, Taken};
use super::request::RunRequest;
use crate::cluster::Cluster;
use crate::console::say;
use crate::job::{Job, PlannedJob, ResolvedJob};
use crate::observe::{Metrics, Scope};
use crate::plan::{Choice, Placement, Resources};
use crate::run::{Checkpoint, RunFolder};
use crate::runtime::{Start, TrainError};
use crate::train::{Outcome, Setup, follow};

/// Rank 0's resolved job, as TOML.
#[derive(Archive, Serialize, Deserialize)]
struct LeadersJob(String);

/// What a process needs to make rank 0's plan again, and to start its stages.
#[derive(Archive, Serialize, Deserialize)]
struct Assignment {
    /// The fingerprints of rank 0's model and data, as JSON.
    fingerprints: String,
    /// The devices of every process, by rank.
    processes: Vec<Resources>,
    choice: Choice,
    plan_digest: u64,
    checkpoint: Option<FirstCheckpoint>,
}

/// The checkpoint that the stages start from.
#[derive(Archive, Serialize, Deserialize)]
struct FirstCheckpoint {
    step: u64,
    /// The path of the checkpoint's run, if that is not this one.
    other_run: Option<String>,
    taken: Taken,
}

/// The address at which a process serves its metrics, if it does.
#[derive(Archive, Serialize, Deserialize)]
struct MetricsTarget(Option<String>);

/// For rank 0: the placement on the devices of all the processes.
pub(super) fn gather_placement(cluster: &Cluster, job: &Job) -> Result<Placement> {
    if job.pipeline.measure {
        let help = "run `troupe plan` with it on one machine, and paste the tables that it prints, without their `device` lines";
        return Err(miette!(help = help, "`pipeline.measure` cannot time several processes").into());
    }
    let processes = [vec![resources(cluster, job)?], cluster.gather()?].concat();
    Ok(Placement::among(processes, &job.pipeline, &job.stages)?)
}

/// For rank 0: lets the others open the model and the data, now that the caches are filled.
pub(super) fn send_job(cluster: &Cluster, job: &ResolvedJob) -> Result<()> {
    cluster.send(&LeadersJob(job.to_toml()?));
    Ok(())
}

/// For rank 0: tells the others the plan and the start, and returns their metrics' addresses.
/// `origin` is the run that `start` is from, if that is not this one.
pub(super) fn assign(
    cluster: &Cluster,
    PlannedJob { job, setup }: &PlannedJob,
    placement: &Placement,
    start: &Start,
    origin: Option<&RunOrigin>,
) -> Result<Vec<Option<String>>> {
    let other = origin.map(|origin| std::path::absolute(origin.run.folder.path())).transpose();
    let other_run = other.into_diagnostic()?.map(|path| path.to_string_lossy().into());
    let taken = origin.map_or(Taken::Everything, |origin| origin.taken);
    let step = start.checkpoint.as_ref().map(Checkpoint::step);
    cluster.send(&Assignment {
        fingerprints: serde_json::to_string(job.fingerprints()?).into_diagnostic()?,
        processes: placement.processes.to_vec(),
        choice: setup.plan.choice.clone(),
        plan_digest: setup.plan.digest(),
        checkpoint: step.map(|step| FirstCheckpoint { step, other_run, taken }),
    });
    Ok(cluster.gather()?.into_iter().map(|MetricsTarget(address)| address).collect())
}

/// All that any other rank does. How the job has really ended is for rank 0 to say.
pub(super) fn follow_rank_0(request: &RunRequest, cluster: &Cluster) -> Result<Outcome, Failure> {
    let folder = &request.folder;
    cluster.join(&folder.rendezvous()).map_err(Failure::to_meet)?;
    let job = resolve_as_rank_0_did(request, cluster)?;
    let (_, assignment) = cluster.receive::<Assignment>()?;
    let setup = assignment.plan(job.clone())?.in_cluster(Some(cluster));
    let start = assignment.checkpoint.map(|first| first.open(folder)).transpose()?;

    let scope = Scope::of_process(&setup.plan, cluster.rank(), cluster.local_rank());
    let metrics = Metrics::start(&job.metrics, &folder.name(), scope)?;
    cluster.send(&MetricsTarget(metrics.target()));
    if let Some(address) = metrics.address() {
        let me = cluster.me();
        say(format_args!("{me} has joined; its metrics are at http://{address}/metrics"));
    }
    warn_of_few_cores(&setup, cluster.rank());

    let mut blame: fn(TrainError) -> Failure = Failure::to_start;
    follow(&setup, start.unwrap_or_default(), &metrics, folder, || blame = failed)
        .map_err(blame)?;
    Ok(Outcome::Finished)
}

/// Offers this process's devices, waits for rank 0's job, and fails unless its own is the same.
fn resolve_as_rank_0_did(request: &RunRequest, cluster: &Cluster) -> Result<ResolvedJob> {
    let mut job = request.job.load()?;
    cluster.send(&resources(cluster, &job)?);

    let (_, LeadersJob(text)) = cluster.receive()?;
    let theirs: Job = toml::from_str(&text).into_diagnostic()?;
    job.inherit(&theirs);
    if let Ok(stored) = Job::of_run(&request.folder) {
        job.inherit(&stored);
    }
    let job = job.resolve()?;
    job.require_same_as_rank_0(&theirs)?;
    // The files are hashed now, while rank 0 is planning.
    job.fingerprints()?;
    Ok(job)
}

impl Assignment {
    /// Makes rank 0's plan again. Fails if the files or the result are not those of rank 0.
    fn plan(&self, job: ResolvedJob) -> Result<Setup> {
        let theirs = serde_json::from_str(&self.fingerprints).into_diagnostic()?;
        job.require_same_files_as_rank_0(&theirs)?;
        let placement = Placement::among(self.processes.clone(), &job.pipeline, &job.stages)?;
        let setup = job.plan_training(&placement.repeating(&self.choice))?.setup;
        if setup.plan.digest() != self.plan_digest {
            let help = "start the same build of troupe everywhere, on machines of one kind";
            return Err(miette!(help = help, "its stages would not fit those of rank 0").into());
        }
        Ok(setup)
    }
}

impl FirstCheckpoint {
    fn open(self, own_run: &RunFolder) -> Result<Start> {
        let run = self.other_run.map_or(own_run.clone(), RunFolder::new);
        self.taken.start_at(&run.open(Some(self.step))?)
    }
}

fn resources(cluster: &Cluster, job: &Job) -> Result<Resources> {
    let me = cluster.me();
    Ok(Resources::here(&job.pipeline, &job.stages, &me.host, me.portions(cluster.members()))?)
}
