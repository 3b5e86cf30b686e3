//! The coordinator's handle on all the stages, in whichever process: it sends them requests, gathers
//! their replies, and cancels them all if one fails or stalls.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{never, select};

use super::deadline::Deadline;
use super::deployment::Deployment;
use super::error::TrainError;
use super::local_stages::LocalStages;
use super::protocol::{
    Batch, Event, Load, ProcessCommand, Reply, Report, Reports, Request, Status, UpdateDecision,
};
use super::state::Start;
use super::stop::Stop;
use crate::cluster::{Cluster, ClusterError, Inbox};
use crate::observe::{Metrics, StageMetrics};
use crate::plan::{self, Plan};

/// Silence is counted in ticks, not by the clock, so a process that was suspended is not stalled.
const TICK: Duration = Duration::from_millis(50);

/// How long work may go on after a signal. torchrun kills its workers 30 seconds after one, and most
/// of that time is kept for the checkpoint.
const GRACE_AFTER_A_SIGNAL: Duration = Duration::from_secs(3);

pub struct Supervisor {
    plan: Arc<Plan>,
    local_stages: LocalStages,
    batch_sender: Box<dyn Fn(Batch)>,
    /// The other processes, if there are any.
    others: Option<(Cluster, Inbox<Reports>)>,
    stages: Vec<Supervised>,
    deadline: Deadline,
    /// A signal shortens the deadline.
    pub stop: Stop,
    /// Whether work that outlasts a signal is dropped.
    pub may_drop_work: bool,
    signal_seen_at: Option<Instant>,
    /// When the last of the replies was sent that [`Self::replies`] last gave.
    pub answered_at: Instant,
}

/// What is known of a stage.
struct Supervised {
    status: Status,
    /// Under `async`, a stage may answer the next command before another has answered this one.
    /// Each is after the time when it was sent, or when it came from another process.
    replies: VecDeque<(Instant, Reply)>,
    metrics: StageMetrics,
}

impl Supervisor {
    /// Starts this process's stages, and has every stage load. Needs a running actix system.
    pub fn start(
        deployment: &Deployment,
        settings: &plan::Settings,
        start: Start,
        metrics: &Metrics,
    ) -> Result<Self, TrainError> {
        let (plan, local_stages) =
            (&deployment.plan, LocalStages::start(deployment, settings, start, metrics)?);
        let supervised = |index| Supervised {
            status: Status::default(),
            replies: VecDeque::new(),
            metrics: metrics.stage(index),
        };
        let mut supervisor = Self {
            plan: plan.clone(),
            batch_sender: Box::new(local_stages.batch_sender()),
            local_stages,
            others: deployment.cluster.as_ref().map(|cluster| (cluster.clone(), cluster.inbox())),
            stages: (0..plan.stages.len()).map(supervised).collect(),
            deadline: Deadline::new(plan, settings.timeout),
            stop: Stop::default(),
            may_drop_work: false,
            signal_seen_at: None,
            answered_at: Instant::now(),
        };
        for (index, memory) in supervisor.ask(Load {})?.into_iter().enumerate() {
            supervisor.stages[index].metrics.set_memory(memory);
        }
        supervisor.deadline.end_start_up();
        Ok(supervisor)
    }

    /// Hands this process's stages the next batch. The others' make their own.
    pub fn feed(&self, batch: Batch) {
        (self.batch_sender)(batch);
    }

    /// Tells the other processes, if there are any.
    pub fn tell_others(&self, command: impl FnOnce() -> ProcessCommand) {
        if let Some((cluster, _)) = &self.others {
            cluster.send(&command());
        }
    }

    /// Sends a request to every stage, and waits for their replies.
    pub fn ask<R: Request>(&mut self, request: R) -> Result<Vec<R::Reply>, TrainError> {
        self.send(request);
        self.replies::<R>()
    }

    /// Each request needs one call of [`Self::replies`], in order.
    pub fn send(&self, request: impl Request) {
        let command = request.into();
        self.tell_others(|| ProcessCommand::Command(command));
        self.local_stages.command(command);
    }

    pub fn announce(&self, decision: UpdateDecision) {
        self.tell_others(|| ProcessCommand::UpdateDecision(decision));
        self.local_stages.announce(decision);
    }

