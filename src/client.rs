//! The way from a module or a file to an executable.

use std::num::NonZeroUsize;

use crate::sharded::with_whole_arrays;
use crate::{
    Buffer, Bundle, Compiled, CustomCallRegistry, Device, DeviceBuffer, Dispatcher, Error, Executable, Module, Platform,
};
#[cfg(feature = "compiler")]
use crate::{Cache, CompileOptions, SymbolicModule};

/// Compiles and loads executables for one device. It is cheap to clone, and may be used by many threads at once.
///
/// ```
/// use helio::{Buffer, Client, ExecuteOptions, Module};
///
/// let module = Module::from_text("ENTRY main { x = f32[2] parameter(0)  ROOT y = f32[2] multiply(x, x) }")?;
/// # #[cfg(not(feature = "compiler"))]
/// # let executable = Client::cpu().interpret(module)?;
/// # #[cfg(feature = "compiler")]
/// let executable = Client::cpu().compile(module, &helio::CompileOptions::default())?;
/// let x = Buffer::from_slice(&[2], &[3.0f32, 4.0])?;
/// let results = executable.execute(vec![x.into()], &ExecuteOptions::default())?;
/// assert_eq!(results[0].as_slice::<f32>()?, [9.0, 16.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Client {
    device: Device,
    custom_calls: CustomCallRegistry,
    #[cfg(feature = "compiler")]
    cache: Option<Cache>,
}

impl Client {
    /// Makes a client for `device`, with the [built-in custom calls](crate::builtin_custom_calls).
    pub fn new(device: Device) -> Self {
        Self::with_handlers(device, crate::builtin_custom_calls())
    }

    /// Makes a client for `device` without the built-in LAPACK routines and special functions.
    ///
    /// A program links those only if it calls [`new`](Self::new), [`cpu`](Self::cpu) or
    /// [`builtin_custom_calls`](crate::builtin_custom_calls), and the GPU's runtime only if it can open a GPU. So a
    /// service that uses `Client::minimal(Device::host())` contains neither. Loading an executable that needs one of
    /// the missing handlers fails with [`ErrorKind::CustomCall`](crate::ErrorKind::CustomCall).
    pub fn minimal(device: Device) -> Self {
        Self::with_handlers(device, crate::with_stand_ins(CustomCallRegistry::new()))
    }

    fn with_handlers(device: Device, custom_calls: CustomCallRegistry) -> Self {
        Self {
            device,
            custom_calls,
            #[cfg(feature = "compiler")]
            cache: None,
        }
    }

    /// Makes a client for [`Device::host`].
    pub fn cpu() -> Self {
        Self::new(Device::host())
    }

    /// Makes [`compile`](Self::compile) look in `cache` first, and store its result there.
    #[cfg(feature = "compiler")]
    pub fn with_cache(self, cache: Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// The device on which the client's executables run.
    pub fn device(&self) -> &Device {
        &self.device
    }

    #[doc(hidden)]
    pub fn custom_calls(&self) -> &CustomCallRegistry {
        &self.custom_calls
    }

    /// The handlers that executables get when they are loaded. Those loaded earlier keep theirs.
    pub fn custom_calls_mut(&mut self) -> &mut CustomCallRegistry {
        &mut self.custom_calls
    }

    /// Moves an array to the client's device, where every executable of that device accepts it. For the CPU, nothing
    /// is copied.
    pub fn upload(&self, buffer: Buffer) -> Result<DeviceBuffer, Error> {
        Error::from_panics("uploading", || Ok(self.device.runtime().upload(buffer)?))
    }

    /// Compiles a module for this client's device, whatever platform `options` name, and loads it. The work is done on
    /// the current rayon pool. To save an executable, or to compile for another machine, use [`compile`](crate::compile).
    #[cfg(feature = "compiler")]
    pub fn compile(&self, module: Module, options: &CompileOptions) -> Result<Box<dyn Executable>, Error> {
        let options = options.clone().with_platform(self.device.platform());
        self.load(match &self.cache {
            Some(cache) => cache.compile(module, &options)?.0,
            None => crate::compile(module, &options)?,
        })
    }

    /// Checks that this machine and the client's device can run the code, loads it and instantiates the custom calls.
    /// Logs the module and the fingerprints through `tracing`, at the level `INFO`.
    ///
    /// If Helio has partitioned the module for the CPU, the executable takes and returns whole arrays, and runs each
    /// partition on a thread. For several replicas, GPUs or processes, use a [`runner::Program`](crate::runner::Program).
    pub fn load(&self, compiled: Compiled) -> Result<Box<dyn Executable>, Error> {
        let joins = compiled.platform() == Platform::Cpu && compiled.signature().tiles().is_some();
        let executable = compiled.load_on(&self.device, &self.custom_calls)?;
        Ok(if joins { self.device.adopt(with_whole_arrays(executable)) } else { executable })
    }

    /// Returns a dispatcher that compiles `module` for the shapes of each call, and keeps at most `capacity` executables.
    /// They share the module's weights.
    ///
    /// ```
    /// use helio::{Buffer, Client, CompileOptions, ElementType::F32, ExecuteOptions, SymbolicModule, builder::Builder};
    ///
    /// let total = SymbolicModule::from_fn(&["x: f32[n]"], |sizes| {
    ///     let b = Builder::new("total");
    ///     b.build(b.parameter("x", F32, &[sizes["n"]]).reduce_sum(&[0]))
    /// })?;
    /// let total = Client::cpu().compile_symbolic(total, &CompileOptions::default(), 16.try_into()?);
    /// for n in [2, 5] {
    ///     let arguments = total.bind([("x", Buffer::from_vec(&[n], vec![1.0f32; n])?)])?;
    ///     assert_eq!(total.execute(arguments, &ExecuteOptions::default())?[0].as_slice::<f32>()?, [n as f32]);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "compiler")]
    pub fn compile_symbolic(
        &self,
        module: SymbolicModule,
        options: &CompileOptions,
        capacity: NonZeroUsize,
    ) -> Dispatcher {
        let (client, options) = (self.clone(), options.clone());
        Dispatcher::new(module.parameters(), capacity, move |shapes| {
            client.compile(module.specialize_for(shapes)?, &options)
        })
    }

    /// Returns a dispatcher that loads each entry of `bundle` on its first use, and keeps it. This checks only that the
    /// bundle is for this machine's CPU, so an entry's other errors come with its first call.
    pub fn load_bundle(&self, bundle: &Bundle) -> Result<Dispatcher, Error> {
        bundle.first().compiled()?.check_host()?;
        let (client, bundle) = (self.clone(), bundle.clone());
        Ok(Dispatcher::new(bundle.parameters(), NonZeroUsize::MAX, move |shapes| {
            client.load(bundle.entry_for(shapes)?.compiled()?)
        }))
    }

    /// Prepares a module for the reference interpreter, which is slow but needs no compiler. It runs on the host, with
    /// the handlers for the CPU, whatever the device is.
    pub fn interpret(&self, module: Module) -> Result<Box<dyn Executable>, Error> {
        let host = if self.device.platform() == Platform::Cpu { self.device.clone() } else { Device::host() };
        Ok(host.adopt(with_whole_arrays(module.interpreter(&self.custom_calls)?)))
    }
}
