//! Dropout's settings.

use crate::tensor::Scalar;

/// Zeroes a share of the elements, and scales up the rest to keep the mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dropout {
    pub rate: Scalar,
}

impl Dropout {
    /// What the kept elements are multiplied by.
    pub fn gain(self) -> f64 {
        let kept = 1.0 - self.rate.as_f64();
        if kept > 0.0 { 1.0 / kept } else { 0.0 }
    }
}
