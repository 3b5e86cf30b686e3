//! Floats of one byte, in the two formats that NVIDIA's tensor cores multiply.

use bytemuck::{Pod, Zeroable};

/// A sign, an exponent and so many bits of mantissa. Conversion saturates, so none is infinite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Fp8<const MANTISSA_BITS: u32>(pub u8);

pub type E4m3 = Fp8<3>;
pub type E5m2 = Fp8<2>;

impl<const MANTISSA_BITS: u32> Fp8<MANTISSA_BITS> {
    const NAN: u8 = 0x7f;
    /// The code of the largest magnitude. E5M2 keeps IEEE's infinities and NaNs above it.
    const LARGEST: u32 = if MANTISSA_BITS == 3 { 0x7e } else { 0x7b };
    /// How many more bits an f32's mantissa has.
    const DROPPED_BITS: u32 = 23 - MANTISSA_BITS;
    /// What an exponent's field lacks of an f32's, in the unit of a code.
    const REBIAS: u32 = (128 - (1 << (6 - MANTISSA_BITS))) << MANTISSA_BITS;
    const LEAST_NORMAL: f32 = f32::from_bits((Self::REBIAS << Self::DROPPED_BITS) + (1 << 23));
    /// The f32 whose last place is worth one subnormal code.
    const SUBNORMAL_BASE: f32 = Self::LEAST_NORMAL * (1 << Self::DROPPED_BITS) as f32;

    /// The nearest value, with ties to even.
    #[inline(always)]
    pub fn from_f32(x: f32) -> Self {
        let magnitude = x.abs();
        let bits = magnitude.to_bits();
        let half = (1 << (Self::DROPPED_BITS - 1)) - 1 + (bits >> Self::DROPPED_BITS & 1);
        let normal = ((bits + half) >> Self::DROPPED_BITS).wrapping_sub(Self::REBIAS);
        let based = magnitude + Self::SUBNORMAL_BASE;
        let subnormal = based.to_bits().wrapping_sub(Self::SUBNORMAL_BASE.to_bits());
        let code = if magnitude < Self::LEAST_NORMAL { subnormal } else { normal };
        let signed = (x.to_bits() >> 24 & 0x80 | code.min(Self::LARGEST)) as u8;
        Self(if x.is_nan() { Self::NAN } else { signed })
    }

    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let code = u32::from(self.0 & 0x7f);
        let normal = f32::from_bits((code + Self::REBIAS) << Self::DROPPED_BITS);
        let subnormal = code as f32 * (Self::LEAST_NORMAL / (1 << MANTISSA_BITS) as f32);
        let magnitude = if code < 1 << MANTISSA_BITS { subnormal } else { normal };
        let signed = f32::from_bits(magnitude.to_bits() | u32::from(self.0 & 0x80) << 24);
        if code > Self::LARGEST { f32::NAN } else { signed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formats_have_their_standard_ranges() {
        assert_eq!(
            [1, 8, 0x7e].map(|x| Fp8::<3>(x).to_f32()),
            [2f32.powi(-9), 2f32.powi(-6), 448.0]
        );
        assert_eq!(
            [1, 4, 0x7b].map(|x| Fp8::<2>(x).to_f32()),
            [2f32.powi(-16), 2f32.powi(-14), 57344.0]
        );
    }

    #[test]
    fn conversion_rounds_to_even_and_saturates() {
        fn check<const BITS: u32>() {
            let largest = Fp8::<BITS>::LARGEST as u8;
            let code = |x: f32| Fp8::<BITS>::from_f32(x).0;
            for low in 0..largest {
                let [a, b] = [low, low + 1].map(|x| Fp8::<BITS>(x).to_f32());
                let tie = a.midpoint(b);
                let expected = [low, low, low + low % 2, low + 1];
                assert_eq!([a, tie.next_down(), tie, tie.next_up()].map(code), expected);
                assert_eq!(code(-b), (low + 1) | 0x80);
            }
            assert_eq!([1e30, f32::INFINITY].map(code), [largest; 2]);
            assert!(Fp8::<BITS>::from_f32(f32::NAN).to_f32().is_nan());
        }
        check::<3>();
        check::<2>();
    }
}
