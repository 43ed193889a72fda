PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
COLAB := .venv-colab
# The variable selects that version among pyenv's, and does nothing elsewhere.
COLAB_PYTHON ?= PYENV_VERSION=3.13 python3.13
COLAB_INSTALL = $(COLAB)/bin/uv pip install --quiet --python $(COLAB) --compile-bytecode
# tests/conftest.py chooses the number of workers, and the order in which they take the files.
WORKERS ?= auto
PARALLEL_PYTEST = $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
# The development environment's versions of these packages.
pinned = $(shell grep -E '^($(1))==' constraints.txt)

.PHONY: demo test quick style bytecode wheel docs colab colab-quick benchmark gpu keywords install

demo: $(READY)
	$(BIN)/widefed run examples/demo.toml

test: $(READY) style bytecode
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PARALLEL_PYTEST)

# A sample of every package's tests, which takes under a minute.
quick: $(READY) style bytecode
	$(PARALLEL_PYTEST) @tests/quick.txt

style: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# Where PYTHONDONTWRITEBYTECODE is set, every process that the tests start would compile the package again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q src

# The wheel alone, in a new environment outside the checkout, must run a job and write its report.
wheel: $(READY)
	set -e; place=$$(mktemp -d); trap 'rm -rf "$$place"' EXIT; \
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir "$$place" .; \
	$(PYTHON) -m venv "$$place/env"; \
	"$$place/env/bin/pip" install --quiet --constraint constraints.txt "$$place"/widefed-*.whl; \
	cd "$$place"; env/bin/widefed run --rounds 3 --out run; grep -q '<img' run/report.html

# Any warning fails the build. Every page is read anew, so that a second build cannot hide one.
docs: build/docs/.ready
	rm -rf build/docs/html
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site \
		--doctree-dir build/docs/doctrees build/docs/source build/docs/html
	@echo "Open build/docs/html/index.html"

# The outputs of the gallery and the notebooks are kept until the package or the gallery's list of files changes.
build/docs/.ready: $(READY) $(shell find src -name '*.py' -o -name '*.html') examples/gallery
	rm -rf build/docs
	mkdir -p build/docs/source
	touch $@

# The tests on Colab's Python and packages.
colab colab-quick: BIN := $(COLAB)/bin

colab: $(COLAB)/.ready
	$(PARALLEL_PYTEST)

colab-quick: $(COLAB)/.ready
	$(PARALLEL_PYTEST) @tests/quick.txt @tests/colab.txt

# uv sets out Colab's packages. Colab's pip then installs widefed, free to change them, and it must change none.
# Last come the tests' tools. dp-accounting, with which they compare, would take an older attrs.
$(COLAB)/.ready: pyproject.toml constraints.txt constraints-colab.txt
	$(COLAB_PYTHON) -m venv --clear $(COLAB)
	$(COLAB)/bin/pip install --quiet $(call pinned,uv)
	$(COLAB_INSTALL) --requirements constraints-colab.txt
	$(COLAB)/bin/pip freeze --all > $(COLAB)/before.txt
	$(COLAB)/bin/pip install --quiet --editable ".[hdf5,pretrained,tensorboard,wandb,wide]"
	$(COLAB)/bin/pip freeze --all > $(COLAB)/after.txt
	@if grep -vxFf $(COLAB)/after.txt $(COLAB)/before.txt; then echo "Installing changed these packages."; exit 1; fi
	$(COLAB_INSTALL) --constraints constraints-colab.txt $(call pinned,grimp|hypothesis|opacus|pytest-xdist)
	$(COLAB_INSTALL) --no-deps $(call pinned,dp-accounting)
	$(COLAB)/bin/python -m compileall -q src
	touch $@

benchmark: $(READY)
	$(BIN)/python benchmarks/rounds.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/targets.py
	$(BIN)/python benchmarks/privacy.py

gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA GPU'"
	$(BIN)/pytest tests/compiler/test_gpu.py
	$(BIN)/python benchmarks/speed.py --device cuda

# The types that editors and shells read are written from the model of the settings.
keywords: $(READY)
	$(BIN)/python tools/generate_keywords.py

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[all,dev,docs]"
	touch $@
