//! Bilinear resizing with antialiasing. It rounds where Pillow 13 does, and so gives the same
//! bytes.

use std::ops::Range;

/// Weights are in fixed point, with this many bits after the point.
const FRACTION_BITS: u32 = 22;

/// Lines are resized across so many at a time, each in its own lanes of a vector.
const STRIP_LINES: usize = 16;

/// A resize along one axis: the `source` pixels are scaled to `scaled` pixels, of which a range is
/// `kept`.
#[derive(Clone, Debug, PartialEq)]
pub struct AxisResize {
    pub source: Range<usize>,
    pub scaled: usize,
    pub kept: Range<usize>,
}

/// The weights of the consecutive source pixels that make one new pixel.
struct FilterTaps {
    first: usize,
    weights: Vec<u32>,
}

impl AxisResize {
    pub fn new(source: Range<usize>, size: usize) -> Self {
        Self { source, scaled: size, kept: 0..size }
    }

    fn taps(&self) -> Vec<FilterTaps> {
        let scale = self.source.len() as f64 / self.scaled as f64;
        // In shrinking, the triangle widens to cover every source pixel.
        let radius = scale.max(1.0);
        let taps = |pixel: usize| {
            let centre = (pixel as f64 + 0.5) * scale;
            let [first, end] = [-radius, radius].map(|side| (centre + side + 0.5) as usize);
            let height = |at: usize| (1.0 - ((at as f64 - centre + 0.5) / radius).abs()).max(0.0);
            let heights = (first..end.min(self.source.len())).map(height);
            let total: f64 = heights.clone().sum();
            let fixed = |height: f64| (height / total * f64::from(1 << FRACTION_BITS) + 0.5) as u32;
            FilterTaps { first: self.source.start + first, weights: heights.map(fixed).collect() }
        };
        self.kept.clone().map(taps).collect()
    }
}

/// Resizes `pixels`, which lie in lines of `width`: along one axis, with rounding, and then along
/// the other. Pillow goes across first, unless the image loses far more height than width.
pub fn resample<const CHANNELS: usize>(
    pixels: &[[u8; CHANNELS]],
    width: usize,
    resizes @ [down, across]: &[AxisResize; 2],
) -> Vec<u8> {
    let [lines_lost, columns_lost] =
        [down, across].map(|x| x.source.len().saturating_sub(x.scaled));
    if lines_lost <= 2 * columns_lost {
        return across_and_down(pixels, width, resizes);
    }
    let same = |size| AxisResize::new(0..size, size);
    let lowered = across_and_down(pixels, width, &[down.clone(), same(width)]);
    across_and_down::<CHANNELS>(
        lowered.as_chunks().0,
        width,
        &[same(down.kept.len()), across.clone()],
    )
}

fn across_and_down<const CHANNELS: usize>(
    pixels: &[[u8; CHANNELS]],
    width: usize,
    [down, across]: &[AxisResize; 2],
) -> Vec<u8> {
    let (down, across) = (down.taps(), across.taps());
    let lines = reach(&down);
    let pixels = &pixels[lines.start * width..lines.end * width];
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || {
            let narrowed = resize_across(pixels, width, &across);
            resize_down(narrowed.as_flattened(), across.len() * CHANNELS, &down)
        },
    )
}

/// The source pixels that any of these `taps` reads.
fn reach(taps: &[FilterTaps]) -> Range<usize> {
    let last = &taps[taps.len() - 1];
    taps[0].first..last.first + last.weights.len()
}

#[inline(always)]
fn resize_across<const CHANNELS: usize>(
    pixels: &[[u8; CHANNELS]],
    width: usize,
    taps: &[FilterTaps],
) -> Vec<[u8; CHANNELS]> {
    let read = reach(taps);
    let mut resized = vec![[0; CHANNELS]; pixels.len() / width * taps.len()];
    let mut columns = vec![[[0; CHANNELS]; STRIP_LINES]; read.len()];
    let mut new_columns = vec![[[0; CHANNELS]; STRIP_LINES]; taps.len()];
    let new_strips = resized.chunks_mut(STRIP_LINES * taps.len());
    for (strip, new_strip) in pixels.chunks(STRIP_LINES * width).zip(new_strips) {
        for (index, line) in (0..STRIP_LINES).zip(strip.chunks(width)) {
            for (column, &pixel) in columns.iter_mut().zip(&line[read.clone()]) {
                column[index] = pixel;
            }
        }
        for (new, FilterTaps { first, weights }) in new_columns.iter_mut().zip(taps) {
            let mut sums = [[0; CHANNELS]; STRIP_LINES];
            for (column, &weight) in columns[first - read.start..].iter().zip(weights) {
                accumulate(sums.as_flattened_mut(), column.as_flattened(), weight);
            }
            round(sums.as_flattened(), new.as_flattened_mut());
        }
        for (index, line) in (0..STRIP_LINES).zip(new_strip.chunks_mut(taps.len())) {
            for (pixel, column) in line.iter_mut().zip(&new_columns) {
                *pixel = column[index];
            }
        }
    }
    resized
}

/// `samples` start at the first line that the `taps` read.
#[inline(always)]
fn resize_down(samples: &[u8], line_bytes: usize, taps: &[FilterTaps]) -> Vec<u8> {
    let mut resized = vec![0; taps.len() * line_bytes];
    let mut sums = vec![0; line_bytes];
    for (new, FilterTaps { first, weights }) in resized.chunks_mut(line_bytes).zip(taps) {
        sums.fill(0);
        let lines = samples.chunks(line_bytes).skip(first - taps[0].first);
        for (line, &weight) in lines.zip(weights) {
            accumulate(&mut sums, line, weight);
        }
        round(&sums, new);
    }
    resized
}

#[inline(always)]
fn accumulate(sums: &mut [u32], samples: &[u8], weight: u32) {
    for (sum, &sample) in sums.iter_mut().zip(samples) {
        *sum += u32::from(sample) * weight;
    }
}

#[inline(always)]
fn round(sums: &[u32], samples: &mut [u8]) {
    for (sample, sum) in samples.iter_mut().zip(sums) {
        *sample = ((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS).min(255) as u8;
    }
}
