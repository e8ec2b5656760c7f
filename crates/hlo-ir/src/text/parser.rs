//! Modules, computations and instructions in HLO text.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::attributes::Attributes;
use super::cursor::Cursor;
use super::{ParseErrorKind, Result};
use crate::groups::count_listed_ids;
use crate::infer::{check_limits, infer_with_layouts};
use crate::limits::MAX_INSTRUCTIONS;
use crate::order::{Cycle, sort_computations, sort_instructions};
use crate::sharding::MeshTable;
use crate::spelling::{TILED_BITCAST, is_unsupported_opcode};
use crate::stack_frames::StackFrames;
use crate::{
    Annotations, ArrayShape, Computation, ComputationId, Dims, InstrId, Instruction, Module, ModuleConfig, Op,
    Operands, Order, Shape, ShapeError,
};

const IGNORED_MODULE_ATTRIBUTES: [&str; 8] = [
    "alias_passthrough_params",
    "allow_spmd_sharding_propagation_to_output",
    "allow_spmd_sharding_propagation_to_parameters",
    "backend_config",
    "buffer_donor",
    "debug_attributes",
    "is_scheduled",
    "origin_recovery_table",
];

/// Reads a module without verifying it.
pub fn parse_text(text: &str) -> Result<Module> {
    let mut cursor = Cursor::new(text.strip_prefix('\u{feff}').unwrap_or(text));
    let start = cursor;
    if is_mlir(cursor) {
        return Err(cursor.error(ParseErrorKind::StableHlo));
    }
    let (config, promises_entry) = header(&mut cursor)?;
    let mut parser = Parser::default();
    let (mut entry, mut last, mut frames) = (None, None, StackFrames::default());
    while !cursor.rest().is_empty() {
        if stack_frame_table(&mut cursor, &mut frames)? {
            continue;
        }
        let computation_start = cursor;
        let is_entry = cursor.eat_keyword("ENTRY");
        let id = parser.computation(&mut cursor)?;
        if is_entry && entry.replace(id).is_some() {
            return Err(computation_start.invalid("the module has two entry computations"));
        }
        last = Some(id);
    }
    // In a file that was cut short between computations, the last one is not the entry.
    let entry = entry.or(last.filter(|_| !promises_entry)).ok_or_else(|| cursor.expected("an ENTRY computation"))?;
    Ok(frames.locate_custom_calls(parser.finish(config, entry, start)?))
}

fn is_mlir(mut cursor: Cursor) -> bool {
    if cursor.eat_keyword("module") {
        // A computation may be called `module`, too.
        return cursor.peek() == b'@' || cursor.eat_keyword("attributes") || (cursor.eat(b'{') && is_function(cursor));
    }
    is_function(cursor) || cursor.eat(b'#') || cursor.eat_text("\"builtin.module\"")
}

fn is_function(mut cursor: Cursor) -> bool {
    cursor.eat_keyword("func.func") || cursor.eat_keyword("sdy.mesh")
}

/// Also returns whether the header describes an entry computation.
fn header(cursor: &mut Cursor) -> Result<(ModuleConfig, bool)> {
    if !cursor.eat_keyword("HloModule") {
        return Ok((ModuleConfig::named("module"), false));
    }
    let mut config = ModuleConfig::named(cursor.name()?);
    // Old dumps end the name with a colon.
    cursor.eat(b':');
    let mut found = trailing_attributes(cursor)?;
    config.aliases = found.or_default("input_output_alias", |cursor| cursor.list(Cursor::alias))?;
    config.replica_count = found.optional("replica_count", Cursor::unsigned)?.unwrap_or(1);
    config.num_partitions = found.optional("num_partitions", Cursor::unsigned)?.unwrap_or(1);
    config.meshes = found.optional("frontend_attributes", Cursor::raw_value)?.map(MeshTable::read).unwrap_or_default();
    let promises_entry = found.optional("entry_computation_layout", Cursor::raw_value)?.is_some();
    found.finish(&IGNORED_MODULE_ATTRIBUTES).map(|()| (config, promises_entry))
}

