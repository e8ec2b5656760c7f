//! Links the relocatable ELF objects of an executable into memory, so that their kernels can be called.
//!
//! The loader lays out the sections of all objects in one anonymous mapping, copies them in, resolves symbols and
//! applies relocations. It then makes the mapping executable and read-only, so no page is ever both writable and
//! executable. Objects do not refer to each other, and may import only the functions in [`imports`].

mod imports;
mod relocate;

use std::ops::Range;

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, Rela, SectionHeader, SectionTable, Sym, SymbolTable};
use runtime_core::{Invalid, invalid, require};
use rustc_hash::FxHashMap;

use self::relocate::{Machine, Relocation, STUB_BYTES};
use crate::LoadError;
use crate::program::{KernelFn, KernelSymbol};

/// A section may ask for at most this alignment. It is the smallest page size, to which every mapping is aligned.
const MAX_ALIGNMENT: usize = 4096;
const GOT_SLOT_BYTES: usize = 8;

/// The entry points of the kernels, and the mapping that holds their code.
pub(crate) struct Code {
    kernels: Vec<KernelFn>,
    _mapping: Option<Mmap>,
}

impl Code {
    pub(crate) fn load(objects: &[Bytes], symbols: &[KernelSymbol]) -> Result<Self, LoadError> {
        if objects.is_empty() && symbols.is_empty() {
            return Ok(Self { kernels: Vec::new(), _mapping: None });
        }
        let locate = |object| move |Invalid(reason)| LoadError::InvalidObject { object, reason };
        let mut layout = Layout { size_bytes: 0 };
        let placed =
            objects.iter().enumerate().map(|(index, bytes)| Object::place(bytes, &mut layout).map_err(locate(index)));
        let placed = placed.collect::<Result<Vec<_>, _>>()?;

        let mut image =
            MmapOptions::new().len(layout.size_bytes.max(1)).populate().map_anon().map_err(LoadError::Mapping)?;
        let mut functions = FxHashMap::default();
        for (index, object) in placed.iter().enumerate() {
            object
                .link(&mut image, |name, offset| _ = functions.insert((index, name), offset))
                .map_err(locate(index))?;
        }
        flush_instruction_cache(&image);
        let mapping = image.make_exec().map_err(LoadError::Mapping)?;

        let kernels = symbols.iter().map(|&KernelSymbol { object, ref name }| {
            let offset = functions.get(&(object, name.as_bytes()));
            let offset = *offset.ok_or_else(|| LoadError::MissingKernel { object, name: name.clone() })?;
            // SAFETY: the address is not null. What it holds matters only to those who call it, which is unsafe.
            Ok(unsafe { std::mem::transmute::<*const u8, KernelFn>(mapping[offset..].as_ptr()) })
        });
        Ok(Self { kernels: kernels.collect::<Result<_, LoadError>>()?, _mapping: Some(mapping) })
    }

    /// The kernels in the order of their symbols. The pointers are valid for as long as `self` lives.
    pub(crate) fn kernels(&self) -> &[KernelFn] {
        &self.kernels
    }
}

/// Assigns consecutive ranges of the mapping, before the mapping exists.
struct Layout {
    size_bytes: usize,
}

impl Layout {
    fn reserve(&mut self, size_bytes: usize, alignment: usize) -> Range<usize> {
        let start = self.size_bytes.next_multiple_of(alignment);
        self.size_bytes = start + size_bytes;
        start..self.size_bytes
    }
}

/// A parsed object file, with the offsets of its parts in the mapping.
struct Object<'a> {
    bytes: &'a [u8],
    machine: Machine,
    sections: SectionTable<'a, FileHeader64<Le>>,
    symbols: SymbolTable<'a, FileHeader64<Le>>,
    /// The range of each section in the mapping, or `None` for a section that is not loaded.
    places: Vec<Option<Range<usize>>>,
    /// The offset of the global offset table, which has a slot for the address of each symbol.
    got: usize,
    /// The offset of the jump stubs, one for each imported function.
    stubs: usize,
}

