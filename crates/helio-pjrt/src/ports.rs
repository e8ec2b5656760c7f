//! A program's parameters or results as PJRT counts them, which is with tokens.

use std::sync::OnceLock;

use helio::ArrayShape;
use helio::plugin::{Tiles, replicated_sharding};

use crate::abi::{Address, CountedView, View};
use crate::device::{MEMORY_KINDS, memory_kind_id};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::types::type_code;

/// Puts `None` at the positions `tokens`, which are in order, and `arrays` at the others.
pub(crate) fn with_tokens<T>(arrays: impl IntoIterator<Item = T>, tokens: &[u64]) -> Result<Vec<Option<T>>> {
    let mut all: Vec<_> = arrays.into_iter().map(Some).collect();
    for &position in tokens {
        if position > all.len() as u64 {
            return Err(Error::invalid(format!("a token cannot be at position {position} of {}", all.len())));
        }
        all.insert(position as usize, None);
    }
    Ok(all)
}

pub(crate) struct Port {
    /// The position in the executable's signature, which a token lacks.
    pub(crate) array: Option<usize>,
    pub(crate) memory_kind_id: usize,
}

pub(crate) struct Ports {
    ports: Vec<Port>,
    shapes: Vec<ArrayShape>,
    /// The serialized `OpSharding` of each port, if there are several partitions.
    shardings: Vec<Vec<u8>>,
    tables: OnceLock<Tables>,
}

/// The ports' properties as C arrays, which must live as long as the program.
#[derive(Default)]
struct Tables {
    type_codes: Vec<i32>,
    dims: Vec<usize>,
    ranks: Vec<usize>,
    layouts: Vec<&'static Layout>,
    kind_names: Vec<Address>,
    kind_lengths: Vec<usize>,
    shardings: Vec<Address>,
    sharding_lengths: Vec<usize>,
}

/// A list of lists: their number, their contents, and the length of each.
#[repr(C)]
pub(crate) struct Ragged {
    count: usize,
    contents: Address,
    lengths: Address,
}

impl Ragged {
    const ABSENT: Self = Self { count: 0, contents: Address::NULL, lengths: Address::NULL };

    fn new<T>(contents: &[T], lengths: &[usize]) -> Self {
        Self { count: lengths.len(), contents: Address::of(contents), lengths: Address::of(lengths) }
    }
}

impl Ports {
    pub(crate) fn new(shapes: &[ArrayShape], tokens: &[u64], memory_kinds: &[String]) -> Result<Self> {
        let port = |(position, array)| {
            let memory_kind_id = memory_kinds.get(position).map_or(Ok(0), |kind: &String| memory_kind_id(kind))?;
            Ok(Port { array, memory_kind_id })
        };
        let ports = with_tokens(0..shapes.len(), tokens)?.into_iter().enumerate().map(port).collect::<Result<_>>()?;
        Ok(Self { ports, shapes: shapes.to_vec(), shardings: Vec::new(), tables: OnceLock::new() })
    }

    pub(crate) fn with_tiles(self, tiles: &[Tiles]) -> Self {
        let of_array = |array: usize| tiles[array].to_sharding().to_proto();
        Self {
            shardings: self.iter().map(|port| port.array.map_or_else(replicated_sharding, of_array)).collect(),
            ..self
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.ports.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter()
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.shapes.iter().map(ArrayShape::size_bytes).fold(0, usize::saturating_add)
    }

    fn tables(&self) -> &Tables {
        self.tables.get_or_init(|| {
            let mut tables = Tables::default();
            for port in &self.ports {
                let (shape, kind) = (port.array.map(|array| &self.shapes[array]), MEMORY_KINDS[port.memory_kind_id]);
                let dims = shape.map_or(&[][..], ArrayShape::dims);
                tables.type_codes.push(type_code(shape.map(ArrayShape::element_type)));
                tables.dims.extend(dims);
                tables.ranks.push(dims.len());
                tables.layouts.push(Layout::of_rank(dims.len()));
                tables.kind_names.push(Address::of(kind));
                tables.kind_lengths.push(kind.len());
            }
            (tables.shardings, tables.sharding_lengths) =
                self.shardings.iter().map(|proto| (Address::of(&proto[..]), proto.len())).unzip();
            tables
        })
    }

    pub(crate) fn type_codes(&self) -> View {
        View::of(&self.tables().type_codes)
    }

    pub(crate) fn dims(&self) -> Ragged {
        Ragged::new(&self.tables().dims, &self.tables().ranks)
    }

    pub(crate) fn layouts(&self) -> CountedView {
        CountedView::of(&self.tables().layouts)
    }

    pub(crate) fn shardings(&self) -> Ragged {
        match self.shardings.is_empty() {
            true => Ragged::ABSENT,
            false => Ragged::new(&self.tables().shardings, &self.tables().sharding_lengths),
        }
    }

    pub(crate) fn memory_kinds(&self) -> Ragged {
        Ragged::new(&self.tables().kind_names, &self.tables().kind_lengths)
    }
}
