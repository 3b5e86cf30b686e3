//! A stage's contact with everyone else: its waits, its parcels, and word of what it is doing.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crossbeam::channel::{Receiver, Sender, TryRecvError, select_biased};

use super::executor::Worker;
use crate::compile::Place;
use crate::observe::StageMetrics;
use crate::problem::Batch;
use crate::runtime::error::TrainError;
use crate::runtime::link::{End, Envelope};
use crate::runtime::protocol::{Activity, Event, Party, Status, Turn, Verdict};

pub type Result<T = ()> = std::result::Result<T, TrainError>;

pub struct Post {
    pub index: usize,
    pub channels: Channels,
    pub metrics: StageMetrics,
    pub activity: Activity,
}

/// A stage's ends of its channels to the coordinator.
pub struct Channels {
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
        crate::runtime::stage::faults::strike(self.index, activity)?;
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
        crate::runtime::stage::faults::delay(self.index, &end.link, envelope.tag);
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
