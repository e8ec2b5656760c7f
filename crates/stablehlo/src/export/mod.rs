//! Reads the bytes of `jax.export`'s `Exported.serialize()`: a FlatBuffer that holds a portable artifact, and describes
//! the Python function's arguments and results.

mod flatbuffer;

use std::ops::Range;

use hlo_ir::ElementType;

use self::flatbuffer::Table;
use crate::error::{Error, Result, bail, ensure};
use crate::limits::{Budget, check_nesting};
use crate::size::Size;

/// The numbers of the fields of each kind of table.
mod exported {
    pub(super) const VERSION: usize = 0;
    pub(super) const FUNCTION_NAME: usize = 1;
    pub(super) const IN_TREE: usize = 2;
    pub(super) const IN_AVALS: usize = 3;
    pub(super) const OUT_TREE: usize = 4;
    pub(super) const PLATFORMS: usize = 9;
    pub(super) const MODULE: usize = 13;
    pub(super) const KEPT_ARGUMENTS: usize = 15;
    pub(super) const UNIQUE_AVALS: usize = 19;
    pub(super) const IN_AVAL_INDICES: usize = 22;
}

mod tree {
    pub(super) const KIND: usize = 0;
    pub(super) const CHILDREN: usize = 1;
    pub(super) const KEYS: usize = 2;
    /// The kind of a node that is an array.
    pub(super) const LEAF: u8 = 0;
}

mod aval {
    pub(super) const SHAPE: usize = 1;
    pub(super) const DTYPE: usize = 2;
}

pub(crate) struct Export {
    /// Where the portable artifact is.
    pub(crate) module: Range<usize>,
    pub(crate) platforms: Vec<String>,
    /// The leaves of the arguments, keyword arguments last.
    pub(crate) arguments: Vec<Argument>,
    /// The leaves that the module takes. JAX leaves out those that it does not use.
    pub(crate) kept: Vec<usize>,
    /// The path to each leaf of the result, such as `['loss']`.
    pub(crate) result_paths: Vec<String>,
}

pub(crate) struct Argument {
    pub(crate) root: Root,
    /// The path from the Python argument to this leaf, such as `['layers'][0]`.
    pub(crate) path: String,
    pub(crate) element_type: Option<ElementType>,
    pub(crate) sizes: Vec<Size>,
}

/// An argument of the Python function.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Root {
    Position(usize),
    Keyword(String),
}

