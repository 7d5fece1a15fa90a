MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
# Keeps the KV cache across restarts. --kv-tier in ARGS replaces it, and TIER= turns it off.
# It is left out without prefix caching, which a tier needs, and with a config file, whose tiers it would override.
TIER ?= $(if $(KVTIDE_CONFIG)$(filter --no-enable-prefix-caching --config%,$(ARGS)),,.kv_cache?size=4GiB)
PYTHON ?= python3
MARCH ?= native
JOBS ?= 2

BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
# Folders too: removing a file changes only its folder's time.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc)
CXX_FILES := $(shell find . -name '.?*' -prune -o -name build -prune -o -type f \
	\( -name '*.cpp' -o -name '*.cc' -o -name '*.h' -o -name '*.hpp' \) -print)
# Between them, these use every package that has a floor.
FLOOR_TESTS := $(addprefix tests/,cli models server text tiers test_settings.py backends/test_transformers.py \
	gpu/test_kernels.py gpu/test_monitor.py lab/test_bench_figures.py lab/test_bench_kvtide.py lab/test_eval.py)
RAY_TESTS := tests/cluster tests/server/dashboard/test_deployments.py

.PHONY: serve test test-clients test-floors lint sanitize soak bench-kernels gpu-check

serve: .venv/.runtime
	$(if $(TIER),KVTIDE_KV_TIER="$${KVTIDE_KV_TIER:-$(TIER)}" )exec $(BIN)/kvtide serve "$(MODEL)" $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

sanitize: .venv/.dev
	PYTHON=$(BIN)/python tests/native/sanitize.sh $(ARGS)

test-clients: .venv-clients/.installed .venv-clients/agents/.installed
	.venv-clients/bin/python -m pytest tests/clients/check_clients.py tests/clients/check_agents.py $(ARGS)

# Installs the oldest version that pyproject.toml allows of each package. They have wheels for Python 3.11.
# Ray and import-linter come last, because they need newer versions of some others than kvtide does.
test-floors: FLOOR_PIP = .venv-floors/bin/python -m pip --disable-pip-version-check install
test-floors: FLOOR_PYTEST = .venv-floors/bin/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
test-floors: | $(BIN)/pip
	$(check_compiler)
	$(BIN)/python -m venv --clear .venv-floors
	grep -oE '"[][A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed -E 's/"//; s/(\[.*\])?>=/==/' > .venv-floors/floors.txt
	$(FLOOR_PIP) --constraint .venv-floors/floors.txt scikit-build-core nanobind cmake ninja
	PATH="$(CURDIR)/.venv-floors/bin:$$PATH" \
		$(FLOOR_PIP) --constraint .venv-floors/floors.txt --no-build-isolation --editable '.[test]'
	$(FLOOR_PYTEST) $(FLOOR_TESTS) $(addprefix --ignore ,$(RAY_TESTS)) $(ARGS)
	$(FLOOR_PIP) 'ray[serve]' $$(grep -E '^(ray|import-linter)=' .venv-floors/floors.txt)
	.venv-floors/bin/lint-imports
	$(FLOOR_PYTEST) $(RAY_TESTS) $(ARGS)

soak: .venv/.runtime
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)

# Installs nothing, and builds nothing: it runs on .venv if that has torch, and otherwise on PYTHON.
gpu-check: HAS_TORCH = $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/lib/*/site-packages/torch))
gpu-check:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(if $(HAS_TORCH),$(BIN)/python,$(PYTHON)) -m tests.gpu.check $(ARGS)

# MARCH=haswell times the AVX2 kernels on a newer processor. ARGS: see benchmarks/kernels.cpp.
bench-kernels:
	mkdir -p build
	$(CXX) -std=c++20 -O2 -ffp-contract=off -fno-math-errno -march=$(MARCH) -pthread -Icsrc -DKVTIDE_ISA=timed \
		$(addprefix csrc/,experts.cpp matrices.cpp memory.cpp step.cpp threads.cpp) \
		$(addprefix csrc/attention/,layers.cpp paged_attention.cpp shape.cpp sparse/page_cache.cpp sparse/sparse_attention.cpp) \
		benchmarks/kernels.cpp -o build/kernels
	build/kernels $(ARGS)

.venv/.runtime: $(BUILD_INPUTS) | $(BIN)/pip
	$(check_compiler)
	$(PIP) install --editable .
	touch $@

# A superset of the runtime install, so it stands for both.
.venv/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(check_compiler)
	$(PIP) install --editable '.[dev]'
	touch .venv/.runtime $@

# Apart, since these clients pin other versions. It sees .venv's packages, so torch is not fetched again.
.venv-clients/.installed: tests/clients/requirements.txt .venv/.dev
	$(BIN)/python -m venv --without-pip .venv-clients
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-clients/bin/python -c 'import site; print(site.getsitepackages()[0])')/dev.pth"
	.venv-clients/bin/python -m pip --disable-pip-version-check install --requirement $<
	touch $@

.venv-clients/agents/.installed: tests/clients/package.json
	@command -v npm >/dev/null || { echo "Codex and Claude Code are installed with npm; install Node.js" >&2; exit 1; }
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "kvtide needs Python 3.11 or newer, and '$(PYTHON)' is not one; name one, as in: make PYTHON=python3.12" >&2; \
		exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
		echo "'$(PYTHON)' cannot make a virtual environment; on Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }
	$(PYTHON) -m venv .venv

define check_compiler
@command -v $(firstword $(CXX)) >/dev/null || { [ $(origin CXX) = default ] && command -v c++ >/dev/null; } || { \
	echo "kvtide needs a C++ compiler, and '$(CXX)' was not found; on Debian or Ubuntu: apt install g++" >&2; exit 1; }
@$(BIN)/python -c 'import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' || { \
	echo "kvtide needs Python's C headers; on Debian or Ubuntu: apt install python3-dev" >&2; exit 1; }
endef
