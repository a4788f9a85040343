BIN := .venv/bin
READY := .venv/ready
SYSTEM := .venv/system/ready
PROGRAMS := .venv/programs/ready
PYTHONS := .venv/pythons/ready
SGLANG := .venv/sglang/ready
# Downloads run beside each other, and beside the lint.
TOGETHER := --jobs --no-print-directory
# Two files at a time: the tests of a file share their engines, and those take up to 10 GB.
PYTEST := scripts/pytest.sh --numprocesses 2 --dist loadfile --no-loadscope-reorder

PYTHON ?= python3
# The file that `make gpu` writes, and the Python and processor of the host that it is to run on.
RESULT ?= gpu-result.json
FOR ?= 3.12-x86_64

.PHONY: demo test lint quick peer gpu gpu-wheels

demo:
	@$(MAKE) $(TOGETHER) --silent $(READY) $(SYSTEM)
	scripts/paths.sh $(BIN)/python examples/demo.py

test:
	@$(MAKE) $(TOGETHER) --silent lint $(SYSTEM) $(PROGRAMS) $(PYTHONS) $(SGLANG)
	$(PYTEST)

quick:
	@$(MAKE) $(TOGETHER) --silent lint $(SYSTEM) $(PROGRAMS)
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

$(BIN)/pip:
	scripts/venv.sh

$(READY): scripts/setup.sh requirements/dev.txt requirements/vllm-newest.txt | $(BIN)/pip
	scripts/setup.sh
	touch $@

# These two wait for .venv only so that its Python, which most else needs, is the first download.
$(SYSTEM): scripts/system.sh | $(BIN)/pip
	scripts/system.sh
	touch $@

$(PROGRAMS): scripts/programs.sh | $(BIN)/pip
	scripts/programs.sh
	touch $@

$(PYTHONS): scripts/pythons.sh pyproject.toml $(READY)
	scripts/pythons.sh
	touch $@

$(SGLANG): scripts/sglang.sh requirements/sglang.txt $(READY) $(SYSTEM)
	scripts/paths.sh scripts/sglang.sh
	touch $@
