//! One program, compiled for several shapes.

use std::collections::HashSet;
use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use executable::{Dimension, Parameters};
use rayon::prelude::*;

use crate::{
    ArrayShape, Compiled, Error, ErrorKind, ExecutableFingerprint, HloFingerprint, Module, Signature, SymbolicModule,
    files,
};

/// The sizes multiply, so a short command could otherwise ask for days of compiling.
const MAX_ENTRIES: usize = 1 << 16;

/// Executables of one program for several sizes of its symbolic dimensions. Its file holds equal constants and equal
/// kernels once. [`Client::load_bundle`](crate::Client::load_bundle) loads it, with no need for the compiler.
#[derive(Clone)]
pub struct Bundle(executable_serde::Bundle);

/// One executable of a [`Bundle`].
#[derive(Clone, Copy)]
pub struct BundleEntry<'a> {
    variables: &'a [String],
    entry: &'a executable_serde::BundleEntry,
}

impl Bundle {
    /// Reads what [`write_to`](Self::write_to) wrote. What [`Compiled::write_to`] wrote reads as a bundle of one entry.
    ///
    /// # Safety
    /// As for [`Compiled::from_bytes`].
    pub unsafe fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self, Error> {
        executable_serde::Bundle::read(&Bytes::from_owner(bytes)).map(Self).map_err(Error::of_package)
    }

