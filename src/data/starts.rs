//! Consecutive parts of a sequence, and which of them holds a position.

/// Where each of several parts starts when they are laid end to end, followed by the total.
pub struct Starts(Vec<usize>);

impl Starts {
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        let mut starts = vec![0];
        for length in lengths {
            starts.push(starts[starts.len() - 1] + length);
        }
        Self(starts)
    }

    /// `starts` has each part's start, in order, and then the total.
    pub fn at(starts: impl IntoIterator<Item = usize>) -> Self {
        Self(starts.into_iter().collect())
    }

    /// Where `part` starts. The part after the last starts at the total.
    pub fn of(&self, part: usize) -> usize {
        self.0[part]
    }

    pub fn total(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.0.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// The part that holds `position`, and the offset within it.
    pub fn locate(&self, position: usize) -> (usize, usize) {
        let part = self.0.partition_point(|&start| start <= position) - 1;
        (part, position - self.0[part])
    }
}
