# make                builds build/stretto, with CUDA if nvcc is found
# make library        also builds libstretto, which `cmake --install` needs
# make run            builds for this machine, fetches a small chat model and answers a prompt
# make test           builds and runs the tests
# make sanitize       fuzzes the parsers briefly under ASan and UBSan, which needs Clang
# make lint           checks format, style, types and the layers' order
# make release-check  runs the slow tests, which need PyTorch and the Hub, and scripts/release/*; CHECKS picks some
# make clean          removes the build folders
#
# Each installs the libraries and Python packages that it needs, inside the build folder. To use libraries that are
# already installed, set CMAKE_PREFIX_PATH. Other settings go in CMAKE_FLAGS, such as -DSTRETTO_CUDA=OFF.

BUILD ?= build
PYTHON ?= python3
CMAKE_FLAGS ?=
# One job per core, as long as each has 2 GB of memory.
JOBS ?= $(shell cores=$$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN); \
          awk -v jobs=$$cores '/^MemTotal/ { fit = int($$2 / 2e6) + 1; print fit < jobs ? fit : jobs }' \
            /proc/meminfo 2>/dev/null || echo $$cores)

# CMake reads these from the environment when it first configures a folder.
ifneq ($(shell command -v ninja),)
  export CMAKE_GENERATOR ?= Ninja
endif
ifneq ($(shell command -v ccache),)
  export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
  export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
  export CCACHE_BASEDIR ?= $(CURDIR)
endif
export STRETTO_BUILD := $(abspath $(BUILD))

VENV := $(BUILD)/venv
PIP_INSTALL := -m pip install --quiet --no-compile --disable-pip-version-check --root-user-action=ignore
LOCK := $(wildcard requirements/lock.txt)
TEST_REQUIREMENTS := requirements/test.txt requirements/test-data.txt

.PHONY: stretto library run test sanitize lint release-check clean configure configure-tests everything
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

stretto: configure
	@cmake --build $(BUILD) --parallel $(JOBS) --target stretto

library: stretto
	@cmake --build $(BUILD) --parallel $(JOBS) --target stretto_library

# A new build folder is set up for this machine alone, which compiles in less time.
run:
	@$(MAKE) stretto CMAKE_FLAGS='$(if $(wildcard $(BUILD)/CMakeCache.txt),,-DSTRETTO_NATIVE=ON) $(CMAKE_FLAGS)'
	@scripts/demo.sh $(BUILD)/stretto

test: everything
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure
	$(VENV)/test/bin/python -m pytest -m "not slow"

sanitize: configure
	JOBS=$(JOBS) tests/fuzz/run.sh -seed=1 -runs=2000

# clang-tidy needs each file's own command. `make run` joins a layer's files, so their private names must not clash.
lint: override CMAKE_FLAGS += -DSTRETTO_UNITY=OFF
lint: $(VENV)/lint/.ready configure-tests
	$(VENV)/lint/bin/python scripts/check_layers.py
	$(VENV)/lint/bin/python scripts/lint.py --build $(BUILD) --jobs $(JOBS)
	@cmake -S . -B $(BUILD)/unity -DCMAKE_PREFIX_PATH="$${CMAKE_PREFIX_PATH:-$$STRETTO_BUILD/deps}" -DSTRETTO_UNITY=ON \
	  -DSTRETTO_CUDA=OFF -DSTRETTO_TESTS=OFF >/dev/null
	$(VENV)/lint/bin/python scripts/check_syntax.py $(BUILD)/unity --only /Unity/ --jobs $(JOBS)

# The release files and pip's builds take their C++ objects from this build, through ccache, so all have the same flags.
# The release files are compiled for every GPU, so without one at hand a single generation is enough here.
CCACHE := $(or $(shell command -v ccache),$(STRETTO_BUILD)/venv/release/bin/ccache)
release-check: export CMAKE_CXX_COMPILER_LAUNCHER = $(CCACHE)
release-check: export CMAKE_CUDA_COMPILER_LAUNCHER = $(CCACHE)
release-check: export CCACHE_BASEDIR = $(CURDIR)
release-check: export CMAKE_ARGS = -DSTRETTO_WERROR=ON
release-check: $(VENV)/release/.ready
	@$(MAKE) everything TEST_VENV=release CMAKE_FLAGS="$$CMAKE_ARGS -DSTRETTO_UNITY=OFF -DSTRETTO_CPU_TARGETS=default \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) -DCMAKE_CUDA_COMPILER_LAUNCHER=$(CCACHE) \
	  $$(nvidia-smi >/dev/null 2>&1 || echo -DCMAKE_CUDA_ARCHITECTURES=90a-real) $(CMAKE_FLAGS)"
	PATH="$$STRETTO_BUILD/venv/release/bin:$$PATH" JOBS=$(JOBS) scripts/release_check.sh $(CHECKS)

clean:
	rm -rf $(BUILD) $(BUILD)-package

configure:
	@scripts/check_tools.sh
	@cmake -S . -B $(BUILD) $(CMAKE_FLAGS) >/dev/null

# With the Python module, for the Python that runs the tests.
TEST_VENV := test
configure-tests: $(VENV)/$(TEST_VENV)/.ready
	@$(MAKE) configure CMAKE_FLAGS='$(CMAKE_FLAGS) -DPython_EXECUTABLE=$(STRETTO_BUILD)/venv/$(TEST_VENV)/bin/python'

everything: configure-tests
	@cmake --build $(BUILD) --parallel $(JOBS)

define create_venv
	@$(PYTHON) -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
	  { echo "This needs Python 3.11 or later with its venv module: install it, or set PYTHON" >&2; exit 1; }
	$(PYTHON) -m venv --clear $(@D)
endef

define install_test_requirements
	$(@D)/bin/python $(PIP_INSTALL) $(1) -r requirements/test.txt
	$(@D)/bin/python $(PIP_INSTALL) --no-deps -r requirements/test-data.txt
endef

$(VENV)/test/.ready: $(TEST_REQUIREMENTS) $(LOCK)
	$(create_venv)
	$(call install_test_requirements,$(LOCK:%=-c %))
	@touch $@

$(VENV)/lint/.ready: requirements/lint.txt $(LOCK)
	$(create_venv)
	$(@D)/bin/python $(PIP_INSTALL) $(LOCK:%=-c %) -r $<
	@touch $@

$(VENV)/release/.ready: requirements/release.yml requirements/formats.txt $(TEST_REQUIREMENTS)
	$(PYTHON) scripts/create_prefix.py $< $(@D)
	$(install_test_requirements)
	$(@D)/bin/python $(PIP_INSTALL) --no-deps -r requirements/formats.txt
	@touch $@
