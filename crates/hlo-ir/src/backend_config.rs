//! The attributes of a custom call, read from its `backend_config`.
//!
//! A `backend_config` belongs to the call's handler, and may be any text. If it is a dictionary in MLIR's syntax, it is
//! parsed here, once, and the typed values go with the call through the compiler to the handler. The text is kept too,
//! because it is what printed modules, protos, fingerprints and saved executables hold.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::ElementType;

/// Deeper nesting is left as raw text, which bounds the parser's recursion.
const MAX_NESTING: usize = 32;

/// One value in a custom call's [`Attributes`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// `true`, `false`, or a name with no value.
    Bool(bool),
    /// Wide enough for both `i64` and `ui64`.
    Integer(i128),
    /// A number such as `2.5 : f32`.
    Float(f64),
    /// Text in quotes, with its escapes resolved.
    String(String),
    /// `array<i64: 1, 2>` or `[1, 2]`.
    Array(Vec<Attribute>),
    /// Attributes inside an attribute.
    Dictionary(Attributes),
    /// The text of a value of any other form.
    Raw(String),
}

/// Why an attribute cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum AttributeError {
    /// There is none of that name.
    #[error("attribute {name:?} is missing")]
    Missing { name: String },
    /// Its value has another type, or is out of the type's range.
    #[error("attribute {name:?} is not of type {expected}")]
    WrongType { name: String, expected: &'static str },
    /// The text begins as a dictionary, but has a mistake in this column, counted from one.
    #[error("attribute {name:?} cannot be read, because the dictionary is malformed in column {column}")]
    Malformed { name: String, column: usize },
}

/// A dictionary in MLIR's syntax, such as `{uplo = 76 : ui8, name = "x"}`.
#[derive(Clone, Default)]
pub struct Attributes {
    text: Arc<str>,
    entries: Arc<[Entry]>,
    /// The column of the mistake, if the text was meant as a dictionary and is not one.
    malformed_column: Option<usize>,
}

/// A name, its value, and the type that is written with a number or with an array of numbers.
type Entry = (String, Attribute, Option<ElementType>);

// The text determines the other fields, so it alone is compared, hashed and shown.
impl PartialEq for Attributes {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Attributes {}

impl Hash for Attributes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl fmt::Debug for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl From<&str> for Attributes {
    fn from(text: &str) -> Self {
        Self::parse(text)
    }
}

impl Attributes {
    /// Text that is no such dictionary has no entries, and is still available from [`raw`](Self::raw).
    pub fn parse(text: &str) -> Self {
        let (entries, malformed_column) = match parse_entries(text.trim(), 0) {
            Ok(entries) => (entries, None),
            Err(mistake) => {
                let offset = mistake.as_ptr().addr() - text.as_ptr().addr();
                (Vec::new(), begins_as_dictionary(text).then(|| text[..offset].chars().count() + 1))
            }
        };
        Self { text: text.into(), entries: entries.into(), malformed_column }
    }

    /// The whole text.
    pub fn raw(&self) -> &str {
        &self.text
    }

    /// The value of an attribute, of any type.
    pub fn get(&self, name: &str) -> Option<&Attribute> {
        self.entries.iter().find(|entry| entry.0 == name).map(|entry| &entry.1)
    }

    /// Every name with its value, and with the type of its number or numbers if the text gives one.
    #[doc(hidden)]
    pub fn typed_entries(&self) -> impl Iterator<Item = (&str, &Attribute, Option<ElementType>)> {
        self.entries.iter().map(|(name, value, element_type)| (name.as_str(), value, *element_type))
    }

    /// A flag.
    pub fn bool(&self, name: &str) -> Result<bool, AttributeError> {
        self.read(name, "bool", |value| if let Attribute::Bool(value) = value { Some(*value) } else { None })
    }

    /// An integer that fits `T`.
    pub fn integer<T: TryFrom<i128>>(&self, name: &str) -> Result<T, AttributeError> {
        self.read(name, std::any::type_name::<T>(), as_integer)
    }