impl<'a> Object<'a> {
    /// Validates an object, and reserves room for it in `layout`.
    fn place(bytes: &'a [u8], layout: &mut Layout) -> Result<Self, Invalid> {
        let header = FileHeader64::<Le>::parse(bytes)?;
        require!(header.e_type(header.endian()?) == elf::ET_REL, "it is not relocatable");
        let machine = Machine::if_host(header.e_machine(Le)).ok_or_else(|| {
            invalid!("its code is for ELF machine {}, and this is {}", header.e_machine(Le), std::env::consts::ARCH)
        })?;
        let sections = header.sections(Le, bytes)?;
        let symbols = sections.symbols(Le, bytes, elf::SHT_SYMTAB)?;
        let mut places = Vec::with_capacity(sections.len());
        for section in sections.iter() {
            let has = |flag: u32| section.sh_flags(Le) & u64::from(flag) != 0;
            let name = || sections.section_name(Le, section).map(String::from_utf8_lossy);
            require!(section.sh_type(Le) != elf::SHT_REL, "section {:?} has relocations without addends", name()?);
            // Kernels never unwind, so their unwind tables are left out.
            if !has(elf::SHF_ALLOC) || name()? == ".eh_frame" {
                places.push(None);
                continue;
            }
            require!(!has(elf::SHF_WRITE) || section.sh_size(Le) == 0, "section {:?} is writable", name()?);
            let (size_bytes, alignment) = (section.data(Le, bytes)?.len(), section.sh_addralign(Le).max(1) as usize);
            require!(size_bytes as u64 == section.sh_size(Le), "section {:?} has no contents", name()?);
            require!(
                alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT,
                "section {:?} has an alignment of {alignment}",
                name()?
            );
            places.push(Some(layout.reserve(size_bytes, alignment)));
        }
        let undefined = symbols.iter().filter(|symbol| symbol.is_undefined(Le)).count();
        let got = layout.reserve(symbols.len() * GOT_SLOT_BYTES, GOT_SLOT_BYTES).start;
        let stubs = layout.reserve(undefined * STUB_BYTES, STUB_BYTES).start;
        Ok(Self { bytes, machine, sections, symbols, places, got, stubs })
    }

    fn place_of(&self, section: usize) -> Option<Range<usize>> {
        self.places.get(section)?.clone()
    }

    /// Copies the object into `image` and applies its relocations. Passes the name and offset of each function to
    /// `define`.
    fn link(&self, image: &mut [u8], define: impl FnMut(&'a [u8], usize)) -> Result<(), Invalid> {
        for (section, place) in self.sections.iter().zip(&self.places) {
            if let Some(place) = place {
                image[place.clone()].copy_from_slice(section.data(Le, self.bytes)?);
            }
        }
        let base = image.as_ptr().expose_provenance();
        let offsets = self.resolve_symbols(image, define)?;
        for section in self.sections.iter() {
            let Some((relocations, _)) = section.rela(Le, self.bytes)? else { continue };
            let Some(place) = self.place_of(section.sh_info(Le) as usize) else { continue };
            for entry in relocations {
                let (index, offset) = (entry.r_sym(Le, false) as usize, entry.r_offset(Le) as usize);
                let symbol = offsets.get(index).copied().flatten();
                let symbol =
                    symbol.ok_or_else(|| invalid!("a relocation refers to symbol {index}, which is not loaded"))?;
                require!(offset < place.len(), "a relocation lies outside its section");
                let got_slot = self.got + index * GOT_SLOT_BYTES;
                image[got_slot..][..GOT_SLOT_BYTES].copy_from_slice(&((base + symbol) as u64).to_le_bytes());
                let relocation = Relocation {
                    kind: entry.r_type(Le, false),
                    place: (base + place.start + offset) as i64,
                    symbol: (base + symbol) as i64,
                    got_slot: (base + got_slot) as i64,
                    addend: entry.r_addend(Le),
                };
                self.machine.relocate(&relocation, &mut image[place.start + offset..place.end])?;
            }
        }
        Ok(())
    }

    /// Writes the stubs, reports each function to `define`, and returns the offset of each symbol in the image.
    fn resolve_symbols(
        &self,
        image: &mut [u8],
        mut define: impl FnMut(&'a [u8], usize),
    ) -> Result<Vec<Option<usize>>, Invalid> {
        let mut offsets = vec![None; self.symbols.len()];
        let mut next_stub = self.stubs;
        for (index, symbol) in self.symbols.enumerate().skip(1) {
            let name = self.symbols.symbol_name(Le, symbol)?;
            if name == b"_GLOBAL_OFFSET_TABLE_" {
                offsets[index.0] = Some(self.got);
            } else if symbol.is_undefined(Le) {
                let address = imports::address(name).ok_or_else(|| {
                    invalid!("it imports {:?}, which the runtime lacks", String::from_utf8_lossy(name))
                })?;
                image[next_stub..][..STUB_BYTES].copy_from_slice(&self.machine.stub(address as u64));
                offsets[index.0] = Some(next_stub);
                next_stub += STUB_BYTES;
            } else if let Some(section) = self.symbols.symbol_section(Le, symbol, index)?
                && let Some(place) = self.place_of(section.0)
            {
                let offset = symbol.st_value(Le) as usize;
                require!(offset <= place.len(), "symbol {:?} lies outside its section", String::from_utf8_lossy(name));
                offsets[index.0] = Some(place.start + offset);
                if symbol.st_type() == elf::STT_FUNC && offset < place.len() {
                    define(name, place.start + offset);
                }
            }
        }
        Ok(offsets)
    }
}

#[cfg(target_arch = "aarch64")]
fn flush_instruction_cache(code: &[u8]) {
    unsafe extern "C" {
        fn __clear_cache(start: *const u8, end: *const u8);
    }
    let range = code.as_ptr_range();
    // SAFETY: the range is mapped.
    unsafe { __clear_cache(range.start, range.end) }
}

/// x86-64 keeps its instruction cache coherent.
#[cfg(not(target_arch = "aarch64"))]
fn flush_instruction_cache(_code: &[u8]) {}
