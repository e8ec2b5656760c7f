#!/usr/bin/env bash
# On x86-64, checks under qemu that executables give the same bits on AArch64 and on a CPU without AVX, and that a CPU
# refuses code that it cannot run.
#
# usage: test_other_cpus.sh [FOLDER...]
#
# Each FOLDER adds its NAME.hlo files, with NAME.in.npz as the arguments where there is one. HELIO names the command
# with the compiler; without it, one is built.
set -euo pipefail

folders=()
for folder in "$@"; do folders+=("$(realpath -e "$folder")"); done
[[ -z ${HELIO:-} ]] || HELIO=$(realpath -e "$HELIO")
cd "$(dirname "$0")/.."

readonly arm=aarch64-unknown-linux-gnu arm_root=/usr/aarch64-linux-gnu stored=crates/helio-cli/tests/version_1
target=${CARGO_TARGET_DIR:-target}

install_tools() {
    scripts/install_packages.sh qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross jq
    [[ -d $(rustc --print target-libdir --target "$arm") ]] || rustup target add "$arm"
}

# Only the runtime's own loops are worth optimizing: the libraries would take minutes.
build_arm_runner() {
    local settings=(--config "target.$arm.linker='aarch64-linux-gnu-gcc'") crate
    settings+=(--config profile.dev.opt-level=0 --config profile.dev.incremental=false)
    for crate in cpu-runtime fingerprint hlo-ir; do settings+=(--config "profile.dev.package.$crate.opt-level=1"); done
    cargo build --locked -p helio-cli --no-default-features --target "$arm" "${settings[@]}"
}

install_tools
if [[ -z ${HELIO:-} ]]; then
    cargo build --locked -p helio-cli
    HELIO=$target/debug/helio
fi
build_arm_runner
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

on_host() { "$HELIO" "$@"; }
on_arm() { qemu-aarch64 -L "$arm_root" "$target/$arm/debug/helio" "$@"; }
on_nehalem() { qemu-x86_64 -cpu Nehalem "$HELIO" "$@"; }

checks=0 failures=0
expect() {
    checks=$((checks + 1))
    # shellcheck disable=SC2053 # The expectation is a pattern.
    if [[ $2 != $3 ]]; then
        failures=$((failures + 1))
        echo "FAIL $1: got $2, expected $3"
    fi
}

# Prints the fingerprint of the results, or else what went wrong.
results() {
    if "$1" run "${@:2}" "--report=$scratch/report.json" >/dev/null 2>"$scratch/messages"; then
        jq -r .results_fingerprint "$scratch/report.json"
    else
        echo "status $? $1: $(<"$scratch/messages")"
    fi
}

compile() {
    on_host compile "--module_file=$1" "--output_file=$scratch/$2" --opt_preset=fast_compile "${@:3}" \
        2>"$scratch/messages" || { cat "$scratch/messages" >&2 && exit 1; }
}

compare() {
    local inputs=() expected
    [[ ! -e ${1%.hlo}.in.npz ]] || inputs=("--inputs=${1%.hlo}.in.npz")
    compile "$1" host
    compile "$1" arm "--target_triple=$arm"
    compile "$1" baseline --target_cpu=x86-64
    expected=$(results on_host "$scratch/host" "${inputs[@]}")
    # The bits of FFT and LAPACK depend on the CPU, so these only have to run.
    if [[ $expected == status* ]] || grep -qE ' fft\(|"lapack_' "$1"; then expected='+([0-9a-f])'; fi
    expect "$1 on AArch64" "$(results on_arm "$scratch/arm" "${inputs[@]}")" "$expected"
    expect "$1 on Nehalem" "$(results on_nehalem "$scratch/baseline" "${inputs[@]}")" "$expected"
}

arguments=--inputs=$stored/every_thunk.in.npz
expected=$(<"$stored/results_fingerprint.txt")
expect "version 1 on AArch64" "$(results on_arm "$stored/aarch64.helio" "$arguments")" "$expected"
expect "version 1 on Nehalem" "$(results on_nehalem "$stored/x86_64.helio" "$arguments")" "$expected"
expect "x86-64 code on AArch64" "$(results on_arm "$stored/x86_64.helio")" 'status 1 *is for x86_64*machine is aarch64'
compile "$stored/every_thunk.hlo" arm "--target_triple=$arm" --target_cpu=neoverse-v2
expect "every thunk on AArch64" "$(results on_arm "$scratch/arm" "$arguments")" "$expected"
compile "$stored/every_thunk.hlo" nehalem --target_cpu=nehalem
expect "every thunk on Nehalem" "$(results on_nehalem "$scratch/nehalem" "$arguments")" "$expected"
compile "$stored/every_thunk.hlo" avx2 --target_cpu=haswell
expect "AVX2 code on Nehalem" "$(results on_nehalem "$scratch/avx2")" 'status 1 *lacks: avx, avx2, fma, f16c, bmi2, lzcnt'

# With only four heads, the attention is too small to become a kernel that calls the primitives.
sed 's/\[4,128/[16,128/g' "$stored/primitives.hlo" >"$scratch/primitives.hlo"
compare "$scratch/primitives.hlo"
for folder in crates/helio-cli/tests/portable "${folders[@]}"; do
    for module in "$folder"/*.hlo; do compare "$module"; done
done
echo "$((checks - failures)) of $checks checks passed"
((failures == 0))