    /// Maps a file into memory and reads it. All entries use their constants from that one mapping.
    ///
    /// # Safety
    /// As for [`Compiled::from_file`].
    pub unsafe fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the contents, and that they do not change.
        unsafe { Self::from_bytes(files::map(path.as_ref())?) }
    }

    /// Calls `compile` with the number and the module of each combination of `sizes`. The last variable varies fastest.
    #[doc(hidden)]
    pub fn build<E: From<Error>>(
        module: &SymbolicModule,
        sizes: &[(&str, &[usize])],
        mut compile: impl FnMut(usize, Module) -> Result<Compiled, E>,
    ) -> Result<Self, E> {
        let count = sizes.iter().fold(1usize, |count, (_, values)| count.saturating_mul(values.len()));
        if count > MAX_ENTRIES {
            return Err(Error::invalid(format!("the sizes have more than {MAX_ENTRIES} combinations")).into());
        }
        let (mut entries, mut seen, mut constants) = (Vec::new(), HashSet::new(), HashSet::default());
        for mut rest in 0..count {
            let mut combination = Vec::new();
            for &(name, values) in sizes.iter().rev() {
                combination.insert(0, (name, values[rest % values.len()]));
                rest /= values.len();
            }
            let values: Vec<_> = combination.iter().map(|size| size.1).collect();
            if seen.insert(values.clone()) {
                let mut compiled = compile(entries.len(), module.specialize(&combination)?)?;
                // Each entry packs the weights for itself.
                compiled.package.share_constants(&mut constants);
                entries.push(executable_serde::BundleEntry::new(values, compiled.package));
            }
        }
        // Saving needs both fingerprints of every entry, and each of them hashes all the weights.
        entries
            .par_iter()
            .flat_map(|entry| entry.package())
            .for_each(|it| _ = (it.hlo_fingerprint(), it.fingerprint()));
        let variables = sizes.iter().map(|size| size.0.to_owned()).collect();
        Ok(Self(executable_serde::Bundle::new(variables, entries).map_err(Error::invalid)?))
    }

    /// Serializes the bundle. The same module, sizes, options, target and versions always give the same bytes.
    pub fn write_to(&self, writer: impl Write) -> io::Result<()> {
        self.0.write(writer)
    }

    /// Writes the bundle to a file, as [`Compiled::save`] does.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let written = whole_file::write(path.as_ref(), whole_file::SHARED, |file| self.write_to(file));
        written.map_err(|cause| Error::of_file("write", path.as_ref(), cause))
    }

    /// The executables, of which there is at least one.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = BundleEntry<'_>> + Clone {
        self.0.entries().iter().map(|entry| BundleEntry { variables: self.0.variables(), entry })
    }

    #[doc(hidden)]
    pub fn first(&self) -> BundleEntry<'_> {
        self.entries().next().expect("a bundle has an entry")
    }

    /// The entry that takes arguments of exactly these shapes.
    pub fn entry_for(&self, shapes: &[ArrayShape]) -> Result<BundleEntry<'_>, Error> {
        let found = self.entries().find(|entry| entry.signature().whole().check_arguments(shapes.iter()).is_ok());
        found.ok_or_else(|| self.no_entry("takes", shapes))
    }

    /// The entry with the fewest bytes of arguments among those that are at least as large as `shapes` along every
    /// dimension. The caller pads the arguments to that entry's signature.
    pub fn smallest_fitting(&self, shapes: &[ArrayShape]) -> Result<BundleEntry<'_>, Error> {
        let holds = |(own, shape): (&ArrayShape, &ArrayShape)| {
            (own.element_type(), own.rank()) == (shape.element_type(), shape.rank())
                && own.dims().iter().zip(shape.dims()).all(|(own, size)| own >= size)
        };
        let fitting = self.entries().filter(|entry| {
            let whole = entry.signature().whole();
            whole.parameters().len() == shapes.len() && whole.parameters().iter().zip(shapes).all(holds)
        });
        let size_bytes = |entry: &BundleEntry<'_>| {
            entry.signature().parameters().iter().map(|shape| shape.size_bytes() as u128).sum::<u128>()
        };
        fitting.min_by_key(size_bytes).ok_or_else(|| self.no_entry("has room for", shapes))
    }

    fn no_entry(&self, verb: &str, shapes: &[ArrayShape]) -> Error {
        let parameters = self.parameters();
        // An argument that could fit no entry has a more helpful error.
        if let Err(error) = parameters.check(shapes) {
            return error.into();
        }
        let varying = parameters
            .0
            .iter()
            .zip(shapes)
            .enumerate()
            .filter(|(_, (parameter, _))| parameter.dims.iter().any(|dim| matches!(dim, Dimension::Symbolic(_))));
        let given: Vec<_> = varying
            .map(|(position, (parameter, shape))| {
                format!(
                    "{shape} as {parameter} for parameter {}",
                    executable::numbered(position, parameter.name.as_deref())
                )
            })
            .collect();
        let message =
            format!("no entry of the bundle {verb} {}; it has {}", given.join(" and "), self.describe_sizes());
        Error::new(ErrorKind::Execution, message)
    }

    /// The values of each variable, such as `b=1,2,4 n=16,32`.
    #[doc(hidden)]
    pub fn describe_sizes(&self) -> String {
        let variable = |(number, name): (usize, &String)| {
            let mut seen = HashSet::new();
            let values = self.0.entries().iter().map(|entry| entry.sizes()[number]).filter(|&size| seen.insert(size));
            format!("{}={}", name.escape_debug(), values.map(|size| size.to_string()).collect::<Vec<_>>().join(","))
        };
        self.0.variables().iter().enumerate().map(variable).collect::<Vec<_>>().join(" ")
    }

    /// A dimension that differs between the entries is called after the variable that it always equals, or else `?`.
    #[doc(hidden)]
    pub fn parameters(&self) -> Parameters {
        let (mut parameters, entries) = (Parameters::of(&self.first().signature().whole()), self.0.entries());
        for (position, parameter) in parameters.0.iter_mut().enumerate() {
            for (number, dim) in parameter.dims.iter_mut().enumerate() {
                let sizes = entries.iter().map(|entry| entry.signature().whole().parameters()[position].dims()[number]);
                if sizes.clone().any(|size| *dim != Dimension::Fixed(size)) {
                    let is_equal =
                        |variable: usize| sizes.clone().eq(entries.iter().map(|entry| entry.sizes()[variable]));
                    let variable = self.0.variables().iter().enumerate().find(|(variable, _)| is_equal(*variable));
                    *dim = Dimension::Symbolic(variable.map_or("?", |(_, name)| name).to_owned());
                }
            }
        }
        parameters
    }

    /// Combines the fingerprints of all entries.
    #[doc(hidden)]
    pub fn fingerprints(&self) -> Result<(HloFingerprint, ExecutableFingerprint), Error> {
        let (mut modules, mut executables) = (blake3::Hasher::new(), blake3::Hasher::new());
        for entry in self.entries() {
            let compiled = entry.compiled()?;
            modules.update(compiled.hlo_fingerprint().as_bytes());
            executables.update(compiled.fingerprint().as_bytes());
        }
        let [modules, executables] = [modules, executables].map(|hasher| hasher.finalize().into());
        Ok((HloFingerprint::from_bytes(modules), ExecutableFingerprint::from_bytes(executables)))
    }
}

impl<'a> BundleEntry<'a> {
    /// Each variable, with its size in this entry.
    pub fn sizes(self) -> impl ExactSizeIterator<Item = (&'a str, usize)> {
        self.variables.iter().map(String::as_str).zip(self.entry.sizes().iter().copied())
    }

    /// The arrays that the entry takes and returns.
    pub fn signature(self) -> &'a Signature {
        self.entry.signature()
    }

    /// Decodes the entry. Its constants and its code stay shared with the bundle.
    pub fn compiled(self) -> Result<Compiled, Error> {
        Ok(Compiled::of_stored(Arc::unwrap_or_clone(self.entry.package().map_err(Error::of_package)?)))
    }
}

impl fmt::Debug for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bundle").field(&self.describe_sizes()).finish()
    }
}

impl fmt::Debug for BundleEntry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.sizes()).finish()
    }
}
