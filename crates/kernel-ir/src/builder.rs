//! Builds a [`Function`], sharing repeated pure instructions as it goes so that LLVM needs no passes.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::{
    Access, Bound, Cast, Coordinate, Function, Inst, MatrixType, Memory, Pointer, Scalar, Type, Value, ValueId,
};

/// What the arithmetic of a kernel may assume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    /// Whether [`Value::mul_add`] rounds once. Otherwise it rounds twice, which gives the same bits on every target.
    pub fuse_multiply_add: bool,
    /// Whether results of narrow float types may stay unrounded in `f32`.
    pub excess_precision: bool,
    /// Whether the target converts between `f16` and `f32` in hardware.
    pub half_conversions: bool,
    /// Whether the runtime provides the [`Library`](crate::Library) functions and the remainder of floats. Otherwise
    /// they are computed inline.
    pub has_library: bool,
}

#[derive(Default)]
struct State {
    function: Function,
    available: FxHashMap<(Inst, Type), ValueId>,
}

pub struct Builder {
    arithmetic: Arithmetic,
    state: RefCell<State>,
}

const NO_VALUE: Type = Type { scalar: Scalar::Bool, lanes: 1 };

impl Builder {
    pub fn new(arithmetic: Arithmetic) -> Self {
        Self { arithmetic, state: RefCell::default() }
    }

    pub fn arithmetic(&self) -> Arithmetic {
        self.arithmetic
    }

    pub fn finish(self) -> Function {
        crate::hoist::hoist(self.state.into_inner().function)
    }