    /// A floating-point number.
    pub fn float(&self, name: &str) -> Result<f64, AttributeError> {
        self.read(name, "float", |value| if let Attribute::Float(value) = value { Some(*value) } else { None })
    }

    /// A string.
    pub fn string(&self, name: &str) -> Result<&str, AttributeError> {
        self.read(name, "string", |value| if let Attribute::String(value) = value { Some(&**value) } else { None })
    }

    /// An array of integers that fit `T`.
    pub fn integers<T: TryFrom<i128>>(&self, name: &str) -> Result<Vec<T>, AttributeError> {
        self.read(name, std::any::type_name::<[T]>(), |value| match value {
            Attribute::Array(elements) => elements.iter().map(as_integer).collect(),
            _ => None,
        })
    }

    /// An integer in a JSON object, the form that older versions of XLA gave their own custom calls.
    pub(crate) fn json_integer(&self, name: &str) -> Option<usize> {
        let value = |member| match split(member, b':')[..] {
            [key, value] if between(key, "\"", "\"") == Some(name) => value.trim_matches('"').parse().ok(),
            _ => None,
        };
        split(between(self.text.trim(), "{", "}")?, b',').into_iter().find_map(value)
    }

    fn read<'a, T>(
        &'a self,
        name: &str,
        expected: &'static str,
        convert: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Result<T, AttributeError> {
        let value = self.get(name).ok_or_else(|| match self.malformed_column {
            Some(column) => AttributeError::Malformed { name: name.to_owned(), column },
            None => AttributeError::Missing { name: name.to_owned() },
        })?;
        convert(value).ok_or_else(|| AttributeError::WrongType { name: name.to_owned(), expected })
    }
}

fn as_integer<T: TryFrom<i128>>(value: &Attribute) -> Option<T> {
    if let Attribute::Integer(value) = value { T::try_from(*value).ok() } else { None }
}

fn between<'a>(text: &'a str, open: &str, close: &str) -> Option<&'a str> {
    text.strip_prefix(open)?.strip_suffix(close)
}

/// Splits at each `separator` outside strings and brackets.
fn split(text: &str, separator: u8) -> Vec<&str> {
    let (mut parts, mut start, mut depth, mut quoted, mut escaped) = (Vec::new(), 0, 0usize, false, false);
    for (position, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' => quoted = !quoted,
            _ if quoted => {}
            b'>' if text[..position].ends_with('-') => {}
            b'{' | b'[' | b'<' | b'(' => depth += 1,
            b'}' | b']' | b'>' | b')' => depth = depth.saturating_sub(1),
            _ if byte == separator && depth == 0 => {
                parts.push(text[start..position].trim());
                start = position + 1;
            }
            _ => {}
        }
    }
    parts.extend(Some(text[start..].trim()).filter(|last| !last.is_empty()));
    parts
}

/// Whether the text begins with `{name =`, unlike JSON and other opaque text.
fn begins_as_dictionary(text: &str) -> bool {
    let first_key = text.trim_start().strip_prefix('{').and_then(|rest| rest.split_once('='));
    first_key.is_some_and(|(key, _)| parse_name(key.trim()).is_some())
}

fn parse_name(text: &str) -> Option<String> {
    match between(text, "\"", "\"") {
        Some(quoted) => unescape(quoted),
        None => text.chars().all(|c| c.is_alphanumeric() || "_.$".contains(c)).then(|| text.to_owned()),
    }
}

/// Fails with the part of `text` where the mistake is: a bad entry, or the end if the closing brace is missing.
fn parse_entries(text: &str, depth: usize) -> Result<Vec<Entry>, &str> {
    let parse_entry = |entry| match split(entry, b'=')[..] {
        // A name alone is MLIR's unit attribute, a flag that is set.
        [key] => Some((parse_name(key)?, Attribute::Bool(true), None)),
        [key, value] => Some((parse_name(key)?, parse_value(value, depth + 1), written_type(value))),
        _ => None,
    };
    let entries = split(between(text, "{", "}").ok_or(&text[text.len()..])?, b',');
    entries.into_iter().map(|entry| parse_entry(entry).ok_or(entry)).collect()
}

