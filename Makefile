# Each target sets up what it needs in .venv. TORCH picks the release: make test TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
NATIVE := $(shell find csrc cmake build_backend -type f -not -name '*.pyc') CMakeLists.txt setup.py
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# A rank for each GPU, or two on a CPU.
RANKS ?= $(shell $(BIN)/python -c 'import torch; print(torch.cuda.device_count() or 2)')

.PHONY: example test lint docs bench ALWAYS

example: $(VENV)/.built
	GLOO_SOCKET_IFNAME=$(if $(filter Darwin,$(shell uname)),lo0,lo) $(BIN)/torchrun \
	  --nproc-per-node $(RANKS) --master-addr 127.0.0.1 --local-addr 127.0.0.1 examples/train_fsdp.py

test: $(VENV)/.built $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.built $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/clang_tidy.py

# Builds the site afresh. A broken link or anchor is a warning, and any warning fails the build.
docs: $(VENV)/.built $(VENV)/.docs
	rm -rf build/docs build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site --doctree-dir build/doctrees . build/docs
	@echo "The site is at build/docs/index.html"

bench: $(VENV)/.built
	$(BIN)/transformer-fp8 bench

# torch goes in first, so that the build does not fetch a second copy for itself.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	touch $@

# The checks compile the CUDA sources even with no card, so they take nvcc from pip if need be.
$(VENV)/.nvcc: $(VENV)/.torch ALWAYS
	$(BIN)/python build_backend/toolkit.py > $@.txt
	if grep -q . $@.txt; then $(BIN)/pip install --quiet --requirement $@.txt && touch $@; fi
	test -e $@ || touch $@

$(VENV)/.built: $(if $(filter test lint,$(MAKECMDGOALS)),$(VENV)/.nvcc)
$(VENV)/.built: $(VENV)/.torch pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --editable '.[examples]'
	touch $@

# Reads the extra by hand: asking pip for it would build the extension again.
$(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: $(VENV)/.built
	$(BIN)/python -c "import importlib.metadata as m; \
	  print(*(r for r in m.requires('transformer_fp8') if '\"$*\"' in r), sep='\n')" \
	  | sed -E 's/(;| and) extra == .*//' > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@
