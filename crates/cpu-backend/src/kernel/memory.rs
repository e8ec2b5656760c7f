//! Emits index arithmetic, and loads and stores in the cheapest form that their indices allow.
//!
//! The form depends on how the index changes from one lane to the next. With the vectorized variable `j`:
//!
//! | Index | Load |
//! |---|---|
//! | `i` | A scalar |
//! | `i + j` | One vector, masked in a partial last iteration |
//! | `i + 2 * j`, `i - j` | A wider vector, and a shuffle that picks the lanes |
//! | `i + j / 4` | A narrower vector, and a shuffle that repeats its lanes |
//! | `7 * j + k`, a column of short rows | A vector from a transposed copy: see [`super::short_rows`] |
//! | Anything else | A gather |

use hlo_indexing::{Atom, Index, Variable, VariableSet};
use hlo_ir::ElementType;
use kernel_ir::elemental::storage_scalar;
use kernel_ir::formula::{Expression, Node, NodeId, Store};
use kernel_ir::{Binary, Cast, Element, Pointer, Predicate, Scalar, Type, Value};

use super::emit::{Active, Emitter};
use super::word_halves;

/// Up to this stride, accessing all the elements in between and shuffling is faster than a gather or a scatter.
pub(super) const MAX_SHUFFLED_STRIDE: i64 = 4;

const CACHE_LINE_BYTES: usize = 64;
/// A smaller array is not prefetched, because it is likely to be in the second-level cache.
const MIN_PREFETCHED_BYTES: usize = 1 << 20;
/// A longer row is not prefetched, because it would evict the current row from the first-level cache.
const MAX_PREFETCHED_ROW_BYTES: usize = 1 << 13;

/// Returns `n` if `variable` appears in `index` only as `variable / n`, so that each element is read `n` times in a
/// row.
pub(super) fn repeats_along(index: &Index, variable: Variable) -> Option<i64> {
    let mut moving = index.terms().iter().filter(|(atom, _)| atom.variables().contains(variable));
    match (moving.next()?, moving.next()) {
        ((Atom::Div(dividend, repeats), 1), None) if **dividend == Index::from(variable) => Some(*repeats),
        _ => None,
    }
}

/// Whether each run of `length` elements of a contiguous access along `variable` lies wholly inside or wholly outside an
/// argument of `extent` elements, as it does when an image with many channels is padded.
fn is_in_whole_runs(index: &Index, variable: Variable, length: i64, extent: i64) -> bool {
    let others = index.terms().iter().filter(|(atom, _)| *atom != Atom::Variable(variable));
    others.map(|term| term.1).chain([index.constant(), extent]).all(|step| step % length == 0)
}

/// The narrowest integer type whose lanes can hold both `index` and `limit`.
fn lane_type(index: &Index, limit: i64) -> Scalar {
    if index.is_small() && Index::from(limit).is_small() { Scalar::I32 } else { Scalar::I64 }
}

/// The active lanes of a load or a store.
#[derive(Clone, Copy)]
pub(super) struct Mask<'b> {
    pub(super) lanes: Value<'b>,
    /// A scalar that tells whether all lanes are active, if that is cheap to compute.
    all: Option<Value<'b>>,
}

