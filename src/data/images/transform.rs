//! `data.image`, and what it does to an image: torchvision's resize, crop, flip and normalisation.

use image::RgbImage;

use super::resample::{AxisResize, resample};
use crate::data::error::Flaw;
use crate::data::hash::mix;
use crate::data::needs::row_sizes;
use crate::data::settings::{ImageSettings, ImageSize};
use crate::signature::Input;
use crate::tensor::Shape;

const USUAL_SIZE: usize = 224;
const LARGEST_SIZE: usize = 1 << 13;

/// ImageNet's mean and standard deviation, which most pretrained models expect.
const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];

/// A random crop's least share of the image's area.
const LEAST_AREA: f64 = 0.08;
/// The greatest ratio of a random crop's longer side to its shorter one.
const WIDEST_RATIO: f64 = 4.0 / 3.0;

/// Turns a decoded image into a row of the model's input.
pub struct ImageTransform {
    /// `data.image`, with all that it left out filled in.
    pub settings: ImageSettings,
    /// The row's height and width.
    size: [usize; 2],
    /// For each channel, the normalised value of each byte.
    levels: Vec<[f32; 256]>,
    channels_last: bool,
}

impl ImageTransform {
    /// The transform that suits the model's `input`.
    pub fn new(settings: &ImageSettings, input: &Input) -> Result<Self, Flaw> {
        let mut settings = settings.clone();
        let [first, middle, last] = row_sizes(input).try_into().unwrap_or_default();
        let is_channels = |size| matches!(size, Some(1 | 3));
        let channels_last =
            *settings.channels_last.get_or_insert(is_channels(last) && !is_channels(first));
        let [channels, height, width] =
            if channels_last { [last, first, middle] } else { [first, middle, last] };
        let size = *settings.size.get_or_insert(match [height, width] {
            [Some(height), Some(width)] if height != width => {
                ImageSize::HeightAndWidth([height, width])
            }
            _ => ImageSize::Square(height.or(width).unwrap_or(USUAL_SIZE)),
        });
        let size = match size {
            ImageSize::Square(side) => [side; 2],
            ImageSize::HeightAndWidth(sides) => sides,
        };
        if !size.iter().all(|side| (1..=LARGEST_SIZE).contains(side)) {
            let what = format!("`size` must be from 1 to {LARGEST_SIZE}");
            return Err(Flaw::new(what, "it is the height and width that the model takes"));
        }

        let given = settings.mean.as_ref().or(settings.std.as_ref());
        let is_grey = channels.or(given.map(Vec::len)) == Some(1);
        let [mean, std] = [IMAGENET_MEAN, IMAGENET_STD]
            .map(|usual| if is_grey { vec![0.5] } else { usual.into() });
        let mean = settings.mean.get_or_insert(mean);
        let std = settings.std.get_or_insert(std);
        let count = if is_grey { 1 } else { 3 };
        let is_sound = |values: &[f64], least: f64| {
            values.len() == count && values.iter().all(|x| (least..=1.0).contains(x))
        };
        if !is_sound(mean, 0.0) || !is_sound(std, 1e-6) {
            return Err(Flaw::new(
                format!("`mean` and `std` each need {count} value(s) from 0 to 1, and `std` no 0"),
                "pixels are divided by 255 first; there is a value for each of the model's channels",
            ));
        }
        let levels = mean.iter().zip(&*std).map(|(&mean, &std)| {
            std::array::from_fn(|byte| (byte as f32 / 255.0 - mean as f32) / std as f32)
        });
        Ok(Self { size, levels: levels.collect(), channels_last, settings })
    }

    pub fn row_shape(&self) -> Shape {
        let [height, width] = self.size;
        let channels = self.levels.len();
        if self.channels_last {
            vec![height, width, channels]
        } else {
            vec![channels, height, width]
        }
    }