fn trailing_attributes<'a>(cursor: &mut Cursor<'a>) -> Result<Attributes<'a>> {
    let mut found = Attributes::new(*cursor);
    while cursor.eat(b',') {
        let start = *cursor;
        found.add(cursor.key()?, start, cursor)?;
    }
    Ok(found)
}

/// Reads one of the tables of source locations, if one starts here. Its rows are numbered in order.
fn stack_frame_table(cursor: &mut Cursor, frames: &mut StackFrames) -> Result<bool> {
    let mut ahead = *cursor;
    let table =
        ["FileNames", "FunctionNames", "FileLocations", "StackFrames"].into_iter().find(|name| ahead.eat_keyword(name));
    let Some(table) = table.filter(|_| !matches!(ahead.peek(), b'{' | b'(')) else { return Ok(false) };
    while ahead.peek().is_ascii_digit() {
        ahead.unsigned::<u64>()?;
        let mut start = ahead;
        let row = ahead.raw_value()?;
        // A location never changes a module's meaning, so one that cannot be read is left unknown.
        let field = |key: &str| {
            let mut pairs = row.trim_matches(['{', '}']).split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == key).and_then(|pair| pair.1.parse().ok()).unwrap_or(0)
        };
        match table {
            "FileNames" => frames.file_names.push(start.description().unwrap_or_default()),
            "FileLocations" => frames.locations.push((field("file_name_id"), field("line"))),
            "StackFrames" => frames.frames.push(field("file_location_id")),
            _ => {}
        }
    }
    *cursor = ahead;
    Ok(true)
}

/// A computation that has been mentioned, and perhaps defined.
struct Slot<'a> {
    first_mention: Cursor<'a>,
    computation: Option<Computation>,
    unshaped: Vec<(usize, Cursor<'a>)>,
}

#[derive(Default)]
pub(super) struct Parser<'a> {
    slots: Vec<Slot<'a>>,
    slot_names: FxHashMap<&'a str, ComputationId>,
    written_order: Vec<usize>,
    nesting: usize,
    instruction_count: usize,
    listed_id_count: usize,
    /// Neighbours often come from one line of the user's program, and can share the annotations.
    last_metadata: Option<(&'a str, Arc<Annotations>)>,
}

/// A use of a name that was not yet defined.
struct Forward<'a> {
    name: &'a str,
    place: Cursor<'a>,
}

