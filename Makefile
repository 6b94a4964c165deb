PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip --disable-pip-version-check --quiet
# A command to run the demo, the tests and the benchmarks under, such as a network sandbox.
# Installation stays outside it.
WRAP ?=

.PHONY: demo test test-cluster lint bench leaderboard install install-dev

demo: install
	$(WRAP) $(BIN)/metashot run

# One process takes the tests that start Ray or a server, and the other the rest.
test: lint $(VENV)/weights
	$(WRAP) $(BIN)/pytest --numprocesses 2 --dist loadgroup $(PYTEST_ARGS)

# Everything that it starts is in namespaces of its own, and ends with it. The base folder is short
# because Ray puts sockets in it.
test-cluster: install-dev $(VENV)/seaweedfs
	PATH="$$PATH:$(abspath $(VENV))/seaweedfs/bin" $(WRAP) \
		unshare --map-root-user --net --pid --mount-proc --kill-child sh -c \
		'folder=$$(mktemp -d /tmp/XXXX); $(BIN)/pytest tests/cluster --basetemp $$folder "$$@"; \
		status=$$?; rm -rf $$folder; exit $$status' - $(PYTEST_ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	cd $(VENV)/source && ../bin/mypy --config-file metashot/pyproject.toml \
		$(addprefix metashot/,cli data_prep methods pipelines recipes tasks tuning)

bench: install-dev
	$(WRAP) $(BIN)/python benchmarks/run.py $(BENCH_ARGS)

leaderboard: install-dev
	$(WRAP) $(BIN)/python benchmarks/leaderboard.py $(BOARD_ARGS)

install: $(VENV)/installed
install-dev: $(VENV)/installed-dev $(VENV)/installed-learn2learn $(VENV)/installed-easyfsl

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(PIP) install --constraint constraints.txt --editable .
	touch $@

# mypy finds a package by its folder's name, hence the link.
$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) install --constraint constraints.txt --editable '.[dev]'
	mkdir -p $(VENV)/source && ln -sfn ../.. $(VENV)/source/metashot
	touch $@

# The reference for correctness and speed. The C files that it ships predate Python 3.11.
$(VENV)/installed-learn2learn: | $(VENV)/installed-dev
	rm -rf $(VENV)/build
	$(PIP) download --no-deps --no-build-isolation --no-binary learn2learn \
		--dest $(VENV)/build learn2learn==0.2.0
	tar -xzf $(VENV)/build/learn2learn-0.2.0.tar.gz -C $(VENV)/build
	$(BIN)/cython -3 --force $(VENV)/build/learn2learn-0.2.0/learn2learn/data/*.pyx
	$(PIP) install --no-deps --no-build-isolation $(VENV)/build/learn2learn-0.2.0
	rm -rf $(VENV)/build
	touch $@

# Its own pins are for an older torch.
$(VENV)/installed-easyfsl: | $(VENV)/installed-dev
	$(PIP) install --no-deps easyfsl==1.5.0
	touch $@

# The default model of `predict`. Without a connection, the test that needs it is skipped.
$(VENV)/weights: | $(VENV)/installed
	-$(BIN)/hf download --quiet timm/vit_small_patch14_dinov2.lvd142m model.safetensors && \
		$(BIN)/hf download --quiet timm/resnet18.a1_in1k model.safetensors && touch $@

$(VENV)/seaweedfs: | $(VENV)/installed
	command -v weed || micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge seaweedfs
