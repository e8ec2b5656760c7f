//! The functions and meshes of a module, by name.

use std::sync::Arc;

use bytes::Bytes;
use hlo_ir::sharding::Mesh;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, FunctionType, Locations, Name, Operation, Type, Unit, Value};
use crate::size_values::{data_operand_count, size_values};

pub(crate) struct Symbols {
    /// The `builtin.module`, for its attributes.
    pub(crate) module: Operation,
    functions: FxHashMap<Name, Operation>,
    pub(crate) meshes: FxHashMap<Name, Arc<Mesh>>,
    pub(crate) value_types: Vec<Type>,
    pub(crate) locations: Locations,
    pub(crate) resources: FxHashMap<Name, Bytes>,
    /// The number of ops and operands.
    pub(crate) size: usize,
    /// Whether the conversion has to follow the values of small integers, because something may depend on them.
    pub(crate) tracks_values: bool,
    /// The values that a size may be computed from, if values are tracked.
    pub(crate) size_values: FxHashSet<Value>,
}

impl Symbols {
    pub(crate) fn new(Unit { mut operations, value_types, locations, resources }: Unit) -> Result<Self> {
        // Text may leave out the module around its functions.
        let mut module = Operation::default();
        if matches!(&operations[..], [only] if &*only.name == "builtin.module") {
            module = operations.remove(0);
            operations = module.regions.pop().unwrap_or_default().operations;
        }
        let (functions, meshes, size_values) = Default::default();
        let mut symbols = Self {
            module,
            functions,
            meshes,
            value_types,
            locations,
            resources,
            size: 0,
            tracks_values: false,
            size_values,
        };
        symbols.survey(&operations);
        for op in operations {
            let name = symbols.check_symbol(&op).map_err(|error| symbols.place(&op, error))?;
            if let Some(Attribute::Mesh(mesh)) = op.get("mesh") {
                symbols.meshes.insert(name, mesh.clone());
            } else {
                symbols.functions.insert(name, op);
            }
        }
        if symbols.tracks_values {
            symbols.size_values = self::size_values(&symbols, symbols.functions.values());
        }
        Ok(symbols)
    }

    fn check_symbol(&self, op: &Operation) -> Result<Name> {
        if !matches!(&*op.name, "func.func" | "sdy.mesh") {
            return Err(Error::unsupported("a module that holds other than functions and meshes"));
        }
        let name = op.string("sym_name")?;
        ensure!(!self.functions.contains_key(name) && !self.meshes.contains_key(name), "@{name} is defined twice");
        Ok(name.clone())
    }

    fn survey(&mut self, operations: &[Operation]) {
        for op in operations {
            self.size += 1 + op.operands.len() + op.results.len();
            self.tracks_values |= needs_values(op);
            op.regions.iter().for_each(|region| self.survey(&region.operations));
        }
    }

    pub(crate) fn function(&self, name: &str) -> Result<&Operation> {
        match self.functions.get(name) {
            Some(function) if function.regions.first().is_some_and(|body| !body.operations.is_empty()) => Ok(function),
            Some(_) => bail!("the function @{name} has no body"),
            None => bail!("the module has no function @{name}"),
        }
    }

    /// The function `main`, or else the only function.
    pub(crate) fn main(&self) -> Result<&Operation> {
        let only = self.functions.keys().next().filter(|_| self.functions.len() == 1);
        self.function(only.map_or("main", |name| name))
    }

    pub(crate) fn mesh(&self, name: &str) -> Result<&Mesh> {
        match self.meshes.get(name) {
            Some(mesh) => Ok(mesh),
            None => bail!("the module has no mesh @{name}"),
        }
    }

    /// Names `op` as the place of an error, with where it came from in the user's program.
    #[cold]
    pub(crate) fn place(&self, op: &Operation, error: Error) -> Error {
        error.placed(op.text_position(), |message| {
            let origin = self.locations.origin(op.location);
            let symbol = ["sym_name", "callee", "call_target_name"].iter().find_map(|name| op.get(name)?.string());
            let symbol = symbol.map(|name| format!(" @{name}")).unwrap_or_default();
            let source = match (origin.op_name, origin.source_file) {
                ("", "") => String::new(),
                (name, "") => format!(" ({name})"),
                ("", file) => format!(" ({file}:{})", origin.source_line),
                (name, file) => format!(" ({name}, at {file}:{})", origin.source_line),
            };
            format!("{}{symbol}{source}: {message}", op.name)
        })
    }
}

pub(crate) fn function_type(function: &Operation) -> Result<&FunctionType> {
    function.required("function_type", "the type of a function", |attribute| match attribute {
        Attribute::Type(Type::Function(function)) => Some(&**function),
        _ => None,
    })
}

fn needs_values(op: &Operation) -> bool {
    // The index of the platform, which selects branches, is such a constant.
    let has_global = &*op.name == "func.func" && op.of_port("arg_attrs", 0, "jax.global_constant").is_some();
    has_global || data_operand_count(op).is_some()
}
