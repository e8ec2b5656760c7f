//! A compiled program, which PJRT calls an executable: what it takes and returns, its analyses, and its stored form.
//!
//! The stored form is an [`Interface`](wire::Interface), then a whole `.helio` file, then the size of that file in eight
//! little-endian bytes. A client may put its own data in front, and the file can still be cut out.

use std::ptr;
use std::sync::{Arc, OnceLock};

use helio::{Compiled, plugin};
use prost::Message;

use crate::abi::{Address, CountedView, Handle, Header, NamedValue, Out, View, arguments};
use crate::error::{Code, Error, Result};
use crate::ports::Ports;
use crate::wire;

pub(crate) struct Program {
    pub(crate) compiled: Compiled,
    pub(crate) parameters: Ports,
    pub(crate) results: Ports,
    interface: wire::Interface,
    fingerprint: OnceLock<String>,
    cost: OnceLock<[NamedValue; 2]>,
}

impl Program {
    pub(crate) fn new(compiled: Compiled, interface: wire::Interface) -> Result<Arc<Self>> {
        let signature = compiled.signature();
        let mut parameters = Ports::new(signature.parameters(), &interface.parameter_tokens, &[])?;
        let mut results = Ports::new(signature.results(), &interface.result_tokens, &interface.result_memory_kinds)?;
        if let Some(tiles) = signature.tiles().filter(|_| signature.num_partitions() > 1) {
            (parameters, results) = (parameters.with_tiles(&tiles.parameters), results.with_tiles(&tiles.results));
        }
        let (fingerprint, cost) = Default::default();
        Ok(Arc::new(Self { compiled, parameters, results, interface, fingerprint, cost }))
    }

    pub(crate) fn compile_options(&self) -> &[u8] {
        &self.interface.compile_options
    }

    pub(crate) fn max_instructions(&self) -> Option<u64> {
        self.interface.max_instructions
    }

    pub(crate) fn fingerprint(&self) -> View {
        View::text(self.fingerprint.get_or_init(|| self.compiled.fingerprint().to_string()))
    }

    pub(crate) fn code_bytes(&self) -> usize {
        plugin::code_bytes(&self.compiled)
    }

    pub(crate) fn cost(&self) -> Result<CountedView> {
        if self.cost.get().is_none() {
            let [flops, bytes] = plugin::cost(&plugin::optimized_module(&self.compiled)?).map(|amount| amount as f32);
            _ = self.cost.set([NamedValue::float("flops", flops), NamedValue::float("bytes accessed", bytes)]);
        }
        Ok(CountedView::of(self.cost.wait()))
    }

    pub(crate) fn serialize(&self) -> Result<Vec<u8>> {
        let mut bytes = self.interface.encode_to_vec();
        let interface_bytes = bytes.len();
        self.compiled.write_to(&mut bytes).map_err(|cause| Error::new(Code::Internal, cause.to_string()))?;
        bytes.extend(((bytes.len() - interface_bytes) as u64).to_le_bytes());
        Ok(bytes)
    }

    /// # Safety
    /// The bytes hold native code, which the caller trusts.
    pub(crate) unsafe fn deserialize(bytes: &[u8]) -> Result<Arc<Self>> {
        let foreign = || Error::invalid("the bytes are not an executable that Helio's plugin serialized");
        let (rest, &size) = bytes.split_last_chunk().ok_or_else(foreign)?;
        let (interface, file) =
            rest.split_at(rest.len().checked_sub(u64::from_le_bytes(size) as usize).ok_or_else(foreign)?);
        let interface = wire::Interface::decode(interface).map_err(|_| foreign())?;
        // SAFETY: the caller vouches for the code.
        Self::new(unsafe { Compiled::from_bytes(file.to_vec())? }, interface)
    }

