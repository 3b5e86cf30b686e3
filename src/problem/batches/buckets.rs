//! The few lengths that batches of labelled text are padded to. Shapes are static, so each length
//! has its own programs, and a step runs those of the shortest that fits its batch.
//!
//! A length belongs to a whole batch, never to a micro-batch, so the split cannot change it.

/// For each, a length is chosen that so large a share of the batches fit.
const SHARES: [f64; 3] = [0.9, 0.6, 0.3];

/// Lengths are multiples of this, which suits the kernels' tiles.
const STEP: usize = 16;

/// A length earns its programs only if it is at most this share of the next longer one.
const MOST_OF_THE_LONGER: f64 = 0.875;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Length {
    pub tokens: usize,
    /// The expected share of the batches that it fits.
    pub fits: f64,
}

/// The lengths below `longest` that suit random batches of rows with these `tokens`, longest first.
pub fn shorter(mut tokens: Vec<usize>, longest: usize, batch_rows: usize) -> Vec<Length> {
    tokens.sort_unstable();
    let (rows, batch_rows) = (tokens.len() as f64, batch_rows as f64);
    let mut lengths = Vec::<Length>::new();
    for share in SHARES {
        // A batch fits if each of its rows does.
        let fitting_rows = (share.powf(1.0 / batch_rows) * rows).ceil() as usize;
        let length = tokens[fitting_rows.clamp(1, tokens.len()) - 1].max(1).next_multiple_of(STEP);
        let longer = lengths.last().map_or(longest, |longer| longer.tokens);
        if length as f64 <= MOST_OF_THE_LONGER * longer as f64 {
            let fitting_rows = tokens.partition_point(|&row| row <= length);
            lengths.push(Length {
                tokens: length,
                fits: (fitting_rows as f64 / rows).powf(batch_rows),
            });
        }
    }
    lengths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(
        tokens: impl Iterator<Item = usize>,
        longest: usize,
        batch_rows: usize,
    ) -> Vec<usize> {
        shorter(tokens.collect(), longest, batch_rows).iter().map(|x| x.tokens).collect()
    }

    #[test]
    fn larger_batches_have_longer_longest_rows_and_so_fewer_lengths() {
        assert_eq!(chosen(1..=160, 160, 1), [96, 48]);
        assert_eq!(chosen(1..=160, 160, 4), [128]);
        assert!(chosen(1..=160, 160, 64).is_empty());
    }

    #[test]
    fn short_rows_do_not_pay_for_a_generous_limit() {
        assert_eq!(shorter(vec![20, 9, 30], 512, 8), [Length { tokens: 32, fits: 1.0 }]);
    }
}
