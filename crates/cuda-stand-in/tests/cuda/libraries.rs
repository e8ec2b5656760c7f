//! Which libraries are opened, and what is said when one is missing.

use std::fs;

use helio::Device;

use crate::{LOOP, Machine, PACKAGES, load};

#[test]
fn a_stub_and_a_library_newer_than_the_driver_are_passed_over() {
    let machine = Machine::new();
    // Either would lack every function.
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let other = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    for name in ["lib/libcuda.so", "lib/libcublas.so", "lib/libcublas.so.13"] {
        std::os::unix::fs::symlink(other, machine.file(name)).unwrap();
    }
    machine.run(|| {
        assert_eq!(Device::cuda(1).unwrap().name(), "Stand-in GPU");
        load(LOOP).unwrap();
    });
}

#[test]
fn a_missing_library_is_reported_with_all_that_was_tried() {
    let machine = Machine::new().with("STAND_IN_VERSION", "11080");
    machine.run(|| {
        let error = load(LOOP).unwrap_err().to_string();
        assert!(
            error.contains("needs cuBLAS") && error.contains("tried libcublas.so.11 on the library path"),
            "{error}"
        );
        assert!(error.contains(&format!("{PACKAGES}/cublas/lib")), "{error}");
    });
}

#[test]
fn an_old_driver_is_refused() {
    Machine::new().with("STAND_IN_VERSION", "11020").run(|| {
        let error = Device::cuda(0).unwrap_err().to_string();
        assert!(error.ends_with("the driver is for CUDA 11.2, and 11.4 is the least"), "{error}");
        assert_eq!(Device::all().unwrap().len(), 1);
    });
}
