//! Layouts, and PJRT's extension that reports them. Every array of Helio's is row-major.
//!
//! Without the extension, JAX would fetch and parse each optimized module to learn that.

use std::sync::Arc;

use helio::ArrayShape;
use helio::plugin::MAX_RANK;

use crate::abi::{
    Address, Extension, Function, Handle, Header, List, Out, OwnedBytes, View, act, arguments, functions, get, missing,
};
use crate::buffer::Buffer;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::program::Program;
use crate::shardings;

const TILED: i32 = 0;
const STRIDED: i32 = 1;

/// Each end of this is the `minor_to_major` of a row-major array.
static DESCENDING: [i64; MAX_RANK] = {
    let (mut dims, mut position) = ([0; MAX_RANK], 0);
    while position < MAX_RANK {
        dims[position] = (MAX_RANK - 1 - position) as i64;
        position += 1;
    }
    dims
};

fn minor_to_major(rank: usize) -> &'static [i64] {
    &DESCENDING[MAX_RANK - rank..]
}

/// The strides saturate, which happens only if another dimension is empty.
pub(crate) fn row_major_strides(shape: &ArrayShape) -> Vec<isize> {
    let (mut strides, mut stride) = (vec![0; shape.rank()], shape.element_type().size_bytes() as isize);
    for (dimension, &size) in shape.dims().iter().enumerate().rev() {
        (strides[dimension], stride) = (stride, stride.saturating_mul(size as isize));
    }
    strides
}

pub(crate) fn is_row_major(shape: &ArrayShape, strides_bytes: &[isize]) -> bool {
    let mut strides = strides_bytes.iter().zip(row_major_strides(shape)).zip(shape.dims());
    strides.all(|((&stride, expected), &size)| stride == expected || size == 1)
}

/// Checks a layout that a program asks for, such as `{1,0}`. A word such as `auto` leaves the choice to the compiler.
pub(crate) fn require_row_major(requested: &str) -> Result<()> {
    let Some(dims) = requested.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else { return Ok(()) };
    let mut major_to_minor = dims.rsplit(',').filter(|dim| !dim.is_empty()).enumerate();
    if major_to_minor.all(|(position, dim)| dim.trim().parse() == Ok(position)) {
        return Ok(());
    }
    Err(Error::unimplemented(format!("Helio stores arrays in row-major order, and the program asks for {requested}")))
}

/// A `PJRT_Buffer_MemoryLayout`. `numbers` are the dimensions from minor to major if it is tiled, and otherwise strides,
/// in which case the fields about tiles are unset. XLA does not fill in the sizes in the headers.
#[repr(C)]
pub(crate) struct MemoryLayout<N = List<i64>> {
    headers: [Header; 2],
    numbers: N,
    tiles: [Address; 2],
    tile_count: usize,
    kind: i32,
}

impl MemoryLayout {
    pub(crate) fn strides_bytes(&self, shape: &ArrayShape) -> Result<Vec<isize>> {
        let numbers = self.numbers.get()?;
        let misfit = || Error::invalid(format!("the layout {numbers:?} does not fit {shape}"));
        if numbers.len() != shape.rank() {
            return Err(misfit());
        }
        match self.kind {
            STRIDED => return Ok(numbers.iter().map(|&stride| stride as isize).collect()),
            TILED if self.tile_count == 0 => {}
            _ => return Err(Error::unimplemented("Helio has no tiled layouts")),
        }
        let (mut strides, mut stride) = (vec![0; shape.rank()], shape.element_type().size_bytes() as isize);
        for &dimension in numbers {
            *strides.get_mut(dimension as usize).filter(|stride| **stride == 0).ok_or_else(misfit)? = stride;
            stride *= shape.dims()[dimension as usize] as isize;
        }
        Ok(strides)
    }
}

arguments! {
    BufferLayout { buffer: Handle<Buffer>, layout: Out<MemoryLayout<View>> }
    DefaultLayout { _client: Handle<Arc<Client>>, _type_code: i32, dims: List<i64>, layout: Out<&'static Layout> }
}

pub(crate) fn of_buffer(args: &mut BufferLayout) -> Result<()> {
    type Reported = MemoryLayout<View>;
    let kind_offset = std::mem::offset_of!(Reported, kind);
    let headers = [kind_offset + size_of::<i32>(), kind_offset - size_of::<Header>()].map(Header::new);
    let numbers = View::of(minor_to_major(args.buffer.get()?.rank()));
    args.layout.finish(Reported { headers, numbers, tiles: [Address::NULL; 2], tile_count: 0, kind: TILED })
}

/// The extension's layout, which is known by its rank. There is one of each, so destroying it does nothing.
#[repr(transparent)]
pub(crate) struct Layout(i64);

impl Layout {
    pub(crate) fn of_rank(rank: usize) -> &'static Self {
        static LAYOUTS: [Layout; MAX_RANK + 1] = {
            let (mut layouts, mut rank) = ([const { Layout(0) }; MAX_RANK + 1], 0);
            while rank <= MAX_RANK {
                layouts[rank] = Layout(rank as i64);
                rank += 1;
            }
            layouts
        };
        &LAYOUTS[rank]
    }

    /// The layout as HLO's text has it, such as `{1,0}`.
    fn serialize(&self) -> OwnedBytes {
        let dims: Vec<_> = minor_to_major(self.0 as usize).iter().map(i64::to_string).collect();
        OwnedBytes::new(format!("{{{}}}", dims.join(",")).into())
    }
}

fn default_layout(args: &mut DefaultLayout) -> Result<()> {
    match args.dims.get()?.len() {
        rank @ ..=MAX_RANK => args.layout.finish(Layout::of_rank(rank)),
        rank => Err(Error::invalid(format!("an array has at most {MAX_RANK} dimensions, not {rank}"))),
    }
}

functions! {
    PJRT_Layouts_MemoryLayout_Destroy: act(|_: &Layout| Ok(())),
    PJRT_Layouts_MemoryLayout_Serialize: get(Layout::serialize),
    PJRT_Layouts_PJRT_Client_GetDefaultLayout: default_layout,
    PJRT_Layouts_PJRT_Buffer_MemoryLayout: get(|buffer: &Buffer| Layout::of_rank(buffer.rank())),
    PJRT_Layouts_PJRT_Topology_GetDefaultLayout: missing,
    PJRT_Layouts_PJRT_Executable_GetOutputLayouts: get(|program: &Arc<Program>| program.results.layouts()),
    PJRT_Layouts_PJRT_Executable_GetParameterLayouts: get(|program: &Arc<Program>| program.parameters.layouts()),
}

pub(crate) static EXTENSION: Extension<[Function; FUNCTIONS.len()]> =
    Extension::new(4, Address::of(&shardings::EXTENSION), FUNCTIONS);

#[cfg(test)]
pub(crate) fn layout() -> crate::tests::Layout {
    crate::tests::layout!(PJRT_Buffer_MemoryLayout = MemoryLayout: headers, kind)
}
