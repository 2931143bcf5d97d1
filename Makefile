# Every target does its own set-up. `make` lists them.

PYTHON ?= python3
OLDEST_PYTHON ?= 3.10
LAST_RELEASE := 6b4ea41
BIN := .venv/bin
UV := $(or $(shell command -v uv),$(CURDIR)/target/uv/bin/uv)
NATIVE_SOURCES := Cargo.toml Cargo.lock $(shell find crds runtime -name '*.rs' -o -name '*.ptx' -o -name Cargo.toml)

# Cargo would look in these for a jobserver that it is not given.
unexport MAKEFLAGS MFLAGS

# $(call need,CHECK,WHAT,HOW) stops with advice unless the shell command CHECK succeeds.
need = @$(1) >/dev/null 2>&1 || { echo "shardkeep needs $(2): $(3)" >&2; exit 1; }

.PHONY: help setup demo demo-cluster image wheel lint check test test-cluster test-local test-cuda test-wheel test-upgrade bench ptx gpu-bundle gpu-check rust

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-13s %s\n", $$1, $$2 }'

setup: .venv/.shardkeep ## install the shardkeep command and package in .venv

demo: setup ## fine-tune distilgpt2 on two local pods, and save it in out/
	$(BIN)/shardkeep run -f examples/gpt2/job.yaml -- python examples/gpt2/train.py --out out

demo-cluster: setup image ## the same on a two-node cluster, through Helm and kubectl
	scripts/demo-cluster

image: setup ## build target/image.tar, tagged shardkeep:dev
	scripts/image

# Zig links against glibc 2.17, whichever this machine has.
wheel: rust .venv/.wheel ## build the wheel, for any Linux, in target/wheels/
	rm -rf target/wheels
	PATH="$(CURDIR)/$(BIN):$$PATH" maturin build --locked --release --zig --compatibility manylinux2014

