//! Links: the bounded channels on which tensors travel between stages.
//!
//! A link owns a fixed set of parcels, which go round and round: full ones forward, and empty ones
//! back. So nothing is allocated in a step, and a parcel has one owner at a time.

use std::collections::BTreeMap;

use crossbeam::channel::{Receiver, bounded};

use super::proof::proven_route;
use crate::device::{DeviceError, Parcel};
use crate::observe::{LinkMetrics, Metrics};
use crate::plan::{Cargo, Link, Plan, Settings, StageName};
use crate::runtime::protocol::Turn;

/// One stage's end of a link.
pub struct End {
    pub link: Link,
    pub sends: bool,
    pub far_stage: StageName,
    /// The sending end takes empty parcels and gives full ones; the receiving end, the reverse.
    pub take: Receiver<Envelope>,
    /// It says whether the other end is still there.
    pub give: Box<dyn Fn(Envelope) -> bool + Send>,
    pub metrics: LinkMetrics,
}

pub struct Envelope {
    /// The step and the micro-batch of what was last packed.
    pub tag: (u64, usize),
    /// How much of the parcel that fills.
    pub bytes: usize,
    pub parcel: Parcel,
}

impl End {
    pub fn new(
        (plan, link): (&Plan, &Link),
        sends: bool,
        take: Receiver<Envelope>,
        give: impl Fn(Envelope) -> bool + Send + 'static,
        metrics: &Metrics,
    ) -> Self {
        let far_stage = plan.stages[link.stages[usize::from(sends)]].name;
        let (give, metrics) = (Box::new(give), metrics.link(link.stages));
        Self { link: link.clone(), sends, far_stage, take, give, metrics }
    }

    /// Whether it carries this cargo for the turn's chunk.
    pub fn carries(&self, cargo: Cargo, turn: Turn) -> bool {
        (self.link.chunks[usize::from(!self.sends)], self.link.cargo) == (turn.action.chunk, cargo)
    }

    /// The number of the stage that has it.
    pub fn stage(&self) -> usize {
        self.link.stages[usize::from(!self.sends)]
    }
}

impl From<Parcel> for Envelope {
    fn from(parcel: Parcel) -> Self {
        Self { tag: (0, 0), bytes: 0, parcel }
    }
}

/// Both ends of each link that lies within the process of this `rank`.
pub fn connect_local(
    plan: &Plan,
    rank: usize,
    settings: &Settings,
    metrics: &Metrics,
) -> Result<Vec<End>, DeviceError> {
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
            let parcel = Parcel::new(route, from, to, link.bytes())?;
            release.try_send(parcel.into()).expect("the channel has room");
        }
        for (sends, take, give) in [(true, reuse, send), (false, receive, release)] {
            let give = move |envelope| give.try_send(envelope).is_ok();
            ends.push(End::new((plan, link), sends, take, give, metrics));
        }
    }
    Ok(ends)
}
