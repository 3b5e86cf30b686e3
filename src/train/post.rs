//! A stage's contact with everyone else: its waits, its parcels, and word of what it is doing.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crossbeam::channel::{Receiver, Sender, TryRecvError, select_biased};

use super::TrainError;
use super::feed::Batch;
use super::link::{End, Envelope};
use super::stage::{Event, Verdict};
use super::worker::{Turn, Worker};
use crate::compile::Place;
use crate::graph::Mode;
use crate::observe::StageMetrics;
use crate::plan::{Action, StageName};

type Result<T = ()> = std::result::Result<T, TrainError>;

pub(super) struct Post {
    pub index: usize,
    pub channels: Channels,
    pub metrics: StageMetrics,
    pub activity: Activity,
}

#[derive(Clone, Copy, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub(super) struct Status {
    pub activity: Activity,
    pub waiting_for: Option<Party>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub(super) enum Activity {
    #[default]
    Loading,
    Pass(Turn),
    Reducing {
        step: u64,
    },
    Updating {
        step: u64,
    },
    Copying,
}

#[derive(Clone, Copy, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub(super) enum Party {
    Stage(StageName),
    Coordinator,
}

/// A stage's ends of its channels to the coordinator.
pub(super) struct Channels {
    pub batches: Receiver<Arc<Batch>>,
    pub verdicts: Receiver<Verdict>,
    pub events: Sender<(usize, Event)>,
    /// Never carries a message: it is closed to cancel every stage at once.
    pub cancel: Receiver<()>,
    /// See [`Crew::skip_passes`](super::crew::Crew::skip_passes).
    pub skips_passes: Arc<AtomicBool>,
}

impl Post {
    pub fn begin(&mut self, activity: Activity) -> Result {
        self.activity = activity;
        self.report(None);
        #[cfg(debug_assertions)]
        super::faults::strike(self.index, activity)?;
        match self.channels.cancel.try_recv() {
            Err(TryRecvError::Empty) => Ok(()),
            _ => Err(TrainError::Cancelled),
        }
    }

    pub fn send(&self, worker: &mut Worker, end: &End, places: &[Place], turn: Turn) -> Result {
        let Envelope { mut parcel, .. } = self.wait(&end.take, Party::Stage(end.far_stage))?;
        worker.pack(end.link.cargo, places, turn, &mut parcel)?;
        let bytes = places.iter().map(|place| place.bytes).sum();
        end.metrics.sending(bytes);
        self.give(end, Envelope { tag: (turn.step, turn.action.micro_batch), bytes, parcel })
    }

    pub fn receive(&self, worker: &mut Worker, end: &End, places: &[Place], turn: Turn) -> Result {
        let mut envelope = self.wait(&end.take, Party::Stage(end.far_stage))?;
        end.metrics.received();
        let bytes = places.iter().map(|place| place.bytes).sum();
        assert_eq!(
            (envelope.tag, envelope.bytes),
            ((turn.step, turn.action.micro_batch), bytes),
            "a parcel from {} is out of order",
            end.far_stage
        );
        worker.unpack(end.link.cargo, places, turn, &mut envelope.parcel)?;
        self.give(end, envelope)
    }

    fn give(&self, end: &End, envelope: Envelope) -> Result {
        #[cfg(debug_assertions)]
        super::faults::delay(self.index, &end.link, envelope.tag);
        (end.give)(envelope).then_some(()).ok_or(TrainError::Cancelled)
    }

    /// The coordinator holds the deadline for every wait: it cancels all when none gets further.
    pub fn wait<T>(&self, channel: &Receiver<T>, party: Party) -> Result<T> {
        let blocks = channel.is_empty();
        if blocks {
            self.report(Some(party));
        }
        let received = select_biased! {
            recv(self.channels.cancel) -> _ => None,
            recv(channel) -> message => message.ok(),
        };
        if blocks {
            self.report(None);
        }
        received.ok_or(TrainError::Cancelled)
    }

    pub fn report(&self, waiting_for: Option<Party>) {
        self.tell(Event::Status(Status { activity: self.activity, waiting_for }));
    }

    pub fn tell(&self, event: Event) {
        // A coordinator that has gone has also cancelled, which the next wait will see.
        self.channels.events.send((self.index, event)).ok();
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Loading => write!(f, "start-up"),
            Self::Pass(Turn { mode: Mode::Evaluation, action, .. }) => {
                write!(f, "the evaluation of micro-batch {}", action.micro_batch)
            }
            Self::Pass(Turn { step, action: Action { pass, micro_batch, .. }, .. }) => {
                let pass = ["forward", "backward", "weight gradient"][pass as usize];
                write!(f, "the {pass} pass of micro-batch {micro_batch} in step {step}")
            }
            Self::Reducing { step } => write!(f, "the sum of the gradients of step {step}"),
            Self::Updating { step } => write!(f, "the update of step {step}"),
            Self::Copying => write!(f, "the copy of its state"),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.waiting_for {
            None => write!(f, "has not come back from {}", self.activity),
            Some(Party::Stage(stage)) => write!(f, "waits for {stage} in {}", self.activity),
            Some(Party::Coordinator) => {
                write!(f, "waits for the coordinator after {}", self.activity)
            }
        }
    }
}
