.PHONY: build wheel demo test lint bench gpu-bundle llvm mpi

HELIO := target/release/helio

build: llvm
	cargo build --release --locked -p helio-cli

# The wheel serves every Python, so the one that builds it may be older than JAX needs.
wheel: llvm
	rm -f dist/helio_jax-*.whl
	python3 -m pip wheel --quiet --no-deps --ignore-requires-python --wheel-dir dist .

demo: build
	$(HELIO) run examples/gpt2_small_prefill.hlo --num_repeats=5

# In the release profile, since the tests run real models.
test: llvm mpi
	@scripts/install_packages.sh jq
	cargo test --release --locked --workspace --features helio-cli/mpi
	HELIO=$(HELIO) scripts/test_other_cpus.sh tests/data

lint: llvm mpi
	scripts/lint.sh

bench: llvm mpi
	cargo bench --locked --features mpi

gpu-bundle: llvm
	rm -rf target/gpu-bundle
	scripts/make_gpu_bundle.sh target/gpu-bundle examples benches/modules benches/gpu tests/data/gpu tests/data/ops $(MODULES)

llvm:
	@scripts/install_llvm.sh

mpi:
	@scripts/install_packages.sh openmpi-bin