/// The computation being read.
#[derive(Default)]
struct Body<'a> {
    instructions: Vec<Instruction>,
    names: FxHashMap<&'a str, InstrId>,
    /// Until the end of the body, an id of `MAX_INSTRUCTIONS + i` stands for entry `i` of this list.
    forwards: Vec<Forward<'a>>,
    /// The instructions written without a shape.
    unshaped: Vec<(usize, Cursor<'a>)>,
    /// The instructions whose layouts have tiles.
    tiled: FxHashSet<InstrId>,
    bitcasts: Vec<(InstrId, Cursor<'a>)>,
}

impl<'a> Body<'a> {
    /// Refuses a `bitcast` to or from a layout with tiles. It runs before the instructions are put in order.
    fn check_bitcasts(&self) -> Result<()> {
        let is_tiled = |id: &InstrId| {
            let forward = id.index().checked_sub(MAX_INSTRUCTIONS);
            forward
                .map_or(Some(id), |at| self.names.get(self.forwards[at].name))
                .is_some_and(|id| self.tiled.contains(id))
        };
        let has_tiles =
            |(id, _): &&(InstrId, Cursor)| self.instructions[id.index()].operands.iter().chain([id]).any(is_tiled);
        match self.bitcasts.iter().find(has_tiles) {
            Some((_, place)) => Err(place.error(ParseErrorKind::Unsupported(TILED_BITCAST.into()))),
            None => Ok(()),
        }
    }

    fn reference(&mut self, cursor: &mut Cursor<'a>) -> Result<InstrId> {
        let place = *cursor;
        let name = cursor.name()?;
        if let Some(&id) = self.names.get(name) {
            return Ok(id);
        }
        ShapeError::at_most("the number of names used before their definition", self.forwards.len(), MAX_INSTRUCTIONS)
            .map_err(|error| place.invalid(error))?;
        self.forwards.push(Forward { name, place });
        Ok(InstrId::new(MAX_INSTRUCTIONS + self.forwards.len() - 1))
    }

    fn resolve_forwards(&mut self, root: &mut InstrId) -> Result<()> {
        let undefined = |forward: &Forward| forward.place.invalid(format!("`{}` is not defined", forward.name));
        let targets =
            self.forwards.iter().map(|forward| self.names.get(forward.name).ok_or_else(|| undefined(forward)));
        let targets = targets.collect::<Result<Vec<_>>>()?;
        for instruction in &mut self.instructions {
            let ordered = instruction.annotations.as_mut().filter(|found| !found.control_predecessors.is_empty());
            let predecessors = ordered.into_iter().flat_map(|found| &mut Arc::make_mut(found).control_predecessors);
            for id in instruction.operands.iter_mut().chain(predecessors) {
                *id = id.index().checked_sub(MAX_INSTRUCTIONS).map_or(*id, |forward| *targets[forward]);
            }
        }
        let (sorted, positions) =
            sort_instructions(std::mem::take(&mut self.instructions)).map_err(|Cycle(name)| {
                let forward = self.forwards.iter().find(|forward| forward.name == &*name).unwrap_or(&self.forwards[0]);
                forward.place.error(ParseErrorKind::Cycle(name.to_string()))
            })?;
        self.instructions = sorted;
        self.unshaped.iter_mut().for_each(|(index, _)| *index = positions[*index]);
        self.unshaped.sort_by_key(|(index, _)| *index);
        *root = InstrId::new(positions[root.index()]);
        Ok(())
    }
}

impl<'a> Parser<'a> {
    fn new_slot(&mut self, first_mention: Cursor<'a>) -> ComputationId {
        self.slots.push(Slot { first_mention, computation: None, unshaped: Vec::new() });
        ComputationId::new(self.slots.len() - 1)
    }

    fn named_slot(&mut self, name: &'a str, mention: Cursor<'a>) -> ComputationId {
        self.slot_names.get(name).copied().unwrap_or_else(|| {
            let id = self.new_slot(mention);
            self.slot_names.insert(name, id);
            id
        })
    }

    fn define(&mut self, id: ComputationId, name: &str, body: Body<'a>, root: InstrId) {
        let slot = &mut self.slots[id.index()];
        slot.computation = Some(Computation::new(name.into(), body.instructions, root));
        slot.unshaped = body.unshaped;
        self.written_order.push(id.index());
    }

    /// A computation's name, or its body written in place.
    pub(super) fn callee(&mut self, cursor: &mut Cursor<'a>) -> Result<ComputationId> {
        let start = *cursor;
        if cursor.peek() != b'{' {
            return Ok(self.named_slot(cursor.name()?, start));
        }
        let (body, root) = self.nested(cursor, Self::body)?;
        let id = self.new_slot(start);
        self.define(id, "inline", body, root);
        Ok(id)
    }

    fn nested<T>(
        &mut self,
        cursor: &mut Cursor<'a>,
        read: impl FnOnce(&mut Self, &mut Cursor<'a>) -> Result<T>,
    ) -> Result<T> {
        cursor.check_nesting(self.nesting)?;
        self.nesting += 1;
        let result = read(self, cursor);
        self.nesting -= 1;
        result
    }

    fn computation(&mut self, cursor: &mut Cursor<'a>) -> Result<ComputationId> {
        let start = *cursor;
        let name = cursor.name()?;
        // The signature only repeats what the body says.
        if cursor.peek() == b'(' {
            cursor.each(b"()", |cursor| {
                cursor.name()?;
                cursor.expect(b':')?;
                cursor.shape().map(drop)
            })?;
        }
        if cursor.eat_text("->") {
            cursor.shape()?;
        }
        let (body, root) = self.body(cursor)?;
        trailing_attributes(cursor)?.finish(&["backend_config"])?;
        let id = self.named_slot(name, start);
        if self.slots[id.index()].computation.is_some() {
            return Err(start.invalid(format!("the computation `{name}` is defined twice")));
        }
        self.define(id, name, body, root);
        Ok(id)
    }

    fn body(&mut self, cursor: &mut Cursor<'a>) -> Result<(Body<'a>, InstrId)> {
        cursor.expect(b'{')?;
        let (mut body, mut root) = (Body::default(), None);
        let last = loop {
            let start = *cursor;
            let is_root = cursor.eat_keyword("ROOT");
            let name = cursor.name()?;
            cursor.expect(b'=')?;
            let id = self.instruction(cursor, &mut body, Some(name))?;
            if body.names.insert(name, id).is_some() {
                return Err(start.invalid(format!("`{name}` is defined twice")));
            }
            if is_root && root.replace(id).is_some() {
                return Err(start.invalid("the computation has two roots"));
            }
            if cursor.eat(b'}') {
                break id;
            }
        };
        body.check_bitcasts()?;
        let mut root = root.unwrap_or(last);
        if !body.forwards.is_empty() {
            body.resolve_forwards(&mut root)?;
        }
        Ok((body, root))
    }

    fn push(&mut self, body: &mut Body, place: &Cursor, instruction: Instruction) -> Result<InstrId> {
        self.instruction_count += 1;
        ShapeError::at_most("the number of instructions", self.instruction_count, MAX_INSTRUCTIONS)
            .map_err(|error| place.invalid(error))?;
        count_listed_ids(&instruction.op, &mut self.listed_id_count).map_err(|error| place.invalid(error))?;
        body.instructions.push(instruction);
        Ok(InstrId::new(body.instructions.len() - 1))
    }

    /// Reads from the shape on. An instruction written as another's operand has no name and no attributes.
    fn instruction(&mut self, cursor: &mut Cursor<'a>, body: &mut Body<'a>, name: Option<&str>) -> Result<InstrId> {
        let shape_start = *cursor;
        let shape = if cursor.at_shape() { Some(cursor.shape()?) } else { None };
        let has_tiles = cursor.since(&shape_start).split_once(':').is_some_and(|(_, rest)| rest.contains("T("));
        let start = *cursor;
        let opcode = cursor.word("an opcode")?;
        let mut operands = Operands::new();
        let mut op = None;
        match opcode {
            "parameter" | "constant" => {
                let shape = shape.as_ref().ok_or_else(|| start.expected("a shape"))?;
                cursor.expect(b'(')?;
                op = Some(match opcode {
                    "parameter" => Op::Parameter { number: cursor.unsigned()? },
                    _ => self.constant(cursor, body, shape, &mut operands)?,
                });
                cursor.expect(b')')?;
            }
            _ => cursor.each(b"()", |cursor| self.operand(cursor, body).map(|id| operands.push(id)))?,
        }
        let mut found = Attributes::new(start);
        let mut annotations = None;
        while name.is_some() && cursor.eat(b',') {
            let place = *cursor;
            match cursor.key()? {
                "metadata" => annotations = Some(self.metadata(cursor)?),
                key => found.add(key, place, cursor)?,
            }
        }
        let op = match op {
            Some(op) => op,
            None => match self.op(opcode, &mut found, shape.as_ref())? {
                Some(op) => op,
                None => self.async_shorthand(opcode, start, &mut found, shape.as_ref())?,
            },
        };
        if !found.is_empty() {
            annotate(&mut annotations, &mut found, body)?;
            found.finish(if matches!(op, Op::AsyncUpdate | Op::AsyncDone) { &["calls"] } else { &[] })?;
        }
        if shape.is_none() || matches!(op, Op::Compare { order: Order::Total, .. }) && !is_float(body, &operands) {
            body.unshaped.push((body.instructions.len(), start));
        }
        let (name, shape) = (name.unwrap_or(opcode).into(), shape.unwrap_or(Shape::Token));
        let is_bitcast = op == Op::Bitcast;
        let id = self.push(body, &start, Instruction { name, op, operands, shape, annotations })?;
        body.tiled.extend(has_tiles.then_some(id));
        body.bitcasts.extend(is_bitcast.then_some((id, start)));
        Ok(id)
    }

    fn operand(&mut self, cursor: &mut Cursor<'a>, body: &mut Body<'a>) -> Result<InstrId> {
        let start = *cursor;
        let shape = if cursor.at_shape() { Some(cursor.shape()?) } else { None };
        if cursor.after_word() == b'(' {
            *cursor = start;
            return self.nested(cursor, |parser, cursor| parser.instruction(cursor, body, None));
        }
        let id = body.reference(cursor)?;
        match (shape, body.instructions.get(id.index())) {
            (Some(written), Some(operand))
                if operand.shape != Shape::Token && !written.is_compatible(&operand.shape) =>
            {
                Err(start.invalid(format!("`{}` has the shape {}", operand.name, operand.shape)))
            }
            _ => Ok(id),
        }
    }

    /// A constant tuple becomes a `tuple` of the constants in `operands`, and an array that is written as one element
    /// becomes a `broadcast` of it.
    fn constant(
        &mut self,
        cursor: &mut Cursor<'a>,
        body: &mut Body<'a>,
        shape: &Shape,
        operands: &mut Operands,
    ) -> Result<Op> {
        let elements = match shape {
            Shape::Array(array) if array.rank() > 0 && cursor.peek() != b'{' => {
                let scalar = ArrayShape::scalar(array.element_type());
                let element = Instruction::unnamed(cursor.constant(&scalar)?, Operands::new(), scalar.into());
                operands.push(self.push(body, cursor, element)?);
                return Ok(Op::Broadcast { dimensions: Dims::new() });
            }
            Shape::Array(array) => return cursor.constant(array),
            Shape::Token => return Err(cursor.invalid("a constant cannot be a token")),
            Shape::Tuple(elements) => elements,
        };
        cursor.expect(b'(')?;
        for (position, shape) in elements.iter().enumerate() {
            if position > 0 {
                cursor.expect(b',')?;
            }
            if cursor.after_word() == b'[' {
                cursor.raw_value()?;
            }
            let mut inner = Operands::new();
            let op = self.constant(cursor, body, shape, &mut inner)?;
            operands.push(self.push(body, cursor, Instruction::unnamed(op, inner, shape.clone()))?);
        }
        cursor.expect(b')')?;
        Ok(Op::Tuple)
    }

    fn metadata(&mut self, cursor: &mut Cursor<'a>) -> Result<Arc<Annotations>> {
        if let Some((_, annotations)) = self.last_metadata.as_ref().filter(|(text, _)| cursor.eat_text(text)) {
            return Ok(annotations.clone());
        }
        let start = *cursor;
        let annotations = Arc::new(Annotations { metadata: cursor.metadata()?, ..Annotations::default() });
        self.last_metadata = Some((cursor.through_next_byte(&start), annotations.clone()));
        cursor.expect(b'}').map(|()| annotations)
    }

    /// `X-start` stands for an `async-start` of a computation that holds only `X`.
    fn async_shorthand(
        &mut self,
        opcode: &str,
        start: Cursor<'a>,
        found: &mut Attributes<'a>,
        shape: Option<&Shape>,
    ) -> Result<Op> {
        let unknown = || start.error(ParseErrorKind::UnknownOp(opcode.into()));
        if is_unsupported_opcode(opcode) {
            return Err(start.error(ParseErrorKind::Unsupported(format!("the op `{opcode}`"))));
        }
        let (wrapped, phase) = opcode.rsplit_once('-').ok_or_else(unknown)?;
        match phase {
            "update" => return Ok(Op::AsyncUpdate),
            "done" => return Ok(Op::AsyncDone),
            "start" => {}
            _ => return Err(unknown()),
        }
        let Some([Shape::Tuple(parameters), result, ..]) = shape.and_then(Shape::as_tuple) else {
            return Err(start.invalid("the shape must be a tuple of the operands and the result"));
        };
        let op = self.op(wrapped, found, Some(result))?.ok_or_else(unknown)?;
        let mut body = Body::default();
        let mut add = |op, operands, shape: &Shape| {
            self.push(&mut body, &start, Instruction::unnamed(op, operands, shape.clone()))
        };
        let operands =
            parameters.iter().enumerate().map(|(number, shape)| add(Op::Parameter { number }, Operands::new(), shape));
        let operands = operands.collect::<Result<_>>()?;
        let root = add(op, operands, result)?;
        let calls = self.new_slot(start);
        self.define(calls, "async_wrapped", body, root);
        Ok(Op::AsyncStart { calls })
    }

    fn finish(self, config: ModuleConfig, entry: ComputationId, start: Cursor<'a>) -> Result<Module> {
        let (mut computations, mut unshaped) = (Vec::with_capacity(self.slots.len()), Vec::new());
        for (index, slot) in self.slots.into_iter().enumerate() {
            computations
                .push(slot.computation.ok_or_else(|| slot.first_mention.invalid("no computation has this name"))?);
            unshaped.extend((!slot.unshaped.is_empty()).then_some((index, slot.unshaped)));
        }
        let (module, positions) = sort_computations(config, computations, self.written_order.into_iter(), entry)
            .map_err(|Cycle(name)| start.error(ParseErrorKind::Cycle(name.to_string())))?;
        if unshaped.is_empty() {
            return Ok(module);
        }
        let unshaped = unshaped.into_iter().map(|(index, instructions)| (positions[index], instructions));
        infer_missing_shapes(module, &unshaped.collect())
    }
}

fn is_float(body: &Body, operands: &[InstrId]) -> bool {
    let first = operands.first().and_then(|id| body.instructions.get(id.index())?.shape.as_array());
    first.is_some_and(|array| array.element_type().is_float())
}

fn annotate<'a>(
    annotations: &mut Option<Arc<Annotations>>,
    found: &mut Attributes<'a>,
    body: &mut Body<'a>,
) -> Result<()> {
    let (frontend_attributes, shardy_shardings) =
        found.or_default("frontend_attributes", Cursor::frontend_attributes)?;
    let mut added = Annotations {
        sharding: found.optional("sharding", Cursor::sharding)?.map(Box::new),
        shardy_shardings,
        frontend_attributes,
        backend_config: found.or_default("backend_config", Cursor::string)?,
        control_predecessors: found
            .or_default("control-predecessors", |cursor| cursor.list(|cursor| body.reference(cursor)))?,
        ..Annotations::default()
    };
    if added != Annotations::default() {
        added.metadata = annotations.take().map(|found| Arc::unwrap_or_clone(found).metadata).unwrap_or_default();
        *annotations = Some(Arc::new(added));
    }
    Ok(())
}

/// Also settles which comparisons are of floats, since `order=TOTAL` means nothing for other types.
fn infer_missing_shapes(module: Module, unshaped: &FxHashMap<usize, Vec<(usize, Cursor)>>) -> Result<Module> {
    let (config, written, entry) = module.into_parts();
    let mut computations = Vec::with_capacity(written.len());
    for (position, computation) in written.into_iter().enumerate() {
        let (name, root) = (computation.name().clone(), computation.root());
        let mut instructions = computation.into_instructions();
        for (index, place) in unshaped.get(&position).into_iter().flatten() {
            let (earlier, [instruction, ..]) = instructions.split_at_mut(*index) else {
                unreachable!("the index was recorded")
            };
            let operands: Vec<_> = instruction.operands.iter().map(|id| &earlier[id.index()].shape).collect();
            instruction.op.drop_needless_order(operands.first().copied());
            if instruction.shape == Shape::Token {
                let inferred = operands
                    .iter()
                    .try_for_each(|operand| operand.as_array().map_or(Ok(()), |_| check_limits(operand)));
                let inferred =
                    inferred.and_then(|()| infer_with_layouts(&instruction.op, &operands, None, &computations));
                let checked = inferred.and_then(|shape| check_limits(&shape).map(|()| shape.without_layout()));
                instruction.shape = checked.map_err(|error| place.invalid(error))?;
            }
        }
        computations.push(Computation::new(name, instructions, root));
    }
    Ok(Module::new(config, computations, entry))
}
