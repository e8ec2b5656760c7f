//! The header, the message and the blobs of an executable's file.

use std::collections::HashMap;
use std::io::{self, Write};

use bytes::{Buf, Bytes};

use crate::error::{ReadError, malformed};
use crate::wire;

/// How every executable starts. The first byte is in no UTF-8 text, and the line end shows a transfer in text mode.
pub const MAGIC: [u8; 8] = *b"\x89HELIO\r\n";
pub(crate) const VERSION: u32 = 1;

/// The bytes before the checksum.
const FIELDS_BYTES: usize = 32;
const HEADER_BYTES: usize = FIELDS_BYTES + blake3::OUT_LEN;
const ALIGNMENT: usize = 64;
const _: () = assert!(ALIGNMENT.is_multiple_of(executable::BUFFER_ALIGNMENT), "constants are used where they lie");

fn padding(size_bytes: usize) -> &'static [u8] {
    &[0; ALIGNMENT][..size_bytes.next_multiple_of(ALIGNMENT) - size_bytes]
}

/// The blobs of a file that is being written. They stay out of the message, which protobuf limits to 2 GiB.
#[derive(Default)]
pub(crate) struct Blobs {
    pub(crate) contents: Vec<Bytes>,
    size_bytes: usize,
    stored: Option<StoredBlobs>,
}

/// Finds a blob that is in the file already.
#[derive(Default)]
struct StoredBlobs {
    /// The entries of a bundle mostly share the very memory of their weights, which then need not be hashed again.
    /// The bytes are kept, so that their address stays theirs.
    by_address: HashMap<(usize, usize), (wire::Blob, Bytes)>,
    by_contents: HashMap<blake3::Hash, wire::Blob>,
}

impl Blobs {
    /// Stores equal blobs once.
    pub(crate) fn shared() -> Self {
        Self { stored: Some(StoredBlobs::default()), ..Self::default() }
    }

    pub(crate) fn add(&mut self, blob: &Bytes) -> wire::Blob {
        let Some(mut stored) = self.stored.take() else { return self.append(blob) };
        let &mut (place, _) = stored.by_address.entry((blob.as_ptr().addr(), blob.len())).or_insert_with(|| {
            (*stored.by_contents.entry(blake3::hash(blob)).or_insert_with(|| self.append(blob)), blob.clone())
        });
        self.stored = Some(stored);
        place
    }

    fn append(&mut self, blob: &Bytes) -> wire::Blob {
        let offset_bytes = self.size_bytes as u64;
        self.size_bytes += blob.len().next_multiple_of(ALIGNMENT);
        self.contents.push(blob.clone());
        wire::Blob { offset_bytes, size_bytes: blob.len() as u64 }
    }
}

pub(crate) fn write(message: &[u8], blobs: &Blobs, mut writer: impl Write) -> io::Result<()> {
    let parts = [message].into_iter().chain(blobs.contents.iter().map(|blob| &**blob));
    let mut body = parts.flat_map(|part| [part, padding(part.len())]);
    let file_bytes = (HEADER_BYTES + message.len().next_multiple_of(ALIGNMENT) + blobs.size_bytes) as u64;
    let sizes = [file_bytes, message.len() as u64].map(u64::to_le_bytes);
    let fields = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4], sizes.as_flattened()].concat();
    let checksum = body.clone().fold(blake3::Hasher::new().update(&fields), blake3::Hasher::update).finalize();
    writer.write_all(&[&fields[..], checksum.as_bytes()].concat())?;
    body.try_for_each(|part| writer.write_all(part))?;
    writer.flush()
}

/// What follows the message in a file that has been read.
#[derive(Clone)]
pub(crate) struct Data(Bytes);

impl Data {
    pub(crate) fn blob(&self, wire::Blob { offset_bytes, size_bytes }: wire::Blob) -> Result<Bytes, ReadError> {
        match offset_bytes.checked_add(size_bytes) {
            Some(end) if end <= self.0.len() as u64 && offset_bytes.is_multiple_of(ALIGNMENT as u64) => {
                Ok(self.0.slice(offset_bytes as usize..end as usize))
            }
            _ => Err(malformed(format!("{size_bytes} bytes at {offset_bytes} are misaligned or outside the file"))),
        }
    }
}

/// Returns the message and the data, which share the memory of `file`.
pub(crate) fn read(file: &Bytes) -> Result<(&[u8], Data), ReadError> {
    let actual_bytes = file.len();
    if file.is_empty() || !MAGIC.starts_with(&file[..actual_bytes.min(MAGIC.len())]) {
        return Err(ReadError::NotAnExecutable);
    }
    let Some((header, body)) = file.split_at_checked(HEADER_BYTES) else {
        return Err(ReadError::Truncated { actual_bytes, expected_bytes: HEADER_BYTES as u64 });
    };
    let mut rest = &header[MAGIC.len()..];
    let (version, reserved) = (rest.get_u32_le(), rest.get_u32_le());
    let (expected_bytes, message_bytes, checksum) = (rest.get_u64_le(), rest.get_u64_le(), rest);
    if version != VERSION {
        return Err(ReadError::Version { found: version, supported: VERSION });
    } else if (actual_bytes as u64) < expected_bytes {
        return Err(ReadError::Truncated { actual_bytes, expected_bytes });
    } else if actual_bytes as u64 > expected_bytes {
        return Err(ReadError::TrailingBytes { actual_bytes, expected_bytes });
    } else if blake3::Hasher::new().update(&header[..FIELDS_BYTES]).update(body).finalize() != *checksum {
        return Err(ReadError::Checksum);
    } else if reserved != 0 {
        return Err(ReadError::Unknown("a flag of its header".into()));
    }
    let padded_bytes = (message_bytes as usize).checked_next_multiple_of(ALIGNMENT).filter(|&end| end <= body.len());
    let padded_bytes = padded_bytes.ok_or_else(|| malformed("its message ends outside the file"))?;
    Ok((&body[..message_bytes as usize], Data(file.slice(HEADER_BYTES + padded_bytes..))))
}
