//! The graph in which a computation is simplified. Its loops and branches are nested scopes, whose nodes may use the
//! nodes of the scopes around them.

use std::hash::BuildHasher;
use std::ops::Index;
use std::sync::Arc;

use hlo_ir::{Annotations, ArrayShape, InstrId, Instruction, Literal, Op, Operands, Shape};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::bounds::Bounds;
use crate::log::log_decision;

pub(super) type ScopeId = usize;

pub(super) const OUTERMOST: ScopeId = 0;

#[derive(Default)]
pub(super) struct Scope {
    /// How many scopes surround this one.
    depth: usize,
    /// The outermost scope to which this scope's nodes may be hoisted. Work may move out of a loop, but not out of a
    /// branch, which might never be taken.
    hoist_limit: ScopeId,
    /// In the condition or the body of a loop, the placeholder nodes for the loop's variables.
    pub(super) carried: Vec<InstrId>,
    pub(super) results: Vec<InstrId>,
}

/// The scopes of a `while`, whose operands are the initial values of its variables, or of a `conditional`, whose
/// only operand is the selector. Either yields a flat tuple.
pub(super) enum Control {
    Loop { condition: ScopeId, body: ScopeId },
    Branches(Vec<ScopeId>),
}

pub(super) struct Graph {
    /// The nodes in dependency order. Operands are indices into this list.
    pub(super) nodes: Vec<Instruction>,
    pub(super) scope_of: Vec<ScopeId>,
    pub(super) scopes: Vec<Scope>,
    pub(super) controls: FxHashMap<InstrId, Control>,
    /// The nodes that stay even if nothing uses them.
    pub(super) pinned: Vec<InstrId>,
    pub(super) known_bounds: FxHashMap<InstrId, Bounds>,
    /// Float sums that are known not to be -0, so that adding +0 to them changes nothing.
    pub(super) never_negative_zero: FxHashSet<InstrId>,
    /// Dots with several users. Swapping the operands of such a dot for one user would compute the product twice.
    pub(super) shared_dots: FxHashSet<InstrId>,
    /// Updated arrays that have several users.
    pub(super) shared_updates: FxHashSet<InstrId>,
    /// The name and annotations that new nodes take.
    pub(super) origin: (Arc<str>, Option<Arc<Annotations>>),
    open_scopes: Vec<ScopeId>,
    by_hash: FxHashMap<u64, InstrId>,
}

impl Index<InstrId> for Graph {
    type Output = Instruction;

    fn index(&self, id: InstrId) -> &Instruction {
        &self.nodes[id.index()]
    }
}

impl Graph {
    pub(super) fn new(name: &Arc<str>) -> Self {
        Self {
            nodes: Vec::new(),
            scope_of: Vec::new(),
            scopes: vec![Scope::default()],
            controls: FxHashMap::default(),
            pinned: Vec::new(),
            known_bounds: FxHashMap::default(),
            never_negative_zero: FxHashSet::default(),
            shared_dots: FxHashSet::default(),
            shared_updates: FxHashSet::default(),
            origin: (name.clone(), None),
            open_scopes: vec![OUTERMOST],
            by_hash: FxHashMap::default(),
        }
    }

    /// Logs a decision about `op`, which is, or was made for, the instruction that is being imported.
    pub(super) fn log(&self, decision: &str, op: &Op, reason: &'static str) {
        log_decision!("simplify", self.origin.0, decision, reason, op = op.name());
    }

    /// Tries a rewrite of `op`, and logs the reason if it applies.
    pub(super) fn rule(
        &mut self,
        op: &Op,
        reason: &'static str,
        rewrite: impl FnOnce(&mut Self) -> Option<InstrId>,
    ) -> Option<InstrId> {
        rewrite(self).inspect(|_| self.log("rewritten", op, reason))
    }

    fn current_scope(&self) -> ScopeId {
        *self.open_scopes.last().expect("the outermost scope stays open")
    }

    pub(super) fn is_in_loop(&self) -> bool {
        self.open_scopes.iter().any(|&scope| self.scopes[scope].hoist_limit != scope)
    }

    pub(super) fn open_loop_scope(&mut self) {
        self.open_scope(self.scopes[self.current_scope()].hoist_limit);
    }

    pub(super) fn open_branch_scope(&mut self) {
        self.open_scope(self.scopes.len());
    }

    fn open_scope(&mut self, hoist_limit: ScopeId) {
        self.scopes.push(Scope { depth: self.open_scopes.len(), hoist_limit, ..Scope::default() });
        self.open_scopes.push(self.scopes.len() - 1);
    }

    pub(super) fn close_scope(&mut self, carried: Vec<InstrId>, results: Vec<InstrId>) -> ScopeId {
        let id = self.open_scopes.pop().expect("a scope is open");
        (self.scopes[id].carried, self.scopes[id].results) = (carried, results);
        id
    }

