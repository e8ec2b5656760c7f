#!/usr/bin/env bash
# Runs the Python and the commands of docs/exporting-from-jax.md as they are written.
#
#   HELIO       the command (default: target/release/helio)
#   JAX_PYTHON  a Python that has jax, flatbuffers, flax, equinox and diffrax (default: python)
set -euo pipefail
cd "$(dirname "$0")/.."

guide=$PWD/docs/exporting-from-jax.md
PATH=$(dirname "$(realpath "${HELIO:-target/release/helio}")"):$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

snippets() { awk -v fence="\`\`\`$1" '/^```/ { inside = $0 == fence; next } inside' "$guide"; }
snippets python >guide.py
JAX_PLATFORMS=cpu "${JAX_PYTHON:-python}" guide.py
snippets sh | bash -ex
