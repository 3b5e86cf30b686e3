//! How the replicas of a stage add up their gradients, and share their new weights.
//!
//! Each replica updates one *shard* of the stage's weights, and alone keeps its optimizer state.
//! The replicas form a ring. In a reduce-scatter, a shard's gradients go round it once, each
//! replica adding its own, and end at the shard's replica. After the update, an all-gather takes its
//! weights round from there.
//!
//! ```text
//! shard 0   1 ─► 2 ─► 0   update   0 ─► 1 ─► 2
//! shard 1   2 ─► 0 ─► 1   update   1 ─► 2 ─► 0
//! shard 2   0 ─► 1 ─► 2   update   2 ─► 0 ─► 1
//! ```
//!
//! So a replica has one link out and one in, sends less than twice its weights whatever the number
//! of replicas, and every sum has a fixed order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::builder::routine;
use super::routines::Routine;
use crate::compile::{Arena, Compiled, Place};
use crate::graph::{Port, Value};
use crate::plan::memory::{Content, GRANULE, Store, added_to};
use crate::tensor::DType;

/// A shard travels in pieces, so that the transfer buffers take only a small part of what sharding saves:
/// about so many for the whole stage, or two for each shard, each of a number of elements within these bounds.
const PIECES: usize = 16;
const PIECE_ELEMENTS: [usize; 2] = [1 << 20, 1 << 25];

/// One piece can be packed while the last is still under way.
pub const CAPACITY: usize = 2;

/// The port of a piece of gradients, as it travels.
const PIECE: Port = Port::Numbered(usize::MAX);

/// One message of the ring, as one replica sees it.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub sends: bool,
    pub places: Vec<Place>,
    /// A routine that runs before a send, or after a receipt.
    pub routine: Option<Routine>,
}

/// The ring of one stage's replicas.
pub struct Ring<'a> {
    store: &'a Store,
    /// The pieces of each shard. All shards have equally many, of which some may be empty.
    pieces: Vec<Vec<Range<usize>>>,
    routines: BTreeMap<Routine, Arc<Compiled>>,
}

/// A replica's part in its ring.
#[derive(Clone, Debug, Default)]
pub struct Exchange {
    /// Before the update: it ends with the whole batch's gradients for the replica's shard.
    pub reduce_scatter: Vec<Transfer>,
    /// After the update: it ends with all the new weights.
    pub all_gather: Vec<Transfer>,
}

impl<'a> Ring<'a> {
    /// The gradients travel as `dtype`, and are added in f32.
    pub fn new(store: &'a Store, shards: &[Range<usize>], dtype: DType) -> Self {
        let size = piece_elements(store.owned().len(), shards.len());
        let travelling = shards.iter().filter(|_| shards.len() > 1);
        let count = travelling.map(|shard| shard.len().div_ceil(size)).max().unwrap_or(0);
        let pieces = |shard: &Range<usize>| {
            let start = |piece| shard.start + shard.len() / GRANULE * piece / count * GRANULE;
            Vec::from_iter((0..count).map(|piece| start(piece)..start(piece + 1)))
        };
        let (pieces, mut routines) = (Vec::from_iter(shards.iter().map(pieces)), BTreeMap::new());
        for piece in pieces.iter().flatten().filter(|piece| !piece.is_empty()) {
            let parts = || store.segments.within(Content::Gradient, piece);
            let join = routine(store, |r| {
                let sent = r.graph.input(PIECE, &[piece.len()], dtype);
                for (segment, part) in parts() {
                    let own = sent.slice(0, part.start - piece.start..part.end - piece.start);
                    r.output(added_to(segment.values(&part)), own.cast(DType::F32));
                }
            });
            routines.insert(Routine::Join(piece.start), join);
            if dtype.is_narrow() {
                let narrow = routine(store, |r| {
                    let read =
                        parts().map(|(_, part)| r.read(Content::Gradient, &part).cast(dtype));
                    let rounded = Value::concat(&Vec::from_iter(read), 0);
                    r.graph.set_output(PIECE, rounded);
                });
                routines.insert(Routine::Narrow(piece.start), narrow);
            }
        }
        Self { store, pieces, routines }
    }