    fn append(&self, inst: Inst, ty: Type) -> Value<'_> {
        let body = &mut self.state.borrow_mut().function.body;
        body.push((inst, ty));
        Value { builder: self, id: ValueId(body.len() as u32 - 1), ty }
    }

    pub(crate) fn pure(&self, inst: Inst, ty: Type) -> Value<'_> {
        let State { function, available } = &mut *self.state.borrow_mut();
        let id = *available.entry((inst, ty)).or_insert_with_key(|key| {
            function.body.push(key.clone());
            ValueId(function.body.len() as u32 - 1)
        });
        Value { builder: self, id, ty }
    }

    pub(crate) fn constant_bits(&self, value: ValueId) -> Option<u64> {
        match self.state.borrow().function.body[value.index()].0 {
            Inst::Constant(bits) => Some(bits),
            _ => None,
        }
    }

    /// A scalar made of the low bits of `bits`.
    pub fn constant(&self, scalar: Scalar, bits: u64) -> Value<'_> {
        self.pure(Inst::Constant(bits & (u64::MAX >> (64 - scalar.bits()))), Type { scalar, lanes: 1 })
    }

    pub fn index(&self, value: i64) -> Value<'_> {
        self.constant(Scalar::I64, value as u64)
    }

    pub fn lane_index(&self, ty: Type) -> Value<'_> {
        self.pure(Inst::LaneIndex, ty)
    }

    pub fn bound(&self, bound: Bound) -> Value<'_> {
        self.pure(Inst::Bound(bound), Type { scalar: Scalar::I64, lanes: 1 })
    }

    pub fn coordinate(&self, coordinate: Coordinate) -> Value<'_> {
        self.pure(Inst::Coordinate(coordinate), Type { scalar: Scalar::I32, lanes: 1 })
    }

    /// The scalar `value` as held by the thread of this warp whose number is this thread's XOR `bits`.
    pub fn exchange<'b>(&'b self, value: Value<'b>, bits: u32) -> Value<'b> {
        let word = |value: Value<'b>| {
            let word = value.cast(Cast::Unsigned, Scalar::I32);
            self.append(Inst::Exchange(word.id, bits), word.ty).cast(Cast::Unsigned, value.scalar())
        };
        match value.scalar() {
            Scalar::F32 | Scalar::F64 => self.exchange(value.to_bits(), bits).to_float_bits(),
            Scalar::I64 => word(value) | (word(value >> 32) << 32),
            _ => word(value),
        }
    }

    /// See [`Inst::MatrixProduct`].
    pub fn matrix_product<'b>(
        &'b self,
        types: [MatrixType; 2],
        rows: [Value<'b>; 4],
        columns: [Value<'b>; 2],
        sums: [Value<'b>; 4],
    ) -> [Value<'b>; 4] {
        let all = [&rows[..], &columns, &sums].concat();
        let operands = Box::new(std::array::from_fn(|at| all[at].id));
        let result = self.append(Inst::MatrixProduct(types, operands), Type { lanes: 4, ..sums[0].ty });
        [0, 1, 2, 3].map(|lane| result.shuffle([lane]))
    }

    pub fn barrier(&self) {
        self.append(Inst::Barrier, NO_VALUE);
    }

    pub fn local(&self, size_bytes: usize) -> Pointer {
        let locals = &mut self.state.borrow_mut().function.locals_bytes;
        locals.push(size_bytes);
        Pointer { memory: Memory::Local(locals.len() - 1), offset_bytes: 0 }
    }

    pub fn load(&self, ty: Type, base: Pointer, index: Value<'_>, mask: Option<Value<'_>>) -> Value<'_> {
        let mask = mask.map(|mask| mask.splat(ty.lanes).id);
        self.append(Inst::Load(Access { base, index: index.id, mask }), ty)
    }

    pub fn load_at(&self, ty: Type, address: Value<'_>, index: Value<'_>) -> Value<'_> {
        self.append(Inst::LoadAt(address.id, index.id), ty)
    }

    /// Loads a byte that another thread may change.
    pub fn poll(&self, byte: Pointer) -> Value<'_> {
        self.append(Inst::Poll(byte), Type { scalar: Scalar::I8, lanes: 1 })
    }

    pub fn store(&self, value: Value<'_>, base: Pointer, index: Value<'_>, mask: Option<Value<'_>>) {
        let mask = mask.map(|mask| mask.splat(value.ty.lanes).id);
        self.append(Inst::Store(Access { base, index: index.id, mask }, value.id), NO_VALUE);
    }

    pub fn prefetch(&self, scalar: Scalar, base: Pointer, index: Value<'_>) {
        self.append(Inst::Prefetch(Access { base, index: index.id, mask: None }), Type { scalar, lanes: 1 });
    }

    pub fn copy(&self, from: Pointer, to: Pointer, size_bytes: usize) {
        self.append(Inst::Copy { from, to, size_bytes }, NO_VALUE);
    }

    pub fn address(&self, byte: Pointer) -> Value<'_> {
        self.pure(Inst::Address(byte), Type { scalar: Scalar::I64, lanes: 1 })
    }

    /// Calls a primitive of the CPU's runtime, which takes the address of `words`.
    pub fn call_primitive(&self, symbol: &'static str, words: &[Value<'_>]) {
        let arguments = self.local(words.len() * size_of::<i64>());
        (0..).zip(words).for_each(|(at, &word)| self.store(word, arguments, self.index(at), None));
        self.append(Inst::Primitive(symbol, arguments), NO_VALUE);
    }

    /// Opens a loop that runs at least once, and returns its variables.
    pub fn begin_loop<'b>(&'b self, initial: &[Value<'b>]) -> Vec<Value<'b>> {
        self.append(Inst::Loop, NO_VALUE);
        initial.iter().map(|value| self.append(Inst::Carried(value.id), value.ty)).collect()
    }

    /// Closes the innermost loop. `next` has the types of its variables.
    pub fn repeat_while(&self, condition: Value<'_>, next: &[Value<'_>]) {
        let next = next.iter().map(|value| value.id).collect();
        self.append(Inst::Repeat { condition: condition.id, next }, NO_VALUE);
    }

    /// Emits `body` so that it runs only when the scalar `condition` holds.
    pub fn when<T>(&self, condition: Value<'_>, body: impl FnOnce() -> T) -> T {
        let start = self.append(Inst::If(condition.id), NO_VALUE).id;
        let result = body();
        let State { function, available } = &mut *self.state.borrow_mut();
        for defined_inside in &function.body[start.index()..] {
            available.remove(defined_inside);
        }
        function.body.push((Inst::EndIf, NO_VALUE));
        result
    }

    /// `body()` if the scalar `condition` holds, else `otherwise`. The two have one type.
    pub fn replace_when<'b>(
        &'b self,
        condition: Value<'b>,
        otherwise: Value<'b>,
        body: impl FnOnce() -> Value<'b>,
    ) -> Value<'b> {
        let taken = self.when(condition, || body().splat(otherwise.ty.lanes));
        self.append(Inst::Merge { taken: taken.id, skipped: otherwise.id }, otherwise.ty)
    }

    /// `rare()` if any lane of `condition` holds, else `usual`. The two have one type.
    pub fn replace_if_any<'b>(
        &'b self,
        condition: Value<'b>,
        usual: Value<'b>,
        rare: impl FnOnce() -> Value<'b>,
    ) -> Value<'b> {
        self.replace_when(condition.any(), usual, rare)
    }
}
