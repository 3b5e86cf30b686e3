//! The order in which training reads rows.
//!
//! Checkpoints record only a position in the order, so the order must be the same in every version
//! and on every platform. That is why no library's generator is used.

use std::ops::Range;

use super::hash::mix;

/// The denominator of the share of the positions that a part takes.
const WHOLE: u128 = 1 << 52;

/// An endless stream of row numbers. It interleaves one or more parts of the data, each of which
/// goes through all of its rows once in every epoch of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    parts: Vec<MixturePart>,
}

/// Some consecutive rows, which take a fixed share of the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
struct MixturePart {
    rows: Range<u64>,
    /// This part's share of the positions that earlier parts leave, as a fraction of [`WHOLE`].
    share: u128,
    /// The seed of the shuffle. `None` keeps the rows in the files' order.
    seed: Option<u64>,
}

impl Order {
    pub fn new(rows: usize, seed: u64, shuffle: bool) -> Self {
        Self::mixing(&[rows], &[1.0], seed, shuffle)
    }

    /// An order that mixes consecutive parts. Part `i` has `rows[i]` rows, and is drawn from in
    /// proportion to `weights[i]`.
    pub fn mixing(rows: &[usize], weights: &[f64], seed: u64, shuffle: bool) -> Self {
        let mut parts = Vec::<MixturePart>::new();
        for (index, &count) in rows.iter().enumerate() {
            assert!(count > 0, "an epoch holds at least one row");
            let start = parts.last().map_or(0, |part| part.rows.end);
            let share = weights[index] / weights[index..].iter().sum::<f64>();
            let seed = if index == 0 { seed } else { mix(seed) ^ mix(index as u64) };
            parts.push(MixturePart {
                rows: start..start + count as u64,
                share: (share * WHOLE as f64).round() as u128,
                seed: shuffle.then_some(seed),
            });
        }
        Self { parts }
    }

    /// The rows at these positions of the stream, which starts at 0.
    pub fn rows(&self, positions: Range<u64>) -> Vec<usize> {
        positions.map(|position| self.row(position)).collect()
    }

    /// The row at one position of the stream. Each part takes evenly spaced positions, as
    /// Bresenham's algorithm spaces a line's steps.
    pub fn row(&self, mut position: u64) -> usize {
        for part in &self.parts {
            let taken_before = |at: u64| ((u128::from(at) * part.share + WHOLE / 2) / WHOLE) as u64;
            if taken_before(position + 1) > taken_before(position) {
                return part.row(taken_before(position));
            }
            position -= taken_before(position);
        }
        unreachable!("the last part takes every position that is left")
    }
}

impl MixturePart {
    fn row(&self, position: u64) -> usize {
        let count = self.rows.end - self.rows.start;
        let epoch = position / count;
        let index = position % count;
        let shuffled = |seed| permute(index, count, mix(mix(seed) ^ epoch));
        (self.rows.start + self.seed.map_or(index, shuffled)) as usize
    }
}

/// Where the permutation of `0..count` that `key` selects sends `index`.
///
/// A Feistel network permutes the numbers of some even width in bits. Applying it until the result
/// is below `count` again, known as cycle walking, restricts it to a permutation of `0..count`.
fn permute(mut index: u64, count: u64, key: u64) -> u64 {
    const ROUNDS: u64 = 8;
    // Narrower halves than this favour some permutations noticeably.
    const LEAST_HALF_BITS: u32 = 4;
    let half_bits = (u64::BITS - (count - 1).leading_zeros()).div_ceil(2).max(LEAST_HALF_BITS);
    let mask = (1 << half_bits) - 1;
    loop {
        let (mut left, mut right) = (index >> half_bits, index & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (mix(key ^ (round << 32 | right)) & mask));
        }
        index = left << half_bits | right;
        if index < count {
            return index;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn every_epoch_holds_every_row_once() {
        for rows in (1..40).chain([255, 256, 257, 1024, 1025, 5000]) {
            for epoch in Order::new(rows, 7, true).rows(0..3 * rows as u64).chunks_mut(rows) {
                epoch.sort_unstable();
                assert!(epoch.iter().copied().eq(0..rows), "{rows} rows");
            }
        }
    }

    #[test]
    fn without_shuffling_rows_come_in_order_and_wrap_around() {
        assert_eq!(Order::new(5, 7, false).rows(3..9), [3, 4, 0, 1, 2, 3]);
    }

    #[test]
    fn stopping_at_any_step_of_three_epochs_leaves_the_same_rows_to_follow() {
        let whole = Order::new(10, 1, true).rows(0..32);
        for read in (0..32).step_by(4) {
            assert_eq!(Order::new(10, 1, true).rows(read..32), whole[read as usize..]);
        }
    }

    #[test]
    fn no_two_seeds_or_epochs_share_an_order() {
        let epochs = |seed| Order::new(50, seed, true).rows(0..200);
        let all: Vec<_> = (0..4).flat_map(epochs).collect();
        assert_eq!(all.chunks(50).collect::<BTreeSet<_>>().len(), 16);
    }

    #[test]
    fn all_orders_of_four_rows_are_about_equally_likely() {
        let mut counts = BTreeMap::<_, u32>::new();
        for epoch in Order::new(4, 0, true).rows(0..4 * 4800).chunks(4) {
            *counts.entry(epoch.to_vec()).or_default() += 1;
        }
        // Each is expected 200 times, with a standard deviation of 14.
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (145..255).contains(count)), "{counts:?}");
    }

    #[test]
    fn parts_are_drawn_by_weight_and_each_in_whole_epochs() {
        let rows = Order::mixing(&[2, 30, 5], &[3.0, 1.0, 4.0], 7, true).rows(0..240);
        for (part, each) in [(0..2, 45), (2..32, 1), (32..37, 24)] {
            assert!(part.into_iter().all(|row| rows.iter().filter(|&&x| x == row).count() == each));
        }
        assert!(rows.chunks(8).all(|batch| batch.iter().filter(|&&row| row < 2).count() == 3));
        let in_order = Order::mixing(&[2, 3], &[3.0, 1.0], 0, false);
        assert_eq!(in_order.rows(0..8), [0, 1, 2, 0, 1, 0, 3, 1]);
    }

    /// Saved runs depend on these numbers.
    #[test]
    fn the_order_never_changes() {
        assert_eq!(
            Order::new(10, 0, true).rows(0..20),
            [9, 8, 7, 0, 3, 4, 1, 6, 5, 2, 4, 5, 8, 6, 9, 3, 1, 0, 2, 7]
        );
        assert_eq!(
            Order::new(4_000_000_000, 42, true).rows(1 << 40..(1 << 40) + 3),
            [146198826, 558752510, 2150394106]
        );
    }
}