    /// One replica's part in the ring, and the routines that it runs for that.
    pub fn exchange(&self, replica: usize) -> (Exchange, BTreeMap<Routine, Arc<Compiled>>) {
        let reduce = |(sends, piece): (bool, &Range<usize>)| {
            let routine = if sends { Routine::Narrow } else { Routine::Join }(piece.start);
            match self.routines.get(&routine) {
                Some(x) => {
                    Transfer { sends, places: vec![x.places[&PIECE]], routine: Some(routine) }
                }
                None => self.plain(Content::Gradient, (sends, piece)),
            }
        };
        let before = (replica + self.pieces.len() - 1) % self.pieces.len();
        let exchange = Exchange {
            reduce_scatter: self.transfers(before).map(reduce).collect(),
            all_gather: self.transfers(replica).map(|x| self.plain(Content::Master, x)).collect(),
        };
        let used = exchange.reduce_scatter.iter().filter_map(|transfer| transfer.routine);
        let routines = used.map(|routine| (routine, self.routines[&routine].clone())).collect();
        (exchange, routines)
    }

    /// A place as large as the largest message, if there are any.
    pub fn largest(&self) -> Option<Place> {
        let piece = self.pieces.iter().flatten().max_by_key(|piece| piece.len())?;
        Some(Place::on_device(Arena::Gradients, 0, piece.len() * size_of::<f32>()))
    }

    /// The pieces that a replica sends and receives in turn, if it starts by sending shard `first`.
    /// Each hop passes on the shard that the last one brought.
    fn transfers(&self, first: usize) -> impl Iterator<Item = (bool, &Range<usize>)> {
        let count = self.pieces.len();
        let pieces = |back: usize| {
            (0..count - 1).flat_map(move |hop| &self.pieces[(first + count - hop - back) % count])
        };
        // Sending runs a piece ahead, to keep the link busy, if that piece has arrived by then.
        let lead = usize::from(self.pieces[0].len() > 1);
        let mut sent = pieces(0).map(|piece| (true, piece));
        let mut order = Vec::new();
        order.extend(sent.by_ref().take(lead));
        pieces(1).for_each(|piece| order.extend(sent.next().into_iter().chain([(false, piece)])));
        order.into_iter().filter(|(_, piece)| !piece.is_empty())
    }

    fn plain(&self, content: Content, (sends, piece): (bool, &Range<usize>)) -> Transfer {
        Transfer { sends, places: self.store.places(content, piece), routine: None }
    }
}

impl Exchange {
    /// What the replica sends in a step.
    pub fn bytes(&self) -> usize {
        let sent =
            self.reduce_scatter.iter().chain(&self.all_gather).filter(|transfer| transfer.sends);
        sent.flat_map(|transfer| &transfer.places).map(|place| place.bytes).sum()
    }
}

/// What each replica of a stage that owns so many `elements` sends in a step.
pub fn estimated_bytes(elements: f64, replicas: usize, dtype: DType) -> f64 {
    (dtype.bytes() + 4) as f64 * elements * (replicas - 1) as f64 / replicas as f64
}

/// What its transfer buffers take, in and out.
pub fn estimated_memory_bytes(elements: f64, replicas: usize) -> f64 {
    let piece = piece_elements(elements as usize, replicas).min(elements as usize / replicas);
    if replicas > 1 { (2 * CAPACITY * 4 * piece) as f64 } else { 0.0 }
}

fn piece_elements(owned: usize, replicas: usize) -> usize {
    let [least, most] = PIECE_ELEMENTS;
    (owned / PIECES.max(2 * replicas)).clamp(least, most).next_multiple_of(GRANULE)
}
