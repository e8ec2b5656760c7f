//! Lets plain loops use the widest vectors of this CPU.

/// Runs a copy of `work` that was compiled for the widest vectors that this CPU has. Only code that is inlined into
/// `work` is compiled that way.
#[inline(always)]
pub(super) fn with_wide_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! run_if_detected {
            ($feature:tt) => {{
                #[target_feature(enable = $feature)]
                fn enabled<T>(work: impl FnOnce() -> T) -> T {
                    work()
                }
                if is_x86_feature_detected!($feature) {
                    // SAFETY: the CPU has the feature.
                    return unsafe { enabled(work) };
                }
            }};
        }
        run_if_detected!("avx512bw");
        run_if_detected!("avx2");
    }
    work()
}
