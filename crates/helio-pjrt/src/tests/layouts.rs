//! Compares Helio's declarations with the layouts that a C compiler gives the real ones.

use crate::abi::Arguments;
use crate::error::Result;
use crate::{abi, api, device, error, execute, ffi, loaded, profiler, program, shardings};

pub(crate) struct Layout {
    pub(crate) name: &'static str,
    pub(crate) offsets: Vec<usize>,
    /// The ends of the last field that a caller must have, and of the last that Helio knows.
    pub(crate) ends: [usize; 2],
}

impl Layout {
    pub(crate) fn of<A: Arguments>(name: &'static str) -> Self {
        Self { name, offsets: A::offsets(), ends: [A::MIN_SIZE_BYTES, A::SIZE_BYTES] }
    }

    pub(crate) fn of_handler<A: Arguments>(name: &'static str, _: impl FnOnce(&mut A) -> Result<()>) -> Self {
        Self::of::<A>(name)
    }
}

/// The layout of a struct that is not one of arguments.
macro_rules! layout {
    ($name:ident = $type:ty: $($field:ident),*) => {{
        let offsets = vec![$(std::mem::offset_of!($type, $field)),*];
        $crate::tests::Layout { name: stringify!($name), offsets, ends: [size_of::<$type>(); 2] }
    }};
}
pub(crate) use layout;

/// Each struct's name, and the start and the end of each of its fields.
fn expected() -> Vec<(&'static str, Vec<[usize; 2]>)> {
    let field = |text: &str| {
        let (offset, size) = text.split_once('+').unwrap();
        let offset: usize = offset.parse().unwrap();
        [offset, offset + size.parse::<usize>().unwrap()]
    };
    let lines = include_str!("layouts.txt").lines().filter(|line| !line.starts_with('#'));
    lines
        .map(|line| line.split_once(' ').unwrap())
        .map(|(name, fields)| (name, fields.split(' ').map(field).collect()))
        .collect()
}

fn assert_starts_match(layout: &Layout, fields: &[[usize; 2]]) {
    for offset in &layout.offsets {
        assert!(fields.iter().any(|field| field[0] == *offset), "{} has no field at {offset}", layout.name);
    }
}

#[test]
fn the_tables_have_every_function_in_its_place_with_the_right_arguments() {
    let tables = [
        api::layouts(),
        crate::layout::layouts(),
        shardings::layouts(),
        ffi::registry::layouts(),
        profiler::layouts(),
        ffi::services::layouts(),
    ];
    assert_eq!(tables[0].len(), 138);
    for (layout, (name, fields)) in tables.iter().flatten().zip(expected()) {
        assert_eq!(layout.name, name);
        assert_starts_match(layout, &fields);
        let [oldest, newest] = layout.ends;
        assert!(fields.iter().any(|field| field[1] == oldest), "no field of {name} ends at {oldest}");
        // A function that is not implemented reads only the header.
        assert!(layout.offsets.is_empty() || newest == fields[fields.len() - 1][1], "{name} ends at {newest}");
    }
}

#[test]
fn the_other_structs_match() {
    let expected = expected();
    let fields_of = |name| &expected.iter().find(|entry| entry.0 == name).unwrap().1;
    let structs = [
        vec![api::layout(), error::layout(), device::layout(), crate::layout::layout(), program::layout()],
        vec![Layout::of::<loaded::Source>("PJRT_Program"), ffi::services::layout()],
        abi::layouts(),
        ffi::layouts(),
    ];
    for layout in structs.iter().flatten() {
        let fields = fields_of(layout.name);
        assert_starts_match(layout, fields);
        assert_eq!(layout.ends[1], fields[fields.len() - 1][1].next_multiple_of(8), "{}", layout.name);
    }
    // Helio declares only the start of the options.
    let options = Layout::of::<execute::Options>("PJRT_ExecuteOptions");
    assert_starts_match(&options, fields_of(options.name));
    assert_eq!(options.ends, [52, 80]);
}