    /// Each stage's reply to the oldest request not yet answered, which is an `R`. A failure or a
    /// stall cancels all the stages.
    pub fn replies<R: Request>(&mut self) -> Result<Vec<R::Reply>, TrainError> {
        if self.local_stages.is_cancelled() {
            return Err(TrainError::Cancelled);
        }
        self.wait_for_all().inspect_err(|_| self.local_stages.cancel())?;
        let oldest = self.stages.iter_mut().filter_map(|stage| stage.replies.pop_front());
        let (times, replies): (Vec<_>, Vec<_>) = oldest.unzip();
        self.answered_at = times.into_iter().max().expect("a plan has stages");
        Ok(replies.into_iter().map(R::unwrap).collect())
    }

    /// Whether the stages have left passes out, so that their replies mean nothing.
    pub fn has_dropped_work(&self) -> bool {
        self.local_stages.skips_passes()
    }

    /// Stops this process's stages, and waits for them to free their devices.
    pub fn close(&mut self) {
        self.local_stages.close();
    }

    fn wait_for_all(&mut self) -> Result<(), TrainError> {
        let mut silence = Duration::ZERO;
        while self.stages.iter().any(|stage| stage.replies.is_empty()) {
            self.drop_work_if_late();
            let Some((time, reports)) = self.listen()? else {
                silence += TICK;
                self.check(silence)?;
                continue;
            };
            self.deadline.end_silence(std::mem::take(&mut silence));
            reports.0.into_iter().for_each(|(stage, report)| self.note(stage, report, time));
        }
        Ok(())
    }

    fn drop_work_if_late(&mut self) {
        if self.may_drop_work
            && self.stop.signal().is_some()
            && self.signal_seen_at.get_or_insert_with(Instant::now).elapsed()
                >= GRACE_AFTER_A_SIGNAL
            && !self.has_dropped_work()
        {
            self.tell_others(|| ProcessCommand::SkipPasses);
            self.local_stages.skip_passes();
        }
    }

    /// What some stages have to say and when they said it, or nothing after a tick.
    fn listen(&self) -> Result<Option<(Instant, Reports)>, TrainError> {
        let one = |time, stage, report| Ok(Some((time, Reports(vec![(stage, report)]))));
        let (no_messages, no_end) = (never(), never());
        let (messages, ended) = self
            .others
            .as_ref()
            .map_or((&no_messages, &no_end), |others| (&others.1.messages, others.0.ended()));
        select! {
            recv(self.local_stages.events) -> event => match event.expect("`LocalStages` keeps it open") {
                (stage, Event::Status(status)) => one(Instant::now(), stage, Report::Status(status)),
                (stage, Event::Reply { reply, sent }) => one(sent, stage, Report::Reply(reply)),
                (_, Event::Failed(error)) => Err(error),
            },
            recv(messages) -> message => {
                let (_, inbox) = self.others.as_ref().expect("a message came");
                Ok(Some((Instant::now(), inbox.decode(message)?.1)))
            },
            recv(ended) -> _ => Err(ClusterError::Ended.into()),
            default(TICK) => Ok(None),
        }
    }

    fn note(&mut self, stage: usize, report: Report, time: Instant) {
        let stage = &mut self.stages[stage];
        match report {
            Report::Status(status) => stage.status = status,
            Report::Reply(reply) => stage.replies.push_back((time, reply)),
            Report::Spans(spans) => {
                let (cluster, _) = self.others.as_ref().expect("only they report spans");
                stage.metrics.record(spans.iter().map(|x| x.after(cluster.epoch())).collect());
            }
        }
    }

    /// Fails if the stages have been silent for too long.
    fn check(&self, silence: Duration) -> Result<(), TrainError> {
        let line = |(plan, stage): (&Arc<plan::StagePlan>, &Supervised)| {
            let member = self.others.as_ref().map(|(cluster, _)| &cluster.members()[plan.rank]);
            let name = member.map_or(plan.name.to_string(), |x| format!("{} ({x})", plan.name));
            match stage.replies.front() {
                Some(_) => format!("  {name} has done its part"),
                None => format!("  {name} {}", stage.status),
            }
        };
        let waits =
            || Vec::from_iter(self.plan.stages.iter().zip(&self.stages).map(line)).join("\n");
        match self.stop.signal() {
            _ if silence >= self.deadline.usual() => {
                Err(TrainError::Stalled { timeout: silence, waits: waits() })
            }
            Some(signal) if silence >= self.deadline.after_a_signal() => {
                Err(TrainError::Unresponsive { signal, silence, waits: waits() })
            }
            _ => Ok(()),
        }
    }
}
