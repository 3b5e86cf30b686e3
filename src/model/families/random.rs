//! Fresh weights. Each element is a function of the seed, the weight's name and its index alone, so
//! neither the split nor the number of threads changes it.

use std::f32::consts::TAU;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::blocks::{Initializer, Parameter};
use crate::tensor::{Encoding, Stored};

/// The fewest pairs of elements that are worth a task of their own.
const PAIRS_PER_TASK: usize = 1 << 14;

pub fn draw(seed: u64, name: &str, Parameter { shape, initializer }: &Parameter) -> Stored {
    let elements: usize = shape.iter().product();
    let mut values: Vec<[u8; 4]>;
    match *initializer {
        Initializer::All(x) => values = vec![x.to_le_bytes(); elements],
        Initializer::Normal { deviation, zero_row } => {
            let key = xxh3_64_with_seed(name.as_bytes(), seed);
            values = vec![[0; 4]; elements.next_multiple_of(2)];
            let pairs = values.as_chunks_mut().0.par_iter_mut().with_min_len(PAIRS_PER_TASK);
            pairs.enumerate().for_each(|(index, pair)| {
                *pair =
                    normal_pair(key, index as u64).map(|x| (x * deviation as f32).to_le_bytes());
            });
            values.truncate(elements);
            if let Some(row) = zero_row {
                values[row * shape[1]..][..shape[1]].fill([0; 4]);
            }
        }
    }
    Stored::new(Encoding::F32, shape.clone(), values.into_flattened().into()).expect("it is filled")
}

/// Two standard normal numbers: SplitMix64, then the Box–Muller transform. `libm` gives the same
/// bits on every platform.
fn normal_pair(key: u64, index: u64) -> [f32; 2] {
    let x = key.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    let x = x ^ (x >> 31);
    let [a, b] = [x >> 40, x & 0xff_ffff].map(|bits| (bits + 1) as f32 / (1 << 24) as f32);
    let radius = (-2.0 * libm::logf(a)).sqrt();
    let (sin, cos) = libm::sincosf(TAU * b);
    [radius * cos, radius * sin]
}
