//! Strided views: where each element of a tensor lies in a flat buffer.

use std::fmt;

use super::shape::Shape;

/// Where a tensor's elements lie in a buffer. Element `[i, j, …]` is at
/// `offset + i·stride₀ + j·stride₁ + …`, counted in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub offset: usize,
    pub axes: Vec<Axis>,
}

/// One axis of a view. A stride of zero repeats an element, and a negative one runs backwards. The
/// stride of an axis of size one means nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub size: usize,
    pub stride: isize,
}

impl View {
    /// The row-major view of `shape`, with no gaps.
    pub fn contiguous(shape: &[usize]) -> Self {
        let axis = |i: usize| {
            let stride = shape[i + 1..].iter().product::<usize>() as isize;
            Axis { size: shape[i], stride }
        };
        Self { offset: 0, axes: (0..shape.len()).map(axis).collect() }
    }

    pub fn shape(&self) -> Shape {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    pub fn elements(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// Whether the view reads the elements `0, 1, 2, …` in that order.
    pub fn is_contiguous(&self) -> bool {
        self.offset == 0 && matches!(self.merged().axes[..], [] | [Axis { stride: 1, .. }])
    }

    /// One past the furthest element that the view reaches.
    pub fn end(&self) -> usize {
        let reach = |axis: &Axis| axis.size.saturating_sub(1) * axis.stride.max(0) as usize;
        self.offset + self.axes.iter().map(reach).sum::<usize>() + 1
    }

    /// Where the element with this row-major index lies.
    pub fn position(&self, index: usize) -> usize {
        self.offset.wrapping_add_signed(Axis::displacement(&self.axes, index))
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        Self { offset: self.offset, axes: order.iter().map(|&axis| self.axes[axis]).collect() }
    }

    /// Repeats the axes of size one to fit `shape`, which has the same rank.
    pub fn expand(&self, shape: &[usize]) -> Self {
        let stretch = |(&axis, &size): (&Axis, &usize)| {
            if axis.size == size { axis } else { Axis { size, stride: 0 } }
        };
        Self { offset: self.offset, axes: self.axes.iter().zip(shape).map(stretch).collect() }
    }

    /// Keeps `size` elements along `axis`: those at `start`, `start + step`, and so on.
    pub fn slice(&self, axis: usize, start: usize, step: isize, size: usize) -> Self {
        let stride = self.axes[axis].stride;
        let mut axes = self.axes.clone();
        axes[axis] = Axis { size, stride: stride * step };
        Self { offset: self.offset.wrapping_add_signed(start as isize * stride), axes }
    }

    /// The same elements in the same order under another shape, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut runs = self.merged().axes;
        let mut axes = vec![Axis { size: 1, stride: 0 }; shape.len()];
        for (axis, &size) in axes.iter_mut().zip(shape).rev().filter(|(_, size)| **size != 1) {
            let run = runs.pop().filter(|run| run.size.is_multiple_of(size))?;
            *axis = Axis { size, stride: run.stride };
            if run.size > size {
                runs.push(Axis { size: run.size / size, stride: run.stride * size as isize });
            }
        }
        runs.is_empty().then_some(Self { offset: self.offset, axes })
    }

    /// The same elements in the same order, with as few axes as possible.
    pub fn merged(&self) -> Self {
        let mut axes: Vec<Axis> = Vec::new();
        for &axis in self.axes.iter().filter(|axis| axis.size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.stride == axis.stride * axis.size as isize => {
                    *outer = Axis { size: outer.size * axis.size, stride: axis.stride };
                }
                _ => axes.push(axis),
            }
        }
        Self { offset: self.offset, axes }
    }

    /// Merged axes for the rows and for the columns, when the elements are read in order as a
    /// matrix that is `columns` wide. `None` if a row would end part-way through a run.
    pub fn split(&self, columns: usize) -> Option<(Vec<Axis>, Vec<Axis>)> {
        let mut outer = self.merged().axes;
        let mut inner = Vec::new();
        let mut left = columns;
        while left > 1 {
            let run = outer.pop()?;
            let size = run.size.min(left);
            if !run.size.is_multiple_of(size) || !left.is_multiple_of(size) {
                return None;
            }
            if run.size > size {
                outer.push(Axis { size: run.size / size, stride: run.stride * size as isize });
            }
            inner.insert(0, Axis { size, stride: run.stride });
            left /= size;
        }
        Some((outer, inner))
    }
}

impl Axis {
    /// How far the element with this row-major index over `axes` lies from the first.
    pub fn displacement(axes: &[Axis], mut index: usize) -> isize {
        let mut distance = 0;
        for axis in axes.iter().rev() {
            distance += (index % axis.size) as isize * axis.stride;
            index /= axis.size;
        }
        distance
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}×{}", self.size, self.stride)
    }
}
