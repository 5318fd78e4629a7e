PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := -m pytest $(PYTEST_OPTIONS)
SUITE := $(PYTEST) -n 3 --dist loadgroup
NEWEST ?= python3.15

.PHONY: demo test lint suite suite-without-torch suite-with-torch test-nfs test-windows test-newest test-install
.PHONY: test-light-stacks test-stacks test-stores test-nfs-mounts test-nfs-automounts test-nfs-torch coverage soak bench bench-all

demo: .venv/demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$$DATA")

test: lint suite

suite: suite-without-torch suite-with-torch

# Apart, because a process that has imported torch is slow to start, to fork and to patch.
suite-without-torch: .venv/dev
	$(BIN)/python $(SUITE) -m "not torch"

suite-with-torch: .venv/dev
	$(BIN)/python $(PYTEST) -m torch

# mypy has a low priority, since `make -j3 test` runs it beside tests that measure time.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	nice -n 19 $(BIN)/mypy --platform linux
	for platform in win32 darwin; do \
		nice -n 19 $(BIN)/mypy --config-file tests/mypy-other-platforms.ini --cache-dir /dev/null --platform $$platform || exit; \
	done

test-nfs: .venv/dev
	$(call in_guest,.venv,tests/nfs)

# The same tests in three parts, each with a guest of its own. Two of them need not wait for torch.
test-nfs-mounts: .venv-small/ready
	$(call in_guest,.venv-small,-m "not torch" tests/nfs --ignore tests/nfs/test_automounts.py)

test-nfs-automounts: .venv-small/ready
	$(call in_guest,.venv-small,-m "not torch" tests/nfs/test_automounts.py)

test-nfs-torch: .venv/dev
	$(call in_guest,.venv,-m torch tests/nfs)

test-stacks: .venv-stacks/ready
	.venv-stacks/bin/python $(PYTEST) tests/stacks/test_stacks.py tests/stacks/test_engines.py

test-stores: .venv-stores/ready
	.venv-stores/bin/python $(PYTEST) tests/stores/test_*.py

test-light-stacks: .venv/dev
	$(BIN)/python $(PYTEST) tests/stacks/test_stacks.py -k "decode_image or stateful or iterable or webdataset or h5py or lmdb"

test-windows:
	tests/rigs/windows -m pytest -p no:cacheprovider -q -r fE

# The newest Python, without torch and the native readers, of which h5py has no build for it yet.
test-newest: VENV := .venv-$(notdir $(NEWEST))
test-newest:
	$(call environment,$(VENV),$(NEWEST),--group test --group servers '.[s3$(,)http$(,)sftp]',$(TOOLS))
	$(VENV)/bin/python $(SUITE)

# install() depends on the insides of the standard library, which change with each release.
test-install: VENV := .venv-small-$(notdir $(NEWEST))
test-install:
	$(call environment,$(VENV),$(NEWEST),--group runner numpy .,steadyfs$(,) pytest and numpy)
	$(VENV)/bin/python $(PYTEST) -m "not torch" tests/test_install.py

# By its full path, or workers would leave their data in each test's own folder.
coverage: export COVERAGE_FILE := $(CURDIR)/.coverage
coverage: .venv/dev
	$(BIN)/coverage erase
	$(BIN)/coverage run $(SUITE)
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
	for name in overheads copying large_files pixels nodes interfaces scale lists eviction; do $(BIN)/python -m benchmarks.$$name || exit; done

, := ,
TOOLS := steadyfs and the test tools
STORE_EXTRAS := s3,http,sftp,gcs,azure,hf
TORCH := torch, which is several GB and takes minutes

# Arguments: the environment's folder, and pytest's arguments.
in_guest = tests/rigs/nfs/run sh -c '$(1)/bin/python $(PYTEST) -p no:cacheprovider --basetemp=$$NFS_SCRATCH/tests $(2)'

# Arguments: the folder, the Python, pip's arguments, and what to tell the user that they install.
# A Python that does not run here is taken from conda-forge.
define environment
	@if test -x $(1)/bin/python; then \
		true; \
	elif $(2) -c '' 2>/dev/null; then \
		$(2) -m venv $(1); \
	elif echo '$(2)' | grep -qx 'python3[.0-9]*' && command -v micromamba >/dev/null; then \
		echo 'Installing in $(1): $(2), from conda-forge'; \
		micromamba create --quiet --yes --prefix "$$PWD/$(1)/conda" --override-channels --channel conda-forge \
			python=$(2:python%=%) && \
		$(1)/conda/bin/python -m venv $(1); \
	else \
		echo 'Cannot run $(2). Put it on the PATH, or install micromamba, which fetches Python from conda-forge.' >&2; \
		exit 1; \
	fi
	@echo 'Installing in $(1): $(4)'
	$(1)/bin/python -m pip install $(INSTALL_OPTIONS) $(3)
endef

.venv/demo: pyproject.toml
	$(call environment,.venv,$(PYTHON),--group torch --editable .,steadyfs and $(TORCH))
	touch $@

.venv/dev: pyproject.toml
	$(call environment,.venv,$(PYTHON),--group dev --editable '.[s3$(,)http$(,)sftp]',$(TOOLS)$(,) with $(TORCH))
	$(BIN)/python -m compileall -q src
	touch $@

.venv-stacks/ready: pyproject.toml
	$(call environment,.venv-stacks,$(PYTHON),--group stacks --editable .,steadyfs and the training stacks$(,) with $(TORCH))
	touch $@

.venv-stores/ready: pyproject.toml
	$(call environment,.venv-stores,$(PYTHON),--group stores --editable '.[$(STORE_EXTRAS)]',steadyfs with a client and a server for each store)
	touch $@

.venv-small/ready: pyproject.toml
	$(call environment,.venv-small,$(PYTHON),--group runner --editable .,steadyfs and pytest)
	touch $@
