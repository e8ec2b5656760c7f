//! Reads shardings in XLA's syntax, such as `{devices=[2,1]<=[2]}` and `{mesh['x'=2,'y'=4], [{'x'}, {?}]}`.

use super::Result;
use super::cursor::Cursor;
use crate::ShapeError;
use crate::limits::MAX_RANK;
use crate::sharding::*;

/// Reads a sharding in XLA's notation, such as `{devices=[2,1]0,1}`.
pub fn parse_xla(text: &str) -> Result<Sharding> {
    let mut cursor = Cursor::new(text);
    let sharding = cursor.sharding()?;
    if cursor.rest().is_empty() { Ok(sharding) } else { Err(cursor.expected("the end of the sharding")) }
}

impl Cursor<'_> {
    pub(super) fn sharding(&mut self) -> Result<Sharding> {
        self.nested_sharding(0)
    }

    fn nested_sharding(&mut self, depth: usize) -> Result<Sharding> {
        self.check_nesting(depth)?;
        self.expect(b'{')?;
        let mut sharding = Sharding::from(self.placement(depth)?);
        while !self.eat(b'}') {
            let start = *self;
            match (self.word("`}`")?, &mut sharding.placement) {
                ("last_tile_dim_replicate", Placement::Tiled(tiling)) => tiling.last_tile_dim_replicate = true,
                ("last_tile_dims", Placement::Tiled(tiling)) if self.eat(b'=') => {
                    tiling.subgroups = self.list(Self::spelled)?;
                }
                (word @ ("shard_as" | "shard_like"), _) => {
                    sharding.group = Some(ShardGroup { id: self.unsigned()?, is_required: word == "shard_as" });
                }
                ("metadata", _) if self.eat(b'=') => sharding.reduction = self.reduction_in_metadata()?,
                _ => return Err(start.expected("the end of the sharding")),
            }
        }
        Ok(sharding)
    }

    fn placement(&mut self, depth: usize) -> Result<Placement> {
        if matches!(self.peek(), b'{' | b'}') {
            let mut elements = Vec::new();
            while self.peek() == b'{' {
                elements.push(self.nested_sharding(depth + 1)?);
                self.eat(b',');
            }
            return Ok(Placement::Tuple(elements));
        }
        if self.eat_keyword("maximal") {
            self.expect_key("device")?;
            return self.signed().map(Placement::OneDevice);
        }
        if self.eat_keyword("devices") {
            self.expect(b'=')?;
            return self.tiling().map(Placement::Tiled);
        }
        if self.eat_keyword("mesh") {
            let axes = self.mesh_axes()?;
            return self.named_placement(Mesh { axes, devices: DeviceOrder::default() });
        }
        if self.eat_keyword("maximal_mesh") || self.eat_keyword("single_device") {
            self.expect(b'[')?;
            self.expect_key("device_id")?;
            let mesh = Mesh::of_one_device(self.unsigned()?);
            self.expect(b']')?;
            return self.named_placement(mesh);
        }
        let start = *self;
        self.spelled().map(Placement::Untiled).map_err(|_| start.expected("a sharding"))
    }

    pub(super) fn expect_key(&mut self, key: &str) -> Result<()> {
        if self.eat_keyword(key) { self.expect(b'=') } else { Err(self.expected(&format!("`{key}=`"))) }
    }

    /// Reads `[2,1]1,0` or `[2,2]<=[2,2]T(1,0)`.
    fn tiling(&mut self) -> Result<Tiling> {
        let tile_counts = self.numbers(b"[]")?.to_vec();
        let devices = if self.eat_text("<=") {
            self.iota_order()?
        } else {
            let mut devices = vec![self.unsigned()?];
            while self.eat(b',') {
                devices.push(self.unsigned()?);
            }
            DeviceOrder::Listed(devices)
        };
        Ok(Tiling { tile_counts, devices, ..Tiling::default() })
    }

    fn iota_order(&mut self) -> Result<DeviceOrder> {
        let dimensions = self.numbers(b"[]")?.to_vec();
        let permutation = if self.eat(b'T') { self.numbers(b"()")?.to_vec() } else { (0..dimensions.len()).collect() };
        Ok(DeviceOrder::Iota { dimensions, permutation })
    }

    /// Reads one entry of metadata or a list of entries. Only a reduction is kept, since the rest just describes.
    fn reduction_in_metadata(&mut self) -> Result<Reduction> {
        let entry = |cursor: &mut Self| {
            let metadata = cursor.metadata()?;
            cursor.expect(b'}').map(|()| Reduction::of_metadata(&metadata.op_type, &metadata.op_name))
        };
        let mut inside = *self;
        let is_list = inside.eat(b'{') && inside.peek() == b'{';
        let reduction = if is_list { self.list(entry)?.into_iter().flatten().next() } else { entry(self)? };
        Ok(reduction.unwrap_or_default())
    }

    /// Reads all that follows the axes of the mesh, up to the closing brace.
    fn named_placement(&mut self, mut mesh: Mesh) -> Result<Placement> {
        let mut axes = AxisSharding::default();
        while self.eat(b',') {
            if self.peek() == b'[' {
                axes.dimensions = self.dim_shardings(Some(&mesh))?;
                continue;
            }
            let start = *self;
            match (self.word("a part of a sharding")?, self.eat(b'=')) {
                ("device_ids", true) => mesh.devices = self.mesh_devices()?,
                ("replicated", true) => axes.replicated = self.axis_set(Some(&mesh))?,
                ("replicated", false) => {}
                ("unreduced", _) => {
                    axes.reduction = self.optional_reduction()?;
                    axes.unreduced = if self.peek() == b'{' { self.axis_set(Some(&mesh))? } else { mesh.every_axis() };
                }
                ("manual", true) => axes.manual = self.axis_set(Some(&mesh))?,
                ("manual", false) => axes.manual = mesh.every_axis(),
                ("metadata", true) => drop(self.raw_value()?),
                _ => return Err(start.expected("a part of a sharding")),
            }
        }
        if self.peek() == b'}' { Ok(Placement::Named(mesh, axes)) } else { Err(self.expected("`}`")) }
    }

    /// Reads `(3,1,2,0)` or `([2,2]T(1,0))`.
    fn mesh_devices(&mut self) -> Result<DeviceOrder> {
        let mut inside = *self;
        if !(inside.eat(b'(') && inside.peek() == b'[') {
            return Ok(DeviceOrder::Listed(self.numbers(b"()")?.to_vec()));
        }
        *self = inside;
        let order = self.iota_order()?;
        self.expect(b')').map(|()| order)
    }

    /// Reads `['x'=2,'y'=4]`.
    pub(super) fn mesh_axes(&mut self) -> Result<Vec<MeshAxis>> {
        let (start, mut axes) = (*self, Vec::new());
        self.each(b"[]", |cursor| {
            let name = cursor.axis_name()?.into();
            cursor.expect(b'=')?;
            cursor.unsigned().map(|size| axes.push(MeshAxis { name, size }))
        })?;
        ShapeError::at_most("the number of axes of a mesh", axes.len(), MAX_RANK)
            .map_err(|error| start.invalid(error))?;
        Ok(axes)
    }

    /// Reads `[{'x', ?}, {}]`. If the mesh is known, it must have the axes.
    pub(super) fn dim_shardings(&mut self, mesh: Option<&Mesh>) -> Result<Vec<DimSharding>> {
        let mut dimensions = Vec::new();
        self.each(b"[]", |cursor| {
            let mut dimension = DimSharding::default();
            cursor.each(b"{}", |cursor| {
                if cursor.eat(b'?') {
                    dimension.is_open = true;
                } else {
                    dimension.axes.push(cursor.axis_ref(mesh)?);
                }
                Ok(())
            })?;
            dimension.priority = cursor.eat(b'p').then(|| cursor.unsigned()).transpose()?;
            dimensions.push(dimension);
            Ok(())
        })?;
        Ok(dimensions)
    }

    pub(super) fn axis_set(&mut self, mesh: Option<&Mesh>) -> Result<Vec<AxisRef>> {
        self.list(|cursor| cursor.axis_ref(mesh))
    }

    pub(super) fn optional_reduction(&mut self) -> Result<Reduction> {
        if self.peek().is_ascii_alphabetic() { self.spelled() } else { Ok(Reduction::Sum) }
    }

    /// Reads `'x'` or `'x':(1)2`. XLA may also give an axis by its number.
    fn axis_ref(&mut self, mesh: Option<&Mesh>) -> Result<AxisRef> {
        let start = *self;
        let name = match mesh {
            Some(mesh) if self.peek().is_ascii_digit() => {
                mesh.axes.get(self.unsigned::<usize>()?).map(|axis| axis.name.clone())
            }
            Some(mesh) => {
                let name = self.axis_name()?;
                mesh.axes.iter().find(|axis| &*axis.name == name).map(|axis| axis.name.clone())
            }
            None => Some(self.axis_name()?.into()),
        };
        Ok(AxisRef { name: name.ok_or_else(|| start.expected("an axis of the mesh"))?, sub_axis: self.sub_axis()? })
    }

    /// Reads the `:(1)2` that may follow an axis.
    pub(super) fn sub_axis(&mut self) -> Result<Option<SubAxis>> {
        if !self.eat(b':') {
            return Ok(None);
        }
        self.expect(b'(')?;
        let major_size = self.unsigned()?;
        self.expect(b')')?;
        Ok(Some(SubAxis { major_size, size: self.unsigned()? }))
    }
}
