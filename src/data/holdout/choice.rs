//! Chooses which rows or documents a seed holds out.

use rayon::prelude::*;

use crate::data::dataset::Dataset;
use crate::data::hash::mix;
use crate::data::order::Order;
use crate::data::starts::Starts;

/// The indices of the items to hold out, sorted: about a `share` of them, as `seed` picks, or none
/// if that cannot be done. Items with equal `keys` go together, and each of the `parts` keeps at
/// least one item for training.
///
/// Stored runs depend on this choice, so it must not change.
pub fn choose(
    parts: &Starts,
    keys: Option<&[u64]>,
    is_eligible: impl Fn(usize) -> bool,
    share: f64,
    seed: u64,
) -> Vec<usize> {
    let total = parts.total();
    if total < 2 {
        return Vec::new();
    }
    let wanted = ((share * total as f64).round() as usize).clamp(1, total - 1);
    let key = |item: usize| keys.map(|keys| keys[item]);
    let mut by_key = Vec::from_iter(0..keys.map_or(0, <[u64]>::len));
    by_key.par_sort_unstable_by_key(|&item| (key(item), item));
    let copies_of = |item: usize| {
        let start = by_key.partition_point(|&other| key(other) < key(item));
        &by_key[start..by_key.partition_point(|&other| key(other) <= key(item))]
    };
    let mut left = Vec::from_iter(parts.lengths());
    let mut is_held = vec![false; total];
    let mut held = Vec::new();
    // The seed is scrambled, or the held-out items would be those that the first epoch starts with.
    let order = Order::new(total, mix(!seed), true);
    // The second pass takes one set of copies, however large, if the first has taken none.
    for is_last_resort in [false, true] {
        let wanted = if is_last_resort { 1 } else { wanted };
        for item in (0..total as u64).map(|position| order.row(position)) {
            if held.len() >= wanted {
                break;
            }
            let copies = if keys.is_some() { copies_of(item) } else { &[item] };
            let comes_closer = copies.len() <= 2 * (wanted - held.len());
            if is_held[item] || !is_eligible(item) || !(comes_closer || is_last_resort) {
                continue;
            }
            let part = |item: &usize| parts.locate(*item).0;
            let mut by_part = copies.chunk_by(|a, b| part(a) == part(b));
            if by_part.all(|copies| copies.len() < left[part(&copies[0])]) {
                for copy in copies {
                    left[part(copy)] -= 1;
                    is_held[*copy] = true;
                }
                held.extend(copies);
            }
        }
    }
    held.sort_unstable();
    held
}

/// The two parts of a job's data.
pub struct Split {
    pub training: Dataset,
    pub evaluation: Dataset,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(parts: &[usize], copies: usize, share: f64, seed: u64) -> Vec<usize> {
        let parts = Starts::new(parts.iter().copied());
        let keys = Vec::from_iter((0..parts.total()).map(|row| (row / copies) as u64));
        choose(&parts, Some(&keys), |_| true, share, seed)
    }

    #[test]
    fn distinct_rows_are_the_first_of_a_seeded_order() {
        for seed in 0..4 {
            let mut first = Order::new(100, mix(!seed), true).rows(0..10);
            first.sort_unstable();
            assert_eq!(held(&[100], 1, 0.1, seed), first);
        }
    }

    #[test]
    fn copies_go_together_and_every_part_keeps_a_row() {
        for seed in 0..20 {
            let copied = held(&[60], 3, 0.2, seed);
            assert_eq!(copied.len(), 12);
            assert!(copied.chunks(3).all(|x| x[0] % 3 == 0 && x[2] == x[0] + 2));
            assert_eq!(held(&[20], 10, 0.1, seed).len(), 10);
            assert!(!held(&[1, 9], 1, 0.8, seed).contains(&0));
            assert!(held(&[5], 5, 0.5, seed).is_empty());
        }
    }
}
