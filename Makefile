PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := -m pytest -n 3 -q
OLDEST := 2.4.0
# Python:Lightning:torch
MATRIX := 3.10:$(OLDEST):2.4.1 3.11:2.5.6:2.9.1 3.12:2.6.6:2.13.0 3.13:2.6.6:2.16.0 3.14:2.6.6:2.14.1
# Without cached bytecode, each job that a test starts would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help coverage test-other-name demo test test-oldest test-matrix lint bench soak sigint-stops rank-stops upstream-patch test-upstream

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-17s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

# torch goes first and alone, so that no other package's range picks another build of it.
.venv/installed: setup.py $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements/torch.txt
	$(PIP) -r requirements/dev.txt -e .
	touch $@

demo: .venv/installed ## Ctrl+C, kill -9 and an error on a real run, stock beside patched
	$(BIN)/python examples/demo.py

test: .venv/installed ## The suite
	$(BIN)/python $(PYTEST)

.PHONY: test-heavy test-stock test-fresh
test-stock: .venv/installed ## Show that stock Lightning has each fault
	$(BIN)/python $(PYTEST) --stock

# One test here kills a rank at 26 places, and the other rank takes about 3 s to be released each time.
test-heavy: .venv/installed ## The further cases of the long tests
	WATCHDOG_SECONDS=600 $(BIN)/python -m pytest -q -m heavy

.PHONY: test-gpu
test-gpu: .venv/installed ## Stops, errors and costs on a CUDA device; without one, their twins on the CPU
	$(BIN)/python -m pytest -q -rs -m gpu tests/gpu
	$(BIN)/python benchmarks/devices.py

# These lay their libraries over the development environment, where TensorBoard would become the default logger.
.PHONY: test-loggers test-sharded test-slurm
build/%/installed: requirements/%.txt .venv/installed
	$(PIP) --prefix $(@D) --no-build-isolation --no-warn-script-location -r $<
	mkdir -p $(@D) && touch $@
