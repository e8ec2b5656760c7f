#!/usr/bin/env bash
# Runs a command with crates/cuda-stand-in in the place of the CUDA driver, cuBLAS, NCCL and CUPTI. It offers four GPUs, and
# ends the process if a call breaks one of the libraries' rules.
#
# usage: with_stand_in_cuda.sh COMMAND...
#
# `make test` builds the library, and so does `cargo build --release -p cuda-stand-in`.
set -euo pipefail

stand_in=$(cd "$(dirname "$0")/.." && realpath -m "${CARGO_TARGET_DIR:-target}")/release/deps/libcuda_stand_in.so
[[ -e $stand_in ]] || { echo "$stand_in has not been built" >&2 && exit 2; }
links=$(mktemp -d)
trap 'rm -r "$links"' EXIT
for soname in libcuda.so.1 libcublas.so.12 libnccl.so.2 libcupti.so.12; do
    ln -s "$stand_in" "$links/$soname"
done
LD_LIBRARY_PATH=$links${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} STAND_IN_ABORTS=1 "$@"
