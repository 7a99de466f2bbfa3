# Each target first sets up whatever it lacks. Python packages go into $(VENV), which also sees the
# packages of $(PYTHON): what is there already, such as PyTorch, is not downloaded again, and an
# environment that has everything needs no network.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
VLLM_VERSIONS ?= 0.26.0 0.36.0
GOOGLETEST_SOURCES ?= /usr/src/googletest

export PATH := $(abspath $(VENV))/bin:$(PATH)
export GOOGLETEST_SOURCES
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

venv_python := $(abspath $(VENV))/bin/python
pip_install := $(venv_python) -m pip install --disable-pip-version-check
configure := cmake -S . -G Ninja -DPython_EXECUTABLE=$(venv_python) -DTILEATTN_BUILD_TESTS=ON
ctest := ctest --output-on-failure --no-tests=error --parallel $(JOBS)
pytest := $(venv_python) -m pytest
emulator := $(abspath $(BUILD))/cpp/tests/emulator/libtileattn_emulator.so
oldest_nvrtc := $(abspath $(VENV))/nvrtc-12.1/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
aarch64 := $(abspath $(BUILD))/aarch64
for_aarch64 := -DCMAKE_TOOLCHAIN_FILE=$(abspath cmake/Aarch64.cmake)
# At -O0 the CPU kernels take longer to run than -Og takes to compile.
sanitizer_flags := -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
  -g1 -Og
# Folders are listed too, so that removing a file counts as a change.
package_sources := CMakeLists.txt pyproject.toml \
  $(shell find cmake include python src -name __pycache__ -prune -o -print)

.PHONY: run install wheel docs lint format clean record-budgets
.PHONY: test test-cpp test-python test-emulated test-gpu test-compile-gate test-sanitized test-install
.PHONY: test-aarch64 test-pretrained test-model-types test-vllm test-jax test-diffusers
.PHONY: configure-tests build-tests require-gpu oldest-nvrtc test-tools lint-tools
.NOTPARALLEL:

run: install
	tileattn bench $(ARGS)

install: $(VENV)/.has-tileattn

# From Python 3.12 on, the wheel has the stable ABI. auditwheel finds the oldest glibc that it runs on.
wheel: $(VENV)/.has-wheel
	rm -rf $(BUILD)/wheel
	$(venv_python) -m pip wheel --disable-pip-version-check --no-deps --wheel-dir $(BUILD)/wheel \
	  --config-settings wheel.py-api=cp312 .
	$(venv_python) -m auditwheel repair --wheel-dir dist $(BUILD)/wheel/*.whl

# The API reference imports the adapters. A fresh build checks every link.
docs: $(VENV)/.has-docs $(VENV)/.has-test $(VENV)/.has-jax install
	$(venv_python) -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs . $(BUILD)/site

test: test-cpp test-python test-emulated test-compile-gate

test-cpp: build-tests
	$(ctest) --test-dir $(BUILD)/cpp --label-exclude 'emulated|compile-gate' $(CTEST_ARGS)

test-python: $(VENV)/.has-test install
	$(pytest) -n $(JOBS) --maxprocesses 8 $(PYTEST_ARGS)

test-emulated: build-tests $(VENV)/.has-test install
	$(ctest) --test-dir $(BUILD)/cpp --label-regex emulated $(CTEST_ARGS)
	$(pytest) tests/python --emulator=$(emulator) -n $(JOBS) $(PYTEST_ARGS)

# A wrong barrier hangs inside the driver, where no signal handler of Python's runs.
test-gpu: require-gpu build-tests $(VENV)/.has-test install
	$(ctest) --test-dir $(BUILD)/cpp --label-regex gpu --timeout 120 $(CTEST_ARGS)
	$(pytest) tests/python -m gpu -n $(JOBS) --maxprocesses 16 --dist worksteal \
	  --timeout 240 --timeout-method thread $(PYTEST_ARGS)

# Where the oldest NVRTC cannot be downloaded, its test is reported as skipped.
test-compile-gate: build-tests
	-$(MAKE) --no-print-directory oldest-nvrtc
	TILEATTN_OLDEST_NVRTC=$(oldest_nvrtc) \
	  $(ctest) --test-dir $(BUILD)/cpp --label-regex compile-gate $(CTEST_ARGS)

record-budgets: configure-tests
	cmake --build $(BUILD)/cpp --target record_budgets
	$(BUILD)/cpp/tests/compile_gate/record_budgets

# Leaves out the tests that spend their time in NVIDIA's code, in building the examples, or in making
# thousands of plans with code that shorter tests reach too.
# Up to GCC 13, the leak checker can misjudge a loaded library's thread-local block and crash.
test-sanitized: $(VENV)/.has-build $(VENV)/.has-googletest
	$(configure) -B $(BUILD)/sanitized -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS='$(sanitizer_flags)' $(CMAKE_ARGS)
	cmake --build $(BUILD)/sanitized
	ASAN_OPTIONS=intercept_tls_get_addr=0 UBSAN_OPTIONS=print_stacktrace=1 \
	  $(ctest) --test-dir $(BUILD)/sanitized \
	  --label-exclude 'gpu|compile-gate' --exclude-regex \
	  '^Package|^conformance.sources|^RandomPlans.HaveOnly|^ResizedCalls.HaveTheKernels' $(CTEST_ARGS)

# The CPU back end's tests, cross-compiled, so that any machine can run the NEON kernels.
# qemu-user itself crashes when a forked child starts threads.
test-aarch64: $(VENV)/.has-build $(aarch64)/googletest/include
	$(configure) -B $(aarch64)/cpp $(for_aarch64) -DGTest_ROOT=$(aarch64)/googletest \
	  -DTILEATTN_UNITY_BUILD=ON $(CMAKE_ARGS)
	cmake --build $(aarch64)/cpp --target tileattn_tests
	$(ctest) --test-dir $(aarch64)/cpp --tests-regex '^(Cpu|Merge|Paged)' \
	  --exclude-regex 'CpuThreads.Work(InAChild|DuringExit)' $(CTEST_ARGS)

# Builds the package twice, each time in a new environment, and so needs the network.
test-install: $(VENV)/.has-test
	$(pytest) -m install tests/packaging $(PYTEST_ARGS)

test-pretrained: $(VENV)/.has-test install
	$(pytest) -m pretrained tests/python $(PYTEST_ARGS)

test-model-types: $(VENV)/.has-test install
	$(pytest) -m model_types tests/python -n $(JOBS) $(PYTEST_ARGS)

test-jax test-diffusers: test-%: $(VENV)/.has-test $(VENV)/.has-% install
	$(pytest) tests/$* $(PYTEST_ARGS)

# Each release of vLLM pins its own PyTorch, and so gets an environment of several gigabytes.
test-vllm: $(VLLM_VERSIONS:%=test-vllm-%)

test-vllm-%: $(VENV)/.has-tools
	test -d $(BUILD)/vllm-$* || $(venv_python) -m venv $(BUILD)/vllm-$*
	$(BUILD)/vllm-$*/bin/python -m pip install --disable-pip-version-check pytest vllm==$* .
	$(BUILD)/vllm-$*/bin/python -m pytest tests/vllm $(PYTEST_ARGS)

