//! Arrays in files: NumPy's `.npy` and `.npz`, and safetensors.

mod npy;
mod safetensors;

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use helio::{ArrayShape, Buffer, ElementType, Parameter, Parameters, Wanted};
use memmap2::Mmap;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// An array from a file. NumPy stores the types that it lacks as plain bytes, so only the parameter tells its type.
struct Stored {
    /// The types that it may have. There are none if Helio has no such type.
    element_types: Vec<ElementType>,
    type_name: String,
    dims: Vec<usize>,
    /// The row-major, little-endian elements, if there is a type.
    contents: Option<Contents>,
}

enum Contents {
    Copied(Buffer),
    /// Part of a file in memory. If that is mapped, its pages are read only when they are used.
    InFile(Bytes),
}

impl Contents {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Copied(buffer) => buffer.as_bytes(),
            Self::InFile(bytes) => bytes,
        }
    }
}

impl Stored {
    fn misfit(&self, parameter: &Parameter) -> Option<String> {
        let fits = self.element_types.contains(&parameter.element_type) && parameter.admits_dims(&self.dims);
        (!fits).then(|| format!("{}{:?}", self.type_name.escape_debug(), self.dims).replace(' ', ""))
    }

    fn into_buffer(self, element_type: ElementType) -> Result<Buffer> {
        let shape = ArrayShape::new(element_type, &self.dims);
        Ok(without_spare_bits(match self.contents.context("an array has no type")? {
            Contents::Copied(buffer) => buffer.with_shape(shape)?,
            Contents::InFile(bytes) => Buffer::from_bytes(shape, &bytes)?,
        }))
    }
}

/// Compiled code relies on the spare bits of a narrow type being zero.
pub(crate) fn without_spare_bits(mut buffer: Buffer) -> Buffer {
    match buffer.shape().element_type() {
        ElementType::Pred => buffer.as_bytes_mut().iter_mut().for_each(|byte| *byte = (*byte != 0).into()),
        narrow if narrow.bits() < 8 => {
            buffer.as_bytes_mut().iter_mut().for_each(|byte| *byte &= (1 << narrow.bits()) - 1)
        }
        _ => {}
    }
    buffer
}

/// Returns the array that the files have for each parameter. Arrays go by name, or as `arr_N` by position.
///
/// If all parameters are wanted, the positions of a file continue from those of the files before it. An `.npy` file
/// takes the next position that has no array by name.
pub(crate) fn read(paths: &[PathBuf], parameters: &Parameters, wanted: Wanted) -> Result<Vec<Option<Buffer>>> {
    let buffer =
        |(array, parameter): (Option<Stored>, &Parameter)| array.map(|it| it.into_buffer(parameter.element_type));
    place(paths, parameters, wanted, false)?
        .into_iter()
        .zip(&parameters.0)
        .map(|pair| buffer(pair).transpose())
        .collect()
}

/// Like [`read`] for all parameters, but only shows `visit` the position and the bytes of each array. An array that is
/// stored uncompressed, in row-major order, is read only as far as `visit` looks at it.
pub(crate) fn visit_mapped(
    paths: &[PathBuf],
    parameters: &Parameters,
    mut visit: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut arrays = place(paths, parameters, Wanted::All, true)?.into_iter().flatten().enumerate();
    arrays.try_for_each(|(position, array)| visit(position, array.contents.context("an array has no type")?.bytes()))
}

fn place(paths: &[PathBuf], parameters: &Parameters, wanted: Wanted, maps: bool) -> Result<Vec<Option<Stored>>> {
    let files = paths.iter().map(|path| read_file(path, maps).with_context(|| path.display().to_string()));
    let files = files.collect::<Result<Vec<_>>>()?;
    let position_in = |key: &str| Some(key.strip_prefix("arr_")?.parse::<u32>().ok()? as usize);
    let keys = files.iter().flatten().filter_map(|(key, _)| key.as_deref());
    let named: HashSet<_> = parameters.positions(keys.filter(|key| position_in(key).is_none())).collect();
    let (mut arrays, mut next_position) = (Vec::new(), 0usize);
    for file in files {
        let first_position = if wanted == Wanted::All { next_position } else { 0 };
        for (key, array) in file {
            let position = match &key {
                Some(key) => position_in(key).map(|position| first_position + position),
                None => (next_position..).find(|position| !named.contains(position)),
            };
            next_position = next_position.max(position.map_or(0, |position| position + 1));
            arrays.push((position.map(|position| format!("arr_{position}")).or(key).unwrap_or_default(), array));
        }
    }
    let placed = parameters.place(arrays, wanted, |parameter, array| array.misfit(parameter));
    let files = || paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
    placed.with_context(files)
}

/// Reads the arrays of one file, with their names; that of an `.npy` file has none. If `maps`, the file is mapped.
fn read_file(path: &Path, maps: bool) -> Result<Vec<(Option<String>, Stored)>> {
    let mut file = BufReader::new(File::open(path)?);
    // SAFETY: the user does not change the inputs while the command reads them.
    let mapped = maps.then(|| unsafe { Mmap::map(file.get_ref()) }).transpose()?.map(Bytes::from_owner);
    let named = match (file.fill_buf()?, mapped.as_ref()) {
        (start, mapped) if start.starts_with(npy::MAGIC) => return Ok(vec![(None, npy::read(file, mapped)?)]),
        ([b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..], mapped) => read_npz(file, mapped)?,
        ([_, _, _, _, _, _, _, _, b'{', ..], Some(mapped)) => safetensors::read(mapped)?,
        ([_, _, _, _, _, _, _, _, b'{', ..], None) => safetensors::read(&std::fs::read(path)?.into())?,
        _ => bail!("this is not an .npz, .npy or safetensors file"),
    };
    Ok(named.into_iter().map(|(name, array)| (Some(name), array)).collect())
}

fn read_npz(file: impl Read + Seek, mapped: Option<&Bytes>) -> Result<Vec<(String, Stored)>> {
    let mut archive = ZipArchive::new(file)?;
    let count = archive.len();
    let member = |index| {
        let member = archive.by_index(index)?;
        let name = member.name()?.into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let stored = mapped.filter(|_| member.compression() == CompressionMethod::Stored).and_then(|all| {
            Some(all.slice_ref(all.get(member.data_start()? as usize..)?.get(..member.size() as usize)?))
        });
        let array = npy::read(member, stored.as_ref()).with_context(|| name.escape_debug().to_string())?;
        Ok((name, array))
    };
    (0..count).map(member).collect()
}

pub(crate) fn write_npz(file: impl Write, arrays: &[Buffer]) -> Result<()> {
    let mut archive = ZipWriter::new_stream(file);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (position, array) in arrays.iter().enumerate() {
        archive.start_file(format!("arr_{position}.npy"), options)?;
        npy::write(&mut archive, array)?;
    }
    Ok(archive.finish().map(drop)?)
}
