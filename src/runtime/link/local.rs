//! Links: the bounded channels on which tensors travel between stages.
//!
//! A link owns a fixed set of transfer buffers. Full ones travel forward and empty ones back, so
//! nothing is allocated in a step, and a buffer has one owner at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender, bounded};

use super::proof::proven_route;
use crate::device::{Communicator, DeviceError, TransferBuffer};
use crate::observe::{LinkMetrics, Metrics};
use crate::plan::{Crossing, Link, Plan, Settings, StageName};
use crate::runtime::protocol::PassId;

/// One stage's end of a link.
pub struct LinkEnd {
    pub link: Link,
    pub sends: bool,
    pub far_stage: StageName,
    /// The sending end takes empty transfer buffers and gives full ones; the receiving end, the reverse.
    pub take: Receiver<LinkMessage>,
    /// It says whether the other end is still there.
    pub give: Box<dyn Fn(LinkMessage) -> bool + Send>,
    pub metrics: LinkMetrics,
    pub nccl: Option<NcclEnd>,
}

/// What an end also has if NCCL carries its link. Its transfer buffers then never leave its stage, which
/// itself issues each send and each receive.
pub struct NcclEnd {
    pub communicator: Arc<Communicator>,
    /// The buffers that the stage has given up.
    pub empty: Receiver<LinkMessage>,
    /// Takes a buffer whose receive has been issued, for the stage to take in its turn.
    pub post: Sender<LinkMessage>,
}

pub struct LinkMessage {
    /// The step and the micro-batch of what was last packed.
    pub tag: (u64, usize),
    /// How much of the transfer buffer that fills.
    pub bytes: usize,
    pub transfer_buffer: TransferBuffer,
}

impl LinkEnd {
    pub fn new(
        (plan, link): (&Plan, &Link),
        sends: bool,
        take: Receiver<LinkMessage>,
        give: impl Fn(LinkMessage) -> bool + Send + 'static,
        metrics: &Metrics,
    ) -> Self {
        let far_stage = plan.stages[link.stages[usize::from(sends)]].name;
        let (give, metrics) = (Box::new(give), metrics.link(link.stages));
        Self { link: link.clone(), sends, far_stage, take, give, metrics, nccl: None }
    }

    /// Whether this pass sends or receives its crossing values here.
    pub fn serves(&self, id: PassId) -> bool {
        self.link.crossing().is_some_and(|Crossing { entry, pass, chunks }| {
            let chunk = chunks[usize::from(!self.sends)];
            (entry, pass, chunk) == (id.entry, id.action.pass, id.action.chunk)
        })
    }

    /// Whether this pass sends its crossing values on the link, from either end.
    pub fn carries(&self, id: PassId) -> bool {
        self.link.crossing().is_some_and(|Crossing { entry, pass, chunks }| {
            (entry, pass, chunks[0]) == (id.entry, id.action.pass, id.action.chunk)
        })
    }

    /// The number of the stage that has it.
    pub fn stage(&self) -> usize {
        self.link.stages[usize::from(!self.sends)]
    }
}

impl From<TransferBuffer> for LinkMessage {
    fn from(transfer_buffer: TransferBuffer) -> Self {
        Self { tag: (0, 0), bytes: 0, transfer_buffer }
    }
}

/// Both ends of each link that lies within the process of this `rank`.
pub fn connect_local(
    plan: &Plan,
    rank: usize,
    settings: &Settings,
    metrics: &Metrics,
) -> Result<Vec<LinkEnd>, DeviceError> {
    let (mut routes, mut ends) = (BTreeMap::new(), Vec::new());
    for link in plan.links.iter().filter(|x| x.stages.map(|i| plan.stages[i].rank) == [rank; 2]) {
        let (from, to) = link.stages.map(|stage| plan.stages[stage].processor.device).into();
        let route = match routes.get(&(from, to)) {
            Some(&known) => known,
            None => proven_route(from, to, settings)?,
        };
        routes.insert((from, to), route);
        let ((send, receive), (release, reuse)) = (bounded(link.capacity), bounded(link.capacity));
        for _ in 0..link.capacity {
            let transfer_buffer = TransferBuffer::new(route, from, to, link.bytes())?;
            release.try_send(transfer_buffer.into()).expect("the channel has room");
        }
        for (sends, take, give) in [(true, reuse, send), (false, receive, release)] {
            let give = move |message| give.try_send(message).is_ok();
            ends.push(LinkEnd::new((plan, link), sends, take, give, metrics));
        }
    }
    Ok(ends)
}
