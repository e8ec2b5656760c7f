//! A whole attention on tensor cores, without its scores ever being stored.
//!
//! A block has one tile of queries, 16 for each warp, which stay in registers. It walks over the keys a tile at a time.
//! For each query it keeps the largest logit so far, the sum of the exponentials, and the weighted sum of the values.
//! When the largest logit grows, both sums are scaled down to match.
//!
//! The sums of one `mma` become the operand of the next without leaving their thread. For that, column `c` of the `j`th
//! instruction on 32 keys is the key `8 * (c / 2) + 2 * j + c % 2`. A thread then has the scores of eight neighbouring
//! keys, which are those of its [quarter](super::fragments) of the values.

use hlo_ir::{ArrayShape, ElementType, Op, UnaryOp};
use hlo_passes::attention_call::{TILE, WIDTH_MULTIPLE};
use kernel_ir::formula::ScalarFunction;
use kernel_ir::{Binary, Builder, Cast, Element, MatrixType, Scalar, Value};
use rustc_hash::FxHashMap;

use super::fragments::{self, Panels, QUAD_THREADS, QUARTER, SUM_COLUMNS, SUM_ROWS, Words};
use super::{Geometry, WARP_THREADS, argument, coordinates, digits, div_ceil, index_type, limited, only_if, stored};

const WARPS: i64 = TILE as i64 / SUM_ROWS;
const THREADS: i64 = WARPS * WARP_THREADS;
/// The 16-bit elements in a row of a panel, and in a quarter of it.
const PANEL_DEPTH: i64 = WIDTH_MULTIPLE as i64;
const QUARTER_DEPTH: i64 = PANEL_DEPTH / QUAD_THREADS;
/// The sums for wider values would not fit in registers, so several blocks then compute the same scores.
const MAX_BLOCK_WIDTH: i64 = 128;
/// Deeper queries and wider values leave registers for the scores of only one panel of keys.
const MAX_SIZE_FOR_WHOLE_TILES: i64 = 192;

const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;
const RANGES: usize = 3;
const FIRST_INPUT: usize = 4;

/// The [call](hlo_passes::attention_call) of an attention. The kernel's arguments are the operands and then the result.
pub(crate) struct Attention<'a> {
    pub(crate) operands: Vec<&'a ArrayShape>,
    pub(crate) result: &'a ArrayShape,
    pub(crate) key_count: i64,
    pub(crate) logit: ScalarFunction,
    pub(crate) score_type: ElementType,
}

fn last_two(shape: &ArrayShape) -> [i64; 2] {
    [2, 1].map(|back| shape.dims()[shape.rank() - back] as i64)
}

/// Where an array's matrix for the `outer` position starts.
fn matrix_start<'b>(shape: &ArrayShape, outer: &[Value<'b>], zero: Value<'b>) -> Value<'b> {
    let strides = shape.strides();
    let varying = (0..outer.len()).filter(|&dim| shape.dims()[dim] > 1);
    varying.fold(zero, |start, dim| start + outer[dim] * strides[dim] as i64)
}

fn matrix_types(shape: &ArrayShape) -> [MatrixType; 2] {
    [if shape.element_type() == ElementType::F16 { MatrixType::F16 } else { MatrixType::BF16 }; 2]
}

