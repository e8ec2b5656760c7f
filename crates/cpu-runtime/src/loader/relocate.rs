//! Applies the relocations that position-independent code in the small code model uses, on x86-64 and AArch64.

use object::elf;
use runtime_core::{Invalid, invalid, require};

pub(super) const STUB_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Machine {
    X86_64,
    Aarch64,
}

/// The addresses that a relocation is computed from.
pub(super) struct Relocation {
    pub(super) kind: u32,
    /// The address of the bytes to patch.
    pub(super) place: i64,
    pub(super) symbol: i64,
    /// The address of the slot of the global offset table that holds the symbol's address.
    pub(super) got_slot: i64,
    pub(super) addend: i64,
}

impl Machine {
    /// The machine of an ELF header, if this process can run its code.
    pub(super) fn if_host(e_machine: u16) -> Option<Self> {
        match e_machine {
            elf::EM_X86_64 if cfg!(target_arch = "x86_64") => Some(Self::X86_64),
            elf::EM_AARCH64 if cfg!(target_arch = "aarch64") => Some(Self::Aarch64),
            _ => None,
        }
    }

    /// Returns code that jumps to `address`. An imported function may lie beyond the reach of a relative call, so
    /// kernels call a nearby stub instead.
    pub(super) fn stub(self, address: u64) -> [u8; STUB_BYTES] {
        let jump: u64 = match self {
            // jmp [rip + 2]; ud2
            Self::X86_64 => 0x0b0f_0000_0002_25ff,
            // ldr x16, .+8; br x16
            Self::Aarch64 => 0xd61f_0200_5800_0050,
        };
        bytemuck::cast([jump.to_le_bytes(), address.to_le_bytes()])
    }

    /// Patches the first bytes of `code`, which extends from the relocation's place to the end of its section.
    pub(super) fn relocate(self, relocation: &Relocation, code: &mut [u8]) -> Result<(), Invalid> {
        use Machine::{Aarch64, X86_64};
        let &Relocation { kind, place, symbol, got_slot, addend } = relocation;
        let target = symbol.wrapping_add(addend);
        let distance = target.wrapping_sub(place);
        match (self, kind) {
            (X86_64, elf::R_X86_64_64) | (Aarch64, elf::R_AARCH64_ABS64) => *field(code)? = target.to_le_bytes(),
            (X86_64, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32) | (Aarch64, elf::R_AARCH64_PREL32) => {
                insert(code, signed(distance, 32)?, 0, 32)?;
            }
            (X86_64, elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX) => {
                insert(code, signed((got_slot - place).wrapping_add(addend), 32)?, 0, 32)?;
            }
            (Aarch64, elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26) => {
                insert(code, signed(distance >> 2, 26)?, 0, 26)?
            }
            (Aarch64, elf::R_AARCH64_ADR_PREL_PG_HI21) => insert_page(code, target, place)?,
            (Aarch64, elf::R_AARCH64_ADR_GOT_PAGE) => insert_page(code, got_slot, place)?,
            (Aarch64, elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC) => {
                insert_page_offset(code, target, 1)?;
            }
            (Aarch64, elf::R_AARCH64_LDST16_ABS_LO12_NC) => insert_page_offset(code, target, 2)?,
            (Aarch64, elf::R_AARCH64_LDST32_ABS_LO12_NC) => insert_page_offset(code, target, 4)?,
            (Aarch64, elf::R_AARCH64_LDST64_ABS_LO12_NC) => insert_page_offset(code, target, 8)?,
            (Aarch64, elf::R_AARCH64_LDST128_ABS_LO12_NC) => insert_page_offset(code, target, 16)?,
            (Aarch64, elf::R_AARCH64_LD64_GOT_LO12_NC) => insert_page_offset(code, got_slot, 8)?,
            _ => return Err(invalid!("relocation type {kind} is not supported")),
        }
        Ok(())
    }
}

fn field<const BYTES: usize>(code: &mut [u8]) -> Result<&mut [u8; BYTES], Invalid> {
    code.first_chunk_mut().ok_or_else(|| invalid!("a relocation lies outside its section"))
}

fn signed(value: i64, bits: u32) -> Result<i64, Invalid> {
    require!(matches!(value >> (bits - 1), 0 | -1), "a relocation does not fit in {bits} bits");
    Ok(value)
}

/// Replaces `bits` bits of a 32-bit word, from `first_bit` up.
fn insert(code: &mut [u8], value: i64, first_bit: u32, bits: u32) -> Result<(), Invalid> {
    let (word, mask) = (field(code)?, u32::MAX >> (32 - bits) << first_bit);
    *word = (u32::from_le_bytes(*word) & !mask | (value as u32) << first_bit & mask).to_le_bytes();
    Ok(())
}

fn insert_page(code: &mut [u8], target: i64, place: i64) -> Result<(), Invalid> {
    let pages = signed((target >> 12) - (place >> 12), 21)?;
    insert(code, pages, 29, 2)?;
    insert(code, pages >> 2, 5, 19)
}

fn insert_page_offset(code: &mut [u8], target: i64, unit_bytes: i64) -> Result<(), Invalid> {
    require!(target % unit_bytes == 0, "the target of a relocation is not aligned to {unit_bytes} bytes");
    insert(code, (target & 0xfff) / unit_bytes, 10, 12)
}