lint: rust .venv/.dev target/cuda-tools ## check formatting, lints, types and the chart
	$(call need,cargo fmt --version && cargo clippy --version,rustfmt and clippy,run 'rustup component add rustfmt clippy')
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	$(BIN)/python scripts/rust-circles $(wildcard */src runtime/*/src)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	PYTHONPATH=runtime/python $(BIN)/lint-imports
	$(BIN)/python scripts/ptx target/cuda-tools --check
	scripts/tool helm lint charts/shardkeep
	scripts/tool actionlint

check: lint setup ## the same, then the Rust tests and one job of two ranks, in a few minutes
	cargo test --workspace
	$(BIN)/pytest tests/recovery/test_restarts.py -k test_trainers_that_die_anywhere_lose_nothing

# The cluster's tests mostly wait, so they run beside the others.
test: setup ## run every test, those on a real cluster included
	@if [ $$(id -u) = 0 ] || timeout 30 docker info >/dev/null 2>&1; then \
	  $(MAKE) --no-print-directory image && \
	  $(MAKE) --no-print-directory --jobs=2 --keep-going --old-file=image test-cluster test-local; \
	else \
	  $(MAKE) --no-print-directory test-local && echo "The cluster tests were skipped: they need Docker or root."; \
	fi

test-cluster: image ## only the tests on a real cluster
	$(BIN)/pytest tests/e2e

test-local: setup target/torchao test-cuda ## all the others
	cargo test --workspace
	$(BIN)/pytest --ignore=tests/e2e

test-cuda: target/doubles/nccl_test ## only the CUDA tests, on stand-ins for the driver and NCCL
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && \
	  export TMPDIR="$$folder" LD_LIBRARY_PATH="$(CURDIR)/target/doubles" && unset CUDA_VISIBLE_DEVICES && \
	  timeout 60 $< && cargo test --workspace -- --ignored

test-wheel: wheel ## the wheel, in an empty environment with the oldest Python and PyTorch
	"$(UV)" venv --quiet --clear --python $(OLDEST_PYTHON) target/oldest
	"$(UV)" pip install --quiet --compile-bytecode --python target/oldest --group oldest target/wheels/*.whl
	target/oldest/bin/pytest --ignore=tests/e2e

test-upgrade: image target/released/target/image.tar ## a running job, through helm upgrade from the last release
	$(BIN)/pytest tests/e2e/upgrade.py

target/released/target/image.tar: | rust $(BIN)/python
	mkdir -p target/released && git archive $(LAST_RELEASE) | tar -x -m -C target/released
	cd target/released && export PYO3_BUILD_EXTENSION_MODULE=1 PYO3_PYTHON="$(CURDIR)/$(BIN)/python" && \
	  cargo build --locked --release --package shardkeep-python && \
	  cp target/release/lib_native.so runtime/python/shardkeep/_native.abi3.so && \
	  sed -i s/shardkeep:dev/shardkeep:released/ scripts/image && scripts/image

ptx: .venv/.dev target/cuda-tools ## compile the CUDA kernels again
	$(BIN)/python scripts/ptx target/cuda-tools

gpu-bundle: setup ## put in dist/ all that gpu-check needs besides PyTorch
	scripts/gpu-bundle dist

gpu-check: ## try shardkeep on this machine's GPU; CHECKS=--help lists the checks and options
	@if command -v cargo >/dev/null || ! test -x dist/training; then $(MAKE) gpu-bundle; fi
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tests/gpu/check.py --bundle dist $(CHECKS)

bench: setup image .venv/.bench ## compare with DDP, FSDP2 and DeepSpeed; BENCH=--help lists the options
	$(call need,c++ --version,a C++ compiler for DeepSpeed's optimizer,install g++)
	$(BIN)/python tests/bench/bench.py $(BENCH)

rust:
	$(call need,[ "$$(uname)" = Linux ],Linux,use a Linux machine or container)
	$(call need,cargo --version,Rust,install it from https://rustup.rs)
	$(call need,cc --version,a C compiler to link with,install gcc)

$(CURDIR)/target/uv/bin/uv:
	$(call need,$(PYTHON) -c 'import ensurepip',Python with its venv module,install python3 and python3-venv)
	$(PYTHON) -m venv target/uv
	target/uv/bin/pip install --quiet uv

$(BIN)/python: | $(UV)
	$(call need,$(PYTHON) -c 'import sys; assert sys.hexversion >= 0x30a0000',Python 3.10 or newer,install it or set PYTHON)
	"$(UV)" venv --quiet --allow-existing --python $(PYTHON) .venv

.venv/.dev .venv/.bench .venv/.wheel: .venv/.%: pyproject.toml | $(BIN)/python $(UV)
	"$(UV)" pip install --compile-bytecode --python $(BIN)/python --group $*
	@touch $@

# Apart from .venv, where transformers would import torchao in every job, and PyTorch might find this old NVRTC.
# Old PTX runs on more drivers.
target/cuda-tools target/torchao: target/%: pyproject.toml | $(BIN)/python $(UV)
	"$(UV)" pip install --quiet --python $(BIN)/python --target $@ --no-deps --group $*
	@touch $@

# The real headers come with PyTorch's wheels.
DOUBLE = c++ -std=c++17 -O1 -ffp-contract=off -Wall -Wno-unknown-pragmas -pthread -o $@ $(filter %.cpp,$^) \
  -Itests/cuda -Itests/cuda/include -Iruntime/device/src/cuda $$(printf ' -isystem %s' .venv/lib/*/site-packages/nvidia/*/include)
LIBRARY = -shared -fPIC -Wl,-soname,$(@F)

target/doubles/libcuda.so.1: $(wildcard tests/cuda/driver/*.cpp tests/cuda/*.h) runtime/device/src/cuda/kernels.cu | .venv/.dev
	$(call need,c++ --version,a C++ compiler for the stand-in CUDA driver,install g++ 12 or newer)
	@mkdir -p $(@D)
	$(DOUBLE) $(LIBRARY)
	@ln -sf $(@F) $(@D)/libcuda.so

target/doubles/libnccl.so.2: tests/cuda/libnccl.cpp target/doubles/libcuda.so.1
	$(DOUBLE) $(LIBRARY) target/doubles/libcuda.so.1

target/doubles/nccl_test: tests/cuda/nccl_test.cpp target/doubles/libnccl.so.2
	$(DOUBLE) target/doubles/libnccl.so.2 target/doubles/libcuda.so.1

# The stamp is dated from before the build, so that an edit made meanwhile is built next time.
.venv/.shardkeep: $(NATIVE_SOURCES) pyproject.toml | rust .venv/.dev $(UV)
	@touch $@.new
	env -u CONDA_PREFIX VIRTUAL_ENV="$(CURDIR)/.venv" PATH="$(dir $(UV)):$$PATH" $(BIN)/maturin develop --release --uv
	@mv $@.new $@
