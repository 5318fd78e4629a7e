PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest $(PYTEST_OPTIONS)

.PHONY: demo test lint test-nfs test-windows test-oldest test-newest coverage soak bench bench-all

demo: .venv/demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$$DATA")

test: lint
	$(BIN)/python $(PYTEST) -n 3

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux win32 darwin; do $(BIN)/mypy --platform $$platform || exit; done

test-nfs: .venv/dev
	tests/rigs/nfs/run sh -c '$(BIN)/python $(PYTEST) -p no:cacheprovider --basetemp=$$NFS_SCRATCH/tests tests/nfs'

test-windows:
	tests/rigs/windows -m pytest -p no:cacheprovider -q -r fE

# The lowest versions that pyproject.toml allows, and the newest Python, both without torch.
# pip cannot resolve the S3 server beside the former, so that run borrows it from the main environment.
test-oldest: .venv/dev
	$(call environment,.venv-oldest,$(PYTHON),--group test -c tests/oldest.txt '.[s3$(,)http$(,)sftp]')
	MOTO_PYTHON=$(CURDIR)/$(BIN)/python .venv-oldest/bin/python $(PYTEST) -n 3

NEWEST ?= python3.13
test-newest:
	$(call environment,.venv-newest,$(NEWEST),--group test --group servers '.[s3$(,)http$(,)sftp]')
	.venv-newest/bin/python $(PYTEST) -n 3

# By its full path, or workers would leave their data in each test's own folder.
coverage: export COVERAGE_FILE := $(CURDIR)/.coverage
coverage: .venv/dev
	$(BIN)/coverage erase
	$(BIN)/coverage run $(PYTEST) -n 3
	$(BIN)/coverage combine -q
	$(BIN)/coverage report
	$(BIN)/coverage json -q -o - | $(BIN)/python -c "import json, sys; \
	share = json.load(sys.stdin)['totals']['percent_branches_covered']; print(f'Branches alone: {share:.1f}%'); \
	sys.exit(share < 95)"

soak: .venv/dev
	$(BIN)/python -m tests.soak

bench: .venv/dev
	$(BIN)/python -m benchmarks.epochs --chart docs/speed.png

bench-all: bench
	for name in overheads copying interfaces scale; do $(BIN)/python -m benchmarks.$$name || exit; done

, := ,
define environment
	test -x $(1)/bin/python || $(2) -m venv $(1)
	$(1)/bin/python -m pip install --quiet 'pip>=25.1'
	$(1)/bin/python -m pip install --quiet $(3)
endef

.venv/demo: pyproject.toml
	$(call environment,.venv,$(PYTHON),--group torch --editable .)
	touch $@

.venv/dev: pyproject.toml
	$(call environment,.venv,$(PYTHON),--group dev --editable '.[s3$(,)http$(,)sftp]')
	$(BIN)/python -m compileall -q src
	touch $@
