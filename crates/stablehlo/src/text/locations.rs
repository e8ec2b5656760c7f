//! Reads `loc(…)`.

use super::Parser;
use crate::error::Result;
use crate::ir::{Location, LocationId};

impl<'a> Parser<'a> {
    pub(super) fn optional_location(&mut self) -> Result<Option<LocationId>> {
        if !self.cursor.eat_keyword("loc") {
            return Ok(None);
        }
        self.cursor.expect(b'(')?;
        let location = self.location()?;
        self.cursor.expect(b')')?;
        Ok(Some(location))
    }

    pub(super) fn location_alias(&mut self, name: &'a str) -> LocationId {
        *self.location_aliases.entry(name).or_insert_with(|| self.unit.locations.add(Location::Unknown))
    }

    fn location(&mut self) -> Result<LocationId> {
        let location = match self.cursor.peek() {
            b'#' => return self.cursor.name_after(b'#').map(|name| self.location_alias(name)),
            b'"' => self.file_or_name()?,
            _ if self.cursor.eat_keyword("unknown") => Location::Unknown,
            _ if self.cursor.eat_keyword("callsite") => self.call_stack()?,
            _ if self.cursor.eat_keyword("fused") => {
                if self.cursor.peek() == b'<' {
                    self.cursor.bracketed()?;
                }
                Location::Several(self.list(b"[]", |parser| parser.nested(Self::location))?.into())
            }
            _ => return Err(self.cursor.expected("a location")),
        };
        Ok(self.unit.locations.add(location))
    }

    fn file_or_name(&mut self) -> Result<Location> {
        let name = self.cursor.string()?;
        let name = self.intern(&name);
        if self.cursor.eat(b':') {
            let line = self.cursor.unsigned()?;
            // The column may follow, and then the end of a range, as in `:4 to :9` or `:4 to 7:2`.
            while self.cursor.eat_keyword("to") || self.cursor.peek() == b':' {
                self.cursor.eat(b':');
                self.cursor.unsigned::<u32>()?;
            }
            return Ok(Location::File { path: name, line });
        }
        if !self.cursor.eat(b'(') {
            return Ok(Location::Named { name, child: None });
        }
        let child = Some(self.nested(Self::location)?);
        self.cursor.expect(b')').map(|()| Location::Named { name, child })
    }

    /// Reads what follows `callsite` in `callsite(a at callsite(b at c))`. A loop reads it, as stacks may be deep.
    fn call_stack(&mut self) -> Result<Location> {
        let mut frames = smallvec::SmallVec::new();
        loop {
            self.cursor.expect(b'(')?;
            frames.push(self.nested(Self::location)?);
            self.cursor.expect_keyword("at")?;
            if !self.cursor.eat_keyword("callsite") {
                break;
            }
        }
        frames.push(self.nested(Self::location)?);
        (1..frames.len()).try_for_each(|_| self.cursor.expect(b')'))?;
        Ok(Location::Several(frames))
    }
}
