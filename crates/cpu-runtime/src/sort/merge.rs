//! A stable merge sort. Even if the comparator is not a consistent order, the result is a permutation of the input.

use std::mem;

const INSERTION_LENGTH: usize = 4;

/// Sorts `items`, using `spare` of the same length as scratch. Returns whichever of the two holds the result.
pub(super) fn sort<'a>(
    mut items: &'a mut [u32],
    mut spare: &'a mut [u32],
    mut goes_before: impl FnMut(u32, u32) -> bool,
) -> &'a mut [u32] {
    for run in items.chunks_mut(INSERTION_LENGTH) {
        for mut position in 1..run.len() {
            while position > 0 && goes_before(run[position], run[position - 1]) {
                run.swap(position, position - 1);
                position -= 1;
            }
        }
    }
    let mut width = INSERTION_LENGTH;
    while width < items.len() {
        for (pair, merged) in items.chunks(2 * width).zip(spare.chunks_mut(2 * width)) {
            let (left, right) = pair.split_at(width.min(pair.len()));
            let (mut l, mut r) = (0, 0);
            while l < left.len() && r < right.len() {
                let take_right = goes_before(right[r], left[l]);
                merged[l + r] = std::hint::select_unpredictable(take_right, right[r], left[l]);
                r += usize::from(take_right);
                l += usize::from(!take_right);
            }
            merged[l + r..].copy_from_slice(if l < left.len() { &left[l..] } else { &right[r..] });
        }
        mem::swap(&mut items, &mut spare);
        width *= 2;
    }
    items
}
