//! The forms in which a profile is shown.

mod chrome_trace;
mod planned_module;
mod table;
mod tracks;
mod xspace;

#[allow(unreachable_pub, clippy::all)]
pub(crate) mod wire {
    include!(concat!(env!("OUT_DIR"), "/helio.xspace.rs"));
}

pub(crate) use chrome_trace::write_chrome_trace;
pub(crate) use table::write_table;
pub use xspace::joint_xspace;
pub(crate) use xspace::xspace;
