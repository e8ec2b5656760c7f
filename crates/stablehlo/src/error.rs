//! Why a program cannot be read or converted.

use std::fmt::Display;

use hlo_ir::ShapeError;

/// Why a program cannot be read or converted. The message names the place, then the cause.
#[derive(Debug, thiserror::Error)]
#[error("{}{}", .0.position.map(|(line, column)| format!("{line}:{column}: ")).unwrap_or_default(), .0.message)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    position: Option<(usize, usize)>,
    /// Whether the message names its place. Only the innermost place is reported.
    is_placed: bool,
}

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The input is damaged, is not valid StableHLO, or is beyond the [limits](crate::limits).
    Invalid,
    /// The input may be valid, but uses something that Helio does not implement.
    Unsupported,
    /// The given shapes or sizes do not fit the parameters, or fail one of the program's shape assertions.
    Sizes,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), position: None, is_placed: false }))
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn unsupported(what: impl Display) -> Self {
        Self::new(ErrorKind::Unsupported, format_args!("{what} is not supported"))
    }

    /// Says where the error is, unless that is known already. `describe` rewrites the message to name the place.
    #[cold]
    pub(crate) fn placed(mut self, position: Option<(usize, usize)>, describe: impl FnOnce(&str) -> String) -> Self {
        if !self.0.is_placed {
            *self.0 = Details { kind: self.0.kind, message: describe(&self.0.message), position, is_placed: true };
        }
        self
    }

    /// Puts `context` before the message, whether or not that names a place.
    pub(crate) fn within(mut self, context: impl Display) -> Self {
        self.0.message = format!("{context}: {self}");
        self.0.position = None;
        self
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The line and the column, counted from one, if the program is text. The message starts with them.
    pub fn position(&self) -> Option<(usize, usize)> {
        self.0.position
    }
}

impl From<ShapeError> for Error {
    fn from(error: ShapeError) -> Self {
        Self::invalid(error)
    }
}

/// Returns an error of the kind [`ErrorKind::Invalid`].
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::Error::invalid(format_args!($($message)+)))
    };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => $crate::error::bail!($($message)+),
        }
    };
}

pub(crate) use {bail, ensure};
