//! Hashes that stored runs depend on, and that therefore never change.

use xxhash_rust::xxh3::xxh3_128;

/// One step of SplitMix64.
pub fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// One hash of several. Checkpoints hold digests, so unlike the token cache's keys they are the
/// same in every version.
pub fn digest(hashes: impl IntoIterator<Item = u128>) -> u128 {
    xxh3_128(&Vec::from_iter(hashes.into_iter().flat_map(u128::to_le_bytes)))
}
