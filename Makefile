PYTHON ?= python3
BIN := .venv/bin
GPTCLI := $(BIN)/gptcli
DATA ?= data

.PHONY: install demo test bench docs

install: .venv/installed

# torch goes first and alone, so that no other package pulls in a different build of it.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11, 4) and 'gptcli needs Python 3.11.4 or later: make PYTHON=...')"
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: export GPTCLI_CACHE := runs/demo/cache
demo: export MPLCONFIGDIR := runs/demo/cache/matplotlib
demo: install
	$(GPTCLI) pretrain --preset tiny --steps 700 --out runs/demo/pretrain
	$(GPTCLI) finetune --task docstrings --model runs/demo/pretrain --out runs/demo/docstrings
	$(GPTCLI) ablate --scale demo --model runs/demo/pretrain --out runs/demo/ablate

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

bench: install
	$(BIN)/python benchmarks/speed.py --data $(DATA) $(BENCH)

docs: install
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_results.py
