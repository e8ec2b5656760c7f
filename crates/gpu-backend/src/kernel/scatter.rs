//! Scatters. One thread applies all updates of an element, in their order, so no atomics are needed.
//!
//! A few updates that may collide are a loop in every thread. Many are first sorted by where they go, and each run of
//! equal targets then belongs to the threads at its start. A long run would keep those threads busy while the others
//! are idle, so the sorted updates are cut into *chunks*, and those that lie within one run are totalled beforehand.

use hlo_indexing::Variable;
use hlo_ir::ElementType;
use kernel_ir::formula::{Accumulation, Formula, Store, symbols};
use kernel_ir::{Binary, Builder, Cast, Element, Type, Value};

use super::emit::Emitter;
use super::{
    BLOCK_THREADS, Geometry, WARP_THREADS, argument, both, coordinates, count, digits, div_ceil, limited, only_if,
    power_of_two_from, stored,
};

const MAX_UNSORTED_UPDATES: i64 = 16;
/// One thread gets through fewer updates in about the time of the launch that chunks add.
const MIN_CHUNKED_UPDATES: i64 = 1024;

fn accumulation(formula: &Formula) -> &Accumulation {
    formula.accumulation.as_ref().expect("it is a scatter")
}

/// The variables along which writes may collide, and the others.
fn split(formula: &Formula) -> (Vec<Variable>, Vec<Variable>) {
    formula.variables.iter().partition(|&&variable| accumulation(formula).colliding.contains(variable))
}

/// How many targets are to be sorted, and their type, if the formula is a scatter that needs it.
pub(crate) fn targets_to_sort(formula: &Formula) -> Option<(usize, ElementType)> {
    let updates = count(&formula.accumulation.as_ref().map(|_| split(formula))?.0);
    let target_type =
        if formula.extents[formula.stores[0].argument] < u32::MAX.into() { ElementType::U32 } else { ElementType::U64 };
    (updates > MAX_UNSORTED_UPDATES).then_some((updates as usize, target_type))
}

/// Reads what the formula reads, and writes the target of each update: all ones if it is dropped.
pub(crate) fn emit_targets(builder: &Builder, formula: &Formula, target_type: ElementType) -> Geometry {
    let (mut emitter, (colliding, free)) = (Emitter::new(builder, formula, &[]), split(formula));
    let (store, guard) = (&formula.stores[0], accumulation(formula).guard);
    let (update, is_inside, geometry) = emitter.one_thread_each(count(&colliding), store.argument + 1);
    let target = emitter.at(&colliding, update, 1, |this| {
        this.at(&free, this.number(0), 1, |this| {
            this.hoist(&[&symbols(&store.index)[..], &[guard]].concat());
            let target = this.index(&store.index).cast(Cast::Unsigned, stored(target_type).scalar);
            this.values.get(guard).register().select(target, -1)
        })
    });
    only_if(builder, is_inside, || builder.store(target, argument(store.argument), update, None));
    geometry
}

/// How many sorted updates make a chunk, if the scatter has enough of them and its combiner lets them be regrouped. A run
/// of `n` updates then takes about `2 * chunk + n / chunk` steps.
pub(crate) fn chunk_length(formula: &Formula, may_round_differently: bool) -> Option<i64> {
    let updates = count(&split(formula).0);
    let suits = updates >= MIN_CHUNKED_UPDATES && accumulation(formula).combiner.is_associative(may_round_differently);
    suits.then(|| power_of_two_from((updates / 2).isqrt()))
}

/// The elements of each array of totals.
pub(crate) fn chunk_totals(formula: &Formula, chunk: i64) -> i64 {
    let (colliding, free) = split(formula);
    count(&colliding) / chunk * count(&free)
}

