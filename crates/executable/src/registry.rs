//! The custom calls that a framework provides.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use crate::call::ExecuteFn;
use crate::stream_call::EnqueueFn;
use crate::{Call, CallSite, CustomCall, HandlerError, Platform, StreamCall, StreamHandler, catch_panic};

/// Why a custom call could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum CustomCallError {
    /// Handlers are missing at load.
    #[error("no handler is registered on {platform} for the custom calls {targets:?}")]
    Missing { platform: Platform, targets: Vec<String> },
    /// The handler's first step returned an error at load.
    #[error("custom call {target:?} refused its operands, results or attributes: {error}")]
    Refused { target: String, error: HandlerError },
    /// The handler returned an error.
    #[error("custom call {target:?} failed: {error}")]
    Failed { target: String, error: HandlerError },
    /// The handler panicked.
    #[error("custom call {target:?} panicked: {message}")]
    Panicked { target: String, message: String },
}

type InstantiateFn<F> = dyn Fn(&CallSite) -> Result<Box<F>, HandlerError> + Send + Sync;

/// Handlers by target name and platform. Registering a name again replaces its handler.
///
/// ```
/// # use executable::{Call, CustomCallRegistry, Platform};
/// let mut registry = CustomCallRegistry::new();
/// registry.register_with_instantiate("scale", Platform::Cpu, |site| {
///     let factor = site.attributes().float("factor")? as f32;
///     Ok(move |call: &mut Call| {
///         call.result_from_operand::<f32>(0, 0)?.iter_mut().for_each(|x| *x *= factor);
///         Ok(())
///     })
/// });
/// ```
#[derive(Clone, Default)]
pub struct CustomCallRegistry {
    handlers: BTreeMap<(String, Platform), Arc<InstantiateFn<ExecuteFn>>>,
    on_streams: BTreeMap<String, Arc<InstantiateFn<EnqueueFn>>>,
}

impl CustomCallRegistry {
    /// A registry with no handlers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Registers a handler that needs no preparation.
    pub fn register<E>(&mut self, target: impl Into<String>, platform: Platform, execute: E)
    where
        E: Fn(&mut Call<'_>) -> Result<(), HandlerError> + Send + Sync + 'static,
    {
        let execute = Arc::new(execute);
        self.register_with_instantiate(target, platform, move |_| {
            let execute = Arc::clone(&execute);
            Ok(move |call: &mut Call<'_>| execute(call))
        });
    }

    /// Registers a handler in two steps. `instantiate` runs at load, once for each call in the program, and may
    /// refuse it. The closure that it returns runs at each execution.
    pub fn register_with_instantiate<I, E>(&mut self, target: impl Into<String>, platform: Platform, instantiate: I)
    where
        I: Fn(&CallSite) -> Result<E, HandlerError> + Send + Sync + 'static,
        E: Fn(&mut Call<'_>) -> Result<(), HandlerError> + Send + Sync + 'static,
    {
        let boxed = move |site: &CallSite| Ok(Box::new(instantiate(site)?) as Box<ExecuteFn>);
        self.handlers.insert((target.into(), platform), Arc::new(boxed));
    }

    /// Registers a handler that gets a CUDA device's addresses and stream, in two steps as for
    /// [`register_with_instantiate`](Self::register_with_instantiate). On such a device it comes before any other handler
    /// of the name. The simulator has no CUDA stream, and passes it over.
    pub fn register_on_stream<I, E>(&mut self, target: impl Into<String>, instantiate: I)
    where
        I: Fn(&CallSite) -> Result<E, HandlerError> + Send + Sync + 'static,
        E: Fn(&StreamCall<'_>) -> Result<(), HandlerError> + Send + Sync + 'static,
    {
        let boxed = move |site: &CallSite| Ok(Box::new(instantiate(site)?) as Box<EnqueueFn>);
        self.on_streams.insert(target.into(), Arc::new(boxed));
    }

    #[doc(hidden)]
    pub fn has_stream_handler(&self, target: &str) -> bool {
        self.on_streams.contains_key(target)
    }

    #[doc(hidden)]
    pub fn instantiate_on_stream(&self, site: CallSite) -> Result<StreamHandler, CustomCallError> {
        let enqueue = instantiated(self.on_streams.get(site.target()), Platform::Gpu, &site)?;
        Ok(StreamHandler { site, enqueue })
    }

    /// Whether `target` has a handler.
    #[doc(hidden)]
    pub fn contains(&self, target: &str, platform: Platform) -> bool {
        self.handlers.contains_key(&(target.to_owned(), platform))
    }

    /// Reports all of `targets` that have no handler, in one error.
    #[doc(hidden)]
    pub fn check_targets<'a>(
        &self,
        platform: Platform,
        targets: impl IntoIterator<Item = &'a str>,
    ) -> Result<(), CustomCallError> {
        let targets = targets.into_iter().collect::<BTreeSet<_>>().into_iter();
        let targets: Vec<_> = targets.filter(|target| !self.contains(target, platform)).map(str::to_owned).collect();
        if targets.is_empty() { Ok(()) } else { Err(CustomCallError::Missing { platform, targets }) }
    }

    #[doc(hidden)]
    pub fn instantiate(&self, platform: Platform, site: CallSite) -> Result<CustomCall, CustomCallError> {
        let execute = instantiated(self.handlers.get(&(site.target().to_owned(), platform)), platform, &site)?;
        Ok(CustomCall::new(site, execute))
    }
}

fn instantiated<F: ?Sized>(
    handler: Option<&Arc<InstantiateFn<F>>>,
    platform: Platform,
    site: &CallSite,
) -> Result<Box<F>, CustomCallError> {
    let target = site.target().to_owned();
    let Some(instantiate) = handler else { return Err(CustomCallError::Missing { platform, targets: vec![target] }) };
    catch_handler_panic(&target, || instantiate(site))?.map_err(|error| CustomCallError::Refused { target, error })
}

impl fmt::Debug for CustomCallRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.handlers.keys()).entries(self.on_streams.keys()).finish()
    }
}

pub(crate) fn catch_handler_panic<T>(target: &str, handler: impl FnOnce() -> T) -> Result<T, CustomCallError> {
    catch_panic(handler).map_err(|message| CustomCallError::Panicked { target: target.to_owned(), message })
}
