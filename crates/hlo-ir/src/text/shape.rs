//! Shapes and layouts in HLO text.

use super::cursor::Cursor;
use super::{ParseErrorKind, Result};
use crate::limits::{MAX_NESTING, MAX_RANK};
use crate::{ArrayShape, Dims, ElementType, Shape, ShapeError};

impl Cursor<'_> {
    pub(super) fn at_shape(&self) -> bool {
        self.peek() == b'(' || self.after_word() == b'[' || self.rest().starts_with(b"b(")
    }

    pub(super) fn shape(&mut self) -> Result<Shape> {
        self.nested_shape(0)
    }

    pub(super) fn check_nesting(&self, depth: usize) -> Result<()> {
        ShapeError::at_most("the nesting", depth + 1, MAX_NESTING).map_err(|error| self.invalid(error))
    }

    fn nested_shape(&mut self, depth: usize) -> Result<Shape> {
        if self.peek() == b'(' {
            self.check_nesting(depth)?;
            let mut elements = Vec::new();
            self.each(b"()", |cursor| cursor.nested_shape(depth + 1).map(|shape| elements.push(shape)))?;
            return Ok(Shape::Tuple(elements.into()));
        }
        let start = *self;
        let element_type = match self.word("a shape")? {
            "f32" => ElementType::F32,
            "s32" => ElementType::S32,
            // A buffer is an array that each user takes over and passes on, so it can be read as the array's value.
            "b" if self.eat(b'(') => {
                self.check_nesting(depth)?;
                let contents = self.nested_shape(depth + 1)?;
                return self.expect(b')').map(|()| contents);
            }
            "token" => return self.expect(b'[').and_then(|()| self.expect(b']')).map(|()| Shape::Token),
            name @ ("s1" | "u1" | "opaque") => {
                return Err(start.error(ParseErrorKind::Unsupported(format!("the element type `{name}`"))));
            }
            name => ElementType::from_name(name).ok_or_else(|| start.expected("an element type"))?,
        };
        let mut dims = Dims::new();
        self.each(b"[]", |cursor| match cursor.peek() {
            b'<' | b'?' => Err(cursor.error(ParseErrorKind::Unsupported("a dynamic dimension".into()))),
            _ => cursor.unsigned().map(|size| dims.push(size)),
        })?;
        ShapeError::at_most("the rank", dims.len(), MAX_RANK).map_err(|error| start.invalid(error))?;
        let array = ArrayShape::new(element_type, &dims);
        Ok(Shape::Array(if self.at_layout() { array.with_layout(&self.layout()?) } else { array }))
    }

    /// The body of a computation may also follow a shape.
    fn at_layout(&self) -> bool {
        let mut ahead = *self;
        ahead.eat(b'{') && matches!(ahead.peek(), b'0'..=b'9' | b':' | b'}')
    }

    fn layout(&mut self) -> Result<Dims> {
        self.expect(b'{')?;
        let mut minor_to_major = Dims::new();
        while self.peek().is_ascii_digit() {
            minor_to_major.push(self.unsigned()?);
            self.eat(b',');
        }
        // Tiles, element sizes and memory spaces describe another device's memory.
        if self.eat(b':') && self.peek() != b'}' {
            self.raw_value()?;
        }
        self.expect(b'}')?;
        Ok(minor_to_major)
    }
}
