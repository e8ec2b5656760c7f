//! The rule that a custom call states for itself, as JAX's calls of LAPACK do.
//!
//! The syntax is Shardy's: `([i, j], [jk])->([i]) {i=4, j=2, k=8} reduction={j, k} need_replication={i}`.

use hlo_ir::{CustomCall, Instruction};

use super::{Role, Rule};
use crate::annotations::frontend_attribute;
use crate::{PartitionError, Result};

/// JAX's `debug.print(partitioned=True)` shows each device's parts as they are, although its sharding names one device.
pub(crate) fn is_partitioned_callback(call: &CustomCall) -> bool {
    call.target.starts_with("xla_ffi_partitioned_python")
}

/// `dims` are those of the operands and then of the results, of which `result` is the first.
pub(super) fn of(instruction: &Instruction, dims: &[&[usize]], result: usize) -> Result<Option<Rule>> {
    if let Some(text) = frontend_attribute(instruction, "xla.sdy.sharding_rule") {
        let misfit =
            || PartitionError::invalid(instruction, format!("its sharding rule does not fit its arrays: {text:?}"));
        return parse(text, dims, result).map(Some).ok_or_else(misfit);
    }
    let batch =
        frontend_attribute(instruction, "num_batch_dims").and_then(|count| dims.first()?.get(..count.parse().ok()?));
    Ok(batch.filter(|batch| dims.iter().all(|dims| dims.starts_with(batch))).map(|batch| {
        let mut rule = Rule::pointwise(batch, dims.len());
        rule.arrays.iter_mut().zip(dims).for_each(|(array, dims)| array.resize(dims.len(), Default::default()));
        rule
    }))
}

fn parse(text: &str, dims: &[&[usize]], result: usize) -> Option<Rule> {
    let text: String = text.split_whitespace().collect();
    let (mappings, rest) = text.rsplit_once(')')?;
    let listed = |key: &str| {
        rest.split_once(key).and_then(|(_, list)| list.split_once('}')).map_or("", |(list, _)| list).split(',')
    };
    let arrays: Vec<_> = mappings.split('[').skip(1).map(|array| array.split(']').next()).collect::<Option<_>>()?;
    let arrays: Vec<Vec<Vec<&str>>> =
        arrays.iter().map(|array| array.split_terminator(',').map(names).collect()).collect();
    if !arrays.iter().map(Vec::len).eq(dims.iter().map(|dims| dims.len())) {
        return None;
    }
    let (mut rule, mut numbers) = (Rule::new(dims.iter().map(|dims| dims.len())), Vec::new());
    for (name, size) in listed("{").filter_map(|entry| entry.split_once('=')) {
        let has_it = |array: &Vec<Vec<&str>>| array.iter().flatten().filter(|&&other| other == name).count();
        let is_listed = |key| listed(key).any(|other| other == name);
        // A handler is not told which part it has, so it must be able to read that from an operand.
        let is_parallel = arrays[result..].iter().all(|array| has_it(array) == 1)
            && result < arrays.len()
            && arrays[..result].iter().map(has_it).max() == Some(1);
        let role = if is_parallel && !is_listed("need_replication={") && !is_listed("permutation={") {
            Role::Parallel
        } else {
            Role::Whole
        };
        let (number, size): (_, usize) = (rule.factors.len(), size.parse().ok()?);
        if let Some(factor) = rule.add(size, role, []) {
            // A handler might fail on the values in padding.
            (factor.propagates, factor.must_divide) = (!is_listed("blocked_propagation={"), true);
            numbers.push((name, number));
        }
    }
    for ((array, written), dims) in rule.arrays.iter_mut().zip(&arrays).zip(dims) {
        for ((factors, names), &size) in array.iter_mut().zip(written).zip(*dims) {
            *factors = names.iter().filter_map(|name| Some(numbers.iter().find(|known| known.0 == *name)?.1)).collect();
            let product =
                factors.iter().try_fold(1usize, |product, &factor| product.checked_mul(rule.factors[factor].size));
            product.filter(|&product| product == size)?;
        }
    }
    Some(rule)
}

/// The names of the factors of one dimension. Each is a letter, or `z_` and a number.
fn names(dimension: &str) -> Vec<&str> {
    let starts: Vec<_> =
        dimension.match_indices(char::is_alphabetic).map(|(at, _)| at).chain([dimension.len()]).collect();
    starts.windows(2).map(|pair| &dimension[pair[0]..pair[1]]).collect()
}
