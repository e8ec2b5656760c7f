//! Ops that combine or order elements.

use hlo_ir::{BatchNormKind, ComputationId, Op, Shape};

use super::{Builder, Value, Values, Window};
use crate::{ElementKind, ElementType};

macro_rules! keepdims {
    ($($name:ident => $reduction:ident;)*) => {$(
        #[doc = concat!("[`", stringify!($reduction), "`](Self::", stringify!($reduction), "), but `dimensions` stay")]
        /// with a size of 1, so that the result broadcasts against the array.
        #[track_caller]
        pub fn $name(self, dimensions: &[usize]) -> Self {
            self.$reduction(dimensions).reshape(&self.kept_dims(dimensions))
        }
    )*};
}

/// # Reductions
impl<'b> Value<'b> {
    /// The sum over `dimensions`, which the result leaves out.
    #[track_caller]
    pub fn reduce_sum(self, dimensions: &[usize]) -> Self {
        self.builder.reduce(self, self.operand(0), dimensions, |a, b| a + b)
    }

    /// The maximum over `dimensions`, which the result leaves out.
    #[track_caller]
    pub fn reduce_max(self, dimensions: &[usize]) -> Self {
        self.builder.reduce(self, self.extreme(f64::NEG_INFINITY), dimensions, |a, b| a.max(b))
    }

    /// The minimum over `dimensions`, which the result leaves out.
    #[track_caller]
    pub fn reduce_min(self, dimensions: &[usize]) -> Self {
        self.builder.reduce(self, self.extreme(f64::INFINITY), dimensions, |a, b| a.min(b))
    }

    /// The mean over `dimensions`, which the result leaves out. The array is of floats or complex numbers. A float
    /// narrower than `f32` is summed and divided in `f32`.
    #[track_caller]
    pub fn mean(self, dimensions: &[usize]) -> Self {
        let shape = self.array();
        let count: f64 = dimensions.iter().filter_map(|&dim| shape.dims().get(dim)).map(|&size| size as f64).product();
        let wide = if shape.element_type().is_complex() { self } else { self.widened("mean") };
        (wide.reduce_sum(dimensions) / count).with_type_of(self)
    }

    keepdims! {
        reduce_sum_keepdims => reduce_sum;
        reduce_max_keepdims => reduce_max;
        reduce_min_keepdims => reduce_min;
        mean_keepdims => mean;
    }

    #[track_caller]
    fn kept_dims(self, reduced: &[usize]) -> Vec<usize> {
        let shape = self.array();
        shape.dims().iter().enumerate().map(|(dim, &size)| if reduced.contains(&dim) { 1 } else { size }).collect()
    }

    /// The `s32` position of the maximum along `dimension`, which the result leaves out. As in NumPy, a NaN beats any
    /// number, and the first of equal elements wins.
    #[track_caller]
    pub fn argmax(self, dimension: usize) -> Self {
        self.position_of_extreme("argmax", dimension, f64::NEG_INFINITY, |a, b| a.gt(b))
    }

    /// The `s32` position of the minimum along `dimension`, with the rules of [`argmax`](Self::argmax).
    #[track_caller]
    pub fn argmin(self, dimension: usize) -> Self {
        self.position_of_extreme("argmin", dimension, f64::INFINITY, |a, b| a.lt(b))
    }

    #[track_caller]
    fn position_of_extreme(self, op: &str, dimension: usize, worst: f64, beats: fn(Self, Self) -> Self) -> Self {
        let (builder, shape) = (self.builder, self.array());
        if shape.element_type().is_complex() {
            return builder.fail(format!("{op} cannot order the elements of {shape}"));
        } else if !(1..=1 << 31).contains(&self.dim(dimension)) {
            return builder.fail(format!("{op} needs from 1 to 2^31 elements along dimension {dimension} of {shape}"));
        }
        let arrays = [self, builder.iota(ElementType::S32, shape.dims(), dimension)];
        let initial = [self.extreme(worst), builder.scalar(ElementType::S32, 0)];
        let [_, position] = builder.reduce(arrays, initial, &[dimension], |[a, i], [b, j]| {
            // The answer must not depend on which pair comes first, because a reduction may combine in any order.
            let (a_is_nan, b_is_nan) = (a.ne(a), b.ne(b));
            let is_tie = a.eq(b) | (a_is_nan & b_is_nan);
            let a_wins = beats(a, b) | (a_is_nan & !b_is_nan) | (is_tie & i.lt(j));
            [a_wins.select(a, b), a_wins.select(i, j)]
        });
        position
    }

