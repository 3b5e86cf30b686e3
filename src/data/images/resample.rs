//! Bilinear resizing with antialiasing. It rounds where Pillow 13 does, and so gives the same
//! bytes.

use std::ops::Range;

/// Weights are in fixed point, with this many bits after the point.
const FRACTION_BITS: u32 = 22;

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
    let down = down.taps();
    let across = across.taps();
    let last = &down[down.len() - 1];
    let lines = down[0].first..last.first + last.weights.len();
    let line_bytes = across.len() * CHANNELS;

    let mut narrowed = Vec::with_capacity(lines.len() * line_bytes);
    for line in pixels.chunks(width).take(lines.end).skip(lines.start) {
        for FilterTaps { first, weights } in &across {
            let mut sums = [0; CHANNELS];
            for (pixel, &weight) in line[*first..].iter().zip(weights) {
                accumulate(&mut sums, pixel, weight);
            }
            narrowed.extend(sums.map(rounded));
        }
    }
    let mut resized = Vec::with_capacity(down.len() * line_bytes);
    for FilterTaps { first, weights } in &down {
        let mut sums = vec![0; line_bytes];
        for (line, &weight) in narrowed.chunks(line_bytes).skip(first - lines.start).zip(weights) {
            accumulate(&mut sums, line, weight);
        }
        resized.extend(sums.into_iter().map(rounded));
    }
    resized
}

#[inline]
fn accumulate(sums: &mut [u32], samples: &[u8], weight: u32) {
    for (sum, &sample) in sums.iter_mut().zip(samples) {
        *sum += u32::from(sample) * weight;
    }
}

fn rounded(sum: u32) -> u8 {
    ((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS).min(255) as u8
}
