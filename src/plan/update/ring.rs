//! How the replicas of a stage add up their gradients, and share their new weights, without NCCL's
//! collectives.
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

use std::ops::Range;

use super::actions::{Exchange, UpdateAction};
use super::builder::routine;
use super::routines::{Routine, Routines};
use crate::compile::{Arena, Place};
use crate::graph::{Port, Value};
use crate::plan::link::Payload;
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

/// The ring of one stage's replicas.
pub struct Ring<'a> {
    store: &'a Store,
    /// The pieces of each shard. All shards have equally many, of which some may be empty.
    pieces: Vec<Vec<Range<usize>>>,
    routines: Routines,
    /// Whether a send may wait for its receive, as NCCL's does.
    sends_block: bool,
}

impl<'a> Ring<'a> {
    /// The gradients travel as `dtype`, and are added in f32.
    pub fn new(store: &'a Store, shards: &[Range<usize>], dtype: DType, sends_block: bool) -> Self {
        let size = piece_elements(store.owned().len(), shards.len());
        let travelling = shards.iter().filter(|_| shards.len() > 1);
        let count = travelling.map(|shard| shard.len().div_ceil(size)).max().unwrap_or(0);
        let pieces = |shard: &Range<usize>| {
            let start = |piece| shard.start + shard.len() / GRANULE * piece / count * GRANULE;
            Vec::from_iter((0..count).map(|piece| start(piece)..start(piece + 1)))
        };
        let (pieces, mut routines) = (Vec::from_iter(shards.iter().map(pieces)), Routines::new());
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
        Self { store, pieces, routines, sends_block }
    }

    /// One replica's part in the ring, and the routines that it runs for that. It receives `from` one
    /// stage, and sends `to` another.
    pub fn exchange(&self, replica: usize, [from, to]: [usize; 2]) -> (Exchange, Routines) {
        let transfer = |sends, places| match sends {
            true => UpdateAction::Send { payload: Payload::Shards, to, places },
            false => UpdateAction::Receive { payload: Payload::Shards, from, places },
        };
        let (mut exchange, mut routines) = (Exchange::default(), Routines::new());
        let before = (replica + self.pieces.len() - 1) % self.pieces.len();
        for (sends, piece) in self.transfers(replica, before) {
            let routine = if sends { Routine::Narrow } else { Routine::Join }(piece.start);
            let Some(compiled) = self.routines.get(&routine) else {
                let places = self.store.places(Content::Gradient, piece);
                exchange.reduce_scatter.push(transfer(sends, places));
                continue;
            };
            let mut both =
                [transfer(sends, vec![compiled.places[&PIECE]]), UpdateAction::Run(routine)];
            both.rotate_left(sends.into());
            exchange.reduce_scatter.extend(both);
            routines.insert(routine, compiled.clone());
        }
        let gather = |(sends, piece)| transfer(sends, self.store.places(Content::Master, piece));
        exchange.all_gather.extend(self.transfers(replica, replica).map(gather));
        (exchange, routines)
    }

    /// A place as large as the largest message, if there are any.
    pub fn largest(&self) -> Option<Place> {
        let piece = self.pieces.iter().flatten().max_by_key(|piece| piece.len())?;
        Some(Place::on_device(Arena::Gradients, 0, piece.len() * size_of::<f32>()))
    }

    /// The pieces that a replica sends and receives in turn, if it starts by sending shard `first`.
    /// Each hop passes on the shard that the last one brought.
    fn transfers(
        &self,
        replica: usize,
        first: usize,
    ) -> impl Iterator<Item = (bool, &Range<usize>)> {
        let count = self.pieces.len();
        let pieces = |back: usize| {
            (0..count - 1).flat_map(move |hop| &self.pieces[(first + count - hop - back) % count])
        };
        // Sending runs a piece ahead, to keep the link busy, if that piece has arrived by then. If sends
        // block, every other replica receives first instead.
        let lead = usize::from(self.pieces[0].len() > 1 && !self.sends_block);
        let receives_first = self.sends_block && replica % 2 == 1;
        let mut sent = pieces(0).map(|piece| (true, piece));
        let mut order = Vec::from_iter(sent.by_ref().take(lead));
        for piece in pieces(1) {
            let mut both = [sent.next(), Some((false, piece))];
            both.rotate_left(receives_first.into());
            order.extend(both.into_iter().flatten());
        }
        order.into_iter().filter(|(_, piece)| !piece.is_empty())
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
