//! Decodes an image file to upright RGB pixels. The content tells the format, and not the name.

use std::fmt::Display;
use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

use super::budget::{BUDGET_BYTES, Reservation};
use crate::data::error::Flaw;
use crate::panics::catch_panic;

pub const FORMATS: &str = "save it as JPEG, PNG, WebP, BMP, GIF or TIFF, or remove it";

const MOST_PIXELS: u64 = 120_000_000;

/// Decodes `file`, and gives the image to `consume`. Alpha is dropped, as Pillow's `convert("RGB")`
/// does, and deeper samples are scaled to 8 bits.
pub fn decode(file: &[u8], consume: impl FnOnce(&RgbImage)) -> Result<(), Flaw> {
    let decode = || {
        let mut decoder = open(file)?;
        let _memory = Reservation::new(working_bytes(&decoder));
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
        image.apply_orientation(orientation);
        consume(&image.into_rgb8());
        Ok(())
    };
    catch_panic(decode).map_err(unreadable)?
}

/// Checks what can be told without decoding: that `file` is an image, of a sane size, and not cut
/// short.
pub fn inspect(file: &[u8]) -> Result<(), Flaw> {
    catch_panic(|| open(file).map(drop)).map_err(unreadable)?
}

fn open(file: &[u8]) -> Result<impl ImageDecoder, Flaw> {
    let format = image::guess_format(file).map_err(|_| unreadable("it is in no known format"))?;
    let is_whole = match format {
        // The decoder would fill in what is missing with grey.
        ImageFormat::Jpeg => jpeg_scans(file).is_some_and(|scans| has_end(scans, b"\xff\xd9")),
        ImageFormat::Png => has_end(file, b"IEND"),
        _ => true,
    };
    if !is_whole {
        return Err(Flaw::new("the image is cut short", "copy it again, or remove it"));
    }
    let decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder();
    let decoder = decoder.map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        let what =
            format!("the image is {width} × {height}, and may have 1 to {MOST_PIXELS} pixels");
        return Err(Flaw::new(what, "scale it down, or remove it"));
    }
    if working_bytes(&decoder) > BUDGET_BYTES {
        let what = format!("the image would take over {} MiB to decode", BUDGET_BYTES >> 20);
        return Err(Flaw::new(what, "scale it down, save it with 8 bits a sample, or remove it"));
    }
    Ok(decoder)
}

/// The memory that decoding takes: the image in its file's own colour type, and a copy as RGB.
fn working_bytes(decoder: &impl ImageDecoder) -> u64 {
    let (width, height) = decoder.dimensions();
    decoder.total_bytes() + 3 * u64::from(width) * u64::from(height)
}

fn has_end(bytes: &[u8], marker: &[u8]) -> bool {
    bytes.windows(marker.len()).rev().any(|window| window == marker)
}

/// A JPEG's bytes from its first scan on. The segments before that may hold a thumbnail, which has
/// an end marker of its own.
fn jpeg_scans(file: &[u8]) -> Option<&[u8]> {
    let mut rest = file.get(2..)?;
    loop {
        rest = match *rest {
            [0xff, 0xda, ..] => return Some(rest),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..)?
            }
            _ => rest.get(1..)?,
        };
    }
}

fn unreadable(cause: impl Display) -> Flaw {
    Flaw::new(format!("cannot read the image: {cause}"), FORMATS)
}
