PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
KERNEL_SOURCES := $(wildcard backend_src/nereid/ops/cpu/csrc/*)
QUESTION ?= In two sentences, why is the sea salty?

# Without bytecode, each process that a test starts spends half of its time compiling imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install lint test test-fast test-long test-all bench lora host neighbours soak fuzz clients fleet oldest gpu arm generated

# Flags go in ARGS, or in NEREID_* variables: make run ARGS="--http-port 8080"
run: $(INSTALLED)
	exec $(BIN)/nereid serve --ask "$(QUESTION)" $(ARGS)

install: $(INSTALLED)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Idle threads must not spin. tests/conftest.py makes the groups, and describes the marks.
SIDE_BY_SIDE := OMP_WAIT_POLICY=passive $(BIN)/pytest -n logical --maxprocesses 4 --dist loadgroup

test: lint
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(SIDE_BY_SIDE) -m "not long and not alone"
endif

# The rest of the suite: emulated devices, faults, heavy neighbours, packaging and a short soak.
test-long: $(INSTALLED)
	$(SIDE_BY_SIDE) -m "long and not alone"
	$(BIN)/pytest -m alone tests/server

test-all: test
	$(MAKE) test-long

# Quick tests, which start no server.
test-fast: $(INSTALLED)
	$(BIN)/pytest -m "not long" tests/test_generated.py tests/test_manual_text.py tests/cli \
		tests/serving tests/text tests/engine/test_scheduler.py tests/engine/test_budget.py $(ARGS)

# ARGS="llama.cpp=http://127.0.0.1:8080" adds a peer. See ARGS=--help.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/race $(ARGS)

# Throughput with 8 LoRA adapters against the base model's. ARGS may have --device cuda.
lora: $(INSTALLED)
	$(BIN)/python benchmarks/lora.py $(ARGS)

# Whether the host keeps up with a device whose step takes 8 ms. ARGS may have nereid serve's flags.
host: $(INSTALLED)
	$(BIN)/python benchmarks/host.py $(ARGS)

# How long a small request takes beside each kind of heavy one.
neighbours: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python benchmarks/neighbours.py $(ARGS)

# ARGS="tool_calls --seconds 600" picks a target. An input that fails is saved as a test.
fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet atheris
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# The short version is among the tests. ARGS="--requests 100000" runs a longer one.
soak: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

# Other projects' clients against a real server. Needs micromamba, for perf_analyzer's C library.
clients: $(INSTALLED) .clients/installed
	$(BIN)/pytest tests/clients $(ARGS)

.clients/installed: tests/clients/install
	PYTHON=$(PYTHON) tests/clients/install
	touch $@

# Two servers behind other projects' routers, and the manifests against their schemas. Needs npm.
fleet: $(INSTALLED) .fleet/installed
	$(BIN)/pytest tests/fleet $(ARGS)

.fleet/installed: tests/fleet/install
	PYTHON=$(PYTHON) tests/fleet/install
	touch $@

# The server with exactly the lower bounds in pyproject.toml. Its torch takes 5 GB.
oldest: $(INSTALLED) .oldest/installed
	$(BIN)/pytest tests/oldest $(ARGS)

.oldest/installed: tests/oldest/install pyproject.toml
	PYTHON=$(PYTHON) tests/oldest/install
	touch $@

# The NEON kernels under QEMU. Needs Debian's gcc-aarch64-linux-gnu and qemu-user.
arm: $(INSTALLED)
	aarch64-linux-gnu-gcc --version && qemu-aarch64 --version
	$(BIN)/pytest tests/ops/test_ops.py tests/ops/test_instruction_sets.py -k neon $(ARGS)

# Installs nothing. Without a .venv it uses the packages that $(PYTHON) already has.
gpu: export PYTHONPATH := $(CURDIR)/backend_src:$(CURDIR)/client$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu:
	$(GPU_PYTHON) -m pytest --confcutdir tests/gpu tests/gpu
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

generated: $(INSTALLED)
	$(BIN)/python tools/generate.py

$(INSTALLED): pyproject.toml setup.py $(KERNEL_SOURCES)
	@$(PYTHON) backend_src/nereid/serving/host_check.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile torch==2.13.0
	$(BIN)/pip install --no-compile --editable ".[dev]"
	@$(BIN)/python -c "import nereid.ops.cpu._kernels" 2>/dev/null || \
		echo "The CPU kernels were not built (no C compiler?). Nereid will use its slower reference ops."
	touch $@
