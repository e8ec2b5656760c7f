//! The compilers, judged by the interpreter, by XLA's answers and by arithmetic.

mod builder;
mod cluster;
mod collectives;
mod combiners;
mod contractions;
mod convolutions;
mod determinism;
mod embedding;
mod expander_regressions;
mod generator;
mod gpu;
mod intrinsics;
mod large_modules;
mod machine_code;
mod math;
mod ops;
mod partial_updates;
mod profiling;
mod random_graphs;
mod random_state;
mod reductions;
mod regressions;
mod runner;
mod scan;
mod short_rows;
mod support;