    /// The scalar of this array's type that is nearest to `infinity`.
    #[track_caller]
    fn extreme(self, infinity: f64) -> Self {
        let element_type = self.array().element_type();
        match element_type.kind() {
            ElementKind::Pred => self.operand(u32::from(infinity > 0.0)),
            ElementKind::Signed | ElementKind::Unsigned => {
                self.builder.scalar(ElementType::F64, infinity).convert(element_type)
            }
            _ if element_type.bits() > 8 => self.operand(infinity),
            // Most 8-bit floats have no infinity, and would make it NaN.
            _ => {
                let numbers = (0..1 << element_type.bits()).map(|bits| element_type.bits_to_f64(bits));
                self.operand(numbers.fold(-infinity, if infinity > 0.0 { f64::max } else { f64::min }))
            }
        }
    }

    /// The `k` largest elements along the last dimension, largest first, and their `s32` positions.
    #[track_caller]
    pub fn top_k(self, k: usize) -> [Self; 2] {
        self.apply(Op::TopK { k, largest: true }).elements(2)
    }

    /// The `k` smallest elements along the last dimension, smallest first, and their `s32` positions.
    #[track_caller]
    pub fn bottom_k(self, k: usize) -> [Self; 2] {
        self.apply(Op::TopK { k, largest: false }).elements(2)
    }

    /// Normalizes each feature over the other dimensions. Returns the result, the means and the variances.
    #[track_caller]
    pub fn batch_norm_training(self, [scale, offset]: [Self; 2], epsilon: f32, feature_index: usize) -> [Self; 3] {
        let op = batch_norm(BatchNormKind::Training, epsilon, feature_index);
        self.builder.add(op, &[self, scale, offset], None).elements(3)
    }

    /// Normalizes each feature by a mean and a variance that are given.
    #[track_caller]
    pub fn batch_norm_inference(
        self,
        [scale, offset, mean, variance]: [Self; 4],
        epsilon: f32,
        feature_index: usize,
    ) -> Self {
        let op = batch_norm(BatchNormKind::Inference, epsilon, feature_index);
        self.builder.add(op, &[self, scale, offset, mean, variance], None)
    }

    /// The gradients of [`batch_norm_training`](Self::batch_norm_training) for the array, the scale and the offset.
    #[track_caller]
    pub fn batch_norm_grad(
        self,
        [scale, mean, variance, result_gradient]: [Self; 4],
        epsilon: f32,
        feature_index: usize,
    ) -> [Self; 3] {
        let op = batch_norm(BatchNormKind::Grad, epsilon, feature_index);
        self.builder.add(op, &[self, scale, mean, variance, result_gradient], None).elements(3)
    }
}

fn batch_norm(kind: BatchNormKind, epsilon: f32, feature_index: usize) -> Op {
    Op::BatchNorm { kind, epsilon_bits: epsilon.to_bits(), feature_index }
}

/// # Ops with a closure on scalars
impl Builder {
    /// Combines the elements along `dimensions`, which the results leave out. `initial` has a scalar for each array, and
    /// `combine` is associative.
    ///
    /// ```
    /// # use helio::{ElementType::{F32, S32}, builder::Builder};
    /// let b = Builder::new("argmax");
    /// let arrays = [b.parameter("x", F32, &[100]), b.iota(S32, &[100], 0)];
    /// let initial = [b.scalar(F32, f32::NEG_INFINITY), b.scalar(S32, 0)];
    /// let [_, position] = b.reduce(arrays, initial, &[0], |[x, i], [y, j]| {
    ///     let is_first = x.gt(y) | (x.eq(y) & i.lt(j));
    ///     [is_first.select(x, y), is_first.select(i, j)]
    /// });
    /// assert_eq!(position.shape()?.to_string(), "s32[]");
    /// # Ok::<(), helio::Error>(())
    /// ```
    #[track_caller]
    pub fn reduce<'b, V: Values<'b>>(
        &'b self,
        arrays: V,
        initial: V,
        dimensions: &[usize],
        combine: impl FnOnce(V, V) -> V,
    ) -> V {
        let arrays = arrays.into_vec();
        let op = self.combiner(&arrays, combine).map(|combiner| Op::Reduce { dimensions: dimensions.into(), combiner });
        self.add_calling(op, &[&arrays[..], &initial.into_vec()].concat()).results(arrays.len())
    }