WITH = PYTHONPATH=$$(echo $(CURDIR)/$(<D)/lib/*/site-packages)

test-loggers: build/loggers/installed ## TensorBoard, MLflow and W&B
	$(WITH) $(BIN)/python -m pytest -q tests/fit/test_loggers.py

test-sharded: build/cluster/installed ## FSDP, tensor parallel and DeepSpeed
	$(WITH) $(BIN)/python -m pytest -q -m "not slurm" tests/cluster/test_sharded.py

test-slurm: build/cluster/installed ## A one-node SLURM; needs root
	$(WITH) WATCHDOG_SECONDS=600 tests/cluster/with-slurm $(BIN)/python -m pytest -q -m slurm tests/cluster

.PHONY: test-windows
WINDOWS := build/windows/python
WINDOWS_PIP := $(PIP) --no-compile --upgrade --target $(WINDOWS)/Lib/site-packages \
	--platform win_amd64 --python-version 3.11 --only-binary=:all:
$(WINDOWS)/installed: requirements/windows.txt | .venv/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/$(WINDOWS) --platform win-64 --channel conda-forge python=3.11
	$(WINDOWS_PIP) -r $<
	$(WINDOWS_PIP) --no-deps torch==2.9.1 pytorch-lightning==2.6.6 torchmetrics
	touch $@

test-windows: $(WINDOWS)/installed ## Windows' Python and torch under Wine; needs root and micromamba
	$(WINDOWS_PIP) --no-deps .
	WATCHDOG_SECONDS=900 tests/windows/with-wine build/windows $(BIN)/python -m pytest -q -m windows tests/windows $(TESTS)

# litdata brings a torchvision that it does not need here, and that fails to import beside a CPU build of torch.
.PHONY: test-ecosystem
test-ecosystem: ## Real data and model libraries
	$(PYTHON) -m venv .venv-ecosystem
	.venv-ecosystem/bin/python -m pip install --quiet -r tests/ecosystem/requirements.txt -e .
	.venv-ecosystem/bin/python -m pip uninstall --quiet --yes torchvision
	.venv-ecosystem/bin/python -m pytest -q --noconftest tests/ecosystem/resumes.py

# The short set on the oldest Lightning, laid over the development environment.
test-oldest: .venv/installed ## The short set on the oldest Lightning
	$(PIP) --no-deps --upgrade --target build/oldest pytorch-lightning==$(OLDEST) lightning==$(OLDEST)
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/python $(PYTEST) -m "short and not heavy"

test-other-name: .venv/installed ## The short set under lightning.pytorch
	TEST_LIGHTNING=lightning.pytorch $(BIN)/python $(PYTEST) -m "short and not heavy"

# A job that a test kills reports nothing, and neither does a new interpreter.
coverage: export COVERAGE_DIRECTORY := $(CURDIR)/build/coverage
coverage: .venv/installed ## The lines that the suite does not reach; TESTS= picks tests
	rm -rf build/coverage && mkdir -p build/coverage
	WATCHDOG_SECONDS=600 $(BIN)/coverage run -m pytest -q $(TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# Lightning 2.4's own Rich bar fails with later Rich.
test-matrix: ## The suite on other Pythons, Lightnings and torches
	set -e; for row in $(MATRIX); do \
		set -- $$(echo $$row | tr : ' '); lightning=$$2; python=.venv-$$1-$$2-$$3/bin/python; \
		python$$1 -m venv .venv-$$1-$$2-$$3; \
		$$python -m pip install --quiet torch==$$3; \
		$$python -m pip install --quiet pytorch-lightning==$$lightning lightning==$$lightning -r requirements/test.txt 'rich<14.1' -e .; \
		$$python $(PYTEST) $(TESTS); \
	done

# The README's install in a new environment, with nothing pinned. Then Ctrl+C, and an exact resume.
test-fresh: ## The README's install, then a stop and a resume
	$(PYTHON) -m venv --clear .venv-fresh
	.venv-fresh/bin/python -m pip install --quiet .
	.venv-fresh/bin/python -m lightning_graceful
	.venv-fresh/bin/python tests/scripts/main_job.py

lint: .venv/installed ## ruff, mypy and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed ## The figures of docs/benchmarks.md
	$(PIP) -r requirements/bench.txt
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/notes.py
	$(BIN)/python benchmarks/saves.py
	$(BIN)/python benchmarks/large_model.py
	$(BIN)/python benchmarks/autosaves.py 0.256
	$(BIN)/python benchmarks/autosaves.py 1
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/listing.py
	$(BIN)/python benchmarks/crashes.py
	$(BIN)/python benchmarks/stops.py build/stops.png

sigint-stops: .venv/installed ## Random Ctrl+Cs with workers
	$(BIN)/python benchmarks/soak.py sigint 200

rank-stops: .venv/installed ## Random stops of ranks
	$(BIN)/python benchmarks/soak.py ranks 100

soak: .venv/installed ## Random stops, errors and kills
	$(BIN)/python benchmarks/soak.py resume 1000
	$(BIN)/python benchmarks/soak.py crashes 400
	$(BIN)/python benchmarks/soak.py errors 1000
	$(BIN)/python benchmarks/soak.py lost-ranks 100

.PHONY: configurations
configurations: .venv/installed ## Random Trainer options
	$(BIN)/python benchmarks/soak.py configurations 1000

# LIGHTNING=path/to/clone writes the series against that clone, and not against the installed Lightning.
upstream-patch: .venv/installed ## Write the patches for Lightning
	$(BIN)/python upstream/make_patches.py build $(LIGHTNING)

test-upstream: .venv/installed ## Test those patches
	UPSTREAM_CTRL_CS=200 WATCHDOG_SECONDS=1800 $(BIN)/python -m pytest -q -m "" tests/upstream
