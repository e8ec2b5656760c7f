//! The tokens of HLO text, read in place.

use std::borrow::Cow;

use memchr::{memchr, memchr2, memmem};

use super::{ParseError, ParseErrorKind, Result};
use crate::Dims;
use crate::names::is_name_byte;
use crate::spelling::Spelled;

/// A position in the text. Between calls it is never on white space or a comment.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    text: &'a str,
    offset: usize,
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

    #[inline]
    pub(super) fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.offset..]
    }

    /// The next byte, or zero at the end.
    #[inline]
    pub(super) fn peek(&self) -> u8 {
        self.text.as_bytes().get(self.offset).copied().unwrap_or(0)
    }

    /// Moves over `length` bytes and the white space and comments after them.
    #[inline]
    pub(super) fn advance(&mut self, length: usize) {
        self.offset += length;
        loop {
            match self.peek() {
                b'0'.. => return,
                b' ' | b'\n' | b'\t' | b'\r' => self.offset += 1,
                b'/' if self.skip_comment() => {}
                _ => return,
            }
        }
    }

    fn skip_comment(&mut self) -> bool {
        let length = match self.rest() {
            [b'/', b'/', rest @ ..] => memchr(b'\n', rest).unwrap_or(rest.len()),
            [b'/', b'*', rest @ ..] => memmem::find(rest, b"*/").map_or(rest.len(), |end| end + 2),
            _ => return false,
        };
        self.offset += 2 + length;
        true
    }

    #[inline]
    fn take(&mut self, length: usize) -> &'a str {
        let token = &self.text[self.offset..self.offset + length];
        self.advance(length);
        token
    }

    #[inline]
    fn length_while(&self, accept: impl Fn(u8) -> bool) -> usize {
        self.rest().iter().position(|&byte| !accept(byte)).unwrap_or(self.rest().len())
    }

    pub(super) fn error(&self, kind: ParseErrorKind) -> ParseError {
        ParseError::new(self.text, self.offset, kind)
    }

    #[cold]
    pub(super) fn expected(&self, what: &str) -> ParseError {
        self.error(ParseErrorKind::Expected(what.to_owned()))
    }

    #[cold]
    pub(super) fn invalid(&self, message: impl ToString) -> ParseError {
        self.error(ParseErrorKind::Invalid(message.to_string()))
    }

    #[inline]
    pub(super) fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        if found {
            self.advance(1);
        }
        found
    }

    #[inline]
    pub(super) fn expect(&mut self, byte: u8) -> Result<()> {
        if self.eat(byte) { Ok(()) } else { Err(self.expected(&format!("`{}`", byte as char))) }
    }

    #[inline]
    pub(super) fn eat_text(&mut self, text: &str) -> bool {
        let found = self.rest().starts_with(text.as_bytes());
        if found {
            self.advance(text.len());
        }
        found
    }

    /// Like `eat_text`, but not for the start of a longer word.
    #[inline]
    pub(super) fn eat_keyword(&mut self, keyword: &str) -> bool {
        !self.rest().get(keyword.len()).is_some_and(|&byte| is_name_byte(byte)) && self.eat_text(keyword)
    }

    /// The byte that directly follows the next word.
    #[inline]
    pub(super) fn after_word(&self) -> u8 {
        self.rest().get(self.length_while(is_name_byte)).copied().unwrap_or(0)
    }

    #[inline]
    pub(super) fn word(&mut self, what: &str) -> Result<&'a str> {
        self.token(what, is_name_byte)
    }

    #[inline]
    pub(super) fn token(&mut self, what: &str, accept: impl Fn(u8) -> bool) -> Result<&'a str> {
        match self.length_while(accept) {
            0 => Err(self.expected(what)),
            length => Ok(self.take(length)),
        }
    }

    #[inline]
    pub(super) fn name(&mut self) -> Result<&'a str> {
        self.eat(b'%');
        self.word("a name")
    }

    /// One of the words that `lookup` knows.
    pub(super) fn choice<T>(&mut self, what: &str, lookup: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let start = *self;
        lookup(self.word(what)?).ok_or_else(|| start.expected(what))
    }

    pub(super) fn spelled<T: Spelled>(&mut self) -> Result<T> {
        let any_case = |word: &str| T::from_name(word).or_else(|| T::from_name(&word.to_ascii_lowercase()));
        self.choice("one of the attribute's values", any_case)
    }

    pub(super) fn boolean(&mut self) -> Result<bool> {
        self.choice("`true` or `false`", |word| word.to_ascii_lowercase().parse().ok())
    }

    #[inline]
    pub(super) fn unsigned<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let (mut value, mut length) = (0u64, 0);
        // Eighteen digits cannot overflow, and are more than any limit needs.
        while let Some(digit @ b'0'..=b'9') = self.rest().get(length) {
            value = value.wrapping_mul(10).wrapping_add(u64::from(digit - b'0'));
            length += 1;
        }
        match T::try_from(value) {
            _ if length == 0 => Err(self.expected("a number that is not negative")),
            Ok(value) if length <= 18 => {
                self.advance(length);
                Ok(value)
            }
            _ => Err(self.invalid("the number is too large")),
        }
    }

    pub(super) fn signed(&mut self) -> Result<i64> {
        if self.eat(b'-') { self.unsigned().map(|value: i64| -value) } else { self.unsigned() }
    }

    /// Calls `item` for each entry of a list in brackets, with commas between entries.
    #[inline]
    pub(super) fn each(&mut self, brackets: &[u8; 2], mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(brackets[0])?;
        while !self.eat(brackets[1]) {
            item(self)?;
            if !self.eat(b',') {
                return self.expect(brackets[1]);
            }
        }
        Ok(())
    }

    pub(super) fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.each(b"{}", |cursor| item(cursor).map(|value| items.push(value)))?;
        Ok(items)
    }

    pub(super) fn dims(&mut self) -> Result<Dims> {
        self.numbers(b"{}")
    }

    pub(super) fn numbers(&mut self, brackets: &[u8; 2]) -> Result<Dims> {
        let mut dims = Dims::new();
        self.each(brackets, |cursor| cursor.unsigned().map(|dim| dims.push(dim)))?;
        Ok(dims)
    }

    /// The length of the string that starts here, quotes included, and whether it has escapes.
    fn measure_string(&self) -> Result<(usize, bool)> {
        let (rest, mut length, mut has_escapes) = (self.rest(), 1, false);
        while let Some(found) = rest.get(length..).and_then(|tail| memchr2(b'"', b'\\', tail)) {
            if rest[length + found] == b'"' {
                return Ok((length + found + 1, has_escapes));
            }
            (length, has_escapes) = (length + found + 2, true);
        }
        Err(self.invalid("the string has no end"))
    }

    /// A string with C's escapes, which may spell bytes that are not UTF-8: those are returned as the error.
    fn unescaped(&mut self) -> Result<Result<Cow<'a, str>, Vec<u8>>> {
        if self.peek() != b'"' {
            return Err(self.expected("a string"));
        }
        let (length, has_escapes) = self.measure_string()?;
        let body = &self.take(length)[1..length - 1];
        if !has_escapes {
            return Ok(Ok(body.into()));
        }
        Ok(String::from_utf8(unescape(body.as_bytes())).map(Cow::Owned).map_err(|error| error.into_bytes()))
    }

    /// A string that only describes, so that damage to it does no harm.
    pub(super) fn description(&mut self) -> Result<String> {
        Ok(self.unescaped()?.map_or_else(|bytes| String::from_utf8_lossy(&bytes).into_owned(), Cow::into_owned))
    }

    /// A string, or a dictionary written without quotes.
    pub(super) fn string(&mut self) -> Result<String> {
        let start = *self;
        if self.peek() == b'{' {
            return self.raw_value().map(|raw| raw.replace("\r\n", "\n"));
        }
        let not_text = |_| start.error(ParseErrorKind::Unsupported("a string that is not UTF-8".into()));
        self.unescaped()?.map(Cow::into_owned).map_err(not_text)
    }

    /// The text of a value of any form: up to white space, a comma or a closing bracket outside all brackets.
    pub(super) fn raw_value(&mut self) -> Result<&'a str> {
        let (mut end, mut depth) = (*self, 0usize);
        while let Some(&byte) = end.rest().first() {
            match byte {
                b'"' => end.offset += end.measure_string()?.0 - 1,
                b'{' | b'(' | b'[' => depth += 1,
                b'}' | b')' | b']' if depth > 0 => depth -= 1,
                b'}' | b')' | b']' | b',' | b' ' | b'\t' | b'\r' | b'\n' | b'/' if depth == 0 => break,
                b'/' if end.skip_comment() => continue,
                _ => {}
            }
            end.offset += 1;
        }
        match end.offset - self.offset {
            _ if depth > 0 => Err(self.invalid("the bracket is never closed")),
            0 => Err(self.expected("a value")),
            length => Ok(self.take(length)),
        }
    }

    /// The text from `start` up to here.
    pub(super) fn since(&self, start: &Self) -> &'a str {
        &self.text[start.offset..self.offset]
    }

    /// The same with the next byte, which must be ASCII.
    pub(super) fn through_next_byte(&self, start: &Self) -> &'a str {
        &self.text[start.offset..=self.offset]
    }
}

fn unescape(mut rest: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(rest.len());
    let digits = |text: &[u8], radix: u32, most: usize| {
        let digits = text.iter().take(most).map_while(|&digit| (digit as char).to_digit(radix));
        digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1))
    };
    while let Some(&first) = rest.first() {
        let (value, length) = match rest {
            [b'\\', b'0'..=b'7', ..] => {
                let (value, count) = digits(&rest[1..], 8, 3);
                (value as u8, 1 + count)
            }
            [b'\\', b'x', tail @ ..] => {
                let (value, count) = digits(tail, 16, 2);
                (value as u8, 2 + count)
            }
            [b'\\', letter, ..] => (memchr(*letter, b"abtnvfr").map_or(*letter, |position| 7 + position as u8), 2),
            _ => (first, 1),
        };
        bytes.push(value);
        rest = &rest[length..];
    }
    bytes
}
