//! The attributes that convolutions and pools share, as [`Windows`].

use crate::graph::{Slide, Value, Windows};
use crate::model::onnx::checks;
use crate::model::onnx::error::{Result, fault, require};
use crate::model::onnx::node::Node;
use crate::tensor::Shape;

/// The limit on any one size or step, so that products of two cannot overflow.
const LARGEST: usize = 1 << 30;

/// What a node asks for, along each spatial axis.
pub struct Sliding {
    /// The windows along each axis, with their number of places yet to be filled in.
    slides: Vec<Slide>,
    /// The padding after the last position.
    after: Shape,
    auto_pad: &'static str,
}

/// An input of one to three spatial axes, with its channels last.
pub fn image<'g>(node: &Node<'g>, index: usize) -> Result<Value<'g>> {
    let x = node.float(index)?;
    require!((3..=5).contains(&x.rank()), "input {index} must have 1 to 3 spatial axes");
    let fits = x.shape()[1..].iter().all(|size| (1..=LARGEST).contains(size));
    require!(fits, "input {index} is empty or too large");
    Ok(x.channels_last())
}

pub fn spatial_sizes(image: Value) -> Shape {
    image.shape()[1..image.rank() - 1].into()
}

/// A list of `count` sizes that are `least` or more, which is also their default.
pub fn sizes(node: &Node, name: &str, count: usize, least: usize) -> Result<Shape> {
    let Some(listed) = node.ints(name)? else { return Ok(vec![least; count]) };
    let size = |&n: &i64| usize::try_from(n).ok().filter(|n| (least..=LARGEST).contains(n));
    let sizes = listed.iter().map(size).collect::<Option<Shape>>().filter(|x| x.len() == count);
    sizes.ok_or_else(|| fault!("`{name}` must be {count} numbers from {least} to {LARGEST}"))
}

impl Sliding {
    /// Reads a node's attributes for windows over `image`. A convolution's filter says how many
    /// taps they have.
    pub fn read(node: &Node, image: Value, filter: Option<Value>) -> Result<Self> {
        let positions = spatial_sizes(image);
        let axes = image.rank() - 2;
        let taps = match (node.ints("kernel_shape")?, filter) {
            (Some(_), _) => sizes(node, "kernel_shape", axes, 1)?,
            (None, Some(filter)) => spatial_sizes(filter),
            (None, None) => return Err(fault!("the attribute `kernel_shape` is missing")),
        };
        let fits = taps.len() == axes && filter.is_none_or(|x| spatial_sizes(x) == taps);
        require!(fits, "the kernel's shape does not fit `kernel_shape` or the input");
        let (strides, dilations) =
            (sizes(node, "strides", axes, 1)?, sizes(node, "dilations", axes, 1)?);
        let auto_pad = node.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
        let mut pads = sizes(node, "pads", 2 * axes, 0)?;
        let is_clear = auto_pad == "NOTSET" || pads.iter().all(|&pad| pad == 0);
        require!(is_clear, "it has both `pads` and `auto_pad`");
        let slide = |axis: usize| Slide {
            positions: positions[axis],
            places: 0,
            taps: taps[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            padding: pads[axis],
        };
        let slides: Vec<_> = (0..axes).map(slide).collect();
        require!(slides.iter().all(|x| x.reach() <= LARGEST), "its windows are too large");
        Ok(Self { slides, after: pads.split_off(axes), auto_pad })
    }

    /// The windows over the image, and the padding after each axis. With `overhang`, the last
    /// window may pass that padding, as long as it starts before it.
    pub fn over(mut self, image: Value, overhang: bool) -> Result<(Windows, Shape)> {
        let overhang = overhang && self.auto_pad == "NOTSET";
        for (slide, after) in self.slides.iter_mut().zip(&mut self.after) {
            let Slide { positions, stride, .. } = *slide;
            if self.auto_pad.starts_with("SAME") {
                let covered = (positions.div_ceil(stride) - 1) * stride + slide.reach();
                let total = covered.saturating_sub(positions);
                slide.padding = padding_before(self.auto_pad, total);
                *after = total - slide.padding;
            }
            let end = slide.padding + positions;
            let room = end + *after + if overhang { stride - 1 } else { 0 };
            let room = room.checked_sub(slide.reach());
            let steps = room.ok_or(fault!("the kernel is larger than the padded input"))? / stride;
            slide.places = steps + usize::from(!overhang || steps * stride < end);
        }
        let sizes = self.slides.iter().flat_map(|slide| [slide.places, slide.taps]);
        checks::sized(
            [image.size(0), image.size(image.rank() - 1)].into_iter().chain(sizes).collect(),
        )?;
        Ok((Windows(self.slides), self.after))
    }

    /// The windows of a transposed convolution, one for each position of the image. They lie over a
    /// result that `extra` lengthens, or that has the `wanted` sizes.
    pub fn transposed(mut self, extra: &[usize], wanted: Option<Shape>) -> Result<Windows> {
        for (axis, slide) in self.slides.iter_mut().enumerate() {
            slide.places = slide.positions;
            let whole = (slide.places - 1) * slide.stride + slide.reach() + extra[axis];
            let same = self.auto_pad.starts_with("SAME").then_some(slide.places * slide.stride);
            slide.positions = match wanted.as_ref().map(|sizes| sizes[axis]).or(same) {
                Some(size) => {
                    slide.padding = padding_before(self.auto_pad, whole.saturating_sub(size));
                    size
                }
                None => whole.saturating_sub(slide.padding + self.after[axis]),
            };
            let fits = whole <= LARGEST && (1..=LARGEST).contains(&slide.positions);
            require!(fits, "its result would be empty or too large");
        }
        Ok(Windows(self.slides))
    }
}

fn padding_before(auto_pad: &str, total: usize) -> usize {
    if auto_pad == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) }
}