fn parse_value(text: &str, depth: usize) -> Attribute {
    let known = || {
        if depth > MAX_NESTING {
            None
        } else if text.starts_with('{') {
            let entries = parse_entries(text, depth).ok()?.into();
            Some(Attribute::Dictionary(Attributes { text: text.into(), entries, malformed_column: None }))
        } else if let Some(list) = between(text, "[", "]") {
            Some(Attribute::Array(split(list, b',').into_iter().map(|item| parse_value(item, depth + 1)).collect()))
        } else if let Some(array) = between(text, "array<", ">") {
            let (type_name, list) = array.split_once(':').unwrap_or((array, ""));
            let elements = split(list, b',').into_iter().map(|item| parse_scalar(item, type_name.trim()));
            elements.collect::<Option<_>>().map(Attribute::Array)
        } else {
            match split(text, b':')[..] {
                [value] => parse_scalar(value, ""),
                [value, type_name] => parse_scalar(value, type_name),
                _ => None,
            }
        }
    };
    known().unwrap_or_else(|| Attribute::Raw(text.to_owned()))
}

fn written_type(value: &str) -> Option<ElementType> {
    let name = match between(value, "array<", ">") {
        Some(array) => array.split(':').next()?.trim(),
        None => *split(value, b':').get(1)?,
    };
    let signed = name.strip_prefix("si").or_else(|| name.strip_prefix('i'));
    match (signed, name.strip_prefix("ui")) {
        (Some("1"), _) => Some(ElementType::Pred),
        (Some(bits), _) => ElementType::from_name(&format!("s{bits}")),
        (_, Some(bits)) => ElementType::from_name(&format!("u{bits}")),
        _ => ElementType::from_name(name),
    }
}

fn parse_scalar(text: &str, type_name: &str) -> Option<Attribute> {
    if let Some(quoted) = between(text, "\"", "\"") {
        return unescape(quoted).map(Attribute::String);
    }
    if let Some(digits) = text.strip_prefix("0x") {
        // MLIR prints the bits of a float that has no short decimal form.
        let bits = u64::from_str_radix(digits, 16).ok()?;
        return Some(match type_name {
            "f64" => Attribute::Float(f64::from_bits(bits)),
            "f32" => Attribute::Float(f32::from_bits(bits.try_into().ok()?).into()),
            "f16" => Attribute::Float(ElementType::F16.bits_to_f64(u16::try_from(bits).ok()?.into())),
            "bf16" => Attribute::Float(ElementType::BF16.bits_to_f64(u16::try_from(bits).ok()?.into())),
            _ => Attribute::Integer(bits.into()),
        });
    }
    match (type_name, text.parse::<i128>()) {
        ("f32", _) => text.parse::<f32>().ok().map(|value| Attribute::Float(value.into())),
        ("f64" | "f16" | "bf16", _) => text.parse().ok().map(Attribute::Float),
        ("i1", Ok(value)) => Some(Attribute::Bool(value != 0)),
        (_, Ok(value)) => Some(Attribute::Integer(value)),
        _ => text.parse().map(Attribute::Bool).or_else(|_| text.parse().map(Attribute::Float)).ok(),
    }
}

fn unescape(text: &str) -> Option<String> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let (mut bytes, mut unescaped) = (text.bytes(), Vec::new());
    while let Some(byte) = bytes.next() {
        unescaped.push(match byte {
            b'\\' => match bytes.next()? {
                b'n' => b'\n',
                b't' => b'\t',
                literal @ (b'"' | b'\\') => literal,
                high => (digit(high)? * 16 + digit(bytes.next()?)?) as u8,
            },
            other => other,
        });
    }
    String::from_utf8(unescaped).ok()
}
