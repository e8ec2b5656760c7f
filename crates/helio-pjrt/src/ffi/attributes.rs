//! A custom call's attributes in the form that XLA's FFI passes them.

use std::any::Any;

use helio::plugin::{OPERAND_TOKENS, RESULT_TOKENS};
use helio::{Attribute, Attributes, ElementKind, ElementType};

use crate::abi::{Address, Header, View};
use crate::error::{Error, Result};
use crate::types::ffi_type_code;

const ARRAY: i32 = 1;
const DICTIONARY: i32 = 2;
const SCALAR: i32 = 3;
const STRING: i32 = 4;

/// An `XLA_FFI_Attrs`: three arrays that are sorted by name.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Dictionary {
    header: Header,
    count: usize,
    kinds: Address,
    names: Address,
    values: Address,
}

impl Dictionary {
    pub(super) const EMPTY: Self = Self {
        header: Header::new(size_of::<Self>()),
        count: 0,
        kinds: Address::NULL,
        names: Address::NULL,
        values: Address::NULL,
    };
}

#[repr(C)]
struct Scalar {
    type_code: i32,
    value: Address,
}

#[repr(C)]
struct Array {
    type_code: i32,
    count: usize,
    elements: Address,
}

pub(super) struct EncodedAttributes {
    dictionary: Dictionary,
    /// All that the dictionary points to.
    _memory: Arena,
}

impl EncodedAttributes {
    pub(super) fn new(attributes: &Attributes) -> Result<Self> {
        let mut memory = Arena::default();
        Ok(Self { dictionary: memory.dictionary(attributes)?, _memory: memory })
    }

    pub(super) fn dictionary(&self) -> Dictionary {
        self.dictionary
    }
}

#[derive(Default)]
struct Arena(Vec<Box<dyn Any + Send + Sync>>);

impl Arena {
    /// Keeps the elements in place, and returns the address of the first.
    fn keep<T: Send + Sync + 'static>(&mut self, elements: Vec<T>) -> Address {
        let start = Address::of(&elements[..]);
        self.0.push(Box::new(elements));
        start
    }

    fn text(&mut self, text: &str) -> Address {
        let bytes = text.as_bytes().to_vec();
        let span = View::of(&bytes);
        self.keep(bytes);
        self.keep(vec![span])
    }

    fn dictionary(&mut self, attributes: &Attributes) -> Result<Dictionary> {
        let mut entries: Vec<_> =
            attributes.typed_entries().filter(|entry| ![OPERAND_TOKENS, RESULT_TOKENS].contains(&entry.0)).collect();
        entries.sort_by_key(|entry| entry.0);
        let (count, mut kinds, mut names, mut values) = (entries.len(), Vec::new(), Vec::new(), Vec::new());
        for (name, value, element_type) in entries {
            let unsupported =
                || Error::unimplemented(format!("the attribute {name:?} has a form that XLA's FFI cannot pass"));
            let (kind, value) = match value {
                Attribute::String(text) => (STRING, self.text(text)),
                Attribute::Dictionary(inner) => {
                    let inner = self.dictionary(inner)?;
                    (DICTIONARY, self.keep(vec![inner]))
                }
                Attribute::Array(numbers) => {
                    let (type_code, elements) = self.numbers(numbers, element_type).ok_or_else(unsupported)?;
                    (ARRAY, self.keep(vec![Array { type_code, count: numbers.len(), elements }]))
                }
                number => {
                    let (type_code, value) =
                        self.numbers(std::slice::from_ref(number), element_type).ok_or_else(unsupported)?;
                    (SCALAR, self.keep(vec![Scalar { type_code, value }]))
                }
            };
            kinds.push(kind);
            names.push(self.text(name));
            values.push(value);
        }
        Ok(Dictionary {
            count,
            kinds: self.keep(kinds),
            names: self.keep(names),
            values: self.keep(values),
            ..Dictionary::EMPTY
        })
    }

    /// Returns the code of the numbers' type, and their address. As in MLIR, a number without a type has 64 bits.
    fn numbers(&mut self, numbers: &[Attribute], element_type: Option<ElementType>) -> Option<(i32, Address)> {
        let element_type = element_type.unwrap_or(match numbers.first() {
            Some(Attribute::Bool(_)) => ElementType::Pred,
            Some(Attribute::Float(_)) => ElementType::F64,
            _ => ElementType::S64,
        });
        let mut bytes = Vec::new();
        for number in numbers {
            let bits = match (number, element_type) {
                (&Attribute::Bool(flag), ElementType::Pred) => flag.into(),
                (&Attribute::Float(value), ElementType::F32) => (value as f32).to_bits().into(),
                (&Attribute::Float(value), ElementType::F64) => value.to_bits(),
                (&Attribute::Integer(value), _)
                    if matches!(element_type.kind(), ElementKind::Signed | ElementKind::Unsigned) =>
                {
                    value as u64
                }
                _ => return None,
            };
            bytes.extend(&bits.to_le_bytes()[..element_type.size_bytes()]);
        }
        // The elements are stored in words, which are aligned for any of these types.
        bytes.resize(bytes.len().next_multiple_of(size_of::<u64>()), 0);
        let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
        Some((ffi_type_code(element_type), self.keep::<u64>(words)))
    }
}

#[cfg(test)]
pub(super) fn layouts() -> [crate::tests::Layout; 3] {
    use crate::tests::layout;
    [
        layout!(XLA_FFI_Attrs = Dictionary: count, kinds, names, values),
        layout!(XLA_FFI_Scalar = Scalar: type_code, value),
        layout!(XLA_FFI_Array = Array: type_code, count, elements),
    ]
}
