//! NumPy's format for one array. The crates for it refuse `<f1`, which is how NumPy saves `float8_e5m2`.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use helio::{ArrayShape, Buffer, ElementKind, ElementType};

use super::{Contents, Stored};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's code for the type, without the byte order. A type that NumPy lacks is void.
fn type_code(element_type: ElementType) -> String {
    let letter = match element_type.kind() {
        ElementKind::Pred => 'b',
        _ if element_type.bits() < 8 => 'V',
        ElementKind::Signed => 'i',
        ElementKind::Unsigned => 'u',
        ElementKind::Complex => 'c',
        ElementKind::Float if element_type.bits() == 8 || element_type == ElementType::BF16 => 'V',
        ElementKind::Float => 'f',
    };
    format!("{letter}{}", element_type.size_bytes())
}

struct Header<'a> {
    descr: &'a str,
    fortran_order: bool,
    dims: Vec<usize>,
}

impl<'a> Header<'a> {
    /// Reads a Python dictionary such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &'a str) -> Option<Self> {
        let value = |key: &str| Some(text.split_once(key)?.1.split_once(':')?.1.trim_start());
        let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
        Some(Self {
            descr: value("descr")?.strip_prefix(['\'', '"'])?.split_once(['\'', '"'])?.0,
            fortran_order: value("fortran_order")?.starts_with("True"),
            dims: sizes.filter(|size| !size.is_empty()).map(|size| size.parse().ok()).collect::<Option<_>>()?,
        })
    }
}

/// `mapped` has the same bytes as `file`. The array then stays there, unless it has to be rearranged.
pub(super) fn read(mut file: impl Read, mapped: Option<&Bytes>) -> Result<Stored> {
    let (mut start, mut length) = ([0; 8], [0; 4]);
    file.read_exact(&mut start).context("the array has no header")?;
    ensure!(start.starts_with(MAGIC), "the array is not in NumPy's format");
    let length_bytes = if start[6] == 1 { 2 } else { 4 };
    file.read_exact(&mut length[..length_bytes]).context("the array has no header")?;
    let mut text = String::new();
    file.by_ref().take(u32::from_le_bytes(length).min(1 << 20).into()).read_to_string(&mut text)?;
    let header = Header::parse(&text).context("the array has a damaged header, or a structured type")?;

    let code = header.descr.trim_start_matches(['<', '>', '|', '=']);
    let has_code =
        |&candidate: &ElementType| code == type_code(candidate) || (code == "f1" && candidate == ElementType::F8E5M2);
    let element_types: Vec<_> = ElementType::all().filter(has_code).collect();
    let type_name = element_types.first().filter(|_| !code.starts_with('V')).map_or(header.descr, |known| known.name());
    let contents = element_types.first().map(|&element_type| match mapped {
        Some(all) if !header.fortran_order && !header.descr.starts_with('>') => {
            let size_bytes = header.dims.iter().try_fold(element_type.size_bytes(), |size, &dim| size.checked_mul(dim));
            let elements =
                all.get(start.len() + length_bytes + text.len()..).filter(|rest| Some(rest.len()) == size_bytes);
            Ok(Contents::InFile(all.slice_ref(elements.context("the array is cut short, or followed by other data")?)))
        }
        _ => read_elements(file, &header, element_type).map(Contents::Copied),
    });
    let contents = contents.transpose()?;
    Ok(Stored { type_name: type_name.to_owned(), element_types, dims: header.dims, contents })
}

fn read_elements(mut file: impl Read, header: &Header, element_type: ElementType) -> Result<Buffer> {
    let mut buffer = Buffer::zeroed(ArrayShape::new(element_type, &header.dims))?;
    file.read_exact(buffer.as_bytes_mut()).context("the array is cut short")?;
    // Reaching the end also makes an archive check its checksum.
    ensure!(file.read(&mut [0]).context("the array is damaged")? == 0, "the array is followed by other data");
    if header.descr.starts_with('>') {
        buffer.as_bytes_mut().chunks_exact_mut(element_type.real_type().size_bytes()).for_each(<[u8]>::reverse);
    }
    if header.fortran_order { from_column_major(&buffer) } else { Ok(buffer) }
}

fn from_column_major(stored: &Buffer) -> Result<Buffer> {
    let shape = stored.shape();
    let (mut buffer, strides, size) =
        (Buffer::zeroed(shape.clone())?, shape.strides(), shape.element_type().size_bytes());
    for (mut rest, element) in stored.as_bytes().chunks_exact(size).enumerate() {
        let mut offset = 0;
        for (dim_size, stride) in shape.dims().iter().zip(&strides) {
            (offset, rest) = (offset + rest % dim_size * stride, rest / dim_size);
        }
        buffer.as_bytes_mut()[offset * size..][..size].copy_from_slice(element);
    }
    Ok(buffer)
}

pub(super) fn write(mut file: impl Write, array: &Buffer) -> Result<()> {
    let code = type_code(array.shape().element_type());
    let order = if code.starts_with('V') || array.shape().element_type().size_bytes() == 1 { '|' } else { '<' };
    let sizes: String = array.shape().dims().iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    // The data starts at a multiple of 64 bytes, after ten for the magic, the version and this length.
    let length = (10 + header.len() + 1).next_multiple_of(64) - 10;
    file.write_all(&[MAGIC, &[1, 0], &u16::try_from(length)?.to_le_bytes()].concat())?;
    writeln!(file, "{header:<0$}", length - 1)?;
    Ok(file.write_all(array.as_bytes())?)
}
