//! Makes the first convolution of an image model suit tensor cores. `precision` applies it.

use crate::graph::padding::ALIGNED;
use crate::graph::{Op, Side, Slide, Value};

/// Tensor cores want channels in eights, and a photograph has three. Where a convolution steps over
/// two pixels at a time, each pair of pixels, padded to four channels apiece, becomes one pixel of
/// eight.
pub(super) fn with_paired_pixels(value: Value) -> Option<Value> {
    let Op::Convolution(mut settings) = value.op() else { return None };
    let x = value.input(0);
    let filter = value.input(1);
    let last = value.rank() - 1;
    let slide = settings.windows.0.last_mut()?;
    let channels = x.size(last);
    let suits =
        (settings.result, settings.groups, slide.stride, slide.dilation) == (Side::Output, 1, 2, 1);
    if !(suits && value.dtype().is_narrow() && (3..=ALIGNED / 2).contains(&channels)) {
        return None;
    }
    let taps = slide.taps.div_ceil(2);
    let Slide { padding, places, .. } = *slide;
    *slide = Slide { positions: places + taps - 1, places, taps, ..Slide::UNIT };
    let [x, filter] =
        [(x, padding, slide.positions), (filter, 0, taps)].map(|(x, before, pairs)| {
            let after = (2 * pairs).saturating_sub(before + x.size(last - 1));
            let padded =
                x.pad(last, 0, ALIGNED / 2 - channels, 0.0).pad(last - 1, before, after, 0.0);
            let shape = [&x.shape()[..last - 1], &[pairs, ALIGNED]].concat();
            padded.slice(last - 1, 0..2 * pairs).reshape(&shape)
        });
    if taps < 3 {
        return Some(settings.of(x, filter));
    }
    // Eight channels still leave them mostly idle, so a wide window's pairs become channels too.
    *settings.windows.0.last_mut()? = Slide { positions: places, places, ..Slide::UNIT };
    let pairs = Vec::from_iter((0..taps).map(|tap| x.slice(last - 1, tap..tap + places)));
    let shape = [&filter.shape()[..last - 1], &[1, taps * ALIGNED]].concat();
    Some(settings.of(Value::concat(&pairs, last), filter.reshape(&shape)))
}
