//! The coordinator's hold on all the stages, in whichever process: it commands them, and
//! supervises them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{never, select};

use super::deadline::Deadline;
use super::deployment::Deployment;
use super::error::TrainError;
use super::local_stages::LocalStages;
use super::protocol::{Command, Event, Order, Reply, Report, Reports, Status, UpdateDecision};
use super::state::Start;
use super::stop::Stop;
use crate::cluster::{Cluster, ClusterError, Inbox};
use crate::observe::{Metrics, StageMetrics};
use crate::plan::{self, Plan};
use crate::problem::Batch;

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
}

/// What is known of a stage.
struct Supervised {
    status: Status,
    /// Under `async`, a stage may answer the next command before another has answered this one.
    replies: VecDeque<Reply>,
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
        let mut pipeline = Self {
            plan: plan.clone(),
            batch_sender: Box::new(local_stages.batch_sender()),
            local_stages,
            others: deployment.cluster.as_ref().map(|cluster| (cluster.clone(), cluster.inbox())),
            stages: (0..plan.stages.len()).map(supervised).collect(),
            deadline: Deadline::new(plan, settings.timeout),
            stop: Stop::default(),
            may_drop_work: false,
            signal_seen_at: None,
        };
        pipeline.command(Command::Load);
        for (index, reply) in pipeline.replies()?.into_iter().enumerate() {
            pipeline.stages[index].metrics.set_memory(reply.memory);
        }
        pipeline.deadline.end_start_up();
        Ok(pipeline)
    }

    /// Hands this process's stages the next batch. The others' make their own.
    pub fn feed(&self, batch: Batch) {
        (self.batch_sender)(batch);
    }

    /// Tells the other processes, if there are any.
    pub fn order(&self, order: impl FnOnce() -> Order) {
        if let Some((cluster, _)) = &self.others {
            cluster.send(&order());
        }
    }

    /// Each command needs one call of [`Self::replies`], in order.
    pub fn command(&self, command: Command) {
        self.order(|| Order::Command(command));
        self.local_stages.command(command);
    }

    pub fn announce(&self, decision: UpdateDecision) {
        self.order(|| Order::UpdateDecision(decision));
        self.local_stages.announce(decision);
    }

    /// Each stage's reply to the oldest command not yet answered. A failure or a stall cancels all the stages.
    pub fn replies(&mut self) -> Result<Vec<Reply>, TrainError> {
        if self.local_stages.is_cancelled() {
            return Err(TrainError::Cancelled);
        }
        self.gather().inspect_err(|_| self.local_stages.cancel())
    }

    /// Whether the stages have left passes out, so that their replies mean nothing.
    pub fn has_dropped_work(&self) -> bool {
        self.local_stages.skips_passes()
    }

    /// Stops this process's stages, and waits for them to free their devices.
    pub fn close(&mut self) {
        self.local_stages.close();
    }

    fn gather(&mut self) -> Result<Vec<Reply>, TrainError> {
        let mut silence = Duration::ZERO;
        while self.stages.iter().any(|stage| stage.replies.is_empty()) {
            self.drop_work_if_late();
            let reports = self.listen()?;
            if reports.is_empty() {
                silence += TICK;
                self.check(silence)?;
                continue;
            }
            self.deadline.end_silence(std::mem::take(&mut silence));
            reports.into_iter().for_each(|(stage, report)| self.note(stage, report));
        }
        Ok(self.stages.iter_mut().filter_map(|stage| stage.replies.pop_front()).collect())
    }

    fn drop_work_if_late(&mut self) {
        if self.may_drop_work
            && self.stop.signal().is_some()
            && self.signal_seen_at.get_or_insert_with(Instant::now).elapsed()
                >= GRACE_AFTER_A_SIGNAL
            && !self.has_dropped_work()
        {
            self.order(|| Order::SkipPasses);
            self.local_stages.skip_passes();
        }
    }

    /// What some stages have to say, or nothing after a tick.
    fn listen(&self) -> Result<Vec<(usize, Report)>, TrainError> {
        let (no_messages, no_end) = (never(), never());
        let (messages, ended) = self
            .others
            .as_ref()
            .map_or((&no_messages, &no_end), |others| (&others.1.messages, others.0.ended()));
        select! {
            recv(self.local_stages.events) -> event => match event.expect("the crew keeps it open") {
                (stage, Event::Status(status)) => Ok(vec![(stage, Report::Status(status))]),
                (stage, Event::Reply(reply)) => Ok(vec![(stage, Report::Reply(reply))]),
                (_, Event::Failed(error)) => Err(error),
            },
            recv(messages) -> message => {
                let (_, inbox) = self.others.as_ref().expect("a message came");
                Ok(inbox.decode(message)?.1.0)
            },
            recv(ended) -> _ => Err(ClusterError::Ended.into()),
            default(TICK) => Ok(Vec::new()),
        }
    }

    fn note(&mut self, stage: usize, report: Report) {
        let stage = &mut self.stages[stage];
        match report {
            Report::Status(status) => stage.status = status,
            Report::Reply(mut reply) => {
                reply.time.get_or_insert_with(Instant::now);
                stage.replies.push_back(reply);
            }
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
