//! Convolutions and pools on values, and the order of axes that they need.

use crate::graph::{Convolution, Op, Pool, Pooling, Value, Windows};

impl Convolution {
    pub fn of<'g>(self, a: Value<'g>, b: Value<'g>) -> Value<'g> {
        a.graph().apply(Op::Convolution(self), &[a, b])
    }
}

impl<'g> Value<'g> {
    pub fn pool(self, windows: &Windows, kind: Pooling, winners: Option<Self>) -> Self {
        let inputs = Vec::from_iter([self].into_iter().chain(winners));
        self.graph().apply(Op::Pool(Pool { windows: windows.clone(), kind }), &inputs)
    }

    /// Each window's largest element, which gets the whole gradient even at a tie, and its tap.
    pub fn max_pool(self, windows: &Windows) -> (Self, Self) {
        let winners = self.pool(windows, Pooling::Winner, None);
        (self.pool(windows, Pooling::Sum, Some(winners)), winners)
    }

    /// Moves the channels of `[batch, channels, positions…]` to the last axis.
    pub fn channels_last(self) -> Self {
        self.move_axis(1, self.rank() - 1)
    }

    pub fn channels_first(self) -> Self {
        self.move_axis(self.rank() - 1, 1)
    }
}
