//! Edge cases of the expanded ops, with their right answers.

use helio::{ArrayShape, Buffer, ElementType};

use crate::support::{assert_results, assert_results_on_each_device};

#[test]
fn an_infinite_weight_stays_in_its_group_of_rows() {
    let text = "ENTRY main { x = f32[3,1] parameter(0)  y = f32[2,1,1] parameter(1)  sizes = s32[2] constant({1, 1})
        ROOT r = f32[3,1] ragged-dot(x, y, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={1},
          lhs_ragged_dims={0}, rhs_group_dims={0} }";
    let x = Buffer::from_slice(&[3, 1], &[1.0f32, 2.0, f32::NAN]).unwrap();
    let y = Buffer::from_slice(&[2, 1, 1], &[3.0f32, f32::INFINITY]).unwrap();
    assert_results(text, &[x, y], &[&[3.0, f64::INFINITY, 0.0]]);
}

#[test]
fn an_infinite_term_stays_in_its_contracted_group() {
    let text = "ENTRY main { x = f32[1,3] parameter(0)  y = f32[3,1] parameter(1)  sizes = s32[3] constant({1, 1, 1})
        ROOT r = f32[3,1,1] ragged-dot(x, y, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={0},
          lhs_ragged_dims={1} }";
    let x = Buffer::from_slice(&[1, 3], &[1.0f32, 2.0, f32::NEG_INFINITY]).unwrap();
    let y = Buffer::from_slice(&[3, 1], &[3.0f32, f32::INFINITY, 4.0]).unwrap();
    assert_results(text, &[x, y], &[&[3.0, f64::INFINITY, f64::NEG_INFINITY]]);
}

#[test]
fn a_type_without_zero_converts_to_complex() {
    let text = "ENTRY main { x = f8e8m0fnu[2] parameter(0)  ROOT r = c64[2] convert(x) }";
    let x = Buffer::from_bytes(ArrayShape::new(ElementType::F8E8M0FNU, &[2]), &[128, 129]).unwrap();
    assert_results(text, &[x], &[&[2.0, 0.0, 4.0, 0.0]]);
}

#[test]
fn either_part_makes_a_complex_number_true() {
    let text = "ENTRY main { x = c64[3] parameter(0)  ROOT r = pred[3] convert(x) }";
    let parts = Buffer::from_slice(&[6], &[0.0f32, 1.0, 2.0, 0.0, 0.0, -0.0]).unwrap();
    let x = Buffer::from_bytes(ArrayShape::new(ElementType::C64, &[3]), parts.as_bytes()).unwrap();
    assert_results(text, &[x], &[&[1.0, 1.0, 0.0]]);
}

#[test]
fn the_tanh_of_a_finite_number_plus_an_infinite_imaginary_part_is_nan() {
    let text = "ENTRY main { x = c64[2] constant({(1e23, inf), (1e23, 0)})  y = c64[2] opt-barrier(x)
        ROOT r = c64[2] tanh(y) }";
    assert_results_on_each_device(text, &[&[f64::NAN, f64::NAN, 1.0, 0.0]]);
}
