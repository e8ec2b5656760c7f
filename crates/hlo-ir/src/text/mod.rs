//! XLA's text form of a module.

mod attributes;
mod collective;
mod cursor;
mod literal;
mod op;
mod parser;
mod print;
mod print_sharding;
mod rows;
mod shape;
mod sharding;
mod shardy;

use std::path::Path;

pub use parser::parse_text;
pub use rows::display_array;
pub use sharding::parse_xla;
pub(crate) use shardy::shardy_shardings;
pub use shardy::{MeshTable, parse_shardy};

/// Why text is not a module that Helio can read, and where.
#[derive(Debug, thiserror::Error)]
#[error("{}{}:{}: {}{}", .0.file_prefix, .0.line, .0.column, .0.kind, .0.excerpt)]
pub struct ParseError(Box<Located>);

#[derive(Debug)]
struct Located {
    /// The name of the file and a colon, if the text came from a file.
    file_prefix: String,
    line: usize,
    column: usize,
    kind: ParseErrorKind,
    excerpt: String,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ParseErrorKind {
    #[error("expected {0}")]
    Expected(String),
    #[error("unknown op `{0}`")]
    UnknownOp(String),
    #[error("unknown attribute `{0}`")]
    UnknownAttribute(String),
    /// Valid HLO that Helio does not implement.
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("this is StableHLO (MLIR), and not HLO text")]
    StableHlo,
    #[error("`{0}` depends on itself")]
    Cycle(String),
    #[error("{0}")]
    Invalid(String),
}

type Result<T, E = ParseError> = std::result::Result<T, E>;

impl ParseError {
    #[cold]
    fn new(text: &str, offset: usize, kind: ParseErrorKind) -> Self {
        let (before, after) = text.split_at(text.floor_char_boundary(offset));
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let shown = after.chars().take_while(|&c| c != '\n' && c != '\r').take(40);
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        let excerpt = match shown.as_str() {
            _ if matches!(kind, ParseErrorKind::StableHlo) => String::new(),
            "" => ", at the end of the text".to_owned(),
            _ => format!(", at `{shown}`"),
        };
        let (line, column) = (before.matches('\n').count() + 1, before[line_start..].chars().count() + 1);
        Self(Box::new(Located { file_prefix: String::new(), line, column, kind, excerpt }))
    }

    /// Puts the file's name before the position, in the form that editors follow.
    pub fn in_file(mut self, path: &Path) -> Self {
        self.0.file_prefix = format!("{}:", path.display());
        self
    }

    pub fn kind(&self) -> &ParseErrorKind {
        &self.0.kind
    }

    /// The line and the column, counted from one.
    pub fn position(&self) -> (usize, usize) {
        (self.0.line, self.0.column)
    }
}
