#!/usr/bin/env bash
# Builds a folder that checks and times Helio's GPU code on another machine.
set -euo pipefail

usage() {
    cat <<'EOF'
usage: make_gpu_bundle.sh BUNDLE [--flag=value for helio compile] FILE_OR_FOLDER...

Creates the folder BUNDLE with the runner, check.py, and for each *.hlo file its GPU executable and the CPU's results.
Copy it to a machine with a GPU, and run `python3 BUNDLE/check.py` there.

HELIO and HELIO_RUNNER name the command with and without the compiler; each is otherwise built.
EOF
}

fail() {
    echo "make_gpu_bundle.sh: $1" >&2
    exit "$2"
}

if [[ ${1:-} == --help || ${1:-} == -h ]]; then usage && exit; fi
if (($# < 2)) || [[ $1 == -* ]]; then usage >&2 && exit 2; fi
bundle=${1%/}
[[ ! -e $bundle ]] || fail "$bundle exists" 2

# Code for the host may assume no more than the architecture's baseline.
flags=() files=() target=("--target_triple=$(uname -m)-unknown-linux-gnu")
for argument in "${@:2}"; do
    if [[ $argument == --* ]]; then
        flags+=("$argument")
        [[ $argument != --target[-_]triple=* ]] || target=()
    else
        [[ -e $argument ]] || fail "there is no $argument" 2
        mapfile -d '' -O "${#files[@]}" files < <(find -H "$argument" -name '*.hlo' ! -type d -print0 | LC_ALL=C sort -z)
    fi
done
((${#files[@]})) || fail "there is no *.hlo file to bundle" 2

scripts=$(dirname "$(realpath "$0")")
built=$(cd "$scripts/.." && realpath -m "${CARGO_TARGET_DIR:-target}")
if [[ -z ${HELIO:-} ]]; then
    (cd "$scripts/.." && cargo build --release --locked -p helio-cli)
    HELIO=$built/release/helio
fi
if [[ -z ${HELIO_RUNNER:-} ]]; then
    "$scripts/check_runner.sh"
    HELIO_RUNNER=$built/runner/helio
fi

draft=$(mktemp -d -- "$bundle.XXXXXX")
trap 'rm -rf -- "$draft"' EXIT
cp -- "$HELIO_RUNNER" "$draft/helio"
cp -- "$scripts/check_gpu_bundle.py" "$draft/check.py"
cp -- "$scripts/versus_xla.py" "$draft/"

compile() {
    "$HELIO" compile --platform=gpu --fill_elided_constants "--module_file=$1" "--output_file=$2" \
        "${target[@]}" "${flags[@]}" >/dev/null
}
compile "$scripts/../tests/data/profiled.hlo" "$draft/profiled.helio"

# The arguments and the elided constants are made up alike on every machine, so they are not stored.
for file in "${files[@]}"; do
    case=$draft/cases/$(basename -- "$file" .hlo)
    while [[ -e $case ]]; do case+=_; done
    echo "$file"
    mkdir -p -- "$case"
    cp -- "$file" "$case/module.hlo"
    compile "$file" "$case/gpu.helio"
    "$HELIO" run "$case/module.hlo" --device_type=host "--outputs=$case/expected.npz" >/dev/null
done

chmod '=rwx' "$draft"
mv -T -- "$draft" "$bundle"
echo "$bundle has ${#files[@]} modules"
