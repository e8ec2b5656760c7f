//! Shardings over the named axes of a mesh, between text and the wire.
//!
//! The text is the mesh, the axes that split each dimension, and further sets of axes:
//! `mesh['x'=2,'y'=4], [{'x'}, {?}], manual={'y'}`. A `?` leaves a dimension open to more splitting.

use super::sharding::{list, number, read_iota, read_list, word};
use super::{Result, invalid, wire};
use crate::names::sanitized;
use crate::text::Cursor;

/// Indexed by the number of the reduction that unreduced axes still need.
const REDUCTIONS: [&str; 3] = ["sum", "max", "min"];

/// The text without its outer braces.
pub(super) fn to_text(sharding: &wire::NamedSharding) -> Result<String> {
    let wire::NamedSharding { mesh, dimensions, replicated, unreduced, manual, reduction } = sharding;
    let mesh = mesh.clone().unwrap_or_default();
    if let ([], [device]) = (&mesh.axes[..], &mesh.device_ids[..]) {
        return Ok(format!("maximal_mesh[device_id={device}]"));
    }
    if mesh.axes.is_empty() {
        return Ok("replicated".into());
    }
    let names: Vec<_> = mesh.axes.iter().map(|axis| format!("'{}'", sanitized(&axis.name))).collect();
    let set = |axes: &[wire::AxisRef], is_closed: bool| -> Result<String> {
        let axis = |&wire::AxisRef { index, part }| {
            let name = names.get(index as usize).ok_or_else(|| invalid(format!("the mesh has no axis {index}")))?;
            Ok(part.map_or_else(|| name.clone(), |part| format!("{name}:({}){}", part.major_size, part.size)))
        };
        let mut axes = axes.iter().map(axis).collect::<Result<Vec<_>>>()?;
        axes.extend((!is_closed).then(|| "?".to_owned()));
        Ok(format!("{{{}}}", axes.join(", ")))
    };
    let sizes: Vec<_> = names.iter().zip(&mesh.axes).map(|(name, axis)| format!("{name}={}", axis.size)).collect();
    let mut text = format!("mesh[{}]", sizes.join(","));
    if let Some(iota) = &mesh.iota {
        text += &format!(", device_ids=([{}]T({}))", list(&iota.dimensions), list(&iota.permutation));
    } else if !mesh.device_ids.is_empty() {
        text += &format!(", device_ids=({})", list(&mesh.device_ids));
    }
    match (&dimensions[..], &replicated[..], &unreduced[..]) {
        ([], [], []) if manual.is_empty() => return Ok(text + ", replicated"),
        ([], [], []) if *manual == every_axis(names.len()) => return Ok(text + ", manual"),
        _ => {}
    }
    let dimensions = dimensions.iter().map(|dim| set(&dim.axes, dim.is_closed)).collect::<Result<Vec<_>>>()?;
    text += &format!(", [{}]", dimensions.join(", "));
    let reduction = if *reduction == 0 { "" } else { word(&REDUCTIONS, *reduction)? };
    for (name, prefix, axes) in
        [("replicated", "", replicated), ("unreduced", reduction, unreduced), ("manual", "", manual)]
    {
        if !axes.is_empty() {
            text += &format!(", {name}={prefix}{}", set(axes, true)?);
        }
    }
    Ok(text)
}

fn every_axis(count: usize) -> Vec<wire::AxisRef> {
    (0..count as u64).map(|index| wire::AxisRef { index, part: None }).collect()
}

pub(super) fn is_next(mut cursor: Cursor) -> bool {
    matches!(cursor.word("a mesh"), Ok("mesh" | "maximal_mesh" | "single_device"))
}

/// Reads from the mesh to the end of the closing brace.
pub(super) fn read(cursor: &mut Cursor) -> Option<wire::NamedSharding> {
    let (mut sharding, mut mesh) = (wire::NamedSharding::default(), wire::Mesh::default());
    let names = read_mesh(cursor, &mut mesh)?;
    let axes = |cursor: &mut Cursor| read_set(cursor, &names).map(|set| set.axes);
    while cursor.eat(b',') {
        if cursor.eat(b'[') {
            while !cursor.eat(b']') {
                sharding.dimensions.push(read_set(cursor, &names)?);
                cursor.eat(b',');
            }
            continue;
        }
        match (cursor.word("a part of a sharding").ok()?, cursor.eat(b'=')) {
            ("device_ids", true) => read_device_ids(cursor, &mut mesh)?,
            ("replicated", true) => sharding.replicated = axes(cursor)?,
            ("replicated", false) => {}
            ("unreduced", has_value) => {
                if cursor.peek().is_ascii_alphabetic() {
                    sharding.reduction = number(&REDUCTIONS, cursor.word("a reduction").ok()?)?;
                }
                sharding.unreduced =
                    if has_value && cursor.peek() == b'{' { axes(cursor)? } else { every_axis(names.len()) };
            }
            ("manual", true) => sharding.manual = axes(cursor)?,
            ("manual", false) => sharding.manual = every_axis(names.len()),
            ("metadata", true) => drop(cursor.raw_value().ok()?),
            _ => return None,
        }
    }
    cursor.eat(b'}').then_some(wire::NamedSharding { mesh: Some(mesh), ..sharding })
}

/// Returns the names of the axes.
fn read_mesh<'a>(cursor: &mut Cursor<'a>, mesh: &mut wire::Mesh) -> Option<Vec<&'a str>> {
    let mut names = Vec::new();
    cursor.word("a mesh").ok()?;
    cursor.eat(b'[').then_some(())?;
    if cursor.eat_text("device_id=") {
        mesh.device_ids.push(cursor.unsigned().ok()?);
    }
    while !cursor.eat(b']') {
        let name = cursor.axis_name().ok().filter(|_| cursor.eat(b'='))?;
        mesh.axes.push(wire::mesh::Axis { name: name.into(), size: cursor.unsigned().ok()? });
        names.push(name);
        cursor.eat(b',');
    }
    Some(names)
}

/// Reads `(3,1,2,0)` or `([2,2]T(1,0))`.
fn read_device_ids(cursor: &mut Cursor, mesh: &mut wire::Mesh) -> Option<()> {
    let mut inside = *cursor;
    if !(inside.eat(b'(') && inside.peek() == b'[') {
        return read_list(cursor, b"()").map(|ids| mesh.device_ids = ids);
    }
    let (dimensions, permutation) = read_iota(&mut inside)?;
    (*cursor, mesh.iota) = (inside, Some(wire::mesh::Iota { dimensions, permutation }));
    cursor.eat(b')').then_some(())
}

fn read_set(cursor: &mut Cursor, names: &[&str]) -> Option<wire::named_sharding::Dim> {
    let mut set = wire::named_sharding::Dim { axes: Vec::new(), is_closed: true };
    cursor.eat(b'{').then_some(())?;
    while !cursor.eat(b'}') {
        if cursor.eat(b'?') {
            set.is_closed = false;
        } else {
            let axis = cursor.mesh_axis(names).ok()?;
            let part =
                axis.part.map(|(major, size)| wire::axis_ref::Part { major_size: major as u64, size: size as u64 });
            set.axes.push(wire::AxisRef { index: axis.index as u64, part });
        }
        cursor.eat(b',');
    }
    Some(set)
}