/// The target of the update at a place in the sorted order.
fn target_at(target_type: ElementType, rank: Value<'_>) -> Value<'_> {
    rank.builder().load(stored(target_type), argument(0), rank, None)
}

/// The number of the update at a place in the sorted order.
fn update_at(rank: Value<'_>) -> Value<'_> {
    rank.builder().load(stored(ElementType::S32), argument(1), rank, None).cast(Cast::Unsigned, rank.scalar())
}

/// Totals each chunk that has a single target. It takes the sorted targets, the `s32` numbers of their updates and what
/// the formula reads, and writes an array of totals for each store.
pub(crate) fn emit_chunks(builder: &Builder, formula: &Formula, target_type: ElementType, chunk: i64) -> Geometry {
    let (mut emitter, (colliding, free)) = (Emitter::new(builder, formula, &[]), split(formula));
    emitter.first_argument = 2;
    let (place, is_inside, geometry) = emitter.one_thread_each(chunk_totals(formula, chunk), 2 + formula.extents.len());
    let position = digits(place, &[count(&colliding) / chunk, count(&free)]);
    let (first, target) = (position[0] * chunk, target_at(target_type, position[0] * chunk));
    let has_one_target = target_at(target_type, first + (chunk - 1)).eq(target) & target.ne(-1);
    only_if(builder, both(is_inside, Some(has_one_target)), || {
        emitter.at(&free, position[1], 1, |this| {
            let leading = this.at(&colliding, update_at(first), 1, Emitter::new_values);
            let totals = this.repeat([first + 1, first + chunk], leading, |this, rank, totals| {
                let new = this.at(&colliding, update_at(rank), 1, Emitter::new_values);
                this.combined(&totals, &new)
            });
            for (store, total) in formula.stores.iter().zip(totals) {
                builder.store(total, argument(2 + store.argument), place, None);
            }
        })
    });
    geometry
}

/// Takes the sorted targets, the `s32` numbers of their updates, the totals of any chunks, and the formula's arguments.
pub(crate) fn emit_sorted<'b>(
    builder: &'b Builder,
    formula: &Formula,
    target_type: ElementType,
    chunk: Option<i64>,
) -> Geometry {
    let (mut emitter, (colliding, free)) = (Emitter::new(builder, formula, &[]), split(formula));
    let (updates, first_argument) = (count(&colliding), 2 + chunk.map_or(0, |_| formula.stores.len()));
    emitter.first_argument = first_argument;
    let (position, is_inside, geometry) =
        emitter.one_thread_each(count(&formula.variables), first_argument + formula.extents.len());
    let position = digits(position, &[updates, count(&free)]);
    let (first, target) = (position[0], target_at(target_type, position[0]));
    let follows_another = target_at(target_type, (first - 1).binary(Binary::Max, 0)).ne(target);
    let is_in_run =
        |rank: Value<'b>| rank.lt(updates) & target_at(target_type, rank.binary(Binary::Min, updates - 1)).eq(target);
    only_if(builder, both(is_inside, Some((first.eq(0) | follows_another) & target.ne(-1))), || {
        emitter.at(&free, position[1], 1, |this| {
            let old = this.at(&colliding, update_at(first), 1, Emitter::old_values);
            let mut totals = builder.begin_loop(&[old, vec![first]].concat());
            let rank = totals.pop().expect("the counter is there");
            let (mut new, mut next) = (this.at(&colliding, update_at(rank), 1, Emitter::new_values), rank + 1);
            if let Some(chunk) = chunk {
                let has_total = (rank & (chunk - 1)).eq(0) & is_in_run(rank + (chunk - 1));
                let place = rank.binary(Binary::DivideUnsigned, chunk) * count(&free) + position[1];
                for (value, number) in new.iter_mut().zip(2..) {
                    let ty = Type { scalar: value.scalar(), lanes: 1 };
                    *value =
                        builder.replace_when(has_total, *value, || builder.load(ty, argument(number), place, None));
                }
                next = has_total.select(rank + chunk, next);
            }
            let totals = this.combined(&totals, &new);
            builder.repeat_while(is_in_run(next), &[&totals[..], &[next]].concat());
            this.at(&colliding, update_at(first), 1, |this| this.write(&totals));
        })
    });
    geometry
}

impl<'b> Emitter<'b, '_> {
    pub(super) fn scatter_directly(&mut self) -> Geometry {
        let ((colliding, free), guard) = (split(self.formula), accumulation(self.formula).guard);
        let (position, is_inside, geometry) = self.one_thread_each(count(&free), self.formula.extents.len());
        self.at(&free, position, 1, |this| {
            this.spread(&colliding, None, Vec::new(), &mut |this, _, nothing| {
                this.hoist(&this.formula.roots());
                only_if(this.builder, both(is_inside, Some(this.values.get(guard).register())), || {
                    let (old, new) = (this.old_values(), this.new_values());
                    this.write(&this.combined(&old, &new));
                });
                nothing
            })
        });
        geometry
    }

    fn one_thread_each(&self, count: i64, address_count: usize) -> (Value<'b>, Option<Value<'b>>, Geometry) {
        let threads = power_of_two_from(count).clamp(WARP_THREADS, BLOCK_THREADS);
        let ([block, thread], blocks) = (coordinates(self.builder, self.index_type), div_ceil(count, threads));
        let (position, is_inside) = limited(block * threads + thread, blocks * threads, count);
        (position, is_inside, Geometry::new(blocks, threads, address_count))
    }

    fn element(&self, store: &Store, bits: Value<'b>) -> Element<'b> {
        Element::from_stored(self.formula[store.value].element_type, bits)
    }

    /// What the targets hold, as it is in memory.
    fn old_values(&mut self) -> Vec<Value<'b>> {
        self.hoist(&symbols(&self.formula.stores[0].index));
        let load =
            |store: &Store| self.load(store.argument, &store.index, self.formula[store.value].element_type).stored();
        self.formula.stores.iter().map(load).collect()
    }

    /// The values of the current update, as they would be in memory.
    fn new_values(&mut self) -> Vec<Value<'b>> {
        let values: Vec<_> = self.formula.stores.iter().map(|store| store.value).collect();
        self.hoist(&values);
        values.into_iter().map(|value| self.values.get(value).stored()).collect()
    }

    fn combined(&self, old: &[Value<'b>], new: &[Value<'b>]) -> Vec<Value<'b>> {
        let both = self.formula.stores.iter().cycle().zip(old.iter().chain(new));
        let arguments: Vec<_> = both.map(|(store, &bits)| self.element(store, bits)).collect();
        accumulation(self.formula).combiner.emit(self.builder, &arguments).into_iter().map(Element::stored).collect()
    }

    fn write(&mut self, new: &[Value<'b>]) {
        self.hoist(&symbols(&self.formula.stores[0].index));
        self.formula.stores.iter().zip(new).for_each(|(store, &bits)| self.store(store, self.element(store, bits)));
    }
}
