//! Another compiler and its devices, behind a PJRT plugin.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hlo_ir::sharding::{Placement, Replication, Sharding};
use hlo_ir::{Computation, Op};
use pjrt_client::{Client, PluginError, PluginExecutable, Recording};

use super::RunOptions;
use crate::profiling::{self, ProfileError};
use crate::{Cluster, Device, Error, ErrorKind, Executable, Module};

/// A PJRT plugin with its client, for [`Program::through_plugin`](super::Program::through_plugin).
#[derive(Clone)]
pub struct PjrtPlugin(Arc<Client>);

pub(super) fn failed(kind: ErrorKind) -> impl Fn(PluginError) -> Error {
    move |error| Error::new(kind, error)
}

impl PjrtPlugin {
    /// Loads a shared library that exports `GetPjrtApi`, and creates its client with the plugin's default options.
    ///
    /// # Safety
    /// The library's code runs in this process, so it must be trusted.
    pub unsafe fn load(library: impl AsRef<Path>) -> Result<Self, Error> {
        // SAFETY: the caller trusts the library.
        unsafe { Client::open(library.as_ref()) }.map(Self).map_err(failed(ErrorKind::Device))
    }

    /// The library of Cloud TPU: the one that `TPU_LIBRARY_PATH` names, or else `libtpu.so` from a Python package or from
    /// the library path. This loads nothing.
    pub fn tpu_library() -> PathBuf {
        pjrt_client::tpu_library()
    }

    /// Returns an executable for each device.
    pub(super) fn compile(&self, module: &Module, cluster: &Cluster) -> Result<Vec<Box<dyn Executable>>, Error> {
        if cluster.size() > 1 {
            return Err(Error::new(ErrorKind::Device, "a PJRT plugin is driven by one process, not by an MPI job"));
        }
        // A plugin does not say how it cuts whole arrays unless it has an extension, so it gets one device's program.
        let module = Module(crate::sharded::partition_if_needed(module.0.clone())?.0);
        let proto = as_manual(module.0.clone()).to_module_proto();
        let parts = PluginExecutable::compile(&self.0, &module.0, &proto, module.signature());
        Ok(parts
            .map_err(failed(ErrorKind::Device))?
            .into_iter()
            .map(|part| Device::host().adopt(Box::new(part)))
            .collect())
    }

    /// Makes every check that a profile needs, so that nothing runs in vain.
    pub(super) fn recording(&self, options: &RunOptions) -> Result<Option<Recording>, Error> {
        let Some(wanted) = options.profiling() else { return Ok(None) };
        // The profiler extension has no passes.
        if wanted.is_multipass() {
            let platform = self.0.platform_name().map_err(failed(ErrorKind::Device))?;
            return Err(profiling::failed(ProfileError::unsupported_platform(&platform, &wanted)));
        }
        if options.profile_files.trace.is_some() {
            return Err(Error::new(
                ErrorKind::Profiling,
                "a PJRT plugin's profile is written only for XProf, not as a trace",
            ));
        }
        options.profile_files.prepare()?;
        Recording::new(&self.0).map(Some).map_err(failed(ErrorKind::Profiling))
    }
}

impl fmt::Debug for PjrtPlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PjrtPlugin").field(&self.0.platform_name().unwrap_or_default()).finish()
    }
}

/// Tells a plugin's partitioner that a module of several partitions is the program of one device already. As in XLA's
/// runner, its parameters and its result get the sharding `manual`. Shardings that an earlier partitioner left are dropped.
fn as_manual(module: hlo_ir::Module) -> hlo_ir::Module {
    if module.config().num_partitions == 1 {
        return module;
    }
    let (config, computations, entry) = module.into_parts();
    let rewrite = |(position, computation): (usize, Computation)| {
        let (name, root, mut instructions) =
            (computation.name().clone(), computation.root(), computation.into_instructions());
        for (at, instruction) in instructions.iter_mut().enumerate() {
            let is_port =
                position == entry.index() && (at == root.index() || matches!(instruction.op, Op::Parameter { .. }));
            let manual = Sharding::from(Placement::Untiled(Replication::Manual));
            let count = instruction.shape.leaves().len() + hlo_ir::token_positions([&instruction.shape]).len();
            let sharding = if instruction.shape.as_tuple().is_some() {
                Placement::Tuple(vec![manual; count.max(1)]).into()
            } else {
                manual
            };
            let annotations = Arc::make_mut(instruction.annotations.get_or_insert_default());
            annotations.frontend_attributes.retain(|(key, _)| key != "xla.sdy.sharding");
            (annotations.sharding, annotations.shardy_shardings) =
                (is_port.then(|| sharding.into()), Default::default());
        }
        Computation::new(name, instructions, root)
    };
    hlo_ir::Module::new(config, computations.into_iter().enumerate().map(rewrite).collect(), entry)
}
