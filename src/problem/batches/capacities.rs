//! The few capacities at which a head scores only the tokens with a target. Each has its own
//! programs, and a micro-batch runs those of the smallest that holds its targets.

const MOST_CAPACITIES: usize = 2;
/// A capacity earns its programs only if it saves this share of the head's work.
const LEAST_SAVING: f64 = 0.1;
/// Capacities are multiples of this, which suits the products' tiles.
const STEP: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub targets: usize,
    /// The expected share of the micro-batches that take it.
    pub share: f64,
}

/// The capacities, smallest first, for micro-batches of `tokens` that have such `counts` of targets.
pub fn capacities(counts: &[usize], tokens: usize) -> Vec<Capacity> {
    let taken = |chosen: &[usize], count: usize| {
        chosen.iter().copied().filter(|&capacity| capacity >= count).fold(tokens, usize::min)
    };
    let work = |chosen: &[usize]| counts.iter().map(|&count| taken(chosen, count)).sum::<usize>();
    let mut chosen = Vec::new();
    for _ in 0..MOST_CAPACITIES {
        let candidates = counts.iter().map(|count| count.max(&1).next_multiple_of(STEP));
        let options = candidates.map(|capacity| [&chosen[..], &[capacity]].concat());
        let Some(best) = options.min_by_key(|option| work(option)) else { break };
        if (work(&chosen) - work(&best)) as f64 >= LEAST_SAVING * (tokens * counts.len()) as f64 {
            chosen = best;
        }
    }
    chosen.sort_unstable();
    let capacity = |&targets: &usize| {
        let takers = counts.iter().filter(|&&count| taken(&chosen, count) == targets).count();
        Capacity { targets, share: takers as f64 / counts.len() as f64 }
    };
    chosen.iter().map(capacity).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacities_follow_the_clusters_of_counts_and_dense_targets_get_none() {
        let found = capacities(&[100, 120, 500, 510, 1020], 1024);
        let expected = [(128, 0.4), (512, 0.4)].map(|(targets, share)| Capacity { targets, share });
        assert_eq!(found, expected);
        assert_eq!(capacities(&[1000, 1024, 950], 1024), []);
    }
}