impl<'b> Emitter<'b, '_> {
    /// Emits `index`. With `across`, the result is a vector with the index of every lane of that loop. Without it, the
    /// result is the first lane's index as an `I64`.
    pub(super) fn index(&self, index: &Index, across: Option<(Active<'b>, Scalar)>) -> Value<'b> {
        let depth = |atom: &Atom| self.active.iter().rposition(|active| atom.variables().contains(active.variable));
        // The terms of outer loops are added first, so that their partial sum can be hoisted out of the inner loops.
        let mut terms: Vec<_> = index.terms().iter().collect();
        terms.sort_by_key(|(atom, _)| depth(atom));
        let [mut uniform, mut varying]: [Option<Value<'b>>; 2] = [None; 2];
        let add = |sum: &mut Option<Value<'b>>, value: Value<'b>, coefficient: i64| {
            if value.as_constant() != Some(0) {
                let term = if coefficient == 1 { value } else { value * coefficient };
                *sum = Some(sum.map_or(term, |sum| sum + term));
            }
        };
        for (atom, coefficient) in terms {
            let across = across.filter(|(vector, _)| atom.variables().contains(vector.variable));
            let value = match atom {
                Atom::Variable(variable) => {
                    let active =
                        self.active.iter().find(|active| active.variable == *variable).expect("its loop is open");
                    add(&mut uniform, active.value, *coefficient);
                    let Some((vector, scalar)) = across else { continue };
                    self.builder.lane_index(Type { scalar, lanes: vector.lanes })
                }
                Atom::Symbol { key, max, .. } => {
                    self.values.clamped(NodeId(*key), *max, across.map_or(Scalar::I64, |(_, scalar)| scalar))
                }
                Atom::Div(dividend, divisor) => self.index(dividend, across).binary(Binary::DivideUnsigned, *divisor),
                Atom::Mod(dividend, divisor) => {
                    self.index(dividend, across).binary(Binary::RemainderUnsigned, *divisor)
                }
            };
            add(if across.is_some() { &mut varying } else { &mut uniform }, value, *coefficient);
        }
        add(&mut uniform, self.builder.index(index.constant()), 1);
        let uniform = uniform.unwrap_or(self.builder.index(0));
        let Some((vector, scalar)) = across else { return uniform };
        if uniform.as_constant() != Some(0) || varying.is_none() {
            let narrowed = uniform.cast(Cast::Signed, scalar);
            varying = Some(varying.map_or(narrowed, |varying| varying + narrowed));
        }
        varying.unwrap_or(uniform).splat(vector.lanes)
    }

    fn in_every_lane(&self, index: &Index, limit: i64) -> Value<'b> {
        self.index(index, self.vector_of(index.variables()).map(|vector| (vector, lane_type(index, limit))))
    }

    pub(super) fn index_as(&self, index: &Index, element_type: ElementType) -> Value<'b> {
        self.in_every_lane(index, 0).cast(Cast::Signed, storage_scalar(element_type))
    }

    pub(super) fn in_range(&self, index: &Index, size: i64) -> Value<'b> {
        self.in_every_lane(index, size).compare(Predicate::LtUnsigned, size)
    }

    /// The mask of the lanes that lie within a loop's extent, or `None` if the extent is a multiple of the lanes.
    pub(super) fn tail_mask(&self, Active { variable, value, lanes, is_whole }: Active<'b>) -> Option<Mask<'b>> {
        if is_whole || variable.extent % i64::from(lanes) == 0 {
            return None;
        }
        let mut remaining = self.builder.index(variable.extent) - value;
        let all = (variable.extent > lanes.into()).then(|| remaining.ge(i64::from(lanes)));
        if variable.extent > i32::MAX.into() {
            remaining = remaining.binary(Binary::Min, i64::from(lanes));
        }
        let numbers = self.builder.lane_index(Type { scalar: Scalar::I32, lanes });
        Some(Mask { lanes: numbers.lt(remaining.cast(Cast::Signed, Scalar::I32)), all })
    }

    /// Without mask registers a masked access is slow. This then returns the condition under which a plain one will do.
    fn branches_around(&self, mask: Option<Mask<'b>>) -> Option<Value<'b>> {
        mask?.all.filter(|_| !self.vectors.has_mask_registers)
    }

    fn load_masked(&self, ty: Type, pointer: Pointer, index: Value<'b>, mask: Option<Mask<'b>>) -> Value<'b> {
        let builder = self.builder;
        let masked = || builder.load(ty, pointer, index, mask.map(|mask| mask.lanes));
        let has_masked_load = self.vectors.register_bits >= 256 && ty.scalar.bits() >= 32;
        let Some(all) = self.branches_around(mask).filter(|_| !has_masked_load) else { return masked() };
        let whole = builder.replace_when(all, builder.constant(ty.scalar, 0).splat(ty.lanes), || {
            builder.load(ty, pointer, index, None)
        });
        builder.replace_when(!all, whole, masked)
    }

    pub(super) fn load(&self, argument: usize, index: &Index, element_type: ElementType) -> Element<'b> {
        let (pointer, extent, scalar) =
            (self.pointers[argument], self.formula.extents[argument], storage_scalar(element_type));
        let guard =
            |offsets: Value<'b>| (!index.is_within(extent)).then(|| offsets.compare(Predicate::LtUnsigned, extent));
        let Some(vector) = self.vector_of(index.variables()) else {
            let offset = self.index(index, None);
            let offset = guard(offset).map_or(offset, |is_inside| is_inside.select(offset, 0));
            return Element::from_stored(
                element_type,
                self.builder.load(Type { scalar, lanes: 1 }, pointer, offset, None),
            );
        };
        let (ty, tail) = (Type { scalar, lanes: vector.lanes }, self.tail_mask(vector));
        let loaded = match index.stride_along(vector.variable) {
            _ if let Some((local, first)) = self.place_in_block(vector, argument, index) => {
                self.builder.load(ty, local, first, None)
            }
            Some(1) if index.is_within(extent) || self.is_interior => {
                let first = self.index(index, None);
                self.next_panel(index, vector.variable)
                    .inspect(|&ahead| self.builder.prefetch(scalar, pointer, first + ahead));
                self.load_masked(ty, pointer, first, tail)
            }
            // The test of a whole row can be hoisted out of the loop along it.
            Some(1) if is_in_whole_runs(index, vector.variable, vector.variable.extent, extent) => {
                let row = self.index(&(index.clone() + Index::from(vector.variable) * -1), None);
                let first = row.compare(Predicate::LtUnsigned, extent).select(row, 0) + vector.value;
                self.load_masked(ty, pointer, first, tail)
            }
            Some(1) if tail.is_none() && is_in_whole_runs(index, vector.variable, vector.lanes.into(), extent) => {
                let first = self.index(index, None);
                self.builder.load(ty, pointer, first.compare(Predicate::LtUnsigned, extent).select(first, 0), None)
            }
            Some(stride) if stride.abs() <= MAX_SHUFFLED_STRIDE => {
                self.load_shuffled(argument, index, vector, stride, scalar)
            }
            _ if let Some(repeats) =
                repeats_along(index, vector.variable).filter(|repeats| i64::from(ty.lanes) % repeats == 0)
                && tail.is_none()
                && index.is_within(extent) =>
            {
                let few = Type { scalar, lanes: ty.lanes / repeats as u32 };
                let loaded = self.builder.load(few, pointer, self.index(index, None), None);
                if few.lanes == 1 {
                    loaded.splat(ty.lanes)
                } else {
                    loaded.shuffle((0..ty.lanes).map(|lane| lane / repeats as u32))
                }
            }
            _ => {
                let offsets = self.in_every_lane(index, extent);
                self.builder.load(ty, pointer, offsets, guard(offsets).or(tail.map(|tail| tail.lanes)))
            }
        };
        let is_across_results = self.plan.vector.is_some_and(|own| own.variable == vector.variable);
        let loops = if is_across_results { index.variables() } else { VariableSet::of(&[vector.variable]) };
        let is_split = self.plan.split_loops.intersects(loops);
        Element::from_stored(element_type, if is_split { word_halves::split(loaded, self.vectors) } else { loaded })
    }

    /// If a load runs down a panel of packed weights, returns the distance to the same line of the next panel. The CPU
    /// would not prefetch that far by itself, since there is so much arithmetic for each line.
    fn next_panel(&self, index: &Index, vector: Variable) -> Option<i64> {
        let [.., panel, column] = self.formula.variables[..] else { return None };
        let is_in_reduction = !index.variables().without(VariableSet::of(&self.formula.variables)).is_empty();
        Some(index.coefficient(panel))
            .filter(|&stride| self.plan.unpacks_fields && column == vector && is_in_reduction && stride > 0)
    }

    /// Loads a range of consecutive elements that covers every lane, masking any that lie outside the argument, and
    /// picks the lanes from it with a shuffle.
    fn load_shuffled(
        &self,
        argument: usize,
        index: &Index,
        vector: Active<'b>,
        stride: i64,
        scalar: Scalar,
    ) -> Value<'b> {
        let (lanes, extent) = (i64::from(vector.lanes), self.formula.extents[argument]);
        // Interleaved fields, such as the parts of a complex number, start at the same element and share one load.
        let first_lane = if stride > 0 { index.constant().rem_euclid(stride) } else { -stride * (lanes - 1) };
        let (start, width) = (index.clone() + -first_lane, (lanes * stride.abs()) as u32);
        let last_step = (vector.variable.extent - 1) / lanes * lanes;
        let at_steps =
            |step: i64| start.substitute(&|atom| (*atom == Atom::Variable(vector.variable)).then(|| step.into()));
        let room = extent - i64::from(width) + 1;
        let first = self.index(&start, None);
        let mask = (!at_steps(0).is_within(room) || !at_steps(last_step).is_within(room)).then(|| {
            let ty = Type { scalar: lane_type(&start, extent), lanes: width };
            let offsets = self.builder.lane_index(ty) + first.cast(Cast::Signed, ty.scalar);
            Mask {
                lanes: offsets.compare(Predicate::LtUnsigned, extent),
                all: (room > 0).then(|| first.compare(Predicate::LtUnsigned, room)),
            }
        });
        let wide = self.load_masked(Type { scalar, lanes: width }, self.pointers[argument], first, mask);
        if stride == 1 { wide } else { wide.shuffle((0..lanes).map(|lane| (first_lane + lane * stride) as u32)) }
    }

    /// Prefetches the next row of every large array that the kernel reads or writes. A kernel that makes several passes
    /// over each row would otherwise leave memory idle during all passes but the first.
    pub(super) fn prefetch_next_row(&self) {
        let formula = self.formula;
        let (Some(&row), Some(last)) = (formula.variables.last(), formula.stores.last()) else { return };
        let is_row_reduction =
            |node: &Node| matches!(node.expression, Expression::Reduced { .. }) && !node.variables.contains(row);
        let Some(vector) =
            self.vector_of(VariableSet::of(&[row])).filter(|_| formula.nodes.iter().any(is_row_reduction))
        else {
            return;
        };
        let loads = formula.nodes.iter().filter_map(|node| match &node.expression {
            Expression::Load { argument, index } => Some((*argument, index, node.element_type)),
            _ => None,
        });
        let stores =
            formula.stores.iter().map(|store| (store.argument, &store.index, formula[store.value].element_type));
        for (argument, index, element_type) in loads.chain(stores) {
            let bytes = |elements: i64| elements as usize * element_type.size_bytes();
            if *index == last.index
                && index.coefficient(row) == 1
                && bytes(formula.extents[argument]) >= MIN_PREFETCHED_BYTES
                && bytes(row.extent) <= MAX_PREFETCHED_ROW_BYTES
            {
                for lane in (0..i64::from(vector.lanes)).step_by(CACHE_LINE_BYTES / element_type.size_bytes()) {
                    self.builder.prefetch(
                        storage_scalar(element_type),
                        self.pointers[argument],
                        self.index(index, None) + (row.extent + lane),
                    );
                }
            }
        }
    }

    /// Emits a store. If `only` is given, just the lanes that are true in it are written.
    pub(super) fn store(&self, Store { argument, index, .. }: &Store, element: Element<'b>, only: Option<Value<'b>>) {
        let (builder, pointer) = (self.builder, self.pointers[*argument]);
        let Some(vector) = self.vector_of(index.variables()) else {
            return builder.store(element.stored(), pointer, self.index(index, None), None);
        };
        let (value, tail) = (element.stored().splat(vector.lanes), self.tail_mask(vector));
        if let Some((local, first)) = self.place_in_block(vector, *argument, index) {
            return builder.store(value, local, first, None);
        }
        let mask = [tail.map(|tail| tail.lanes), only].into_iter().flatten().reduce(|a, b| a & b);
        match index.stride_along(vector.variable) {
            Some(1) => {
                let first = self.index(index, None);
                let Some(all) = self.branches_around(tail).filter(|_| only.is_none()) else {
                    return builder.store(value, pointer, first, mask);
                };
                builder.when(all, || builder.store(value, pointer, first, None));
                builder.when(!all, || builder.store(value, pointer, first, mask));
            }
            Some(stride @ 2..=MAX_SHUFFLED_STRIDE) if self.vectors.has_mask_registers => {
                let width = vector.lanes * stride as u32;
                let spread = |lanes: Value<'b>| lanes.shuffle((0..width).map(|lane| lane / stride as u32));
                let is_own = builder
                    .lane_index(Type { scalar: Scalar::I32, lanes: width })
                    .binary(Binary::RemainderUnsigned, stride)
                    .eq(0);
                builder.store(
                    spread(value),
                    pointer,
                    self.index(index, None),
                    Some(mask.map_or(is_own, |mask| spread(mask) & is_own)),
                );
            }
            _ => builder.store(value, pointer, self.in_every_lane(index, 0), mask),
        }
    }
}
