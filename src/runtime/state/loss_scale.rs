//! Dynamic loss scaling. f16 loses small gradients, so the loss is multiplied by about the largest
//! power of two at which none overflows.

use serde::{Deserialize, Serialize};

const FIRST: u32 = 1 << 16;
const LOWEST: u32 = 1;
const HIGHEST: u32 = 1 << 24;
/// So many clean steps in a row double the scale.
const GROWTH_STEPS: u64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    /// That of the next step.
    pub next: u32,
    /// That of the steps after it. Only under `async` does it differ, since there a step has begun
    /// before the update decision on the last.
    pub later: u32,
    /// The steps since the last overflow.
    pub clean_steps: u64,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { next: FIRST, later: FIRST, clean_steps: 0 }
    }
}

impl LossScale {
    pub fn can_fall(self) -> bool {
        self.next > LOWEST
    }

    /// Once the next step has run. `is_async` says whether the one after it keeps the scale that it
    /// would have begun with.
    pub fn after(self, overflowed: bool, is_async: bool) -> Self {
        let clean_steps = if overflowed { 0 } else { self.clean_steps + 1 };
        let later = match clean_steps {
            // Two steps that overflow at one scale halve it once.
            0 => self.later.min(self.next / 2),
            count if count.is_multiple_of(GROWTH_STEPS) => self.later.saturating_mul(2),
            _ => self.later,
        };
        let later = later.clamp(LOWEST, HIGHEST);
        Self { next: if is_async { self.later } else { later }, later, clean_steps }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clean_steps_double_it_and_overflows_halve_it_within_its_bounds() {
        let after = |scale: LossScale, steps, overflowed| {
            (0..steps).fold(scale, |scale, _| scale.after(overflowed, false))
        };
        let first = LossScale::default();
        assert_eq!(
            [1999, 2000, 4000, 99_000].map(|n| after(first, n, false).next.ilog2()),
            [16, 17, 18, 24]
        );
        assert_eq!([1, 16, 40].map(|n| after(first, n, true).next), [1 << 15, 1, 1]);
        let interrupted = after(after(first, 1999, false), 1, true);
        assert_eq!(after(interrupted, 1999, false).next, 1 << 15);
    }
}
