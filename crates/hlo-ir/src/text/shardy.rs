//! Reads Shardy's shardings, which travel through HLO as a frontend attribute in MLIR's syntax.
//!
//! A parameter has one, as in `#sdy.sharding<@mesh, [{"x"}, {?}]>`. An op has one for each result, as in
//! `#sdy.sharding_per_value<[<@mesh, [{}]>, <@mesh, [{"x"}]>]>`.

use super::Result;
use super::cursor::Cursor;
use crate::sharding::{AxisSharding, DeviceOrder, Mesh, MeshRef, ShardySharding};

const KEY: &str = "xla.sdy.sharding";

/// The shardings among an instruction's frontend attributes. An error names the column within the attribute's value.
pub(crate) fn shardy_shardings(frontend_attributes: &[(String, String)]) -> Result<Vec<ShardySharding>, String> {
    let Some((_, value)) = frontend_attributes.iter().find(|(key, _)| key == KEY) else { return Ok(Vec::new()) };
    // Some versions of XLA escape the value twice, which leaves a backslash before each quote.
    let value = value.replace("\\\"", "\"");
    let shardings = parse_shardy(&value);
    shardings.map_err(|error| format!("{} in column {} of `{KEY}`", error.kind(), error.position().1))
}

/// Reads a `#sdy.sharding` or a `#sdy.sharding_per_value`.
pub fn parse_shardy(text: &str) -> Result<Vec<ShardySharding>> {
    Cursor::new(text).shardy_attribute()
}

/// The meshes that a module's frontend attribute `xla.sdy.meshes` declares: each name with its axes as they are written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MeshTable(Vec<(String, String)>);

impl MeshTable {
    pub(crate) const KEY: &str = "xla.sdy.meshes";

    /// Finds each `name = #sdy.mesh<…>` in `text`.
    pub(crate) fn read(text: &str) -> Self {
        let text = text.replace("\\\"", "\"");
        let pieces: Vec<_> = text.split(" = #sdy.mesh<").collect();
        let entry = |pair: &[&str]| {
            Some((pair[0].rsplit(['{', ' ']).next()?.to_owned(), pair[1].split('>').next()?.to_owned()))
        };
        Self(pieces.windows(2).filter_map(entry).collect())
    }

    /// The value of the attribute, unless there is no mesh.
    pub fn text(&self) -> Option<String> {
        let entries: Vec<_> = self.0.iter().map(|(name, axes)| format!("{name} = #sdy.mesh<{axes}>")).collect();
        (!entries.is_empty()).then(|| format!("{{{}}}", entries.join(", ")))
    }

    pub fn get(&self, name: &str) -> Option<Mesh> {
        let (_, axes) = self.0.iter().find(|(known, _)| known == name)?;
        match Cursor::new(&format!("mesh<{axes}>")).mesh_ref() {
            Ok(MeshRef::Inline(mesh)) => Some(mesh),
            _ => None,
        }
    }
}

impl Cursor<'_> {
    fn shardy_attribute(&mut self) -> Result<Vec<ShardySharding>> {
        let mut shardings = Vec::new();
        if self.eat_text("#sdy.sharding_per_value<") {
            self.each(b"[]", |cursor| cursor.shardy_sharding().map(|sharding| shardings.push(sharding)))?;
            self.expect(b'>')?;
        } else if self.eat_text("#sdy.sharding") {
            shardings.push(self.shardy_sharding()?);
        } else {
            return Err(self.expected("`#sdy.sharding`"));
        }
        if self.rest().is_empty() { Ok(shardings) } else { Err(self.expected("the end of the sharding")) }
    }

    fn shardy_sharding(&mut self) -> Result<ShardySharding> {
        self.expect(b'<')?;
        let mesh = self.mesh_ref()?;
        let known_mesh = if let MeshRef::Inline(mesh) = &mesh { Some(mesh) } else { None };
        self.expect(b',')?;
        let mut axes = AxisSharding { dimensions: self.dim_shardings(known_mesh)?, ..AxisSharding::default() };
        while self.eat(b',') {
            let start = *self;
            match self.key()? {
                "replicated" => axes.replicated = self.axis_set(known_mesh)?,
                "unreduced" => {
                    axes.reduction = self.optional_reduction()?;
                    axes.unreduced = self.axis_set(known_mesh)?;
                }
                _ => return Err(start.expected("`replicated` or `unreduced`")),
            }
        }
        self.expect(b'>').map(|()| ShardySharding { mesh, axes })
    }

    /// Reads `@name` or `mesh<["x"=2], device_ids=[1, 0]>`.
    fn mesh_ref(&mut self) -> Result<MeshRef> {
        if self.eat(b'@') {
            let name = if self.peek() == b'"' { self.string()? } else { self.word("the name of a mesh")?.to_owned() };
            return Ok(MeshRef::Symbol(name));
        }
        if !self.eat_text("mesh<") {
            return Err(self.expected("a mesh"));
        }
        let mut mesh = Mesh { axes: self.mesh_axes()?, devices: DeviceOrder::default() };
        if self.eat(b',') {
            self.expect_key("device_ids")?;
            mesh.devices = DeviceOrder::Listed(self.numbers(b"[]")?.to_vec());
        }
        self.expect(b'>').map(|()| MeshRef::Inline(mesh))
    }
}
