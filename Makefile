# Each target installs what it needs into .venv. To use an interpreter that has everything already
# and install nothing, name it:  make test PYTHON=/path/to/python
ifeq ($(origin PYTHON),command line)
needs =
else
PYTHON := .venv/bin/python
needs = .venv/.has-$(1)
endif

RUN = $(PYTHON) -m experiments $(if $(filter-out 0,$(QUICK)),--quick) $(if $(filter-out 0,$(FRESH)),--fresh)
# Pretrained models and the CKA baseline need PyTorch, a large download that the rest can skip.
WITH_TORCH = %bench/cka.toml $(if $(filter-out 0,$(QUICK)),,%architectures.toml)
needs_for = $(call needs,$(if $(filter $(WITH_TORCH),$(1)),baselines,experiments))
EXPERIMENTS = $(sort $(wildcard configs/*.toml configs/compare/*.toml configs/learn/*.toml))
BENCHMARKS = $(sort $(wildcard configs/bench/*.toml))

.PHONY: help demo test lint bench experiment experiments api
.PRECIOUS: .venv/.has-%

help:
	@echo "make demo                               both halves of the library on real data"
	@echo "make test                               the tests, and the code in the manual"
	@echo "make lint                               ruff and mypy"
	@echo "make bench                              every benchmark, on the device that JAX finds"
	@echo "make experiment CONFIG=configs/X.toml   one experiment or benchmark"
	@echo "make experiments                        every experiment"
	@echo "make api                                rewrite docs/api.md from the docstrings"
	@echo "QUICK=1 runs a small size. FRESH=1 recomputes finished work. PYTHON=... skips set-up."

demo: $(call needs,experiments)
	$(RUN) configs/demo.toml

test: $(call needs,test)
	$(PYTHON) -m pytest -q -n 2 --dist loadfile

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
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
