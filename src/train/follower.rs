//! A process other than the coordinator's: it passes commands on to its stages and their reports
//! back, and on other threads makes their batches and writes their shares of checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use actix::System;
use crossbeam::channel::{Receiver, Sender, select_biased, tick, unbounded};

use super::setup::Setup;
use crate::cluster::Cluster;
use crate::observe::{Metrics, SpanFeed};
use crate::panics::catch_panic;
use crate::run::RunFolder;
use crate::runtime::{
    Batch, BatchSpec, Command, Event, Examined, LocalSnapshot, LocalStages, OwnShares,
    ProcessCommand, RelativeSpan, Reply, Report, Reports, Snapshot, Start, Status, TrainError,
    Written,
};
use crate::tensor::file::Tensors;

/// A stage's status changes with every action, but the coordinator needs only a sign of progress.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);

type Result<T = ()> = std::result::Result<T, TrainError>;

struct Follower<'a> {
    cluster: &'a Cluster,
    folder: &'a RunFolder,
    local_stages: LocalStages,
    /// To the thread that makes batches, each with whether it is wanted yet.
    specs: Sender<(BatchSpec, bool)>,
    /// From the threads that it has spawned.
    failures: (Sender<TrainError>, Receiver<TrainError>),
    /// What the coordinator has yet to hear.
    statuses: BTreeMap<usize, Status>,
    spans: SpanFeed,
    /// The last snapshots: as they arrive, and then as they are read.
    snapshots: BTreeMap<usize, Snapshot>,
    shares: Option<Arc<OwnShares>>,
}

/// Runs this process's stages until the job ends, or one of them fails. It calls `began` when the
/// run begins. `setup` must have a cluster.
pub fn follow(
    setup: &Setup,
    start: Start,
    metrics: &Metrics,
    folder: &RunFolder,
    began: impl FnMut(),
) -> Result {
    let cluster = setup.cluster.as_ref().expect("it has someone to follow");
    System::new().block_on(async {
        let local_stages =
            LocalStages::start(&setup.deployment(), &setup.pipeline, setup.fitted(start), metrics)?;
        let (specs, wanted) = unbounded();
        let mut follower = Follower {
            cluster,
            folder,
            specs,
            failures: unbounded(),
            statuses: BTreeMap::new(),
            spans: metrics.span_feed(),
            snapshots: BTreeMap::new(),
            shares: None,
            local_stages,
        };
        let (setup, batch_sender) = (setup.clone(), follower.local_stages.batch_sender());
        follower.spawn(move || make_batches(&setup, &wanted, batch_sender));
        let outcome = follower.serve(began);
        if cluster.ending_within(Duration::ZERO).is_none_or(|ending| ending.failure.is_some()) {
            follower.local_stages.cancel();
        }
        outcome
    })
}

impl Follower<'_> {
    fn serve(&mut self, mut began: impl FnMut()) -> Result {
        let (commands, ticks) = (self.cluster.inbox::<ProcessCommand>(), tick(STATUS_INTERVAL));
        loop {
            select_biased! {
                recv(self.cluster.ended()) -> _ => return Ok(()),
                recv(self.failures.1) -> failure => return Err(failure.expect("it is kept open")),
                recv(commands.messages) -> message => {
                    let (_, command) = commands.decode(message)?;
                    if matches!(command, ProcessCommand::Command(Command::BeginRun(_))) {
                        began();
                    }
                    self.obey(command);
                },
                recv(ticks) -> _ => self.report(None),
                recv(self.local_stages.events) -> event => match event.expect("`LocalStages` keeps it open") {
                    (stage, Event::Status(status)) => _ = self.statuses.insert(stage, status),
                    (stage, Event::Reply { mut reply, .. }) => {
                        if let Reply::TakeSnapshot(LocalSnapshot(snapshot)) = &mut reply {
                            self.snapshots.extend(snapshot.take().map(|taken| (stage, taken)));
                        }
                        self.report(Some((stage, Report::Reply(reply))));
                    }
                    (_, Event::Failed(error)) => return Err(error),
                },
            }
        }
    }

    fn obey(&mut self, command: ProcessCommand) {
        match command {
            ProcessCommand::Command(command) => self.local_stages.command(command),
            ProcessCommand::UpdateDecision(decision) => self.local_stages.announce(decision),
            ProcessCommand::SkipPasses => self.local_stages.skip_passes(),
            ProcessCommand::PrepareBatch(spec) => _ = self.specs.send((spec, false)),
            ProcessCommand::FeedBatch(spec) => _ = self.specs.send((spec, true)),
            ProcessCommand::ExamineSnapshot => {
                let (cluster, shares) = (self.cluster.clone(), self.shares());
                self.spawn(move || {
                    cluster.send(&Examined(shares.first_not_finite()));
                    Ok(())
                });
            }
            ProcessCommand::WriteSnapshot { draft, step } => {
                let (cluster, shares) = (self.cluster.clone(), self.shares());
                let draft = self.folder.draft(&draft, step);
                self.spawn(move || {
                    let written = Written(shares.write(&draft)?);
                    // Before the answer, so that the next snapshot finds its memory free.
                    drop(shares);
                    cluster.send(&written);
                    Ok(())
                });
            }
            ProcessCommand::ReleaseSnapshot => (self.snapshots, self.shares) = Default::default(),
        }
    }

    fn report(&mut self, reply: Option<(usize, Report)>) {
        let relative = |span| RelativeSpan::since(self.cluster.epoch(), span);
        let spans = self.spans.take().map(|(stage, spans)| {
            (stage, Report::Spans(spans.into_iter().map(relative).collect()))
        });
        let statuses = std::mem::take(&mut self.statuses).into_iter();
        let statuses = statuses.map(|(stage, status)| (stage, Report::Status(status)));
        let reports = Vec::from_iter(spans.chain(statuses).chain(reply));
        if !reports.is_empty() {
            self.cluster.send(&Reports(reports));
        }
    }

    fn shares(&mut self) -> Arc<OwnShares> {
        let arrived = || OwnShares::new(std::mem::take(&mut self.snapshots), Tensors::new()).into();
        self.shares.get_or_insert_with(arrived).clone()
    }

    /// Does `work` on a thread of its own, so that commands and reports go on meanwhile.
    fn spawn(&self, work: impl FnOnce() -> Result + Send + 'static) {
        let fail = self.failures.0.clone();
        thread::spawn(move || {
            let outcome = catch_panic(work).unwrap_or_else(|message| {
                let (stage, activity) = ("a thread".into(), "its work for the stages".into());
                Err(TrainError::Panicked { stage, activity, message })
            });
            outcome.map_err(|error| fail.send(error))
        });
    }
}

/// A batch that was made ahead waits, with any error, until it is wanted.
fn make_batches(
    setup: &Setup,
    specs: &Receiver<(BatchSpec, bool)>,
    feed: impl Fn(Batch),
) -> Result {
    let make = |spec: &BatchSpec| {
        let (data, _) = setup.problem.data(spec.mode).expect("the mode has data");
        setup.batch(data, spec)
    };
    let mut ahead = None;
    for (spec, is_wanted) in specs {
        let batch = ahead.take_if(|(expected, _)| *expected == spec).map(|(_, batch)| batch);
        let batch = batch.unwrap_or_else(|| make(&spec));
        match is_wanted {
            true => feed(batch?),
            false => ahead = Some((spec, batch)),
        }
    }
    Ok(())
}
