//! A file of several executables, which are one program compiled for several sizes.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use executable::Signature;
use prost::Message;

use crate::container::{self, Blobs, Data};
use crate::error::{ReadError, malformed};
use crate::read::{self, required};
use crate::{Package, wire, write};

/// There is at least one entry, and all take arrays of the same types and ranks.
#[derive(Clone)]
pub struct Bundle {
    variables: Vec<String>,
    entries: Vec<BundleEntry>,
}

#[derive(Clone)]
pub struct BundleEntry {
    sizes: Vec<usize>,
    signature: Signature,
    contents: Contents,
}

#[derive(Clone)]
enum Contents {
    /// Shared, so that the fingerprints, which hash all the weights, are computed once.
    Decoded(Arc<Package>),
    /// A service may use few of a file's entries, so each is decoded only when it is asked for.
    Encoded { message: Bytes, data: Data },
}

impl BundleEntry {
    pub fn new(sizes: Vec<usize>, package: Package) -> Self {
        Self { sizes, signature: package.build().signature.clone(), contents: Contents::Decoded(package.into()) }
    }

    /// The value of each of the bundle's variables.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    pub fn package(&self) -> Result<Arc<Package>, ReadError> {
        let package = match &self.contents {
            Contents::Decoded(package) => return Ok(Arc::clone(package)),
            Contents::Encoded { message, data } => Package::decode(read::message(message)?, data)?,
        };
        if package.build().signature != self.signature {
            return Err(malformed("an entry differs from its signature"));
        }
        Ok(package.into())
    }
}

impl Bundle {
    /// Fails with the reason if the entries do not belong together.
    pub fn new(variables: Vec<String>, entries: Vec<BundleEntry>) -> Result<Self, &'static str> {
        let kinds = |entry: &BundleEntry| {
            let parameters = entry.signature.parameters().iter();
            (
                Vec::from_iter(parameters.map(|shape| (shape.element_type(), shape.rank()))),
                entry.signature.device_count(),
            )
        };
        let first = kinds(entries.first().ok_or("a bundle needs at least one entry")?);
        if entries.iter().any(|entry| entry.sizes.len() != variables.len()) {
            return Err("each entry of a bundle needs a size for each variable");
        }
        if entries.iter().any(|entry| kinds(entry) != first) {
            return Err("the entries of a bundle must take arrays of the same types and ranks, on as many devices");
        }
        Ok(Self { variables, entries })
    }

    /// The file of one executable reads as a bundle with one entry and no variables.
    pub fn read(file: &Bytes) -> Result<Self, ReadError> {
        let (encoded, data) = container::read(file)?;
        let mut message = read::message(encoded)?;
        if message.entries.is_empty() {
            let entries = vec![BundleEntry::new(Vec::new(), Package::decode(message, &data)?)];
            return Ok(Self { variables: Vec::new(), entries });
        }
        let (variables, entries) = (std::mem::take(&mut message.variables), std::mem::take(&mut message.entries));
        if message != wire::Executable::default() {
            return Err(ReadError::Unknown("a field of a bundle".into()));
        }
        let entry = |wire::BundleEntry { sizes, signature, parameter_names, result_names, executable }| {
            let signature = read::signature(required(signature, "signature")?)?;
            Ok(BundleEntry {
                sizes: sizes.into_iter().map(|size| size as usize).collect(),
                signature: read::named(signature, parameter_names, result_names)?,
                contents: Contents::Encoded {
                    message: data.blob(required(executable, "executable")?)?,
                    data: data.clone(),
                },
            })
        };
        Self::new(variables, read::each(entries, entry)?).map_err(malformed)
    }

    /// A bundle without variables is written as its one executable.
    pub fn write(&self, writer: impl Write) -> io::Result<()> {
        let package = |entry: &BundleEntry| entry.package().map_err(io::Error::other);
        if let ([], [only]) = (&self.variables[..], &self.entries[..]) {
            return package(only)?.write(writer);
        }
        let (mut blobs, mut entries) = (Blobs::shared(), Vec::new());
        for entry in &self.entries {
            let (message, [parameter_names, result_names]) =
                (package(entry)?.encode(&mut blobs, true), write::names(&entry.signature));
            entries.push(wire::BundleEntry {
                sizes: entry.sizes.iter().map(|&size| size as u64).collect(),
                signature: Some(write::signature(&entry.signature)),
                parameter_names,
                result_names,
                executable: Some(blobs.add(&message.into())),
            });
        }
        let message = wire::Executable { variables: self.variables.clone(), entries, ..Default::default() };
        container::write(&message.encode_to_vec(), &blobs, writer)
    }

    pub fn variables(&self) -> &[String] {
        &self.variables
    }

    pub fn entries(&self) -> &[BundleEntry] {
        &self.entries
    }
}
