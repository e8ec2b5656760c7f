//! Conversions between `f64` and the bits of every other type.

use crate::{ElementKind, ElementType, FloatFormat, SpecialValues};

impl ElementType {
    /// The bits of `value` as `convert` yields them: rounded to even for a float, truncated and saturated for an
    /// integer. A complex type stands for its parts.
    #[inline]
    #[doc(hidden)]
    pub fn bits_from_f64(self, value: f64) -> u64 {
        let mask = u64::MAX >> (64 - self.real_type().bits());
        match (self.real_type(), self.kind()) {
            (Self::F64, _) => value.to_bits(),
            (Self::F32, _) => (value as f32).to_bits().into(),
            (_, ElementKind::Pred) => (value != 0.0).into(),
            (_, ElementKind::Unsigned) => (value as u64).min(mask),
            (_, ElementKind::Signed) => (value as i64).clamp(!(mask >> 1) as i64, (mask >> 1) as i64) as u64 & mask,
            _ => self.float_format().expect("only floats remain").encode(value),
        }
    }

    /// The exact value of a float with these bits. A complex type stands for its parts.
    #[inline]
    #[doc(hidden)]
    pub fn bits_to_f64(self, bits: u64) -> f64 {
        match self.real_type() {
            Self::F64 => f64::from_bits(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            _ => self.float_format().expect("the caller passes a float type").decode(bits),
        }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// For formats narrower than `f64`.
impl FloatFormat {
    fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    fn largest_finite(self) -> u64 {
        match self.special_values {
            SpecialValues::Ieee => self.sign_bit() - (1 << self.mantissa_bits) - 1,
            SpecialValues::NanIsAllOnes | SpecialValues::ExponentOnly => self.sign_bit() - 2,
            SpecialValues::NanIsNegativeZero | SpecialValues::FiniteOnly => self.sign_bit() - 1,
        }
    }

    fn encode(self, value: f64) -> u64 {
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        let largest = self.largest_finite();
        let (nan, overflow) = match self.special_values {
            SpecialValues::Ieee => (sign | (largest + 1) | 1 << (self.mantissa_bits - 1), sign | (largest + 1)),
            SpecialValues::NanIsAllOnes => (sign | (largest + 1), sign | (largest + 1)),
            SpecialValues::NanIsNegativeZero => (self.sign_bit(), self.sign_bit()),
            SpecialValues::FiniteOnly => (sign ^ self.sign_bit(), sign | largest),
            SpecialValues::ExponentOnly => (largest + 1, largest + 1),
        };
        let exponent_only = self.special_values == SpecialValues::ExponentOnly;
        if value.is_nan() || (exponent_only && value <= 0.0) {
            return nan;
        }
        let least_exponent = if exponent_only { -self.bias } else { 1 - self.bias };
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(least_exponent);
        if exponent > 1 << self.exponent_bits {
            return overflow;
        }
        // The leading one of the significand carries into the exponent field, which also covers subnormals.
        let significand = (value.abs() * power_of_two(self.mantissa_bits as i32 - exponent)).round_ties_even() as i64;
        let magnitude = ((i64::from(exponent + self.bias - 1) << self.mantissa_bits) + significand).max(0) as u64;
        match magnitude {
            0 if self.special_values == SpecialValues::NanIsNegativeZero => 0,
            _ if magnitude > largest => overflow,
            _ => sign | magnitude,
        }
    }

    fn decode(self, bits: u64) -> f64 {
        let magnitude = bits & (self.sign_bit() - 1);
        let negative = bits & self.sign_bit() != 0;
        let field = (magnitude >> self.mantissa_bits) as i32;
        let mantissa = magnitude & ((1 << self.mantissa_bits) - 1);
        let scale = |field: i32| power_of_two(field - self.bias - self.mantissa_bits as i32);
        let value = match self.special_values {
            SpecialValues::NanIsNegativeZero if negative && magnitude == 0 => return f64::NAN,
            SpecialValues::Ieee if magnitude == self.largest_finite() + 1 => f64::INFINITY,
            _ if magnitude > self.largest_finite() => f64::NAN,
            SpecialValues::ExponentOnly => scale(field),
            _ if field == 0 => mantissa as f64 * scale(1),
            _ => (mantissa | 1 << self.mantissa_bits) as f64 * scale(field),
        };
        if negative { -value } else { value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_narrow_float_survives_f64() {
        for narrow in ElementType::all().filter(|candidate| candidate.is_narrow_float()) {
            for bits in 0..1 << narrow.bits() {
                let value = narrow.bits_to_f64(bits);
                assert!(value.is_nan() || narrow.bits_from_f64(value) == bits, "{narrow} {bits:#x}");
            }
        }
    }

    #[test]
    fn rounds_once_to_even_and_saturates() {
        use ElementType::*;
        let round = |to: ElementType, value| to.bits_to_f64(to.bits_from_f64(value));
        assert_eq!(round(BF16, 257.0), 256.0);
        assert_eq!(round(BF16, 257.000_000_001), 258.0);
        assert_eq!(round(F16, 65519.0), 65504.0);
        assert_eq!(round(F16, 65520.0), f64::INFINITY);
        assert_eq!(round(F8E4M3FN, 464.0), 448.0);
        assert!(round(F8E4M3FN, 465.0).is_nan());
        assert_eq!(round(F4E2M1FN, -1e9), -6.0);
        assert_eq!([round(F6E2M3FN, 1e9), round(F6E2M3FN, 0.1), round(F6E2M3FN, 2.3)], [7.5, 0.125, 2.25]);
        assert_eq!([round(F6E3M2FN, 1e9), round(F6E3M2FN, 0.05), round(F6E3M2FN, 2.3)], [28.0, 0.0625, 2.5]);
        assert_eq!(round(F8E8M0FNU, 5.0), 4.0);
        assert_eq!(F8E5M2FNUZ.bits_from_f64(-1e-30), 0);
        assert_eq!([S4.bits_from_f64(-100.0), U4.bits_from_f64(100.0), S64.bits_from_f64(f64::NAN)], [8, 15, 0]);
    }
}
