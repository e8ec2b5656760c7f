//! A scatter with many updates that may collide: their targets are found, sorted, and then updated run by run.

use backend::CompileError;
use backend::lower::{Part, Site};
use hlo_ir::{Direction, ElementType};
use kernel_ir::formula::Formula;

use super::sort::scratch_fields;
use super::{Launch, Lowerer, Work, push_launches, scratch};
use crate::kernel::scatter::{chunk_length, chunk_totals, emit_chunks, emit_sorted, emit_targets};
use crate::kernel::sort::{Network, Ordering};
use crate::kernels::Call;

impl Lowerer<'_> {
    /// Adds the steps that sort, and returns the kernel that updates. `reads` gains what that needs of them.
    pub(super) fn sorted_scatter(
        &mut self,
        site: &mut Site<'_, Work>,
        formula: &Formula,
        reads: &mut Vec<Part>,
        (updates, target_type): (usize, ElementType),
    ) -> Result<Call, CompileError> {
        let kernel = self.kernels.add(site.instruction, |builder| emit_targets(builder, formula, target_type))?;
        let targets = scratch(site, updates * target_type.size_bytes());
        push_launches(site, vec![Launch { kernel, reads: reads.clone(), writes: vec![targets] }]);
        let network = Network { rows: 1, key_types: vec![target_type], ordering: Ordering::Total(Direction::Lt) };
        let sorted = scratch_fields(site, &network, updates);
        self.sort_rows(site, &network, (vec![targets], updates, 1), &sorted)?;
        let (chunk, mut totals) = (chunk_length(formula, self.options.platform_dependent_math()), Vec::new());
        if let Some(chunk) = chunk {
            let kernel =
                self.kernels.add(site.instruction, |builder| emit_chunks(builder, formula, target_type, chunk))?;
            let sizes = formula.stores.iter().map(|store| formula[store.value].element_type.size_bytes());
            totals =
                sizes.map(|size_bytes| scratch(site, chunk_totals(formula, chunk) as usize * size_bytes)).collect();
            push_launches(site, vec![Launch { kernel, reads: [&sorted[..], reads].concat(), writes: totals.clone() }]);
        }
        reads.splice(0..0, sorted.into_iter().chain(totals));
        self.kernels.add(site.instruction, |builder| emit_sorted(builder, formula, target_type, chunk))
    }
}