    /// The optimized module as an `HloModuleProtoWithConfig`. A partitioned one is shown before the passes, which turn its
    /// collectives into forms of Helio's own.
    fn optimized_proto(&self) -> Result<Vec<u8>> {
        let module = match &self.interface.partitioned_module {
            Some(partitioned) => partitioned.clone(),
            None => plugin::optimized_module(&self.compiled)?.to_module_proto(),
        };
        let damaged = |cause| Error::invalid(format!("the executable's module is damaged: {cause}"));
        let (written, signature) = (wire::Module::decode(&*module).map_err(damaged)?, self.compiled.signature());
        let config = wire::ModuleConfig {
            program_shape: written.program_shape,
            num_replicas: signature.num_replicas() as i64,
            num_partitions: signature.num_partitions() as i64,
        };
        Ok(wire::ModuleWithConfig { module, config: Some(config) }.encode_to_vec())
    }
}

/// A `PJRT_Program` that the plugin fills in.
#[repr(C)]
struct WrittenProgram {
    header: Header,
    code: Address,
    code_bytes: usize,
    format: Out<View>,
}

arguments! {
    Optimized { program: Handle<Arc<Program>>, written: *mut WrittenProgram }
    MemoryStats {
        program: Handle<Arc<Program>>,
        code_bytes: Out<usize>,
        argument_bytes: Out<usize>,
        result_bytes: Out<usize>,
        aliased_bytes: Out<usize>,
        temp_bytes: Out<usize>;
        host_bytes: Out<[usize; 5]>,
        peak_bytes: Out<usize>,
        total_bytes: Out<usize>,
        allocation_figures: Out<[usize; 3]>
    }
}

/// The caller asks twice: first without memory for the code, to learn its size.
pub(crate) fn optimized(args: &mut Optimized) -> Result<()> {
    let proto = args.program.get()?.optimized_proto()?;
    // SAFETY: the caller passes null or a struct for the plugin to fill in.
    let written = unsafe { args.written.as_mut() }.ok_or_else(|| Error::invalid("the program is null"))?;
    if written.header.size_bytes() < size_of::<WrittenProgram>() {
        return Err(Error::invalid("the program's struct_size is too small"));
    }
    if written.code != Address::NULL {
        if written.code_bytes < proto.len() {
            return Err(Error::invalid(format!("the program needs {} bytes, not {}", proto.len(), written.code_bytes)));
        }
        // SAFETY: the caller's memory has `code_bytes` bytes.
        unsafe { ptr::copy_nonoverlapping(proto.as_ptr(), written.code.0.cast(), proto.len()) };
    }
    written.code_bytes = proto.len();
    written.format.finish(View::text("hlo_with_config"))
}

pub(crate) fn memory_stats(args: &mut MemoryStats) -> Result<()> {
    let program = args.program.get()?;
    let (signature, temp_bytes) = (program.compiled.signature(), plugin::temp_bytes(&program.compiled));
    let aliased =
        signature.results().iter().enumerate().filter(|&(result, _)| signature.aliased_parameter(result).is_some());
    let aliased_bytes: usize = aliased.map(|(_, shape)| shape.size_bytes()).sum();
    let (argument_bytes, result_bytes) = (program.parameters.size_bytes(), program.results.size_bytes());
    let peak_bytes = argument_bytes + result_bytes - aliased_bytes + temp_bytes;
    args.code_bytes.set(program.code_bytes());
    args.argument_bytes.set(argument_bytes);
    args.result_bytes.set(result_bytes);
    args.aliased_bytes.set(aliased_bytes);
    args.temp_bytes.set(temp_bytes);
    args.host_bytes.set([0; 5]);
    args.peak_bytes.set(peak_bytes);
    args.total_bytes.set(peak_bytes);
    args.allocation_figures.finish([0; 3])
}

#[cfg(test)]
pub(crate) fn layout() -> crate::tests::Layout {
    crate::tests::layout!(PJRT_Program = WrittenProgram: code, code_bytes, format)
}
