//! The call that the passes have put in the place of a whole attention.

use backend::CompileError;
use backend::lower::Site;
use hlo_ir::CustomCall;
use kernel_ir::formula;

use super::{Launch, Lowerer, Work, push_launches, whole};
use crate::kernel::attention::Attention;

impl Lowerer<'_> {
    pub(super) fn attention(&mut self, site: &mut Site<'_, Work>, call: &CustomCall) -> Result<(), CompileError> {
        let (instruction, computation, logit) =
            (site.instruction, site.computation, &site.module[call.called_computations[0]]);
        let attention = Attention {
            operands: instruction.operands.iter().map(|&operand| computation[operand].array()).collect(),
            result: instruction.array(),
            key_count: call.backend_config.integer("keys").expect("the pass has set it"),
            logit: formula::of_scalar_function(site.module, logit)?,
            score_type: logit[logit.parameters()[0]].array().element_type(),
        };
        let kernel = self.kernels.add(instruction, |builder| attention.emit(builder))?;
        let reads = attention
            .operands
            .iter()
            .enumerate()
            .map(|(at, shape)| whole(site.operand(at), shape.size_bytes()))
            .collect();
        let writes = vec![whole(site.results[0], attention.result.size_bytes())];
        push_launches(site, vec![Launch { kernel, reads, writes }]);
        Ok(())
    }
}
