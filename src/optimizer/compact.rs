//! Moments in a byte each, as formulas that decode and encode them.
//!
//! Each block, along the last axis, has its largest magnitude as its scale. A code `c` from −127 to
//! 127 stands for `scale · sign(c) · (c / 127)²`, which spans four decades and is finest near zero.
//! A second moment is held as its square root. Codes are rounded stochastically, since most steps
//! move a moment by less than one code.

use crate::graph::{Unary, Value};

const LARGEST_CODE: f64 = 127.0;

#[derive(Clone, Copy)]
pub struct Companded<'g> {
    pub codes: Value<'g>,
    pub scales: Value<'g>,
}

/// The index of the moment that averages the squared gradient.
const SECOND_MOMENT: usize = 1;

impl<'g> Companded<'g> {
    /// `values` of the optimizer's moment with this index. `draws` are even in [0, 1).
    pub fn encode(moment: usize, values: Value<'g>, draws: Value<'g>) -> Self {
        let magnitudes = if moment == SECOND_MOMENT { values.sqrt() } else { values.abs() };
        let scales = magnitudes.largest(&[values.rank() - 1]);
        let is_positive = magnitudes.greater(0.0);
        let exact = is_positive.select((magnitudes / scales).sqrt() * LARGEST_CODE, 0.0);
        let rounded = (exact + draws).unary(Unary::Floor).minimum(LARGEST_CODE);
        let codes = match moment {
            // A step divides by this moment, so it must not vanish beside a first one that does not.
            SECOND_MOMENT => is_positive.select(rounded.maximum(1.0), 0.0),
            _ => values.less(0.0).select(-rounded, rounded),
        };
        Self { codes, scales }
    }

    pub fn decode(self, moment: usize) -> Value<'g> {
        let values = self.codes * self.codes.abs() * LARGEST_CODE.powi(-2) * self.scales;
        if moment == SECOND_MOMENT { values * values } else { values }
    }
}