configure-tests: $(VENV)/.has-build $(VENV)/.has-googletest
	$(configure) -B $(BUILD)/cpp $(CMAKE_ARGS)

build-tests: configure-tests
	cmake --build $(BUILD)/cpp

require-gpu:
	@$(PYTHON) scripts/require-gpu.py

oldest-nvrtc: $(oldest_nvrtc)

test-tools: $(VENV)/.has-test

lint-tools: $(VENV)/.has-lint

# clang-tidy cannot read g++'s precompiled headers, and so gains most from a unity build.
lint: lint-tools test-tools $(VENV)/.has-googletest
	$(configure) -B $(BUILD)/lint -DTILEATTN_BUILD_PYTHON=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DTILEATTN_UNITY_BUILD=ON
	scripts/lint.sh $(BUILD)/lint $(JOBS)

format: $(VENV)/.has-lint
	scripts/cpp-files.sh | xargs clang-format -i
	ruff check --select I --fix
	ruff format

clean:
	rm -rf $(BUILD) $(VENV)

$(VENV)/.has-tools:
	scripts/install-system-tools.sh compiler
	scripts/install-system-tools.sh python $(PYTHON)
	scripts/create-venv.sh $(PYTHON) $(VENV)
	touch $@

$(VENV)/.has-googletest: $(VENV)/.has-tools
	scripts/install-system-tools.sh googletest
	touch $@

$(addprefix $(VENV)/.has-,build test wheel jax diffusers docs): \
  $(VENV)/.has-%: pyproject.toml $(VENV)/.has-tools
	$(venv_python) scripts/requirements.py $* > $(VENV)/$*.txt
	$(pip_install) --requirement $(VENV)/$*.txt
	touch $@

# The linters are programs, which must be in $(VENV) itself to come first on the PATH.
$(VENV)/.has-lint: pyproject.toml $(VENV)/.has-build
	$(venv_python) scripts/requirements.py lint > $(VENV)/lint.txt
	$(pip_install) --ignore-installed --requirement $(VENV)/lint.txt
	touch $@

# In a folder of its own, where nothing finds it unasked.
$(oldest_nvrtc): | $(VENV)/.has-tools
	$(pip_install) --no-deps --upgrade --retries 1 --target $(VENV)/nvrtc-12.1 \
	  'nvidia-cuda-nvrtc-cu12==12.1.*'

$(aarch64)/googletest/include: | $(VENV)/.has-tools
	scripts/install-system-tools.sh aarch64
	cmake -S $(GOOGLETEST_SOURCES) -B $(@D)/build -G Ninja $(for_aarch64) -DCMAKE_INSTALL_PREFIX=$(@D)
	cmake --build $(@D)/build --target install

$(VENV)/.has-tileattn: $(package_sources) $(VENV)/.has-build
	SKBUILD_BUILD_DIR=$(BUILD)/python $(pip_install) --no-build-isolation --no-deps .
	touch $@