    /// Combines the elements under each position of a window, which has a size for every dimension.
    #[track_caller]
    pub fn reduce_window<'b, V: Values<'b>>(
        &'b self,
        arrays: V,
        initial: V,
        sizes: &[usize],
        window: &Window,
        combine: impl FnOnce(V, V) -> V,
    ) -> V {
        let (arrays, window) = (arrays.into_vec(), window.of_sizes(sizes, self));
        let op = self.combiner(&arrays, combine).map(|combiner| Op::ReduceWindow { window, combiner });
        self.add_calling(op, &[&arrays[..], &initial.into_vec()].concat()).results(arrays.len())
    }

    /// The gradient of pooling. At each position of the window, `select` picks one element of `array`, and the element
    /// of `source` for that position is combined into the same place of a result that starts as the scalar `initial`.
    #[track_caller]
    pub fn select_and_scatter<'b>(
        &'b self,
        [array, source, initial]: [Value<'b>; 3],
        sizes: &[usize],
        window: &Window,
        select: impl FnOnce(Value<'b>, Value<'b>) -> Value<'b>,
        combine: impl FnOnce(Value<'b>, Value<'b>) -> Value<'b>,
    ) -> Value<'b> {
        let window = window.of_sizes(sizes, self);
        let computations = self.comparator(&[array], select).zip(self.combiner(&[array], combine));
        let op = computations.map(|(select, scatter)| Op::SelectAndScatter { window, select, scatter });
        self.add_calling(op, &[array, source, initial])
    }

    /// Sorts the arrays together along `dimension`, stably. `precedes` says whether its first elements go before its
    /// second ones.
    #[track_caller]
    pub fn sort<'b, V: Values<'b>>(
        &'b self,
        arrays: V,
        dimension: usize,
        precedes: impl FnOnce(V, V) -> Value<'b>,
    ) -> V {
        let arrays = arrays.into_vec();
        let comparator = self.comparator(&arrays, precedes);
        let op = comparator.map(|comparator| Op::Sort { dimension, is_stable: true, comparator });
        self.add_calling(op, &arrays).results(arrays.len())
    }

    /// Applies a function of scalars to each element. Elementwise ops on whole arrays are simpler and as fast.
    #[track_caller]
    pub fn map<'b, V: Values<'b>>(&'b self, arrays: V, function: impl FnOnce(V) -> Value<'b>) -> Value<'b> {
        let arrays = arrays.into_vec();
        let to_apply = self.define("function", scalars(&arrays), |scalars| vec![function(V::from_vec(scalars))]);
        self.add_calling(to_apply.map(|to_apply| Op::Map { to_apply }), &arrays)
    }

    #[track_caller]
    pub(super) fn combiner<'b, V: Values<'b>>(
        &'b self,
        arrays: &[Value<'b>],
        combine: impl FnOnce(V, V) -> V,
    ) -> Option<ComputationId> {
        let scalars = scalars(arrays);
        self.define("combiner", [&scalars[..], &scalars[..]].concat(), |mut first| {
            let second = first.split_off(arrays.len());
            combine(V::from_vec(first), V::from_vec(second)).into_vec()
        })
    }

    #[track_caller]
    fn comparator<'b, V: Values<'b>>(
        &'b self,
        arrays: &[Value<'b>],
        compare: impl FnOnce(V, V) -> Value<'b>,
    ) -> Option<ComputationId> {
        let pairs = scalars(arrays).into_iter().flat_map(|scalar| [scalar.clone(), scalar]);
        self.define("comparator", pairs.collect(), |pairs| {
            let side = |first: usize| V::from_vec(pairs.iter().skip(first).step_by(2).copied().collect());
            vec![compare(side(0), side(1))]
        })
    }

    #[track_caller]
    fn define<'b>(
        &'b self,
        name: &str,
        parameters: Vec<Shape>,
        body: impl FnOnce(Vec<Value<'b>>) -> Vec<Value<'b>>,
    ) -> Option<ComputationId> {
        let closure = self.trace(parameters, body).0?;
        self.step(|ir| ir.define(name, closure))
    }

    /// Adds an op, unless an error kept its computation from being defined.
    #[track_caller]
    pub(super) fn add_calling(&self, op: Option<Op>, operands: &[Value<'_>]) -> Value<'_> {
        match op {
            Some(op) => self.add(op, operands, None),
            None => self.value(None),
        }
    }
}

#[track_caller]
fn scalars(arrays: &[Value<'_>]) -> Vec<Shape> {
    let mut scalars = Vec::with_capacity(arrays.len());
    for array in arrays {
        scalars.push(array.with_dims(&[]));
    }
    scalars
}
