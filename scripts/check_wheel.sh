#!/usr/bin/env bash
# Installs dist/helio_jax-*.whl in a new environment outside the checkout, and runs python/tests on it.
# HELIO_RUNNER is the command that runs saved executables (default: target/release/helio). Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

for python in python3 python3.13 python3.12 "$(pyenv prefix 3.12 2>/dev/null)/bin/python" ""; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && break
done
[[ $python ]] || { echo "JAX needs Python 3.12 or newer" >&2; exit 1; }

HELIO_RUNNER=$(realpath "${HELIO_RUNNER:-target/release/helio}")
export HELIO_RUNNER
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet dist/helio_jax-*.whl jax==0.12.1 pypjrt==0.1.1 pytest
cp -R python/tests "$work"
cd "$work"
venv/bin/python -m pytest -q tests "$@"
