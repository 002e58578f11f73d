# Each target installs what it needs into .venv. To use an interpreter that has everything already
# and install nothing, name it:  make test PYTHON=/path/to/python
ifeq ($(origin PYTHON),command line)
needs =
TPU_PYTHON = $(PYTHON)
GPU_PYTHON = $(PYTHON)
else
PYTHON := .venv/bin/python
needs = .venv/.has-$(1)
# libtpu and CUDA stay out of .venv, where every JAX process would load them.
TPU_PYTHON = $(VENVS)tpu/bin/python
TPU_READY = $(VENVS)tpu/.ready
GPU_PYTHON = $(VENVS)gpu/bin/python
GPU_READY = $(VENVS)gpu/.ready
endif

VENVS = .venv-
NEWEST_PYTHON = python3.13
INSTALL = -m pip install --quiet --disable-pip-version-check
PYTEST = -m pytest -q -n 2 --dist loadfile $(TESTS)
OFFLINE = $(shell unshare --map-root-user --net true 2>/dev/null && echo unshare --map-root-user --net)

RUN = $(PYTHON) -m experiments $(if $(filter-out 0,$(QUICK)),--quick) $(if $(filter-out 0,$(FRESH)),--fresh)
# Pretrained models and two baselines need PyTorch, a large download that the rest can skip.
WITH_TORCH = %bench/cka.toml %large/iterative.toml $(if $(filter-out 0,$(QUICK)),,%architectures.toml)
# The rivals of fit. A run without them leaves them out.
WITH_RIVALS = $(if $(filter-out 0,$(QUICK)),,%regression.toml %_packaged.toml %tables.toml %/fit.toml)
# The chaotic systems and the competition's series.
WITH_SERIES = $(if $(filter-out 0,$(QUICK)),,%dysts.toml %dysts_shuffled.toml %noisy_chaos.toml \
	%hidden_variables.toml %real_series.toml %forecast_ablation.toml)
needs_for = $(call needs,$(if $(filter $(WITH_TORCH),$(1)),baselines,experiments)) \
	$(if $(filter $(WITH_RIVALS),$(1)),$(call needs,tabular)) \
	$(if $(filter $(WITH_SERIES),$(1)),$(call needs,forecasts))
EXPERIMENTS = $(sort $(wildcard configs/*.toml configs/compare/*.toml configs/learn/*.toml))
BENCHMARKS = $(sort $(wildcard configs/bench/*.toml))

.PHONY: help demo test test-floors test-newest lint bench experiment experiments api
.PHONY: device-check lower compile-gpu compile-tpu
.PRECIOUS: .venv/.has-%

help:
	@echo "make demo                               both halves of the library on real data"
	@echo "make test                               the tests, and the code in the manual"
	@echo "make test-floors                        the tests, on the oldest versions allowed"
	@echo "make test-newest                        the tests, on the newest JAX and Python 3.13"
	@echo "make device-check                       check and time each main job on this device"
	@echo "make compile-gpu                        compile each main job for an H100, without one"
	@echo "make compile-tpu                        compile each main job for a TPU, without one"
	@echo "make lower                              lower each main job for TPU and CUDA"
	@echo "make lint                               ruff and mypy"
	@echo "make bench                              every benchmark, on the device that JAX finds"
	@echo "make experiment CONFIG=configs/X.toml   one experiment or benchmark"
	@echo "make experiments                        every experiment"
	@echo "make api                                rewrite docs/api.md from the docstrings"
	@echo "QUICK=1 runs a small size. FRESH=1 recomputes finished work. PYTHON=... skips set-up."

demo: $(call needs,experiments)
	$(RUN) configs/demo.toml

test: $(call needs,test)
	$(PYTHON) $(PYTEST)

# Old releases use what their own dependencies have deprecated since.
test-floors: PYTEST += -W ignore::DeprecationWarning
test-floors test-newest: test-%: $(VENVS)%/.ready
	$(VENVS)$*/bin/python $(PYTEST) --optimised

device-check: $(call needs,runtime)
	@$(PYTHON) -m experiments.devices.check $(JOBS)

compile-gpu: $(GPU_READY)
	$(OFFLINE) $(GPU_PYTHON) -m experiments.devices.cross_compile --gpu $(JOBS)

compile-tpu: $(TPU_READY)
	$(OFFLINE) $(TPU_PYTHON) -m experiments.devices.cross_compile $(JOBS)

lower: $(call needs,runtime)
	$(OFFLINE) $(PYTHON) -m experiments.devices.cross_compile --lower $(JOBS)

lint: $(call needs,test)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check ukpjax tests experiments docs/*.py
	$(PYTHON) -m mypy

bench: $(call needs_for,$(BENCHMARKS))
	$(RUN) $(BENCHMARKS)

experiment: $(if $(CONFIG),$(call needs_for,$(CONFIG)))
	$(if $(CONFIG),,$(error Name a config: make experiment CONFIG=configs/compare/convergence.toml))
	$(RUN) $(CONFIG)

experiments: $(call needs_for,$(EXPERIMENTS))
	$(RUN) $(EXPERIMENTS)

api: $(call needs,baselines)
	$(PYTHON) docs/write_api.py

.venv/bin/python:
	python3 -m venv .venv

.venv/.has-%: pyproject.toml | .venv/bin/python
	$(PYTHON) $(INSTALL) --editable ".$(if $(filter-out runtime,$*),[$*])"
	@touch $@

# Each `name>=version` in pyproject.toml is installed as `name==version`, the build tool's too.
$(VENVS)floors/.ready: pyproject.toml
	python3 -m venv --clear $(@D)
	grep -oE '"[a-z][a-z0-9-]*>=[0-9.]+"' $< | tr -d '"' | sed 's/>=/==/' > $(@D)/floors.txt
	$(@D)/bin/python $(INSTALL) --requirement $(@D)/floors.txt editables transformers
	$(@D)/bin/python $(INSTALL) --constraint $(@D)/floors.txt --no-build-isolation --editable ".[test]"
	@touch $@

# No file marks this one as ready, so that each run looks for newer releases.
$(VENVS)newest/.ready:
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --upgrade --upgrade-strategy eager --editable ".[test]"

# The description of the H100 is written for this release of XLA.
$(VENVS)gpu/.ready: ACCELERATED = ".[cuda]" jax==0.10.2
$(VENVS)tpu/.ready: ACCELERATED = ".[tpu]"
$(VENVS)gpu/.ready $(VENVS)tpu/.ready: pyproject.toml
	python3 -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --editable $(ACCELERATED)
	@touch $@
