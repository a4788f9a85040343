BIN := .venv/bin
READY := .venv/ready
SGLANG := .venv/sglang/ready
# Two files at a time: the tests of a file share their engines, and those take up to 10 GB.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

PYTHON ?= python3
# The file that `make gpu` writes, and the Python and processor of the host that it is to run on.
RESULT ?= gpu-result.json
FOR ?= 3.12-x86_64

.PHONY: demo test lint quick peer gpu gpu-wheels

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint $(SGLANG)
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

# In the environment that has the GPU's torch. With no torch at all, it rehearses in .venv.
gpu:
	@if $(PYTHON) -c 'import importlib.util as u; exit(not u.find_spec("torch"))'; \
	then $(PYTHON) scripts/gpu.py "$(RESULT)"; \
	else echo "$(PYTHON) has no torch, so this is a rehearsal on the CPU, in .venv"; \
		$(MAKE) --silent $(READY) && $(BIN)/python scripts/gpu.py "$(RESULT)"; fi

gpu-wheels:
	$(PYTHON) scripts/gpu_wheels.py "$(FOR)"

$(READY): scripts/setup.sh requirements/dev.txt requirements/vllm-newest.txt
	scripts/setup.sh
	touch $@

$(SGLANG): scripts/sglang.sh requirements/sglang.txt $(READY)
	scripts/sglang.sh
	touch $@