fn exponential(x: Value<'_>) -> Value<'_> {
    Element::apply(&Op::Unary(UnaryOp::Exp), &[Element::from_register(ElementType::F32, x)], ElementType::F32)
        .register()
}

/// Combines a value of each thread of a quad, in the same order on all four.
fn across_quad(op: Binary, value: Value<'_>) -> Value<'_> {
    [1, 2].into_iter().fold(value, |total, bit| total.binary(op, total.builder().exchange(total, bit)))
}

/// The eight 16-bit elements of an argument that start at `offset`.
fn load_quarter(number: usize, offset: Value<'_>) -> Words<'_> {
    fragments::words(offset.builder().load(QUARTER, argument(number), offset >> 1, None))
}

/// Copies a matrix of an argument to `panels`, one panel after another. Its rows are `stride` elements apart.
fn fill<'b>(panels: Panels, number: usize, [start, thread]: [Value<'b>; 2], [rows, depth, stride]: [i64; 3]) {
    for first in (0..rows * depth / QUARTER_DEPTH).step_by(THREADS as usize) {
        let [row, panel, quarter] = digits(thread + first, &[rows, depth / PANEL_DEPTH, QUAD_THREADS])[..] else {
            unreachable!("there are three")
        };
        let words = load_quarter(number, start + row * stride + panel * PANEL_DEPTH + quarter * QUARTER_DEPTH);
        panels.store(panel * rows + row, quarter, words);
    }
}

impl Attention<'_> {
    pub(crate) fn emit(&self, builder: &Builder) -> Geometry {
        let ([query_count, depth], [width, padded_keys]) =
            (last_two(self.operands[QUERIES]), last_two(self.operands[VALUES]));
        let fits = |part: &i64| width % part == 0 && part % PANEL_DEPTH == 0;
        let block_width = (1..=MAX_BLOCK_WIDTH).rfind(fits).expect("the width is padded to whole panels");
        let step_keys = if depth + block_width <= MAX_SIZE_FOR_WHOLE_TILES { TILE as i64 } else { PANEL_DEPTH };
        let tiles = div_ceil(query_count, TILE as i64);
        let outer_sizes = self.result.dims()[..self.result.rank() - 2].iter().map(|&size| size as i64);
        let grid: Vec<i64> = outer_sizes.chain([tiles, width / block_width]).collect();

        let largest =
            self.operands.iter().chain([&self.result]).map(|shape| shape.element_count() as i64).fold(1, i64::max);
        let [block, thread] = coordinates(builder, index_type(largest));
        let place = digits(block, &grid);
        let &[ref outer @ .., reversed_tile, part] = &place[..] else { unreachable!("there are two at least") };
        // Under a causal mask the last queries have the most work, so their blocks start first.
        let tile = reversed_tile.like(tiles - 1) - reversed_tile;
        let [warp, quad, quarter] = digits(thread, &[WARPS, SUM_COLUMNS, QUAD_THREADS])[..] else {
            unreachable!("there are three")
        };
        let start_in = |shape: &ArrayShape| matrix_start(shape, outer, thread.like(0));
        let rows = [0, SUM_ROWS / 2]
            .map(|half| limited(tile * TILE as i64 + warp * SUM_ROWS + quad + half, tiles * TILE as i64, query_count));
        let of_panel = |start: i64| {
            rows.map(|(row, _)| {
                load_quarter(QUERIES, start_in(self.operands[QUERIES]) + row * depth + quarter * QUARTER_DEPTH + start)
            })
        };
        let queries: Vec<[Words<'_>; 2]> = (0..depth).step_by(PANEL_DEPTH as usize).map(of_panel).collect();
        let [first_key, end] = [0, 1].map(|at| {
            builder
                .load(stored(ElementType::S32), argument(RANGES), tile * 2 + at, None)
                .cast(Cast::Unsigned, thread.scalar())
        });
        let key_panels = Panels::new(builder, depth / PANEL_DEPTH * step_keys);
        let value_panels = Panels::new(builder, step_keys / PANEL_DEPTH * block_width);

        let zero = builder.constant(Scalar::F32, 0);
        let lowest = zero.like(f64::NEG_INFINITY);
        let mut initial = vec![first_key & -step_keys, lowest, lowest, zero, zero];
        initial.resize(initial.len() + (block_width / SUM_COLUMNS * 4) as usize, zero);
        let mut state = builder.begin_loop(&initial);
        let [key, peak_0, peak_1, total_0, total_1, sums @ ..] = &mut state[..] else { unreachable!("there are more") };
        let (sums, mut peaks, mut totals) = (sums.as_chunks_mut::<4>().0, [peak_0, peak_1], [total_0, total_1]);
        builder.barrier();
        fill(key_panels, KEYS, [start_in(self.operands[KEYS]) + *key * depth, thread], [step_keys, depth, depth]);
        let values_start = start_in(self.operands[VALUES]) + part * (block_width * padded_keys) + *key;
        fill(value_panels, VALUES, [values_start, thread], [block_width, step_keys, padded_keys]);
        builder.barrier();

        // Each entry has the scores of two neighbouring keys, for the thread's first row and then for its second.
        let pairs: Vec<i64> = (0..step_keys).step_by(2).filter(|key| key % PANEL_DEPTH < QUARTER_DEPTH).collect();
        let scores_of = |&pair: &i64| {
            let row = (quad >> 1) * QUARTER_DEPTH + (quad & 1) + pair;
            queries.iter().zip(0..).fold([zero; 4], |scores, (&queries, panel)| {
                let keys = key_panels.load(row + panel * step_keys, quarter);
                fragments::multiply(matrix_types(self.operands[KEYS]), queries, keys, scores)
            })
        };
        let mut weights: Vec<Words<'_>> = pairs.iter().map(scores_of).collect();
        self.apply_logit(&mut weights, &pairs, outer, rows.map(|(row, _)| row), *key + quarter * QUARTER_DEPTH);
        for (half, (peak, total)) in peaks.iter_mut().zip(&mut totals).enumerate() {
            let own = weights.iter().flat_map(|logits| &logits[2 * half..][..2]);
            let new_peak = across_quad(Binary::Max, own.fold(**peak, |peak, &logit| peak.binary(Binary::Max, logit)));
            // While a row has seen only masked keys, subtracting their logit from itself would give NaN.
            let shift = new_peak.eq(lowest).select(zero, new_peak);
            let scale = exponential(**peak - shift);
            (**peak, **total) = (new_peak, **total * scale);
            for weight in weights.iter_mut().flat_map(|logits| &mut logits[2 * half..][..2]) {
                *weight = exponential(*weight - shift);
                **total = **total + *weight;
            }
            sums.iter_mut().flat_map(|sums| &mut sums[2 * half..][..2]).for_each(|sum| *sum = *sum * scale);
        }
        let narrow = |weight| Element::from_register(self.operands[VALUES].element_type(), weight).stored();
        for (weights, panel) in weights.as_chunks::<4>().0.iter().zip(0..) {
            let rows = [0, 2].map(|at| weights.map(|pair| fragments::word(&[narrow(pair[at]), narrow(pair[at + 1])])));
            for (sums, column) in sums.iter_mut().zip((0..).step_by(SUM_COLUMNS as usize)) {
                let values = value_panels.load(quad + (panel * block_width + column), quarter);
                *sums = fragments::multiply(matrix_types(self.operands[VALUES]), rows, values, *sums);
            }
        }
        *key = *key + step_keys;
        builder.repeat_while(state[0].lt(end), &state);

        let divisors = [state[3], state[4]].map(|total| across_quad(Binary::Add, total));
        for (half, (row, is_real)) in rows.into_iter().enumerate() {
            let start = start_in(self.result) + row * width + part * block_width + quarter * 2;
            only_if(builder, is_real, || {
                for (sums, column) in state[5..].chunks(4).zip((0..).step_by(SUM_COLUMNS as usize)) {
                    let [first, second] = [0, 1].map(|at| {
                        Element::from_register(self.result.element_type(), sums[2 * half + at] / divisors[half])
                            .stored()
                            .splat(2)
                    });
                    builder.store(
                        first.shuffle_with(second, [0, 2]),
                        argument(self.operands.len()),
                        start + column,
                        None,
                    );
                }
            });
        }
        Geometry::new(grid.into_iter().fold(1, i64::saturating_mul), THREADS, self.operands.len() + 1)
    }

    /// Turns scores into logits. The keys of each entry are `first_key` plus its number in `pairs`, and the next.
    fn apply_logit<'b>(
        &self,
        scores: &mut [Words<'b>],
        pairs: &[i64],
        outer: &[Value<'b>],
        rows: [Value<'b>; 2],
        first_key: Value<'b>,
    ) {
        let (builder, padded_keys) = (first_key.builder(), last_two(self.operands[KEYS])[0]);
        // An input that is the same for both rows or for all keys is loaded once.
        let mut loaded = FxHashMap::default();
        for (scores, &pair) in scores.iter_mut().zip(pairs) {
            for (at, score) in scores.iter_mut().enumerate() {
                let (half, within) = (at / 2, pair + at as i64 % 2);
                let (key, is_real) = limited(first_key + within, padded_keys, self.key_count);
                let mut arguments = vec![Element::from_register(self.score_type, *score)];
                for (number, &input) in self.operands.iter().enumerate().skip(FIRST_INPUT) {
                    let [row_count, key_count] = last_two(input);
                    let place = (number, (row_count > 1).then_some(half), (key_count > 1).then_some(within));
                    let value = loaded.entry(place).or_insert_with(|| {
                        let terms = [place.1.map(|half| rows[half] * key_count), place.2.map(|_| key)];
                        let offset = terms
                            .into_iter()
                            .flatten()
                            .fold(matrix_start(input, outer, key.like(0)), |sum, term| sum + term);
                        builder.load(stored(input.element_type()), argument(number), offset, None)
                    });
                    arguments.push(Element::from_stored(input.element_type(), *value));
                }
                let logit = self.logit.emit(builder, &arguments)[0].register();
                *score = is_real.map_or(logit, |is_real| is_real.select(logit, f64::NEG_INFINITY));
            }
        }
    }
}
