//! Reads StableHLO in any of its forms, and converts it to an [`hlo_ir::Module`]. It uses no MLIR library.
//!
//! The forms are MLIR's text, custom or generic; MLIR's bytecode; portable artifacts; and the bytes of `jax.export`'s
//! `Exported.serialize()`. [`Program::read`] tells them apart by their contents. A program may have symbolic
//! dimensions, so it becomes a module only once its shapes are chosen, and can do so any number of times.
//!
//! ```
//! let text = "func.func @main(%x: tensor<?x2xf32>) -> tensor<?x2xf32> {
//!     %0 = stablehlo.add %x, %x : tensor<?x2xf32>
//!     return %0 : tensor<?x2xf32>
//! }";
//! let program = stablehlo::Program::read(text.into())?;
//! assert_eq!(program.parameters()[0].to_string(), "f32[arg0_0, 2]");
//! let module = program.specialize_sizes(&[("arg0_0", 3)])?;
//! assert_eq!(module.entry().result_shape().to_string(), "f32[3,2]");
//! # Ok::<(), stablehlo::Error>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod bytecode;
mod convert;
mod error;
mod export;
mod interface;
mod ir;
pub mod limits;
mod size;
mod size_values;
mod symbols;
mod text;

use bytes::Bytes;
use hlo_ir::{ArrayShape, Module};
use rustc_hash::FxHashMap;

use self::error::Result;
pub use self::error::{Error, ErrorKind};
use self::interface::Interface;
pub use self::interface::Parameter;
pub use self::size::Size;
use self::symbols::Symbols;

/// Whether these bytes begin as one of the forms that [`Program::read`] takes, and so as none of HLO's.
pub fn is_stablehlo(bytes: &[u8]) -> bool {
    bytes.starts_with(bytecode::MAGIC) || export::is_export(bytes) || text::is_text(bytes)
}

/// A program that has been read, and whose shapes may still be open.
///
/// Its parameters and results are arrays, counted as a signature counts them: tuples are flattened depth first, and
/// tokens are left out.
pub struct Program {
    symbols: Symbols,
    interface: Interface,
}

impl Program {
    /// Reads any form. The constants of a binary form are not copied: they, and the modules that hold them, share `bytes`.
    ///
    /// This checks the syntax and the interface. The ops are checked when the program is specialized.
    pub fn read(bytes: Bytes) -> Result<Self> {
        let (unit, export) = if bytes.starts_with(bytecode::MAGIC) {
            (bytecode::parse(&bytes)?, None)
        } else if export::is_export(&bytes) {
            let export = export::parse(&bytes)?;
            let unit = bytecode::parse(&bytes.slice(export.module.clone()));
            (unit.map_err(|error| error.within("in the export's module"))?, Some(export))
        } else {
            (text::parse(&bytes)?, None)
        };
        let symbols = Symbols::new(unit)?;
        Ok(Self { interface: Interface::new(&symbols, export.as_ref())?, symbols })
    }

    /// The name of the module.
    pub fn name(&self) -> &str {
        &self.interface.name
    }

    /// The number of replicas, and that of partitions.
    pub fn device_counts(&self) -> Result<[usize; 2]> {
        convert::config(&self.symbols.module, self.name()).map(|config| [config.replica_count, config.num_partitions])
    }

    /// Whether it declares a mesh or splits a parameter, and so is about whole arrays.
    pub fn is_sharded(&self) -> bool {
        let splits = |texts: &Vec<String>| texts.iter().any(|text| text.contains("devices="));
        self.symbols.meshes.values().any(|mesh| !mesh.axes.is_empty())
            || self.port_attributes("mhlo.sharding").is_ok_and(|ports| ports.iter().any(splits))
    }

    /// The arrays that it takes. An export takes every leaf of its function's arguments, even one that it does not use.
    pub fn parameters(&self) -> &[Parameter] {
        &self.interface.parameters
    }

    /// The text of the attribute `name` on each of `main`'s arguments, and on each of its results. It is empty if absent.
    pub fn port_attributes(&self, name: &str) -> Result<[Vec<String>; 2]> {
        let main = self.symbols.main()?;
        let texts = |list, count| {
            let text = |position| Some(main.of_port(list, position, name)?.string()?.to_string());
            (0..count).map(|position| text(position).unwrap_or_default()).collect()
        };
        let (arguments, results) = (main.region(0)?.arguments.len(), symbols::function_type(main)?.results.len());
        Ok([texts("arg_attrs", arguments), texts("res_attrs", results)])
    }

    /// The dimension variables, in the order in which the parameters first use them. There are none if all is static.
    ///
    /// Only an export names its variables. Otherwise, a dynamic dimension 1 of parameter 0 is the variable `arg0_1`.
    pub fn variables(&self) -> &[String] {
        &self.interface.variables
    }

    /// The shapes of the parameters, given a value for each variable.
    fn parameter_shapes(&self, sizes: &[(&str, usize)]) -> Result<Vec<ArrayShape>> {
        let values: FxHashMap<_, _> = sizes.iter().copied().collect();
        let variables = self.variables();
        if sizes.len() != variables.len() || !variables.iter().all(|name| values.contains_key(name.as_str())) {
            let given: Vec<_> = sizes.iter().map(|size| size.0).collect();
            let (variables, given) = (variables.join(", "), given.join(", "));
            let message = match (&*variables, &*given) {
                (_, "") => format!("the program has symbolic dimensions, which need sizes: {variables}"),
                ("", _) => format!("the program has no symbolic dimensions, but sizes are given for {given}"),
                _ => format!("the symbolic dimensions are {variables}, but sizes are given for {given}"),
            };
            return Err(Error::new(ErrorKind::Sizes, message));
        }
        let shape = |parameter: &Parameter| {
            let dims = parameter.sizes().iter().map(|size| size.evaluate(|name| values.get(name).copied()));
            Ok(ArrayShape::new(parameter.element_type(), &dims.collect::<Result<Vec<_>>>()?))
        };
        self.parameters().iter().map(shape).collect()
    }

    /// The verified module for these values of the variables. A static program is given none.
    pub fn specialize_sizes(&self, sizes: &[(&str, usize)]) -> Result<Module> {
        convert::convert(&self.symbols, &self.interface, &self.parameter_shapes(sizes)?, sizes)
    }

    /// The verified module for arguments of these shapes, which must pass the program's shape assertions.
    pub fn specialize(&self, shapes: &[ArrayShape]) -> Result<Module> {
        let parameters = self.parameters();
        if shapes.len() != parameters.len() {
            let message = format_args!("expected {} arguments, found {}", parameters.len(), shapes.len());
            return Err(Error::new(ErrorKind::Sizes, message));
        }
        let pairs = parameters.iter().zip(shapes).enumerate();
        let misfits =
            pairs.filter(|(_, (parameter, shape))| !parameter.admits(shape)).map(|(number, (parameter, shape))| {
                let name = parameter.name().map(|name| format!(" (`{name}`)")).unwrap_or_default();
                format!("argument {number}{name} should be {parameter}, but is {shape}")
            });
        match misfits.collect::<Vec<_>>() {
            misfits if misfits.is_empty() => convert::convert(&self.symbols, &self.interface, shapes, &[]),
            misfits => Err(Error::new(ErrorKind::Sizes, misfits.join("; "))),
        }
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Program").field(&self.name()).finish()
    }
}
