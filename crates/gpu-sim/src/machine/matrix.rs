//! The `mma` instruction, with the fragments of the PTX manual's sections on `m16n8k8`, `m16n8k16` and `m16n8k32`.
//!
//! For every type, a lane with `group = lane / 4` and `member = lane % 4` holds these 32-bit words, each with its lowest
//! element in its lowest bits:
//!
//! | Register | Row of `a`, or column of `b` | Word along the depth |
//! |---|---|---|
//! | `a0`, `b0` | `group` | `member` |
//! | `a1` | `group + 8` | `member` |
//! | `a2`, `b1` | `group` | `member + 4` |
//! | `a3` | `group + 8` | `member + 4` |
//!
//! Its sums `0` and `1` are in the row `group`, at the column `2 * member` and the next; `2` and `3` are eight rows below.
//! The manual leaves the order and the rounding of a float sum open, so this sums in `f64` and rounds once.

use crate::alu::{narrow, widen};
use crate::kernel::{MatrixProduct, Row, WARP_SIZE};
use crate::ptx::{Class, Type};

const MAX_DEPTH: usize = 32;
const F32: Type = Type::new(Class::Float, 32);
/// Tensor cores ignore the other bits of a TF32 operand.
const TF32_BITS: u64 = 0xffff_e000;

/// Eight rows of `a` or columns of `b`, by their position along the depth. An `f64` holds every type's sums exactly
/// enough, and those of integers exactly.
type Lines = [[f64; 8]; MAX_DEPTH];

fn lines(element: Type, registers: [&Row; 2]) -> Lines {
    let (mut lines, per_word) = ([[0.0; 8]; MAX_DEPTH], 32 / element.bits as usize);
    for (half, register) in registers.into_iter().enumerate() {
        for (lane, &word) in register.iter().enumerate() {
            for at in 0..per_word {
                let bits = word >> (at as u32 * element.bits);
                lines[(4 * half + lane % 4) * per_word + at][lane / 4] = match element {
                    F32 => widen(F32, bits & TF32_BITS),
                    _ if element.is_float() => widen(element, bits & 0xffff),
                    _ => element.width().exact(bits) as f64,
                };
            }
        }
    }
    lines
}

pub(super) fn execute(rows: &mut [Row], &MatrixProduct { types, a, b, c, d }: &MatrixProduct) {
    let (columns, depth) = (lines(types[1], b.map(|row| &rows[row])), 8 * 32 / types[0].bits as usize);
    let mut results = [[0; WARP_SIZE]; 4];
    for half in [0, 1] {
        let (left, mut sums) = (lines(types[0], [&rows[a[half]], &rows[a[half + 2]]]), [[0.0; 8]; 8]);
        for (left, right) in left.iter().zip(&columns).take(depth) {
            for (sums, left) in sums.iter_mut().zip(left) {
                sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
            }
        }
        for (register, lane) in
            (2 * half..2 * half + 2).flat_map(|register| (0..WARP_SIZE).map(move |lane| (register, lane)))
        {
            let (sum, old) = (sums[lane / 4][2 * (lane % 4) + register % 2], rows[c[register]][lane]);
            results[register][lane] = match types[0].is_float() {
                true => narrow(F32, sum + widen(F32, old)),
                false => old.wrapping_add(sum as i64 as u64),
            };
        }
    }
    d.into_iter().zip(results).for_each(|(row, result)| rows[row] = result);
}
