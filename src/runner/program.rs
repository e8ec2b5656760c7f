//! A program that is loaded on the devices of one process.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::passes::Passes;
use super::replay::Replay;
use super::{Arguments, Event, Outcome, PjrtPlugin, RunOptions, device_axis};
use crate::profiling::{self, ProfileError, Subject, XProfProfiler};
use crate::{
    ArrayShape, Buffer, Cluster, Compiled, CustomCallRegistry, Device, Error, Executable, Module, Participant,
    Platform, Signature,
};

/// What runs an executable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceType {
    /// The CPU. A process's devices are threads.
    Host,
    /// A process's devices are the first GPUs that it can see.
    Gpu,
    /// A [simulated GPU](Device::simulated_gpu) for each device.
    SimulatedGpu,
}

impl DeviceType {
    /// The platform that an executable for this device is compiled for.
    pub fn platform(self) -> Platform {
        if self == Self::Host { Platform::Cpu } else { Platform::Gpu }
    }

    fn open(self, ordinal: usize) -> Result<Device, Error> {
        match self {
            Self::Host => Ok(Device::host()),
            Self::Gpu => Device::cuda(ordinal),
            Self::SimulatedGpu => Ok(Device::simulated_gpu()),
        }
    }
}

/// A program that all ranks of a cluster have agreed on, ready to run. Every rank must make the same calls in the same
/// order, and pass any error to [`Cluster::fail`], so that the others stop waiting.
pub struct Program<'a> {
    cluster: &'a Cluster,
    devices: Range<usize>,
    /// One for each of `devices`, or one that they share.
    executables: Vec<Box<dyn Executable>>,
    /// The interpreter and a plugin have none.
    subject: Option<Subject>,
    plugin: Option<PjrtPlugin>,
    fingerprint: String,
    load_time: Duration,
}

impl<'a> Program<'a> {
    /// Fails on every rank, with a list of which holds what, unless all have the same executable.
    pub fn load(
        compiled: Compiled,
        device_type: DeviceType,
        custom_calls: &CustomCallRegistry,
        cluster: &'a Cluster,
    ) -> Result<Self, Error> {
        let fingerprint = compiled.fingerprint().to_string();
        cluster.agree("executable fingerprint", &fingerprint)?;
        let (devices, start) = (cluster.local_devices(compiled.signature().device_count())?, Instant::now());
        let copies = if device_type == DeviceType::Host { 1 } else { devices.len() };
        let opened = (0..copies).map(|ordinal| device_type.open(ordinal)).collect::<Result<Vec<_>, _>>()?;
        let subject = Some(Subject::new(&compiled, &opened[0]));
        let load = |(compiled, device): (Compiled, &Device)| compiled.load_on(device, custom_calls);
        let executables = std::iter::repeat_n(compiled, copies).zip(&opened).map(load).collect::<Result<_, _>>()?;
        Ok(Self { cluster, devices, executables, subject, plugin: None, fingerprint, load_time: start.elapsed() })
    }

    /// Like [`load`](Self::load), for the reference interpreter.
    pub fn interpret(module: Module, custom_calls: &CustomCallRegistry, cluster: &'a Cluster) -> Result<Self, Error> {
        let signature = module.signature();
        let (replicas, partitions) = (signature.num_replicas(), signature.num_partitions());
        let fingerprint = format!("{} interpreted on {replicas}x{partitions} devices", module.fingerprint());
        cluster.agree("executable fingerprint", &fingerprint)?;
        let (devices, start) = (cluster.local_devices(signature.device_count())?, Instant::now());
        let executables = vec![Device::host().adopt(module.interpreter(custom_calls)?)];
        Ok(Self { cluster, devices, executables, subject: None, plugin: None, fingerprint, load_time: start.elapsed() })
    }

    /// Has a PJRT plugin compile the module for its own devices, which one process drives. A profile is the plugin's
    /// timeline of one more execution, and is only written to files. Value hashes cover only arguments and results.
    pub fn through_plugin(module: &Module, plugin: &PjrtPlugin, cluster: &'a Cluster) -> Result<Self, Error> {
        let (devices, start) = (cluster.local_devices(module.signature().device_count())?, Instant::now());
        let (executables, plugin) = (plugin.compile(module, cluster)?, Some(plugin.clone()));
        let fingerprint = format!("{} through a PJRT plugin", module.fingerprint());
        Ok(Self { cluster, devices, executables, subject: None, plugin, fingerprint, load_time: start.elapsed() })
    }

    /// The arrays that each device takes and returns.
    pub fn signature(&self) -> &Signature {
        self.executables[0].signature()
    }

    /// The parameters with, if there are several devices, a leading axis indexed by
    /// `replica * num_partitions + partition`. If Helio has partitioned the module, they are the whole arrays, with a
    /// leading axis only if there are several replicas.
    pub fn stacked_parameters(&self) -> Vec<ArrayShape> {
        let signature = self.signature().whole();
        signature.parameters().iter().map(|shape| device_axis::stacked(shape, signature.device_count())).collect()
    }

    /// The temporary memory of one execution on one device.
    pub fn temp_bytes(&self) -> usize {
        self.executables[0].temp_bytes()
    }

    /// How long loading took, without the wait for other ranks.
    #[doc(hidden)]
    pub fn load_time(&self) -> Duration {
        self.load_time
    }

    /// Runs the program on all devices, as often as `options` say.
    pub fn run(&self, arguments: Arguments, options: &RunOptions) -> Result<Outcome, Error> {
        self.cluster.agree("choice of options", format!("{options:?}"))?;
        let source = if let Arguments::MadeUp(mode) = &arguments { format!("{mode:?}") } else { "given".to_owned() };
        self.cluster.agree("source of arguments", source)?;
        let passes = match &self.plugin {
            Some(plugin) => Passes::of_plugin(plugin.recording(options)?),
            None => Passes::new(self.profiler(options)?),
        };
        let arguments = arguments.distribute(self.signature(), self.devices.clone())?;
        let replay = |participant: &Participant, arguments: Vec<Buffer>| {
            let executable = &*self.executables[participant.local_index() % self.executables.len()];
            Replay::new(executable, participant, arguments, options)?.repeat(&passes)
        };
        let local = self.cluster.run(self.signature().device_count(), arguments, replay)?;
        Outcome::collect(self.cluster, self.signature(), &self.fingerprint, local, passes.collect()?, options)
    }

    /// Makes every check that a profile needs, so that nothing runs in vain.
    fn profiler(&self, options: &RunOptions) -> Result<Option<XProfProfiler>, Error> {
        let Some(wanted) = options.profiling() else { return Ok(None) };
        let refusal = || profiling::failed(ProfileError::unsupported_platform("interpreter", &wanted));
        let profiler =
            self.subject.as_ref().ok_or_else(refusal)?.profiler(self.signature(), self.devices.clone(), &wanted)?;
        options.profile_files.prepare()?;
        if let Some(text) = profiler.notice() {
            options.tell(Event::Notice { text });
        }
        Ok(Some(profiler))
    }
}

impl fmt::Debug for Program<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(&self.fingerprint).finish()
    }
}
