//! The stages of one process: it starts their actors, passes commands on to them, and stops them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use actix::{Actor, Addr, Arbiter};
use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};

use super::deployment::Deployment;
use super::error::TrainError;
use super::link::{Communicators, connect_local, connect_remote, report_break};
use super::protocol::{Batch, Command, Event, UpdateDecision};
use super::stage::{Channels, Connections, Stage};
use super::state::Start;
use crate::observe::Metrics;
use crate::plan;

/// The most batches or update decisions that a stage may not yet have taken.
const MOST_QUEUED: usize = 3;

/// How long healthy stages get to free their devices.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

pub struct LocalStages {
    stages: Vec<Handle>,
    /// Each after the number of its stage.
    pub events: Receiver<(usize, Event)>,
    /// It keeps `events` open, also for a process that has no stage.
    event_sender: Option<Sender<(usize, Event)>>,
    /// Dropping it cancels every stage. `None` once that has happened.
    cancel: Option<Sender<()>>,
    skips_passes: Arc<AtomicBool>,
}

struct Handle {
    thread: Arbiter,
    mailbox: Addr<Stage>,
    batches: Sender<Arc<Batch>>,
    decisions: Sender<UpdateDecision>,
}

impl LocalStages {
    /// Proves the links, and starts each stage's actor on a thread of its own. Needs a running
    /// actix system.
    pub fn start(
        deployment: &Deployment,
        settings: &plan::Settings,
        start: Start,
        metrics: &Metrics,
    ) -> Result<Self, TrainError> {
        let (plan, rank) = (&deployment.plan, deployment.rank());
        let mut ends = connect_local(plan, rank, settings, metrics)?;
        if let Some(cluster) = &deployment.cluster {
            ends.extend(connect_remote(plan, cluster, metrics)?);
        }
        let communicators = Communicators::join(plan, deployment.cluster.as_ref())?;
        ends.extend(communicators.link_ends(metrics)?);
        // Stages send and receive a pass's values in this order, wherever their neighbours are.
        ends.sort_by_key(|end| end.link.stages);
        let ((cancel, cancelled), (event_sender, events)) = (bounded(0), unbounded());
        match deployment.cluster.clone() {
            // The others would take an earlier abort for a broken link.
            Some(cluster) => communicators.watch(&cluster.ended().clone(), move |_, error| {
                report_break(&cluster, &error.cause);
            })?,
            // As the watchers hold a sender, `close` waits for their aborts.
            None => {
                let events: Sender<_> = event_sender.clone();
                let report = move |stage, error| {
                    _ = events.send((stage, Event::Failed(TrainError::Device(error))))
                };
                communicators.watch(&cancelled, report)?;
            }
        }
        let skips_passes = Arc::<AtomicBool>::default();
        let spawn = |index| {
            let ((batches, fed), (decisions, decided)) =
                (bounded(MOST_QUEUED), bounded(MOST_QUEUED));
            let channels = Channels {
                batches: fed,
                decisions: decided,
                events: event_sender.clone(),
                cancel: cancelled.clone(),
                skips_passes: skips_passes.clone(),
            };
            let connections = Connections {
                ends: ends.extract_if(.., |end| end.stage() == index).collect(),
                memberships: communicators.memberships(index, metrics),
            };
            let (deployment, start) = (deployment.clone(), start.clone());
            let (metrics, thread) = (metrics.stage(index), Arbiter::new());
            let stage = move |_: &mut _| {
                Stage::new(index, deployment, start, connections, channels, metrics)
            };
            let mailbox = Stage::start_in_arbiter(&thread.handle(), stage);
            Handle { thread, mailbox, batches, decisions }
        };
        let stages = plan.stages_of(rank).map(spawn).collect();
        Ok(Self {
            stages,
            events,
            event_sender: Some(event_sender),
            cancel: Some(cancel),
            skips_passes,
        })
    }

    /// What hands every stage the next batch, from any thread.
    pub fn batch_sender(&self) -> impl Fn(Batch) + use<> {
        let stages = Vec::from_iter(self.stages.iter().map(|stage| stage.batches.clone()));
        move |batch| {
            let batch = Arc::new(batch);
            // Only a stage that has failed has no room.
            stages.iter().for_each(|stage| _ = stage.try_send(batch.clone()));
        }
    }

    pub fn command(&self, command: Command) {
        self.stages.iter().for_each(|stage| stage.mailbox.do_send(command));
    }

    pub fn announce(&self, decision: UpdateDecision) {
        self.stages.iter().for_each(|stage| _ = stage.decisions.try_send(decision));
    }

    /// From now on the stages compute no passes. They still hand their transfer buffers on, so that a step
    /// ends soon with every link in order, and with gradients that mean nothing.
    pub fn skip_passes(&self) {
        self.skips_passes.store(true, Ordering::SeqCst);
    }

    pub fn skips_passes(&self) -> bool {
        self.skips_passes.load(Ordering::SeqCst)
    }

    pub fn cancel(&mut self) {
        self.cancel = None;
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_none()
    }

    /// Stops the stages, and waits for them to free their devices. Once they have been cancelled
    /// it does not wait, since one that failed may be stuck.
    pub fn close(&mut self) {
        let patience = if self.cancel.take().is_some() { SHUTDOWN_TIMEOUT } else { Duration::ZERO };
        for stage in &self.stages {
            stage.thread.stop();
        }
        // The channel closes once every stage has been dropped.
        self.event_sender.take();
        let until = Instant::now() + patience;
        let end = std::iter::repeat_with(|| self.events.recv_deadline(until)).find_map(Result::err);
        for stage in self.stages.drain(..).filter(|_| end == Some(RecvTimeoutError::Disconnected)) {
            stage.thread.join().ok();
        }
    }
}

impl Drop for LocalStages {
    fn drop(&mut self) {
        self.close();
    }
}
