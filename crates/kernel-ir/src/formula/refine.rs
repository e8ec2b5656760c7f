//! Restructures the loops of a formula, in three steps.
//!
//! 1. A loop is split if that removes a division from an index. With `i < 12`, the index `i / 4` becomes `a` once `i`
//!    is written as `4 * a + b`.
//! 2. Two neighbouring loops are joined if every index treats them as one. With `j < 8`, the index `8 * i + j` becomes
//!    a single variable, whose longer loop fills vectors better.
//! 3. The loops of a transposition are tiled for the cache.

use hlo_indexing::{Atom, Index, Variable, VariableSet};

use super::{Expression, Formula, Layout, Node};

const SHORT_ROW: i64 = 16;
/// Shorter rows are read at a stride that a shuffle handles.
const MIN_SHORT_ROW: i64 = 5;
/// The `f32` elements in a cache line.
const TILE: i64 = 16;
/// A shorter column is not tiled, because all its cache lines stay in the cache anyway.
const MIN_TILED_EXTENT: i64 = 128;

pub(super) fn simplify_loops(formula: &mut Formula, mut variable_count: usize, layout: Layout) {
    let column_count = if let Layout::Columns(count) = layout { count as i64 } else { 0 };
    while variable_count < VariableSet::CAPACITY {
        let Some((whole, inner_extent)) =
            split_at_columns(formula, column_count).or_else(|| split_for_division(formula))
        else {
            break;
        };
        split(formula, whole, inner_extent, &mut variable_count);
    }
    while let Some((outer, inner)) = joinable(formula, column_count) {
        for node in &mut formula.nodes {
            if let Expression::InRange { index, size } = &mut node.expression
                && tests_whole_rows(index, *size, outer, inner)
            {
                (*index, *size) = (std::mem::take(index) * inner.extent + Index::from(inner), *size * inner.extent);
            }
        }
        let whole = Variable { id: inner.id, extent: outer.extent * inner.extent };
        replace(formula, &[(outer, Index::from(0)), (inner, whole.into())], &[whole]);
    }
    if layout == Layout::Free {
        join_repeats(formula);
        walk_short_rows_in_order(formula);
    }
    if layout == Layout::Free && variable_count + 2 <= VariableSet::CAPACITY {
        tile_transposition(formula, &mut variable_count);
    }
}

/// Replaces a loop by two, and returns the inner one.
fn split(formula: &mut Formula, whole: Variable, inner_extent: i64, variable_count: &mut usize) -> Variable {
    let outer = Variable { id: whole.id, extent: whole.extent / inner_extent };
    let inner = Variable { id: *variable_count as u8, extent: inner_extent };
    *variable_count += 1;
    replace(formula, &[(whole, Index::from(outer) * inner_extent + Index::from(inner))], &[outer, inner]);
    inner
}

/// Joins an innermost loop of 2, 4 or 8 iterations to the loop around it, even though some loads depend on the outer
/// loop alone, as the statistics of a group norm do. Those loads get an index like `i / 4`, which a backend emits as a
/// vector load and a shuffle.
fn join_repeats(formula: &mut Formula) {
    let [.., outer, inner] = formula.variables[..] else { return };
    let walk = |index: &Index| [outer, inner].map(|variable| index.coefficient(variable));
    let is_joinable = matches!(inner.extent, 2 | 4 | 8)
        && (outer.extent * inner.extent) % SHORT_ROW == 0
        && formula.reductions.is_empty()
        && formula.accumulation.is_none()
        && formula.stores.iter().all(|store| walk(&store.index) == [inner.extent, 1])
        && formula
            .indices()
            .all(|index| index.is_affine() && [[inner.extent, 1], [1, 0], [0, 0]].contains(&walk(index)));
    if is_joinable {
        let whole = Variable { id: inner.id, extent: outer.extent * inner.extent };
        let digits =
            [(outer, Index::from(whole).div_floor(inner.extent)), (inner, Index::from(whole).rem_floor(inner.extent))];
        replace(formula, &digits, &[whole]);
    }
}

/// Transposing `[n, 7]` in the order of the result would make seven passes over the operand. With the short loop
/// innermost there is one pass, and the vectorizer can load whole rows.
fn walk_short_rows_in_order(formula: &mut Formula) {
    let [.., short, long] = formula.variables[..] else { return };
    let reads_rows = |node: &Node| match &node.expression {
        Expression::Load { index, .. } => {
            [long, short].map(|variable| index.coefficient(variable)) == [short.extent, 1]
        }
        _ => false,
    };
    if (MIN_SHORT_ROW..TILE).contains(&short.extent)
        && long.extent >= MIN_TILED_EXTENT
        && is_plain(formula, long)
        && formula.nodes.iter().any(reads_rows)
    {
        let count = formula.variables.len();
        formula.variables.swap(count - 2, count - 1);
    }
}

/// Whether the loops may run in any order, given the innermost one.
fn is_plain(formula: &Formula, innermost: Variable) -> bool {
    formula.reductions.is_empty()
        && formula.accumulation.is_none()
        && formula.stores.iter().all(|store| store.index.variables().contains(innermost))
}

