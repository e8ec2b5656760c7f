//! The attributes of collectives, with the three spellings of replica groups.

use super::attributes::Attributes;
use super::cursor::Cursor;
use super::parser::Parser;
use super::{ParseErrorKind, Result};
use crate::groups::{self, MeshAxis};
use crate::spelling::DYNAMIC_ROOT;
use crate::{Collective, CollectiveKind, Dims};

impl<'a> Parser<'a> {
    pub(super) fn collective(
        &mut self,
        kind: CollectiveKind,
        is_start: bool,
        found: &mut Attributes<'a>,
    ) -> Result<Collective> {
        // Every array is row-major when it is sent, so all devices agree on layouts anyway.
        found.flag("constrain_layout")?;
        // It only repeats what the channel id and `use_global_device_ids` say.
        found.optional("mode", Cursor::raw_value)?;
        found.refuse("collective-permute", &["slice_sizes"])?;
        found.optional("has_dynamic_root", |cursor| {
            let start = *cursor;
            if cursor.boolean()? { Err(start.error(ParseErrorKind::Unsupported(DYNAMIC_ROOT.into()))) } else { Ok(()) }
        })?;
        Ok(Collective {
            kind,
            is_start,
            groups: match kind {
                CollectiveKind::Permute => found.required("source_target_pairs", Cursor::listed_groups)?,
                _ => found.or_default("replica_groups", Cursor::replica_groups)?,
            },
            channel_id: found.optional("channel_id", Cursor::unsigned)?,
            use_global_device_ids: found.flag("use_global_device_ids")?,
            dimension: found.optional("dimensions", Cursor::single_dimension)?,
            combiner: found.optional("to_apply", |cursor| self.callee(cursor))?,
        })
    }
}

impl<'a> Cursor<'a> {
    /// Unlike any other value, groups over a mesh hold spaces and commas outside brackets.
    pub(super) fn skip_replica_groups(&mut self) -> Result<()> {
        if self.peek().is_ascii_alphabetic() { self.mesh_groups().map(drop) } else { self.raw_value().map(drop) }
    }

    fn replica_groups(&mut self) -> Result<Vec<Vec<usize>>> {
        match self.peek() {
            b'{' => self.listed_groups(),
            b'[' => self.iota_groups(),
            _ => self.mesh_groups(),
        }
    }

    fn listed_groups(&mut self) -> Result<Vec<Vec<usize>>> {
        self.list(|cursor| cursor.list(Self::unsigned))
    }

    /// `[2,4]<=[4,2]T(1,0)`.
    fn iota_groups(&mut self) -> Result<Vec<Vec<usize>>> {
        let start = *self;
        let (&[count, size], true) = (&self.numbers(b"[]")?[..], self.eat_text("<=")) else {
            return Err(start.expected("the number of groups and their size, then `<=`"));
        };
        groups::of_iota(count, size, &self.transposed_iota()?).map_err(|error| start.invalid(error))
    }

    fn transposed_iota(&mut self) -> Result<Vec<usize>> {
        let start = *self;
        let sizes = self.numbers(b"[]")?;
        let order = if self.rest().starts_with(b"T(") && self.eat(b'T') { self.numbers(b"()")? } else { Dims::new() };
        groups::transposed_iota(&sizes, &order).map_err(|error| start.invalid(error))
    }

    /// `mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)) {'x','y':(1)2}`, where the ids may be a list or left out.
    fn mesh_groups(&mut self) -> Result<Vec<Vec<usize>>> {
        let start = *self;
        let (mut names, mut sizes, mut ids) = (Vec::new(), Vec::new(), Vec::new());
        if self.eat_text("single_device[device_id=") || self.eat_text("maximal_mesh[device_id=") {
            ids.push(self.unsigned()?);
            self.expect(b']')?;
        } else if self.eat_keyword("mesh") {
            self.each(b"[]", |cursor| {
                names.push(cursor.axis_name()?);
                cursor.expect(b'=')?;
                cursor.unsigned().map(|size| sizes.push(size))
            })?;
        } else {
            return Err(self.expected("replica groups"));
        }
        if self.eat(b',') && !self.eat_text("device_ids=") {
            return Err(self.expected("`device_ids=`"));
        }
        if self.rest().starts_with(b"([") && self.eat(b'(') {
            ids = self.transposed_iota()?;
            self.expect(b')')?;
        } else if self.peek() == b'(' {
            ids = self.numbers(b"()")?.to_vec();
        }
        let axes = self.list(|cursor| cursor.mesh_axis(&names))?;
        groups::of_mesh(&sizes, &ids, &axes).map_err(|error| start.invalid(error))
    }

    fn mesh_axis(&mut self, names: &[&str]) -> Result<MeshAxis> {
        let start = *self;
        let index = if self.peek().is_ascii_digit() {
            self.unsigned()?
        } else {
            let name = self.axis_name()?;
            names.iter().position(|&known| known == name).ok_or_else(|| start.expected("an axis of the mesh"))?
        };
        Ok(MeshAxis { index, part: self.sub_axis()?.map(|part| (part.major_size, part.size)) })
    }

    /// Older versions of XLA write no quotes.
    pub(super) fn axis_name(&mut self) -> Result<&'a str> {
        let quote @ (b'\'' | b'"') = self.peek() else { return self.word("the name of an axis") };
        self.advance(1);
        let name = self.token("the name of an axis", |byte| byte != quote)?;
        self.expect(quote).map(|()| name)
    }
}
