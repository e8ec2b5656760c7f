//! A simulated GPU: it executes PTX text by the rules of the PTX ISA, and models cuBLAS's GEMM from its documented
//! meaning. This crate never depends on LLVM.
//!
//! It is stricter than hardware. These are errors, which name the kernel, the PTX line, the block and the thread:
//! - an access that is misaligned, or outside its argument, its allocation or its shared or local variable;
//! - a read of memory that nothing has written;
//! - conflicting accesses to shared memory or to an argument by two threads, with no barrier between them;
//! - a barrier that part of a block misses, and a warp-wide instruction that lacks a lane that it needs.
//!
//! An instruction or a modifier that is not modelled is an error when its module is loaded. Blocks and warps run in
//! descending order, which exposes code that counts on the usual one.
//!
//! The parser is this crate's own. The `ptx-syntax` crate covers the whole ISA in over 100,000 lines, and would take
//! longer to build than the simulator, which would still have to interpret each of its forms.

mod alu;
mod device;
mod fault;
mod gemm;
mod kernel;
mod machine;
mod memory;
mod ptx;
mod stream;

pub use device::SimDevice;
