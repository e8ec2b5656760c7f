//! The names of the arrays that a module takes and returns.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Instruction, Module, Op, Shape};

/// A longer name is left out, because each array of a tuple would repeat it.
const MAX_NAME_BYTES: usize = 4096;

impl Module {
    /// The name of each array of the entry's parameters. No two are equal.
    ///
    /// A parameter is called by the first of these that no other parameter shares: the `op_name` of its metadata, where
    /// JAX writes `params['w']`; its instruction's name without a suffix such as `.1`; and that name whole. The arrays
    /// in a tuple `state` are `state[0]`, `state[1][0]` and so on.
    pub fn parameter_names(&self) -> Vec<Option<String>> {
        let entry = self.entry();
        let candidates: Vec<_> = entry.parameters().iter().map(|&id| candidates(&entry[id])).collect();
        let mut counts = FxHashMap::<_, usize>::default();
        for candidate in candidates.iter().flat_map(|candidates| candidates.iter().enumerate()) {
            *counts.entry(candidate).or_default() += 1;
        }
        let mut names = Vec::new();
        for (&id, candidates) in entry.parameters().iter().zip(&candidates) {
            let is_usable = |candidate: &(usize, &&str)| counts[candidate] == 1 && !candidate.1.is_empty();
            let name = candidates.iter().enumerate().find(is_usable).map(|(_, name)| *name);
            name_leaves(name, &entry[id].shape, &mut names);
        }
        without_repeats(names)
    }

    /// The name of each array of the entry's result. No two are equal.
    ///
    /// Without names from the front end, a result is called as the instruction that computes it, unless that name has
    /// a suffix such as `.1`, which shows that a program generated it.
    pub fn result_names(&self) -> Vec<Option<String>> {
        let (entry, given) = (self.entry(), &self.config().result_names);
        if !given.is_empty() && given.len() == entry.result_shape().leaves().len() {
            return without_repeats(given.clone());
        }
        let (root, mut names) = (&entry[entry.root()], Vec::new());
        for part in if root.op == Op::Tuple { root.operands.iter().map(|&id| &entry[id]).collect() } else { vec![root] }
        {
            let is_chosen = without_suffix(&part.name) == &*part.name && &*part.name != part.op.name();
            name_leaves(is_chosen.then_some(&part.name), &part.shape, &mut names);
        }
        without_repeats(names)
    }
}

fn candidates(parameter: &Instruction) -> [&str; 3] {
    let op_name = parameter.annotations.as_ref().map_or("", |annotations| &annotations.metadata.op_name);
    [op_name, without_suffix(&parameter.name), &parameter.name]
}

/// Removes the number that XLA appends to make a name unique.
pub(crate) fn without_suffix(name: &str) -> &str {
    let is_number = |suffix: &str| !suffix.is_empty() && suffix.bytes().all(|byte| byte.is_ascii_digit());
    name.rsplit_once('.').filter(|(_, suffix)| is_number(suffix)).map_or(name, |(stem, _)| stem)
}

fn name_leaves(name: Option<&str>, shape: &Shape, names: &mut Vec<Option<String>>) {
    let name = name.filter(|name| name.len() <= MAX_NAME_BYTES);
    match shape {
        Shape::Array(_) => names.push(name.map(str::to_owned)),
        Shape::Token => {}
        Shape::Tuple(elements) => {
            for (index, element) in elements.iter().enumerate() {
                name_leaves(name.map(|name| format!("{name}[{index}]")).as_deref(), element, names);
            }
        }
    }
}

fn without_repeats(mut names: Vec<Option<String>>) -> Vec<Option<String>> {
    let mut taken = FxHashSet::default();
    names.iter_mut().for_each(|name| _ = name.take_if(|name| !taken.insert(name.clone())));
    names
}
