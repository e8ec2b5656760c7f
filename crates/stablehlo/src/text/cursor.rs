//! The tokens of MLIR's text.

use std::borrow::Cow;

use crate::error::{Error, Result};

/// A position in text. It always rests on the start of a token, past any spaces and comments.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    text: &'a str,
    offset: usize,
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b'$')
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut cursor = Self { text, offset: 0 };
        cursor.advance(0);
        cursor
    }

    pub(super) fn offset(&self) -> usize {
        self.offset
    }

    pub(super) fn rest(&self) -> &'a str {
        &self.text[self.offset..]
    }

    /// The next byte, or zero at the end.
    #[inline]
    pub(super) fn peek(&self) -> u8 {
        self.text.as_bytes().get(self.offset).copied().unwrap_or(0)
    }

    /// Moves past `length` bytes, which must end a character, and on to the next token.
    #[inline]
    pub(super) fn advance(&mut self, length: usize) {
        self.offset += length;
        let bytes = self.text.as_bytes();
        loop {
            match bytes.get(self.offset) {
                Some(b' ' | b'\n' | b'\t' | b'\r') => self.offset += 1,
                Some(b'/') if bytes.get(self.offset + 1) == Some(&b'/') => {
                    let rest = &bytes[self.offset..];
                    self.offset += memchr::memchr(b'\n', rest).unwrap_or(rest.len());
                }
                _ => return,
            }
        }
    }

    /// Gives an error this position, and quotes the text here.
    #[cold]
    pub(super) fn place(&self, error: Error) -> Error {
        let before = &self.text[..self.offset];
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let position = (before.matches('\n').count() + 1, before[line_start..].chars().count() + 1);
        let shown = self.rest().chars().take_while(|&c| c != '\n' && c != '\r').take(40);
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        error.placed(Some(position), |message| match shown.as_str() {
            "" => format!("{message}, at the end of the text"),
            _ => format!("{message}, at `{shown}`"),
        })
    }

    #[cold]
    pub(super) fn invalid(&self, message: impl std::fmt::Display) -> Error {
        self.place(Error::invalid(message))
    }

    #[cold]
    pub(super) fn expected(&self, what: &str) -> Error {
        self.invalid(format_args!("expected {what}"))
    }

    #[inline]
    pub(super) fn eat(&mut self, byte: u8) -> bool {
        let is_there = self.peek() == byte;
        if is_there {
            self.advance(1);
        }
        is_there
    }

    #[inline]
    pub(super) fn expect(&mut self, byte: u8) -> Result<()> {
        if self.eat(byte) { Ok(()) } else { Err(self.expected(&format!("`{}`", byte as char))) }
    }

    #[inline]
    pub(super) fn eat_text(&mut self, text: &str) -> bool {
        let is_there = self.rest().starts_with(text);
        if is_there {
            self.advance(text.len());
        }
        is_there
    }

    #[inline]
    pub(super) fn eat_keyword(&mut self, keyword: &str) -> bool {
        let rest = self.rest().strip_prefix(keyword);
        rest.is_some_and(|rest| !rest.bytes().next().is_some_and(is_word_byte)) && self.eat_text(keyword)
    }

    pub(super) fn expect_keyword(&mut self, keyword: &str) -> Result<()> {
        if self.eat_keyword(keyword) { Ok(()) } else { Err(self.expected(&format!("`{keyword}`"))) }
    }

    /// Reads `keyword =`.
    pub(super) fn expect_key(&mut self, keyword: &str) -> Result<()> {
        self.expect_keyword(keyword)?;
        self.expect(b'=')
    }

    /// Reads one or more bytes that `accept` allows, which must be ASCII.
    #[inline]
    pub(super) fn token(&mut self, what: &str, accept: impl Fn(u8) -> bool) -> Result<&'a str> {
        let rest = self.rest();
        let length = rest.bytes().position(|byte| !accept(byte)).unwrap_or(rest.len());
        if length == 0 {
            return Err(self.expected(what));
        }
        self.advance(length);
        Ok(&rest[..length])
    }

    pub(super) fn word(&mut self, what: &str) -> Result<&'a str> {
        self.token(what, is_word_byte)
    }

    /// Reads a name that starts with `sigil`, such as `%0` or `#loc`, and returns it without that.
    pub(super) fn name_after(&mut self, sigil: u8) -> Result<&'a str> {
        self.expect(sigil)?;
        self.token("a name", |byte| is_word_byte(byte) || byte == b'-')
    }

    pub(super) fn unsigned<T: std::str::FromStr>(&mut self) -> Result<T> {
        let start = *self;
        let digits = self.token("a number", |byte| byte.is_ascii_digit())?;
        digits.parse().map_err(|_| start.invalid("the number is too large"))
    }

    pub(super) fn signed(&mut self) -> Result<i64> {
        let start = *self;
        self.number()?.parse().map_err(|_| start.expected("an integer of 64 bits"))
    }

    /// Reads the spelling of an integer or a float, decimal or hexadecimal.
    pub(super) fn number(&mut self) -> Result<&'a str> {
        if !matches!(self.peek(), b'0'..=b'9' | b'-' | b'+') {
            return Err(self.expected("a number"));
        }
        self.token("a number", |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'+'))
    }

    /// Reads a string, and returns what is between its quotes, with the escapes unresolved.
    pub(super) fn raw_string(&mut self) -> Result<&'a str> {
        let Some(rest) = self.rest().strip_prefix('"') else { return Err(self.expected("a string")) };
        let (bytes, mut end) = (rest.as_bytes(), 0);
        while let Some(found) = bytes.get(end..).and_then(|tail| memchr::memchr3(b'"', b'\\', b'\n', tail)) {
            end += found;
            match bytes[end] {
                b'\\' => end += 2,
                b'"' => {
                    self.advance(end + 2);
                    return Ok(&rest[..end]);
                }
                _ => break,
            }
        }
        Err(self.invalid("the string is not closed"))
    }

    pub(super) fn string_bytes(&mut self) -> Result<Cow<'a, [u8]>> {
        let start = *self;
        let raw = self.raw_string()?.as_bytes();
        if memchr::memchr(b'\\', raw).is_none() {
            return Ok(raw.into());
        }
        unescape(raw).map(Cow::Owned).ok_or_else(|| start.invalid("the string has an unknown escape"))
    }

    /// Reads a string that names something. Bytes that are not UTF-8 are replaced.
    pub(super) fn string(&mut self) -> Result<Cow<'a, str>> {
        Ok(match self.string_bytes()? {
            Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
            Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
        })
    }

    pub(super) fn word_or_string(&mut self, what: &str) -> Result<Cow<'a, str>> {
        if self.peek() == b'"' { self.string() } else { self.word(what).map(Cow::Borrowed) }
    }

    /// Reads from an opening bracket to the one that closes it, and returns all of that.
    pub(super) fn bracketed(&mut self) -> Result<&'a str> {
        let (start, mut depth) = (*self, 0usize);
        if !matches!(self.peek(), b'<' | b'[' | b'(' | b'{') {
            return Err(self.expected("an opening bracket"));
        }
        loop {
            match self.peek() {
                b'"' => {
                    self.raw_string()?;
                    continue;
                }
                b'-' if self.eat_text("->") => continue,
                b'<' | b'[' | b'(' | b'{' => depth += 1,
                b'>' | b']' | b')' | b'}' => depth -= 1,
                _ => {}
            }
            let Some(next) = self.rest().chars().next() else { return Err(start.invalid("the bracket is not closed")) };
            let end = self.offset + 1;
            self.advance(next.len_utf8());
            if depth == 0 {
                return Ok(&self.text[start.offset..end]);
            }
        }
    }

    /// Reads items between `brackets`, with commas between them.
    pub(super) fn each(&mut self, brackets: &[u8; 2], mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(brackets[0])?;
        while !self.eat(brackets[1]) {
            item(self)?;
            self.end_item(brackets[1])?;
        }
        Ok(())
    }

    /// Moves past the comma after an item of a list, unless the list ends here with `close`.
    #[inline]
    pub(super) fn end_item(&mut self, close: u8) -> Result<()> {
        if self.eat(b',') || self.peek() == close {
            return Ok(());
        }
        Err(self.expected(&format!("`,` or `{}`", close as char)))
    }
}

fn unescape(raw: &[u8]) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let (mut bytes, mut unescaped) = (raw.iter().copied(), Vec::with_capacity(raw.len()));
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
    Some(unescaped)
}
