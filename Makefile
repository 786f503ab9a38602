PYTHON ?= python3
BIN := .venv/bin
ARM ?= build/arm
ARM_TESTS ?= tests/ops tests/test_law.py
HOSTS := g++ clang lld pkg-config lv2-dev lilv-utils gcc-arm-none-eabi libnewlib-arm-none-eabi \
	qemu-system-arm wasi-libc libclang-rt-dev-wasm32 $(if $(shell command -v node),,nodejs)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test docs hosts test-arm bench gpu-check

demo: .venv/.ready
	$(BIN)/spirula demo

test: .venv/.ready
	command -v cc >/dev/null || $(BIN)/pip install -q -c constraints.txt ziglang
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

# The manual as a site, in build/site. A broken link or anchor, or a page that is left out, fails it.
docs: .venv/.ready
	$(BIN)/pip install -q -c constraints.txt -e ".[docs]"
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

# Exported C in an LV2 host, on an emulated Cortex-M4F, under Node and through ctypes. It needs
# Debian's apt. MODEL is an audio model's folder; by default, the checks make their own.
hosts: .venv/.ready
	dpkg -s $(HOSTS) >/dev/null 2>&1 || \
		{ $(SUDO) apt-get update && $(SUDO) apt-get install -y --no-install-recommends $(HOSTS); }
	MODEL="$(MODEL)" $(BIN)/pytest -q -s tests/hosts/check_hosts.py

# The tests of the kernels and of streaming, on aarch64 under QEMU. It needs Debian's apt, and is slow.
# ARM is the folder that keeps the set-up (6 GB), and ARM_TESTS holds pytest's arguments.
test-arm:
	PYTHON=$(PYTHON) tests/arm/setup.sh "$(ARM)"
	PYTHONPATH="$(CURDIR)/src" "$(ARM)/python" -m pytest -q $(ARM_TESTS)

# REFERENCE is a folder whose published_code.py loads the authors' code: see benchmarks/README.md.
bench: .venv/.ready
	@test -n "$(REFERENCE)" || { echo "Usage: make bench REFERENCE=folder"; exit 2; }
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	for name in rtf_agreement rtf_layer rtf_stream snail_blocks training_step policy_speed; do \
		$(BIN)/python benchmarks/$$name.py --reference $(REFERENCE) || exit; done
	for name in small_models kernel_gains token_speed first_run stream_models stream_live user_streams \
		other_paths readers processors; do $(BIN)/python benchmarks/$$name.py || exit; done

# Uses the machine's own Python and packages, and installs nothing.
gpu-check:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py $(if $(REFERENCE),--reference $(REFERENCE))

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	@# Torch's CUDA builds bring their own Triton. With a CPU build, the tests interpret this one.
	test "$$(uname)" != Linux || $(BIN)/python -c "import triton" 2>/dev/null || \
		$(BIN)/pip install -q triton==3.6.0
	touch $@
