//! Where ops came from in the user's program.

use smallvec::SmallVec;

use super::Name;
use crate::limits::MAX_NESTING;

pub(crate) type LocationId = u32;

/// Locations refer to one another by number, so that a long stack of calls needs no recursion to read or to drop.
#[derive(Clone, Default)]
pub(crate) enum Location {
    #[default]
    Unknown,
    File {
        path: Name,
        line: u32,
    },
    Named {
        name: Name,
        child: Option<LocationId>,
    },
    /// A callee and its caller, or the locations of ops that were merged. The first is the most telling.
    Several(SmallVec<[LocationId; 2]>),
}

#[derive(Default)]
pub(crate) struct Locations(pub(crate) Vec<Location>);

/// What a location amounts to.
#[derive(Default)]
pub(crate) struct Origin<'a> {
    pub(crate) op_type: &'a str,
    pub(crate) op_name: &'a str,
    pub(crate) source_file: &'a str,
    pub(crate) source_line: u32,
}

impl Locations {
    pub(crate) fn add(&mut self, location: Location) -> LocationId {
        self.0.push(location);
        (self.0.len() - 1) as LocationId
    }

    /// Finds the outermost name and the innermost source line.
    ///
    /// JAX writes `"jit(f)/sin"(callsite("f"("model.py":3:4) at …))`, and may wrap that in a name that ends with a
    /// colon, which is the op's type.
    pub(crate) fn origin(&self, location: Option<LocationId>) -> Origin<'_> {
        let mut origin = Origin::default();
        let mut pending: SmallVec<[LocationId; 8]> = location.into_iter().collect();
        // Damaged input can have cycles, so the number of steps is bounded.
        for _ in 0..MAX_NESTING {
            let Some(id) = pending.pop() else { break };
            match self.0.get(id as usize) {
                None | Some(Location::Unknown) => {}
                Some(Location::File { path, line }) if origin.source_file.is_empty() => {
                    (origin.source_file, origin.source_line) = (path, *line);
                    if !origin.op_name.is_empty() {
                        break;
                    }
                }
                Some(Location::File { .. }) => break,
                Some(Location::Named { name, child }) => {
                    match name.strip_suffix(':') {
                        _ if !origin.op_name.is_empty() => {}
                        Some(op_type) => origin.op_type = op_type,
                        None => origin.op_name = name,
                    }
                    pending.extend(*child);
                }
                Some(Location::Several(parts)) => pending.extend(parts.iter().take(4).rev().copied()),
            }
        }
        origin
    }
}