/// Tiles the loops of a transposition. A loop that reads down a column uses one element of each cache line. Within a
/// square tile, the line's other elements are used while the line is still in cache.
fn tile_transposition(formula: &mut Formula, variable_count: &mut usize) {
    let Some((&along_store, outer)) = formula.variables.split_last() else { return };
    let contiguous_in = |node: &Node| match &node.expression {
        Expression::Load { index, .. } if index.coefficient(along_store) >= TILE => {
            outer.iter().copied().find(|&variable| index.coefficient(variable) == 1)
        }
        _ => None,
    };
    let is_long = along_store.extent >= MIN_TILED_EXTENT && along_store.extent % TILE == 0;
    let Some(mut along_load) =
        formula.nodes.iter().find_map(contiguous_in).filter(|_| is_long && is_plain(formula, along_store))
    else {
        return;
    };
    if along_load.extent > TILE && along_load.extent % TILE == 0 {
        along_load = split(formula, along_load, TILE, variable_count);
    }
    split(formula, along_store, TILE, variable_count);
    formula.variables.retain(|&variable| variable != along_load);
    formula.variables.insert(formula.variables.len() - 1, along_load);
}

/// The loop that must be split so that the innermost loops cover exactly `column_count` elements, and the extent of its
/// inner part.
fn split_at_columns(formula: &Formula, column_count: i64) -> Option<(Variable, i64)> {
    let mut remaining = column_count;
    for &variable in formula.variables.iter().rev() {
        if remaining % variable.extent != 0 {
            return (remaining > 1 && variable.extent % remaining == 0).then_some((variable, remaining));
        }
        remaining /= variable.extent;
    }
    None
}

/// A loop whose splitting simplifies a division or a remainder in some index, and the extent of its inner part.
fn split_for_division(formula: &Formula) -> Option<(Variable, i64)> {
    let mut found = None;
    for index in formula.indices() {
        index.visit(&mut |atom| {
            let (Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor)) = atom else { return };
            for (atom, coefficient) in dividend.terms() {
                if let Atom::Variable(variable) = atom
                    && divisor % coefficient == 0
                    && let period = divisor / coefficient.abs()
                    && period > 1
                    && period < variable.extent
                    && variable.extent % period == 0
                {
                    found.get_or_insert((*variable, period));
                }
            }
        });
    }
    found
}

/// Whether a range test depends only on the row, and rows are too short to fill a vector, as when an RGB image is
/// padded. The test can be rewritten in terms of the flat position, which lets the two loops be joined.
fn tests_whole_rows(index: &Index, size: i64, outer: Variable, inner: Variable) -> bool {
    let is_small = |number: i64| number.unsigned_abs() < 1 << 40;
    inner.extent < SHORT_ROW
        && index.terms() == [(Atom::Variable(outer), 1)]
        && is_small(index.constant())
        && is_small(size)
}

/// Finds two neighbouring loops that every index treats as one longer loop.
fn joinable(formula: &Formula, column_count: i64) -> Option<(Variable, Variable)> {
    let colliding = formula.accumulation.as_ref().map(|accumulation| accumulation.colliding).unwrap_or_default();
    let starts_columns = |inner: Variable| {
        let from_inner = formula.variables.iter().skip_while(|&&variable| variable != inner);
        from_inner.map(|variable| variable.extent).product::<i64>() == column_count
    };
    let nests = [&formula.variables].into_iter().chain(formula.reductions.iter().map(|reduction| &reduction.variables));
    nests.flat_map(|nest| nest.windows(2)).map(|pair| (pair[0], pair[1])).find(|&(outer, inner)| {
        let walks_as_one =
            |index: &Index| index.coefficient(inner).checked_mul(inner.extent) == Some(index.coefficient(outer));
        let mut agrees = colliding.contains(outer) == colliding.contains(inner) && !starts_columns(inner);
        let is_widened = |node: &&Node| matches!(&node.expression, Expression::InRange { index, size } if tests_whole_rows(index, *size, outer, inner));
        let of_nodes = formula.nodes.iter().filter(|node| !is_widened(node)).filter_map(|node| node.expression.index());
        for index in of_nodes.chain(formula.stores.iter().map(|store| &store.index)) {
            agrees &= walks_as_one(index);
            index.visit(&mut |atom| {
                if let Atom::Div(dividend, _) | Atom::Mod(dividend, _) = atom {
                    agrees &= walks_as_one(dividend);
                }
            });
            if !agrees {
                break;
            }
        }
        agrees && outer.extent.checked_mul(inner.extent).is_some()
    })
}

/// Replaces a run of neighbouring loops by `new`, given the value of each old variable.
fn replace(formula: &mut Formula, old: &[(Variable, Index)], new: &[Variable]) {
    let old_set = old.iter().fold(VariableSet::default(), |set, (variable, _)| set | VariableSet::of(&[*variable]));
    for index in formula.indices_mut().filter(|index| index.variables().intersects(old_set)) {
        *index = index.substitute(&|atom| match *atom {
            Atom::Variable(variable) => old.iter().find(|entry| entry.0 == variable).map(|entry| entry.1.clone()),
            _ => None,
        });
    }
    for nest in [&mut formula.variables]
        .into_iter()
        .chain(formula.reductions.iter_mut().map(|reduction| &mut reduction.variables))
    {
        if let Some(at) = nest.iter().position(|&variable| variable == old[0].0) {
            nest.splice(at..at + old.len(), new.iter().copied());
        }
    }
    if let Some(accumulation) = formula.accumulation.as_mut().filter(|how| how.colliding.intersects(old_set)) {
        accumulation.colliding = accumulation.colliding.without(old_set) | VariableSet::of(new);
    }
    formula.recompute_variables();
}
