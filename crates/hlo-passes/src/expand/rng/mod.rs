//! Makes the random state an ordinary value, so that `rng` and `rng-get-and-update-state` become pure arithmetic.
//!
//! The state is a counter of 128 bits, held as a tuple of two `u64` with the low word first. The entry gets the initial
//! value from the runtime, through the only `rng-get-and-update-state` that remains. The state is then threaded through
//! the instructions in their order. Each draw reads the counter and advances it by the number of values that it used,
//! so no two draws of an execution share a value.
//!
//! A computation that draws gets a *stateful form*, which takes the state as its last parameter, and returns a pair of
//! its result and the next state. Loops and branches carry the state beside their own operand.

mod distributions;

use std::cell::RefCell;

use hlo_ir::ElementType::U64;
use hlo_ir::{Computation, ComputationId, Instruction, Literal, Module, Op, Shape};
use rustc_hash::FxHashMap;

use super::build::{assemble, call, repeat, replay};
use super::composite::random_bits::advance;
use crate::emit::{Emitter, replace_entry};
use crate::node::Node;

/// No combiner, comparator or mapped computation may draw.
pub(crate) fn run(module: Module) -> Module {
    let mut threader = Threader::default();
    for computation in module.computations() {
        let draws = computation.instructions().iter().any(|instruction| threader.draws(&instruction.op));
        threader.computation_draws.push(draws);
    }
    if !threader.computation_draws[module.entry_id().index()] {
        return module;
    }
    replace_entry(module, |emitter, entry| {
        let parameter = |&id: &hlo_ir::InstrId| {
            emitter.set_origin(&entry[id]);
            repeat(emitter, &entry[id], &[])
        };
        let words = emitter.infer(Op::RngGetAndUpdateState { delta: 0 }, &[]);
        let state = emitter.tuple(&[0, 1].map(|word| words.slice_in(0, word..word + 1).reshape(&[])));
        let parameters: Vec<_> = entry.parameters().iter().map(parameter).collect();
        threader.inline(entry, &parameters, state)[0]
    })
}

#[derive(Default)]
struct Threader {
    computation_draws: Vec<bool>,
    /// The stateful forms that have been made so far.
    stateful: RefCell<FxHashMap<ComputationId, ComputationId>>,
}

impl Threader {
    fn draws(&self, op: &Op) -> bool {
        // A custom call does not run the computations that it names.
        let runs_callees = !matches!(op, Op::CustomCall(_));
        op.uses_rng_state() || (runs_callees && op.callees().any(|callee| self.computation_draws[callee.index()]))
    }

