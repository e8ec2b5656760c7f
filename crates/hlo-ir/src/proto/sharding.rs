//! Shardings, between the text that an instruction keeps and the wire.

use super::named_sharding;
use super::{Result, invalid, numbers, wire};
use crate::limits::MAX_NESTING;
use crate::text::Cursor;

/// Indexed by the kind's number. Tuples and tilings have no word.
const KINDS: [&str; 7] = ["replicated", "maximal", "", "", "manual", "unknown", "unreduced"];
const MAXIMAL: u32 = 1;
const TUPLE: u32 = 2;
const TILED: u32 = 3;

/// Indexed by the number of the group's kind.
const GROUP_KINDS: [&str; 2] = ["shard_as", "shard_like"];

/// The `op_type` of the metadata whose `op_name` says how an unreduced array is still to be reduced, if not by a sum.
const REDUCTION_KEY: &str = "sdy::reduction_op";
const OTHER_REDUCTIONS: [&str; 2] = ["MAX", "MIN"];

fn reduction_metadata(name: &str) -> String {
    format!("op_type={REDUCTION_KEY:?} op_name={name:?}")
}

/// The word for the value `number` of an enum.
pub(super) fn word(words: &[&'static str], number: u32) -> Result<&'static str> {
    let word = words.get(number as usize).copied().filter(|word| !word.is_empty());
    word.ok_or_else(|| invalid(format!("the sharding has the unknown value {number}")))
}

pub(super) fn number(words: &[&str], word: &str) -> Option<u32> {
    words.iter().position(|&known| known == word).map(|number| number as u32)
}

pub(super) fn list(numbers: &[u64]) -> String {
    numbers.iter().map(u64::to_string).collect::<Vec<_>>().join(",")
}

pub(super) fn read_list(cursor: &mut Cursor, brackets: &[u8; 2]) -> Option<Vec<u64>> {
    cursor.numbers(brackets).ok().map(|list| numbers(&list))
}

/// The dimensions and the permutation of `[4,2]T(1,0)`.
pub(super) fn read_iota(cursor: &mut Cursor) -> Option<(Vec<u64>, Vec<u64>)> {
    let dimensions = read_list(cursor, b"[]")?;
    let permutation = if cursor.eat(b'T') { read_list(cursor, b"()")? } else { (0..dimensions.len() as u64).collect() };
    Some((dimensions, permutation))
}

pub(super) fn to_text(sharding: &wire::Sharding) -> Result<String> {
    if let Some(named) = &sharding.named {
        return Ok(format!("{{{}}}", named_sharding::to_text(named)?));
    }
    let mut text = match sharding.kind {
        TUPLE => sharding.elements.iter().map(to_text).collect::<Result<Vec<_>>>()?.join(", "),
        MAXIMAL => format!("maximal device={}", list(&sharding.devices)),
        TILED if sharding.iota_dimensions.is_empty() => {
            format!("devices=[{}]{}", list(&sharding.tiles), list(&sharding.devices))
        }
        TILED => format!("devices=[{}]<=[{}]", list(&sharding.tiles), list(&sharding.iota_dimensions)),
        other => word(&KINDS, other)?.to_owned(),
    };
    if !sharding.iota_permutation.is_sorted() {
        text += &format!("T({})", list(&sharding.iota_permutation));
    }
    if sharding.last_tile_dim_replicate {
        text += " last_tile_dim_replicate";
    }
    if !sharding.last_tile_kinds.is_empty() {
        let kinds = sharding.last_tile_kinds.iter().map(|&kind| word(&KINDS, kind)).collect::<Result<Vec<_>>>()?;
        text += &format!(" last_tile_dims={{{}}}", kinds.join(", "));
    }
    if sharding.is_in_group {
        text += &format!(" {} {}", word(&GROUP_KINDS, sharding.group_kind)?, sharding.group_id);
    }
    let is_named =
        |name: &&str| sharding.metadata.iter().any(|entry| entry.op_type == REDUCTION_KEY && entry.op_name == *name);
    if let Some(name) = OTHER_REDUCTIONS.into_iter().find(is_named) {
        text += &format!(" metadata={{{}}}", reduction_metadata(name));
    }
    Ok(format!("{{{text}}}"))
}

/// `None` for text that is no sharding.
pub(super) fn from_text(text: &str) -> Option<wire::Sharding> {
    read(&mut Cursor::new(text), 0)
}

fn read(cursor: &mut Cursor, depth: usize) -> Option<wire::Sharding> {
    let kind_number = |word: &str| number(&KINDS, word);
    let mut sharding = wire::Sharding { kind: TUPLE, ..Default::default() };
    (depth < MAX_NESTING && cursor.eat(b'{')).then_some(())?;
    if named_sharding::is_next(*cursor) {
        return Some(wire::Sharding { named: Some(named_sharding::read(cursor)?), ..Default::default() });
    }
    while !cursor.eat(b'}') {
        if cursor.peek() == b'{' {
            sharding.elements.push(read(cursor, depth + 1)?);
            cursor.eat(b',');
            continue;
        }
        match (cursor.word("a sharding").ok()?, cursor.eat(b'=')) {
            ("device", true) => (sharding.tiles, sharding.devices) = (vec![1], vec![cursor.unsigned().ok()?]),
            ("devices", true) => {
                (sharding.kind, sharding.tiles) = (TILED, read_list(cursor, b"[]")?);
                if cursor.eat_text("<=") {
                    (sharding.iota_dimensions, sharding.iota_permutation) = read_iota(cursor)?;
                }
                while cursor.peek().is_ascii_digit() {
                    sharding.devices.push(cursor.unsigned().ok()?);
                    cursor.eat(b',');
                }
            }
            ("last_tile_dim_replicate", false) => sharding.last_tile_dim_replicate = true,
            ("last_tile_dims", true) => {
                sharding.last_tile_kinds = cursor.list(|cursor| cursor.choice("a kind", kind_number)).ok()?
            }
            ("metadata", true) => {
                let text = cursor.raw_value().ok()?;
                let named = OTHER_REDUCTIONS.into_iter().find(|name| text.contains(&reduction_metadata(name)));
                sharding.metadata.extend(named.map(|name| wire::Metadata {
                    op_type: REDUCTION_KEY.into(),
                    op_name: name.into(),
                    ..Default::default()
                }));
            }
            (word, _) if let Some(kind) = number(&GROUP_KINDS, word) => {
                (sharding.is_in_group, sharding.group_kind, sharding.group_id) = (true, kind, cursor.unsigned().ok()?)
            }
            (word, _) => sharding.kind = kind_number(word)?,
        }
    }
    Some(sharding)
}
