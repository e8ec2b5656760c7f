//! Conversions to and from other libraries' arrays. Those that need a crate are behind the feature of its name.

mod dlpack;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "safetensors")]
mod safetensors;