    /// Emits the instructions of `computation`, and returns its result and the next state.
    fn inline<'e>(&self, computation: &Computation, arguments: &[Node<'e>], mut state: Node<'e>) -> [Node<'e>; 2] {
        let emitter = state.emitter();
        let result = replay(computation, arguments, |instruction, operands| {
            emitter.set_origin(instruction);
            match instruction.op {
                // An asynchronous start that draws has already been replaced by a tuple of its operands and its result.
                Op::AsyncUpdate => operands[0],
                Op::AsyncDone => operands[0].element(1),
                ref op if self.draws(op) => {
                    let value;
                    [value, state] = self.instruction(instruction, &operands, state);
                    value
                }
                _ => repeat(emitter, instruction, &operands),
            }
        });
        [result, state]
    }

    /// Calls the stateful form of `callee`, which gives a pair of its result and the next state.
    fn call<'e>(&self, callee: ComputationId, arguments: &[Node<'e>], state: Node<'e>) -> Node<'e> {
        let (emitter, arguments) = (state.emitter(), [arguments, &[state]].concat());
        let known = self.stateful.borrow().get(&callee).copied();
        let stateful = known.unwrap_or_else(|| {
            let shapes: Vec<Shape> = arguments.iter().map(|argument| argument.shape()).collect();
            emitter.computation(&shapes, |inner, parameters| {
                inner.tuple(&self.inline(&inner.callee(callee), parameters, parameters[parameters.len() - 1]))
            })
        });
        self.stateful.borrow_mut().insert(callee, stateful);
        call(stateful, &arguments)
    }

    /// As [`call`](Self::call), on a tuple that starts with the one argument and the state.
    fn call_on_pair<'e>(&self, callee: ComputationId, pair: Node<'e>) -> Node<'e> {
        self.call(callee, &[pair.element(0)], pair.element(1))
    }

    /// The value of an instruction that draws, and the next state.
    fn instruction<'e>(&self, instruction: &Instruction, operands: &[Node<'e>], state: Node<'e>) -> [Node<'e>; 2] {
        let emitter = state.emitter();
        let pair = match instruction.op {
            Op::Rng(distribution) => {
                let numbers = distributions::draw(distribution, operands, instruction.array(), state);
                return [numbers, advanced(state, instruction.array().element_count() as i64)];
            }
            Op::RngGetAndUpdateState { delta } => {
                let words = [0, 1].map(|word| state.element(word).reshape(&[1]));
                return [emitter.concatenate(&words, 0), advanced(state, delta)];
            }
            Op::Call { to_apply: callee } | Op::Fusion { calls: callee, .. } => self.call(callee, operands, state),
            Op::AsyncStart { calls } => {
                let pair = self.call(calls, operands, state);
                let context = instruction.shape.parts()[2..].iter();
                let mut elements = vec![emitter.tuple(operands), pair.element(0)];
                elements.extend(context.map(|shape| assemble(emitter, shape, &mut std::iter::empty())));
                return [emitter.tuple(&elements), pair.element(1)];
            }
            Op::While { condition, body } => {
                self.while_loop(emitter, condition, body, emitter.tuple(&[operands[0], state]))
            }
            Op::Conditional { ref branches } => {
                let pairs: Vec<_> = operands[1..].iter().map(|&operand| emitter.tuple(&[operand, state])).collect();
                let branch = |(&branch, pair): (&ComputationId, &Node)| {
                    emitter.computation(&[pair.shape()], |_, pair| self.call_on_pair(branch, pair[0]))
                };
                let branches = branches.iter().zip(&pairs).map(branch).collect();
                emitter.infer(Op::Conditional { branches }, &[&operands[..1], &pairs].concat())
            }
            _ => unreachable!("the `sequential` pass has turned every other op that draws into loops"),
        };
        [pair.element(0), pair.element(1)]
    }

    /// Takes and returns a tuple that starts with the loop's own state and the random state.
    fn while_loop<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        test: ComputationId,
        step: ComputationId,
        initial: Node<'e>,
    ) -> Node<'e> {
        if !self.computation_draws[test.index()] {
            let condition = emitter.computation(&[initial.shape()], |_, pair| call(test, &[pair[0].element(0)]));
            let body = emitter.computation(&[initial.shape()], |_, pair| self.call_on_pair(step, pair[0]));
            return emitter.infer(Op::While { condition, body }, &[initial]);
        }
        // A condition cannot return the next random state, so it runs before the loop and at the end of the body.
        let initial = self.with_verdict(test, initial);
        let condition = emitter.computation(&[initial.shape()], |_, triple| triple[0].element(2));
        let body = emitter
            .computation(&[initial.shape()], |_, triple| self.with_verdict(test, self.call_on_pair(step, triple[0])));
        emitter.infer(Op::While { condition, body }, &[initial])
    }

    /// Runs a loop's condition on `pair`. Returns a tuple of the loop's state, the next random state and the answer.
    fn with_verdict<'e>(&self, test: ComputationId, pair: Node<'e>) -> Node<'e> {
        let tested = self.call_on_pair(test, pair);
        pair.emitter().tuple(&[pair.element(0), tested.element(1), tested.element(0)])
    }
}

fn advanced(state: Node<'_>, delta: i64) -> Node<'_> {
    let word = |value: i64| state.emitter().constant(Literal::scalar_from_bits(U64, value as u64));
    // The high word of a negative `delta` is all ones.
    let [low, high] = advance([state.element(0), state.element(1) + word(delta >> 63)], word(delta));
    state.emitter().tuple(&[low, high])
}
