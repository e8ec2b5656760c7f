//! Expanders: they rewrite ops in terms of simpler ones, so that a backend has fewer to implement.
//!
//! They run in the order `layouts`, `collectives`, `sequential`, `rng`, `composite`, `complex`, `combiners`, and leave
//! dead instructions and computations behind.

pub(crate) mod build;
pub(crate) mod collectives;
pub(crate) mod combiners;
pub(crate) mod complex;
pub(crate) mod composite;
pub(crate) mod layouts;
pub(crate) mod on_arrays;
pub(crate) mod rng;
mod scan;
pub(crate) mod sequential;