    /// Writes the transformed image into `row`. With no `seed`, nothing is random.
    pub fn apply(&self, image: &RgbImage, seed: Option<u64>, row: &mut [f32]) {
        let sides = [image.height(), image.width()].map(|side| side as usize);
        let mut rng = seed.map(AugmentationRng);
        let is_mirrored = rng.as_mut().is_some_and(|rng| rng.uniform() < 0.5) && self.settings.flip;
        let resizes = match (self.settings.crop, &mut rng) {
            (false, _) => [0, 1].map(|axis| AxisResize::new(0..sides[axis], self.size[axis])),
            (true, None) => self.middle(sides),
            (true, Some(rng)) => self.random_part(sides, rng),
        };
        let colours = image.as_chunks::<3>().0;
        if self.levels.len() == 1 {
            let greys = Vec::from_iter(colours.iter().map(grey));
            self.normalise::<1>(resample(&greys, sides[1], &resizes), is_mirrored, row);
        } else {
            self.normalise::<3>(resample(colours, sides[1], &resizes), is_mirrored, row);
        }
    }

    fn normalise<const CHANNELS: usize>(
        &self,
        mut bytes: Vec<u8>,
        is_mirrored: bool,
        row: &mut [f32],
    ) {
        let pixels = bytes.as_chunks_mut::<CHANNELS>().0;
        if is_mirrored {
            pixels.chunks_mut(self.size[1]).for_each(<[_]>::reverse);
        }
        let levels: &[_; CHANNELS] = self.levels[..].try_into().expect("one for each channel");
        let level = |pixel: &[u8; CHANNELS], at: usize| levels[at][usize::from(pixel[at])];
        if self.channels_last {
            for (values, pixel) in row.as_chunks_mut::<CHANNELS>().0.iter_mut().zip(&*pixels) {
                *values = std::array::from_fn(|channel| level(pixel, channel));
            }
        } else {
            for (channel, plane) in (0..CHANNELS).zip(row.chunks_mut(pixels.len())) {
                plane.iter_mut().zip(&*pixels).for_each(|(x, pixel)| *x = level(pixel, channel));
            }
        }
    }

    /// `Resize(256)` and `CenterCrop(224)`, or the like for another size.
    fn middle(&self, [height, width]: [usize; 2]) -> [AxisResize; 2] {
        let [tall, wide] = self.size.map(|side| side * 8 / 7);
        let scaled = match height * wide <= width * tall {
            true => [tall, tall * width / height],
            false => [wide * height / width, wide],
        };
        [0, 1].map(|axis| {
            let scaled = scaled[axis];
            let size = self.size[axis];
            let start = ((scaled - size) as f64 / 2.0).round_ties_even() as usize;
            AxisResize { source: 0..[height, width][axis], scaled, kept: start..start + size }
        })
    }

    /// `RandomResizedCrop`: ten tries for a part that fits, and then the largest in the middle.
    fn random_part(&self, sides: [usize; 2], rng: &mut AugmentationRng) -> [AxisResize; 2] {
        let [height, width] = sides.map(|side| side as f64);
        let drawn = (0..10).find_map(|_| {
            let area = height * width * (LEAST_AREA + (1.0 - LEAST_AREA) * rng.uniform());
            let ratio = libm::pow(WIDEST_RATIO, 2.0 * rng.uniform() - 1.0);
            let part = [area / ratio, area * ratio].map(|square| square.sqrt().round() as usize);
            [0, 1].iter().all(|&axis| (1..=sides[axis]).contains(&part[axis])).then_some(part)
        });
        let largest = [height.min(width * WIDEST_RATIO), width.min(height * WIDEST_RATIO)];
        let part = drawn.unwrap_or(largest.map(|side| side.round() as usize));
        [0, 1].map(|axis| {
            let slack = sides[axis] - part[axis];
            let start = drawn.map_or(slack / 2, |_| (rng.uniform() * (slack + 1) as f64) as usize);
            AxisResize::new(start..start + part[axis], self.size[axis])
        })
    }
}

/// The luma of ITU-R 601, in Pillow's fixed point.
fn grey(colour: &[u8; 3]) -> [u8; 1] {
    let [red, green, blue] = colour.map(u32::from);
    [((19_595 * red + 38_470 * green + 7_471 * blue + (1 << 15)) >> 16) as u8]
}

/// The generator of one image's random crop and flip. Resumed runs rely on its numbers being the
/// same in every version.
struct AugmentationRng(u64);

impl AugmentationRng {
    /// A uniform number from 0 up to, but not including, 1.
    fn uniform(&mut self) -> f64 {
        self.0 = mix(self.0);
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}
