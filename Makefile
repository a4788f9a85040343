BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint quick peer

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest

quick: lint
	$(BIN)/pytest -m "not e2e"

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
