# Empty means the first Python on the PATH that works.
PYTHON ?=
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start vlm hundreds of times, and without bytecode each start compiles it again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

.PHONY: demo test test-full test-gpu test-arm lint clean

demo: $(VENV)/.installed
	$(BIN)/vlm caption samples/*.jpg samples/astronaut.png samples/coffee.png
	$(BIN)/vlm ask --image samples/chelsea.png --schema "caption, keywords list[str]" --hide-stats
	$(BIN)/vlm ask --image samples/chart.png "Which fruit sold best?" --hide-stats
	$(BIN)/vlm ask --image samples/receipt.png --schema "shop, date date, total float" "Read this receipt."
	$(BIN)/vlm extract samples/invoice.pdf --schema "total float"
	@printf '\nNow try your own pictures: %s\n' '$(BIN)/vlm ui'

test: $(VENV)/.installed-test
	$(PYTEST)

# Also needs a C compiler, Chromium, ExifTool and QEMU; .ci/run installs them.
test-full: $(VENV)/.installed-oracles
	$(PYTEST) -m full

# PART=quick leaves out the real model, which an emulator or a software GPU takes minutes for.
test-gpu: $(VENV)/.installed-gpu-test
	PYTHON=$(BIN)/python .ci/test-gpu $(PART)

test-arm: $(VENV)/.installed-test
	PYTHON=$(BIN)/python .ci/test-arm $(PART)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf $(VENV) .venv-cuda .cache build dist *.egg-info

$(BIN)/python:
	@python=$$(sh .ci/choose-python $(PYTHON)) && { "$$python" -m venv $(VENV) || { rm -rf $(VENV); exit 1; }; }

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test,$*]'
	touch $@
