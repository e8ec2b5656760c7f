#!/usr/bin/env bash
# Builds the command without the compiler as target/runner/helio, and checks that it has no LLVM and is small.
# SELECTION replaces the packages that cargo is given, which decide the features of the libraries.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly max_bytes=25000000
target=${CARGO_TARGET_DIR:-target}
runner=(--locked -p helio-cli --no-default-features)

tree=$(cargo tree "${runner[@]}" --edges normal,build --prefix none --format '{lib}')
if grep -Ei 'llvm|inkwell|cpu_backend' <<<"$tree"; then
    echo "the runner depends on the crates above" >&2
    exit 1
fi

# The build replaces the full command, so that is put back afterwards.
mkdir -p "$target/runner"
if [[ -e $target/release/helio ]]; then
    mv "$target/release/helio" "$target/runner/with_compiler"
    trap 'mv "$target/runner/with_compiler" "$target/release/helio"' EXIT
fi
read -ra selection <<<"${SELECTION:--p helio-cli}"
cargo build --release --locked --no-default-features "${selection[@]}" --bin helio
strip -o "$target/runner/helio" "$target/release/helio"
rm "$target/release/helio"

size_bytes=$(wc -c <"$target/runner/helio")
echo "the runner has no LLVM, and takes $size_bytes bytes of the $max_bytes allowed"
((size_bytes < max_bytes))
