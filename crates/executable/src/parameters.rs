//! Matches named arrays to parameters, whose dimensions may be symbolic.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fmt::{self, Display};

use hlo_ir::{ArrayShape, ElementType};

use crate::{Argument, ArgumentError, Signature};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Fixed(usize),
    /// A variable or an expression, such as `2*b`.
    Symbolic(String),
}

impl Dimension {
    pub fn parse(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Symbolic(text.to_owned()), Self::Fixed)
    }
}

/// It displays as its shape, such as `f32[b,384]`.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: Option<String>,
    pub element_type: ElementType,
    pub dims: Vec<Dimension>,
}

impl Parameter {
    /// Whether the rank and the fixed dimensions agree.
    pub fn admits_dims(&self, dims: &[usize]) -> bool {
        let admits = |(own, &size): (&Dimension, _)| !matches!(*own, Dimension::Fixed(fixed) if fixed != size);
        self.dims.len() == dims.len() && self.dims.iter().zip(dims).all(admits)
    }

    /// Describes an array of this shape, unless it fits.
    pub fn misfit(&self, shape: &ArrayShape) -> Option<String> {
        (self.element_type != shape.element_type() || !self.admits_dims(shape.dims())).then(|| shape.to_string())
    }
}

impl Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims = self.dims.iter().map(|dim| match dim {
            Dimension::Fixed(size) => size.to_string(),
            Dimension::Symbolic(text) => text.escape_debug().to_string(),
        });
        write!(f, "{}[{}]", self.element_type, dims.collect::<Vec<_>>().join(","))
    }
}

/// Displays a position with the name that it has, such as `2 (x)`.
pub fn numbered(position: usize, name: Option<&str>) -> impl Display {
    fmt::from_fn(move |f| match name {
        Some(name) => write!(f, "{position} ({})", printable(name)),
        None => write!(f, "{position}"),
    })
}

/// Escapes control characters, and leaves the quotes in `params['w']` alone.
pub fn printable(name: &str) -> String {
    name.chars().flat_map(|c| if c.is_control() { c.escape_debug().collect() } else { vec![c] }).collect()
}

/// Whether a parameter may be left without an array.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    All,
    Some,
}

#[derive(Clone, Debug)]
pub struct Parameters(pub Vec<Parameter>);

impl Parameters {
    pub fn of(signature: &Signature) -> Self {
        let parameter = |(position, shape): (usize, &ArrayShape)| Parameter {
            name: signature.parameter_name(position).map(str::to_owned),
            element_type: shape.element_type(),
            dims: shape.dims().iter().copied().map(Dimension::Fixed).collect(),
        };
        Self(signature.parameters().iter().enumerate().map(parameter).collect())
    }

    /// See [`Signature::bind`].
    pub fn bind<'a>(
        &self,
        arguments: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Argument<'a>>)>,
    ) -> Result<Vec<Argument<'a>>, ArgumentError> {
        let arguments = arguments.into_iter().map(|(name, argument)| (name, argument.into()));
        let placed = self.place(arguments, Wanted::All, |parameter, argument| parameter.misfit(argument.shape()))?;
        Ok(placed.into_iter().flatten().collect())
    }

    /// Checks arguments that are given by position.
    pub fn check(&self, shapes: &[ArrayShape]) -> Result<(), ArgumentError> {
        let arguments = shapes.iter().enumerate().map(|(position, shape)| (format!("arr_{position}"), shape));
        self.place(arguments, Wanted::All, |parameter, shape| parameter.misfit(shape)).map(drop)
    }

    /// The positions of the parameters that these names select.
    pub fn positions<'a>(&'a self, keys: impl Iterator<Item = &'a str>) -> impl Iterator<Item = usize> {
        let index = NameIndex::new(self);
        keys.filter_map(move |key| index.candidates(key).as_array().map(|&[position]| position))
    }

    /// Returns the array of each parameter. `misfit` describes an array that does not fit its parameter.
    pub fn place<T>(
        &self,
        arrays: impl IntoIterator<Item = (impl AsRef<str>, T)>,
        wanted: Wanted,
        misfit: impl Fn(&Parameter, &T) -> Option<String>,
    ) -> Result<Vec<Option<T>>, ArgumentError> {
        let (index, mut placed) = (NameIndex::new(self), Vec::from_iter(self.0.iter().map(|_| None)));
        let describe = |position: usize| format!("parameter {}", numbered(position, self.0[position].name.as_deref()));
        let (mut left_over, mut misshapen) = (Vec::new(), Vec::new());
        for (key, array) in arrays {
            let key = key.as_ref();
            match index.candidates(key)[..] {
                [] => left_over.push(printable(key)),
                [first, second, ..] => {
                    left_over.push(format!(
                        "{}, which may be {} or {}",
                        printable(key),
                        describe(first),
                        describe(second)
                    ));
                }
                [position] if placed[position].is_some() => {
                    left_over.push(format!("{}, a second array for {}", printable(key), describe(position)));
                }
                [position] => {
                    let parameter = &self.0[position];
                    let found = misfit(parameter, &array);
                    let complaint = |found| format!("{} is {parameter}, but its array is {found}", describe(position));
                    misshapen.extend(found.map(complaint));
                    placed[position] = Some(array);
                }
            }
        }
        // Parameters that may stay empty are listed only to show the names that a left-over array could have had.
        let lists_empty = wanted == Wanted::All || !left_over.is_empty();
        let empty = (0..placed.len()).filter(|&position| lists_empty && placed[position].is_none());
        let empty: Vec<_> = empty.map(|position| format!("{}, {}", describe(position), self.0[position])).collect();
        if empty.is_empty() && left_over.is_empty() && misshapen.is_empty() {
            return Ok(placed);
        }
        let (missing, unbound) = if wanted == Wanted::All { (empty, Vec::new()) } else { (Vec::new(), empty) };
        Err(ArgumentError::Mismatch { missing, left_over, misshapen, unbound })
    }
}

