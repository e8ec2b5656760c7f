//! Calls to the handlers of a registry.

use executable::{
    CallSite, CustomCall, CustomCallError, CustomCallRegistry, ExecuteError, Platform, TargetMachineOptions,
};
use hlo_ir::{ArrayShape, Computation, ComputationId, InstrId, Instruction, Module, Op, Shape};
use rustc_hash::FxHashMap;

use crate::array::Value;
use crate::{Result, movement};

pub(crate) struct Handler {
    call: CustomCall,
    operands: Vec<ArrayShape>,
    results: Vec<ArrayShape>,
    /// Each is the position of a result among the leaves, and that of the operand that it starts as.
    aliases: Vec<(usize, usize)>,
}

/// The custom calls of a module, but for those that the evaluator knows itself.
pub(crate) struct Handlers(FxHashMap<(ComputationId, InstrId), Handler>);

impl Handlers {
    pub(crate) fn new(module: &Module, registry: &CustomCallRegistry) -> Result<Self, CustomCallError> {
        let mut calls = Vec::new();
        for (position, computation) in module.computations().iter().enumerate() {
            calls.extend(computation.iter().filter_map(|(id, instruction)| match &instruction.op {
                Op::CustomCall(call) if !call.is_intrinsic() => Some((ComputationId::new(position), id, call)),
                _ => None,
            }));
        }
        registry.check_targets(Platform::Cpu, calls.iter().map(|(_, _, call)| call.target.as_str()))?;
        let handlers = calls
            .into_iter()
            .map(|(owner, id, call)| Ok(((owner, id), Handler::new(&module[owner], id, call, registry)?)));
        handlers.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn get(&self, computation: ComputationId, id: InstrId) -> Option<&Handler> {
        self.0.get(&(computation, id))
    }
}

/// The position among the leaves of the array at `index`, or `None` for a token.
fn leaf_position(mut shape: &Shape, index: &[usize]) -> Option<usize> {
    let mut position = 0;
    for &step in index {
        let elements = shape.as_tuple()?;
        position += elements[..step].iter().map(|element| element.leaves().len()).sum::<usize>();
        shape = &elements[step];
    }
    shape.as_array().map(|_| position)
}

impl Handler {
    fn new(
        computation: &Computation,
        id: InstrId,
        call: &hlo_ir::CustomCall,
        registry: &CustomCallRegistry,
    ) -> Result<Self, CustomCallError> {
        let Instruction { name, operands, shape, .. } = &computation[id];
        let (operand_shape, shape) = match &call.operand_layouts {
            Some(layouts) => (Shape::tuple(layouts.iter().cloned()), shape.clone()),
            None => (
                Shape::tuple(operands.iter().map(|&id| computation[id].shape.without_layout())),
                shape.without_layout(),
            ),
        };
        let aliases = call.aliases.iter().filter_map(|alias| {
            let operand_index = [&[alias.operand], &alias.operand_index[..]].concat();
            leaf_position(&shape, &alias.output).zip(leaf_position(&operand_shape, &operand_index))
        });
        let [operands, results] =
            [&operand_shape, &shape].map(|shape| shape.leaves().into_iter().cloned().collect::<Vec<_>>());
        let no_machine = TargetMachineOptions::new("interpreter", "", "");
        let site =
            CallSite::new(&call.target, &call.backend_config, operands.clone(), results.clone(), &no_machine.into());
        let call = registry.instantiate(Platform::Cpu, site.of_instruction(name))?;
        Ok(Self { call, operands, results, aliases: aliases.collect() })
    }

    pub(crate) fn run(&self, instruction: &Instruction, operands: Vec<Value>) -> Result<Value> {
        let leaves = operands.into_iter().flat_map(Value::into_leaves).zip(&self.operands);
        let stored = leaves.map(|(leaf, layout)| Ok(movement::to_layout(&leaf, layout)?.into_buffer()));
        let stored = stored.collect::<Result<Vec<_>>>()?;
        let results = self.call.execute_on_buffers(&stored.iter().collect::<Vec<_>>(), &self.aliases);
        let results =
            results.map_err(|error| ExecuteError::CustomCall { instruction: instruction.name.to_string(), error })?;
        let mut leaves =
            results.into_iter().zip(&self.results).map(|(buffer, layout)| movement::from_layout(buffer.into(), layout));
        Value::from_leaves(&instruction.shape, &mut leaves)
    }
}
