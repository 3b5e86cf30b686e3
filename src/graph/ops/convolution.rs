//! Windows that slide over images: convolutions and pools.
//!
//! An image is `[batch, positions…, channels]`, with any number of spatial axes. Each window has a
//! *place* in the result, and *taps*, each of which meets one *position* or else the padding.

use crate::tensor::Shape;

/// How windows lie along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slide {
    pub positions: usize,
    pub places: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// How far the first window starts before the first position.
    pub padding: usize,
}

/// A [`Slide`] for each spatial axis. Places, taps and positions are counted row-major over them
/// all.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Windows(pub Vec<Slide>);

/// The three tensors of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// `[batch, positions…, channels]`.
    Input,
    /// `[features, taps…, channels of one group]`.
    Filter,
    /// `[batch, places…, features]`.
    Output,
}

/// Gives one [`Side`] from the other two, which are its inputs in that order. The result is the
/// gradient, for that side, of `Σ input[position] · filter[tap] · output[place]` over all taps that
/// meet a position. So the gradients of a convolution are convolutions, and one of them is the
/// transposed one.
///
/// It has at most three spatial axes, and each is [`Slide::is_even`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub windows: Windows,
    pub groups: usize,
    pub result: Side,
}

/// A pool, which works on each channel by itself, over at most three spatial axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    pub windows: Windows,
    pub kind: Pooling,
}

/// What a pool computes. `Sum` and `Spread` may have winners as a second input, and then use only
/// each window's winner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pooling {
    /// The tap that meets each window's first NaN or else its first largest element, as a float. It
    /// is −1 for a window that is all padding.
    Winner,
    Sum,
    /// The transpose of `Sum`: adds each place's value to the positions in its window.
    Spread,
}

impl Slide {
    /// An axis that is not there.
    pub const UNIT: Self =
        Self { positions: 1, places: 1, taps: 1, stride: 1, dilation: 1, padding: 0 };

    /// How many positions a window spans.
    pub fn reach(self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// Whether the number of places is what equal padding at both ends would give.
    pub fn is_even(self) -> bool {
        let room = (self.positions + 2 * self.padding).checked_sub(self.reach());
        room.is_some_and(|room| room / self.stride + 1 == self.places)
    }

    /// The position that `tap` meets from `place`, or `None` in the padding.
    #[inline]
    pub fn position(self, place: usize, tap: usize) -> Option<usize> {
        let position = (place * self.stride + tap * self.dilation).checked_sub(self.padding)?;
        (position < self.positions).then_some(position)
    }
}

impl Windows {
    /// One side's spatial axes.
    pub fn sizes(&self, side: Side) -> Shape {
        self.0.iter().map(|slide| side.size(slide)).collect()
    }

    /// How many positions, taps or places there are.
    pub fn count(&self, side: Side) -> usize {
        self.0.iter().map(|slide| side.size(slide)).product()
    }

    /// These windows with unit axes in front, to make `axes` in all.
    pub fn widened(&self, axes: usize) -> Self {
        Self([&vec![Slide::UNIT; axes.saturating_sub(self.0.len())], &self.0[..]].concat())
    }

    /// Each `[position, tap, place]` that meets, by place and then by tap.
    pub fn meetings(&self) -> Vec<[usize; 3]> {
        let mut all = self.0.iter().fold(vec![[0; 3]], |outer, &slide| {
            let pairs = (0..slide.places).flat_map(|at| (0..slide.taps).map(move |tap| (at, tap)));
            let own = pairs.filter_map(|(at, tap)| Some([slide.position(at, tap)?, tap, at]));
            let join = |outer: [usize; 3], own: [usize; 3]| {
                Side::ALL.map(|x| outer[x as usize] * x.size(&slide) + own[x as usize])
            };
            own.flat_map(|own| outer.iter().map(move |&outer| join(outer, own))).collect()
        });
        all.sort_unstable_by_key(|&[_, tap, place]| (place, tap));
        all
    }
}

impl Side {
    pub const ALL: [Self; 3] = [Self::Input, Self::Filter, Self::Output];

    /// The other two sides, in order.
    pub fn others(self) -> [Self; 2] {
        match self {
            Self::Input => [Self::Filter, Self::Output],
            Self::Filter => [Self::Input, Self::Output],
            Self::Output => [Self::Input, Self::Filter],
        }
    }

    #[inline]
    pub fn size(self, slide: &Slide) -> usize {
        [slide.positions, slide.taps, slide.places][self as usize]
    }
}

impl Convolution {
    /// All three sides, given the convolution's inputs and whatever stands for its result.
    pub fn sides<T: Copy>(&self, inputs: [T; 2], result: T) -> [T; 3] {
        let mut sides = [result; 3];
        self.result.others().into_iter().zip(inputs).for_each(|(side, x)| sides[side as usize] = x);
        sides
    }
}

impl Pool {
    /// The side that the pool reads, and the side that it gives.
    pub fn sides(&self) -> [Side; 2] {
        match self.kind {
            Pooling::Winner | Pooling::Sum => [Side::Input, Side::Output],
            Pooling::Spread => [Side::Output, Side::Input],
        }
    }
}
