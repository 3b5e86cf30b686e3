//! A stage's contact with everyone else: its waits, its transfers, and its status.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, TryRecvError, select_biased};

use super::executor::{During, Executor};
use crate::compile::Place;
use crate::device::Operation;
use crate::observe::StageMetrics;
use crate::runtime::error::TrainError;
use crate::runtime::link::{LinkEnd, LinkMessage};
use crate::runtime::protocol::{Activity, Batch, Event, Party, Request, Status, UpdateDecision};

pub type Result<T = ()> = std::result::Result<T, TrainError>;

pub struct StageIo {
    pub index: usize,
    pub channels: Channels,
    pub metrics: StageMetrics,
    pub activity: Activity,
}

/// A stage's ends of its channels to the coordinator.
pub struct Channels {
    pub batches: Receiver<Arc<Batch>>,
    pub decisions: Receiver<UpdateDecision>,
    pub events: Sender<(usize, Event)>,
    /// Never carries a message: it is closed to cancel every stage at once.
    pub cancel: Receiver<()>,
    /// See [`LocalStages::skip_passes`](crate::runtime::LocalStages::skip_passes).
    pub skips_passes: Arc<AtomicBool>,
}

impl StageIo {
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

    pub fn send(
        &self,
        executor: &mut Executor,
        end: &LinkEnd,
        places: &[Place],
        during: During,
    ) -> Result {
        let message = self.pack(executor, end, places, during)?;
        self.send_packed(executor, end, message, during)
    }

    pub fn pack(
        &self,
        executor: &mut Executor,
        end: &LinkEnd,
        places: &[Place],
        during: During,
    ) -> Result<LinkMessage> {
        let LinkMessage { mut transfer_buffer, .. } =
            self.wait(&end.take, Party::Stage(end.far_stage))?;
        executor.pack(places, during, &mut transfer_buffer)?;
        Ok(LinkMessage { tag: tag(during), bytes: bytes(places), transfer_buffer })
    }

    pub fn send_packed(
        &self,
        executor: &mut Executor,
        end: &LinkEnd,
        mut message: LinkMessage,
        during: During,
    ) -> Result {
        if let Some(nccl) = &end.nccl {
            executor.transfer(&nccl.communicator, Operation::Send, &mut message, during)?;
        }
        end.metrics.sending(message.bytes);
        self.give(end, message)
    }

    /// Issues the receive of a link's next message, if NCCL carries it.
    pub fn expect(
        &self,
        executor: &mut Executor,
        end: &LinkEnd,
        places: &[Place],
        during: During,
    ) -> Result {
        let Some(nccl) = &end.nccl else { return Ok(()) };
        let empty = nccl.empty.try_recv().expect("a link has room for all that is unread");
        let mut message = LinkMessage { tag: tag(during), bytes: bytes(places), ..empty };
        executor.transfer(&nccl.communicator, Operation::Receive, &mut message, during)?;
        nccl.post.try_send(message).map_err(|_| TrainError::Cancelled)
    }

    pub fn receive(
        &self,
        executor: &mut Executor,
        end: &LinkEnd,
        places: &[Place],
        during: During,
    ) -> Result {
        if end.take.is_empty() {
            self.expect(executor, end, places, during)?;
        }
        let mut message = self.wait(&end.take, Party::Stage(end.far_stage))?;
        end.metrics.received();
        assert_eq!(
            (message.tag, message.bytes),
            (tag(during), bytes(places)),
            "a message from {} is out of order",
            end.far_stage
        );
        executor.unpack(places, during, &mut message.transfer_buffer)?;
        self.give(end, message)
    }

    fn give(&self, end: &LinkEnd, message: LinkMessage) -> Result {
        #[cfg(debug_assertions)]
        crate::runtime::stage::faults::delay(self.index, &end.link, message.tag);
        (end.give)(message).then_some(()).ok_or(TrainError::Cancelled)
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

    /// Waits until a snapshot that reads the stage's own memory has been written. The disk may take
    /// longer than `pipeline.timeout`, so the wait counts as progress.
    pub fn wait_for_return(&self, loan: &Receiver<()>) -> Result {
        const REPORT_INTERVAL: Duration = Duration::from_millis(100);
        loop {
            select_biased! {
                recv(self.channels.cancel) -> _ => return Err(TrainError::Cancelled),
                recv(loan) -> _ => return Ok(()),
                default(REPORT_INTERVAL) => self.report(None),
            }
        }
    }

    pub fn next_batch(&self) -> Result<Arc<Batch>> {
        self.wait(&self.channels.batches, Party::Coordinator)
    }

    pub fn reply<R: Request>(&self, reply: R::Reply) {
        self.tell(Event::Reply { reply: R::wrap(reply), sent: Instant::now() });
    }

    pub fn report(&self, waiting_for: Option<Party>) {
        self.tell(Event::Status(Status { activity: self.activity, waiting_for }));
    }

    pub fn tell(&self, event: Event) {
        // A coordinator that has gone has also cancelled, which the next wait will see.
        self.channels.events.send((self.index, event)).ok();
    }
}

/// The step and the micro-batch that a message is for.
fn tag(during: During) -> (u64, usize) {
    match during {
        During::Pass(id) => (id.step, id.action.micro_batch),
        During::StepEnd(step) => (step, 0),
    }
}

fn bytes(places: &[Place]) -> usize {
    places.iter().map(|place| place.bytes).sum()
}
