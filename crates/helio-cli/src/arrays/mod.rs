//! Arrays in files: NumPy's `.npy` and `.npz`, and safetensors.

mod npy;
mod safetensors;

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use helio::{ArrayShape, Buffer, ElementType, Parameter, Parameters, Wanted};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// An array from a file. NumPy stores the types that it lacks as plain bytes, so only the parameter tells its type.
struct Stored {
    /// The types that it may have. There are none if Helio has no such type.
    element_types: Vec<ElementType>,
    type_name: String,
    dims: Vec<usize>,
    /// The row-major, little-endian elements, if there is a type.
    contents: Option<Buffer>,
}

impl Stored {
    fn misfit(&self, parameter: &Parameter) -> Option<String> {
        let fits = self.element_types.contains(&parameter.element_type) && parameter.admits_dims(&self.dims);
        (!fits).then(|| format!("{}{:?}", self.type_name.escape_debug(), self.dims).replace(' ', ""))
    }

    fn into_buffer(self, element_type: ElementType) -> Result<Buffer> {
        let mut buffer =
            self.contents.context("an array has no type")?.with_shape(ArrayShape::new(element_type, &self.dims))?;
        // Compiled code relies on the spare bits of a narrow type being zero.
        match element_type {
            ElementType::Pred => buffer.as_bytes_mut().iter_mut().for_each(|byte| *byte = (*byte != 0).into()),
            narrow if narrow.bits() < 8 => {
                buffer.as_bytes_mut().iter_mut().for_each(|byte| *byte &= (1 << narrow.bits()) - 1)
            }
            _ => {}
        }
        Ok(buffer)
    }
}

/// Returns the array that the files have for each parameter. Arrays go by name, or as `arr_N` by position.
///
/// If all parameters are wanted, the positions of a file continue from those of the files before it. An `.npy` file
/// takes the next position that has no array by name.
pub(crate) fn read(paths: &[PathBuf], parameters: &Parameters, wanted: Wanted) -> Result<Vec<Option<Buffer>>> {
    let files = paths.iter().map(|path| read_file(path).with_context(|| path.display().to_string()));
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
    let buffer =
        |(array, parameter): (Option<Stored>, &Parameter)| array.map(|it| it.into_buffer(parameter.element_type));
    placed.with_context(files)?.into_iter().zip(&parameters.0).map(|pair| buffer(pair).transpose()).collect()
}

/// The array of an `.npy` file has no name.
fn read_file(path: &Path) -> Result<Vec<(Option<String>, Stored)>> {
    let mut file = BufReader::new(File::open(path)?);
    let named = match file.fill_buf()? {
        start if start.starts_with(npy::MAGIC) => return Ok(vec![(None, npy::read(file)?)]),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => read_npz(file)?,
        [_, _, _, _, _, _, _, _, b'{', ..] => safetensors::read(&std::fs::read(path)?)?,
        _ => bail!("this is not an .npz, .npy or safetensors file"),
    };
    Ok(named.into_iter().map(|(name, array)| (Some(name), array)).collect())
}

fn read_npz(file: impl Read + Seek) -> Result<Vec<(String, Stored)>> {
    let mut archive = ZipArchive::new(file)?;
    let count = archive.len();
    let member = |index| {
        let member = archive.by_index(index)?;
        let name = member.name()?.into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let array = npy::read(member).with_context(|| name.escape_debug().to_string())?;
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
