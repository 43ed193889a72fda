PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# tests/conftest.py chooses the number of workers, and the order in which they take the files.
WORKERS ?= auto
PARALLEL_PYTEST = $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick style bytecode wheel docs benchmark gpu install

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

benchmark: $(READY)
	$(BIN)/python benchmarks/rounds.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/targets.py
	$(BIN)/python benchmarks/privacy.py

gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA GPU'"
	$(BIN)/pytest tests/compiler/test_gpu.py
	$(BIN)/python benchmarks/speed.py --device cuda

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,docs,flower,mlflow,pretrained,tensorboard,wandb]"
	touch $@