    /// Adds a node to the current scope, without sharing or hoisting it.
    pub(super) fn add_unique(&mut self, op: Op, operands: Operands, shape: Shape) -> InstrId {
        self.add_in(self.current_scope(), op, operands, shape)
    }

    fn add_in(&mut self, scope: ScopeId, op: Op, operands: Operands, shape: Shape) -> InstrId {
        let (name, annotations) = self.origin.clone();
        self.nodes.push(Instruction { name, op, operands, shape, annotations });
        self.scope_of.push(scope);
        InstrId::new(self.nodes.len() - 1)
    }

    /// The outermost scope that can hold a node with these operands. Of two open scopes, the inner has the greater id.
    pub(super) fn scope_for(&self, operands: &[InstrId]) -> ScopeId {
        let limit = self.scopes[self.current_scope()].hoist_limit;
        operands.iter().map(|operand| self.scope_of[operand.index()]).fold(limit, usize::max)
    }

    /// Returns an equal node if the current scope can use one. Otherwise adds the node to the outermost scope that its
    /// operands allow.
    pub(super) fn add_shared(&mut self, op: Op, operands: Operands, shape: Shape) -> InstrId {
        let hash = FxBuildHasher.hash_one((&op, &operands, &shape));
        if let Some(&known) = self.by_hash.get(&hash) {
            let (node, scope) = (&self[known], self.scope_of[known.index()]);
            let is_visible = self.open_scopes.get(self.scopes[scope].depth) == Some(&scope);
            if is_visible && node.op == op && node.operands == operands && node.shape == shape {
                if !operands.is_empty() {
                    self.log("shared", &op, "an equal value has been computed already");
                }
                return known;
            }
        }
        let scope = self.scope_for(&operands);
        if scope != self.current_scope() && !operands.is_empty() {
            self.log("hoisted", &op, "no operand changes in the loop");
        }
        let id = self.add_in(scope, op, operands, shape);
        self.by_hash.insert(hash, id);
        if let Some(bounds) = self.derive_bounds(id) {
            self.set_bounds(id, bounds);
        }
        id
    }

    /// Adds an array in the simplest form that the rules find.
    pub(super) fn add(&mut self, op: Op, operands: &[InstrId], shape: ArrayShape) -> InstrId {
        if shape.element_count() == 0 {
            self.log("rewritten", &op, "an empty array is a constant");
            return self.constant(Literal::from_bytes(&shape, Vec::new()).expect("the shape is empty"));
        }
        let simpler = match &op {
            Op::Constant(literal) => return self.constant(Literal::clone(literal)),
            op if hlo_indexing::is_elementwise(op) => self.simplify_elementwise(op, operands, &shape),
            op => self.simplify_movement(op, operands, &shape),
        };
        simpler
            .or_else(|| self.rule(&op, "all its operands are constants", |graph| graph.fold(&op, operands, &shape)))
            .unwrap_or_else(|| self.add_shared(op, operands.into(), shape.into()))
    }

    pub(super) fn constant(&mut self, literal: Literal) -> InstrId {
        let (shape, bytes) = (literal.shape().clone(), literal.bytes());
        let element_bytes = shape.element_type().size_bytes();
        let can_splat = shape.rank() > 0 && !bytes.is_empty() && !shape.element_type().is_complex();
        if can_splat && bytes[element_bytes..] == bytes[..bytes.len() - element_bytes] {
            let scalar = Literal::from_bytes(&ArrayShape::scalar(shape.element_type()), bytes.slice(..element_bytes));
            let scalar = self.constant(scalar.expect("one element makes a scalar"));
            return self.splat(scalar, &shape);
        }
        self.add_shared(Op::Constant(Box::new(literal)), Operands::new(), shape.into())
    }

    pub(super) fn splat(&mut self, scalar: InstrId, shape: &ArrayShape) -> InstrId {
        match shape.rank() {
            0 => scalar,
            _ => self.add_shared(
                Op::Broadcast { dimensions: [].into_iter().collect() },
                [scalar][..].into(),
                shape.clone().into(),
            ),
        }
    }

    /// If `id` is a scalar or a broadcast of one, returns that scalar.
    pub(super) fn as_splat(&self, id: InstrId) -> Option<InstrId> {
        match &self[id].op {
            Op::Broadcast { dimensions } if dimensions.is_empty() => Some(self[id].operands[0]),
            _ => self[id].shape.as_array()?.dims().is_empty().then_some(id),
        }
    }

    /// If `id` is a scalar constant or a broadcast of one, and is not complex, returns that constant.
    pub(super) fn as_uniform(&self, id: InstrId) -> Option<&Literal> {
        match &self[self.as_splat(id)?].op {
            Op::Constant(literal) if !literal.shape().element_type().is_complex() => Some(literal),
            _ => None,
        }
    }
}
