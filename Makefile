BIN := .venv/bin
READY := .venv/ready
# Two files at a time: the tests of a file share their engines, and those take up to 10 GB.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test lint quick peer

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST)

quick: lint
	$(PYTEST) -m "not e2e"

lint: $(READY)
	$(BIN)/ruff format --check --quiet .
	$(BIN)/ruff check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports

# LMCache, for `kvtier bench ... --lmcache-path .venv/lmcache`.
peer: $(READY)
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --no-deps \
		--target .venv/lmcache -r requirements/lmcache.txt

$(READY): scripts/setup.sh requirements/dev.txt requirements/vllm-newest.txt
	scripts/setup.sh
	touch $@