/// For each spelling, the positions of the first two parameters that have it.
type Spellings<'a> = HashMap<Vec<&'a str>, Vec<usize>>;

/// How many leading parts of a path a name may leave out, as in `variables['params']`.
const MAX_OMITTED_PARTS: usize = 2;

/// Finds parameters by the names that [`Signature::bind`] describes.
struct NameIndex<'a> {
    parameters: &'a Parameters,
    exact: HashMap<&'a str, usize>,
    /// The words of whole names, then of names without their first part, and so on. Exact names never need them.
    loose: OnceCell<Vec<Spellings<'a>>>,
}

impl<'a> NameIndex<'a> {
    fn new(parameters: &'a Parameters) -> Self {
        Self { parameters, exact: Self::names(parameters).collect(), loose: OnceCell::new() }
    }

    fn names(parameters: &'a Parameters) -> impl Iterator<Item = (&'a str, usize)> {
        parameters.0.iter().enumerate().filter_map(|(position, it)| Some((it.name.as_deref()?, position)))
    }

    /// The parameters that `key` may mean: none, one, or the first two of several.
    fn candidates(&self, key: &str) -> Vec<usize> {
        let number = key.strip_prefix("arr_").and_then(|number| number.parse().ok());
        let number = number.filter(|&position| position < self.parameters.0.len());
        if let Some(position) = number.or_else(|| self.exact.get(key).copied()) {
            return vec![position];
        }
        let loose: &[Spellings<'_>] =
            self.loose.get_or_init(|| (0..=MAX_OMITTED_PARTS).map(|omitted| self.spellings(omitted)).collect());
        let words = words(key);
        loose.iter().find_map(|spellings| spellings.get(&words)).cloned().unwrap_or_default()
    }

    fn spellings(&self, omitted_parts: usize) -> Spellings<'a> {
        let mut spellings = Spellings::new();
        for (name, position) in Self::names(self.parameters) {
            let words = words((0..omitted_parts).fold(name, |path, _| without_first_part(path)));
            if !words.is_empty() {
                let positions = spellings.entry(words).or_default();
                positions.extend((positions.len() < 2).then_some(position));
            }
        }
        spellings
    }
}

/// A variable of Flax's NNX adds a last `.value` to its path, which files of weights leave out.
fn words(name: &str) -> Vec<&str> {
    let path = name.strip_suffix(".value").filter(|path| path.ends_with(']')).unwrap_or(name);
    path.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect()
}

/// The path inside the function's argument, which is what a file of weights has. HLO's names write `['` as `__`.
fn without_first_part(path: &str) -> &str {
    let path = path.trim_start_matches(|c: char| !c.is_alphanumeric());
    path.find(['[', '.']).or_else(|| path.find("__")).map_or("", |end| &path[end..])
}