/// The file has no magic number, so this looks for a root table with the fields of an export. Those come first in the
/// file, so a truncated export is recognized too.
pub(crate) fn is_export(bytes: &[u8]) -> bool {
    use exported::*;
    let has_fields =
        |root: Table| [VERSION, FUNCTION_NAME, IN_TREE, OUT_TREE, PLATFORMS, MODULE].iter().all(|&n| root.has(n));
    matches!(bytes, [first, 0, 0, 0, ..] if first % 4 == 0) && Table::root(bytes).is_ok_and(has_fields)
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Export> {
    let root = Table::root(bytes)?;
    let mut reader = Reader { budget: Budget::for_expansion(bytes.len()) };
    let leaves = reader.arguments(root.table(exported::IN_TREE)?)?;
    // Later versions store each distinct shape once.
    let (unique, indices) = (root.tables(exported::UNIQUE_AVALS)?, root.indices(exported::IN_AVAL_INDICES, 4)?);
    let avals = match indices.is_empty() {
        true => Some(root.tables(exported::IN_AVALS)?),
        false => indices.iter().map(|&index| unique.get(index).copied()).collect(),
    };
    let Some(avals) = avals.filter(|avals| avals.len() == leaves.len()) else {
        bail!("the export does not have a shape for each of its {} arguments", leaves.len());
    };
    let arguments = leaves.into_iter().zip(avals).map(|((root, path), aval)| reader.argument(root, path, aval));
    let arguments = arguments.collect::<Result<Vec<_>>>()?;
    let kept = root.indices(exported::KEPT_ARGUMENTS, 2)?;
    let is_ordered = kept.is_sorted_by(|a, b| a < b) && kept.last().is_none_or(|&last| last < arguments.len());
    ensure!(is_ordered, "the export keeps arguments that it does not have");
    let mut result_paths = Vec::new();
    reader.paths(root.table(exported::OUT_TREE)?, String::new(), 0, &mut result_paths)?;
    let platforms = reader.strings(root, exported::PLATFORMS)?;
    Ok(Export { module: root.vector(exported::MODULE, 1)?, platforms, arguments, kept, result_paths })
}

/// Tables and strings may be shared, so each use of one is counted.
struct Reader {
    budget: Budget,
}

impl Reader {
    /// What a string or a node costs besides its characters, in bytes of memory.
    const OVERHEAD: usize = 64;

    fn strings(&mut self, table: Table, field: usize) -> Result<Vec<String>> {
        let string = |bytes: &[u8]| {
            self.budget.spend(Self::OVERHEAD + bytes.len())?;
            String::from_utf8(bytes.to_vec()).map_err(|_| Error::invalid("a name in the export is not UTF-8"))
        };
        table.strings(field)?.into_iter().map(string).collect()
    }

    /// The tree is a pair: a tuple of the positional arguments, and a dictionary of the others.
    fn arguments(&mut self, pair: Table) -> Result<Vec<(Root, String)>> {
        let [positional, keywords] = pair.tables(tree::CHILDREN)?[..] else {
            bail!("the export's arguments are not a pair of a tuple and a dictionary");
        };
        let positional = positional.tables(tree::CHILDREN)?.into_iter().zip((0..).map(Root::Position));
        let names = self.strings(keywords, tree::KEYS)?.into_iter().map(Root::Keyword);
        let mut leaves = Vec::new();
        for (node, root) in positional.chain(keywords.tables(tree::CHILDREN)?.into_iter().zip(names)) {
            let mut paths = Vec::new();
            self.paths(node, String::new(), 0, &mut paths)?;
            if let Root::Keyword(name) = &root {
                self.budget.spend(name.len().saturating_mul(paths.len()))?;
            }
            leaves.extend(paths.into_iter().map(|path| (root.clone(), path)));
        }
        Ok(leaves)
    }

    /// Adds the path to each leaf under `node`, spelled as `jax.tree_util.keystr` does.
    fn paths(&mut self, node: Table, path: String, depth: usize, paths: &mut Vec<String>) -> Result<()> {
        check_nesting(depth)?;
        self.budget.spend(Self::OVERHEAD + path.len())?;
        if node.byte(tree::KIND)? == tree::LEAF {
            paths.push(path);
            return Ok(());
        }
        let keys = self.strings(node, tree::KEYS)?;
        for (position, child) in node.tables(tree::CHILDREN)?.into_iter().enumerate() {
            let path =
                keys.get(position).map_or_else(|| format!("{path}[{position}]"), |key| format!("{path}['{key}']"));
            self.paths(child, path, depth + 1, paths)?;
        }
        Ok(())
    }

    fn argument(&mut self, root: Root, path: String, aval: Table) -> Result<Argument> {
        use ElementType::*;
        const DTYPES: [ElementType; 27] = [
            Pred,
            S8,
            S16,
            S32,
            S64,
            U8,
            U16,
            U32,
            U64,
            F16,
            F32,
            F64,
            C64,
            C128,
            BF16,
            S4,
            U4,
            F8E4M3B11FNUZ,
            F8E4M3FN,
            F8E4M3FNUZ,
            F8E5M2,
            F8E5M2FNUZ,
            /* JAX's `float0` */ Pred,
            F8E4M3,
            F8E3M4,
            F8E8M0FNU,
            F4E2M1FN,
        ];
        let mut sizes: Vec<_> = self.strings(aval, aval::SHAPE)?.into_iter().map(Size::new).collect();
        // A random key is stored as a last dimension of words: two for Threefry, and four for the others.
        let (element_type, key_words) = match aval.byte(aval::DTYPE)? {
            27 => (Some(U32), Some(2)),
            28 | 29 => (Some(U32), Some(4)),
            code => (DTYPES.get(usize::from(code)).copied(), None),
        };
        sizes.extend(key_words.map(Size::new));
        Ok(Argument { root, path, element_type, sizes })
    }
}
