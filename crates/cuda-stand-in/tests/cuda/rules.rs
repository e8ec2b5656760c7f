//! The stand-in itself refuses what the driver refuses.

use library_search::Library;

use crate::Machine;

/// Calls a function whose parameters are all integers or pointers.
fn call<const N: usize>(name: &str, arguments: [usize; N]) -> i32 {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> i32;
    let [a, b, c, d] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: such parameters are passed in registers, so a function ignores those that it does not have. The callers below
    // pass valid pointers.
    unsafe { Library::open("libcuda.so.1".as_ref()).unwrap().function::<Function>(name).unwrap()(a, b, c, d) }
}

fn make(name: &str, argument: usize) -> usize {
    let mut handle = 0usize;
    assert_eq!(call(name, [(&raw mut handle).expose_provenance(), argument]), 0, "{name}");
    handle
}

#[test]
fn contexts_streams_and_captures_have_rules() {
    Machine { variables: Vec::new(), ..Machine::new() }.run(|| {
        let mut result = 0usize;
        let place = (&raw mut result).expose_provenance();
        assert_eq!(call("cuDevicePrimaryCtxRetain", [place, 0]), 3);
        assert_eq!(call("cuInit", [0]), 0);
        let contexts = [0, 1].map(|device| make("cuDevicePrimaryCtxRetain", device));
        assert_eq!(call("cuMemAlloc_v2", [place, 8]), 201);

        call("cuCtxPushCurrent_v2", [contexts[0]]);
        let (stream, memory) = (make("cuStreamCreate", 1), make("cuMemAlloc_v2", 8));
        assert_eq!(call("cuMemcpyDtoHAsync_v2", [place, memory + 4, 8, stream]), 1);
        assert_eq!(call("cuStreamBeginCapture_v2", [stream, 2]), 0);
        assert_eq!(call("cuStreamBeginCapture_v2", [stream, 2]), 401);
        assert_eq!(call("cuStreamSynchronize", [stream]), 900);
        assert_eq!(call("cuStreamEndCapture", [stream, place]), 901);

        call("cuCtxPushCurrent_v2", [contexts[1]]);
        assert_eq!(call("cuStreamSynchronize", [stream]), 201);
        assert_eq!(call("cuStreamSynchronize", [0]), 400);
        assert_eq!(call("cuDevicePrimaryCtxRelease_v2", [0]), 1);
    });
}
