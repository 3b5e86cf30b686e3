//! The rows that are held out for evaluation, and those that are left to train on.

use std::sync::Arc;

/// Which of its content's rows a dataset has.
#[derive(Clone)]
pub enum Selection {
    All,
    /// These rows, which are sorted.
    Only(Arc<[usize]>),
    /// Every row but these, which are sorted.
    Without(Arc<[usize]>),
}

impl Selection {
    /// The selection of every row that is not `held`, and that of the `held` rows, which are
    /// sorted.
    pub fn split(held: Vec<usize>) -> [Self; 2] {
        let held = Arc::<[usize]>::from(held);
        [Self::Without(held.clone()), Self::Only(held)]
    }

    /// How many rows are selected, out of `rows` in all.
    pub fn count(&self, rows: usize) -> usize {
        match self {
            Self::All => rows,
            Self::Only(held) => held.len(),
            Self::Without(held) => rows - held.len(),
        }
    }

    /// The selected row that has `index` others before it.
    pub fn row(&self, index: usize) -> usize {
        match self {
            Self::All => index,
            Self::Only(held) => held[index],
            Self::Without(held) => {
                // `held[i] - i` selected rows lie before the i-th held row. That count never falls,
                // so a binary search finds how many held rows to pass.
                let (mut passed, mut ahead) = (0, held.len());
                while passed < ahead {
                    match passed.midpoint(ahead) {
                        i if held[i] - i <= index => passed = i + 1,
                        i => ahead = i,
                    }
                }
                index + passed
            }
        }
    }

    /// How many selected rows come before `row`.
    pub fn before(&self, row: usize) -> usize {
        match self {
            Self::All => row,
            Self::Only(held) => held.partition_point(|&held| held < row),
            Self::Without(held) => row - held.partition_point(|&held| held < row),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Order;

    fn parts(rows: usize, count: usize, seed: u64) -> [Vec<usize>; 2] {
        let mut held = Order::new(rows, seed, true).rows(0..count as u64);
        held.sort_unstable();
        Selection::split(held).map(|part| {
            let selected = Vec::from_iter((0..part.count(rows)).map(|index| part.row(index)));
            assert!(selected.iter().map(|&row| part.before(row)).eq(0..selected.len()));
            selected
        })
    }

    #[test]
    fn every_row_is_in_one_part_and_each_part_keeps_the_files_order() {
        for (rows, count) in (2..24).flat_map(|rows| (1..rows).map(move |count| (rows, count))) {
            let [rest, held] = parts(rows, count, rows as u64);
            assert!(held.len() == count && rest.is_sorted() && held.is_sorted());
            let mut all = [rest, held].concat();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..rows));
        }
    }
}
