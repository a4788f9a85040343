"""An engine that kvtier cannot serve ends with one line, before it looks for any weights."""

import sys

import pytest
from transformers import AutoConfig

from kvtier.errors import UserError
from kvtier.tools.harness.processes import free_port
from kvtier.tools.harness.vllm import Engine
from kvtier.vllm import kinds
from tests.e2e.forked import ForkedEngine
from tests.e2e.models import QWEN
from tests.support.serving import TINY_FLAGS, tiny_model


def check_refused(engine, reason):
    with pytest.raises(UserError, match="ended with status 1"), engine:
        pass
    log = engine.log.read_text()
    assert "Traceback" not in log
    (line,) = [line for line in log.splitlines() if "kvtier: " in line]
    assert line.endswith(f"kvtier: {reason}")


def test_a_prefix_lm(server, folder):
    model = folder / "prefix-lm"
    AutoConfig.for_model("hrm_text", architectures=["HrmTextForCausalLM"]).save_pretrained(model)
    log = folder / "serve.log"
    engine = ForkedEngine(model, *TINY_FLAGS, connector=server.connector(), log=log)
    check_refused(engine, kinds.LOOKS_AHEAD)


def test_a_recurrent_model_that_saves_no_state_through_kvtier_run(folder):
    """Not forked: the check is in place only if vLLM imports its modules in the right order."""
    model = tiny_model(folder / "recurrent", **QWEN)
    (model / "model.safetensors").unlink()
    flags = [*TINY_FLAGS, "--dtype", "bfloat16", "--no-enable-prefix-caching"]
    engine = Engine(model, *flags, log=folder / "run.log")
    ours = ["--ram", "50MB", "--http-port", str(free_port())]
    engine.command = [sys.executable, "-m", "kvtier", "run", *ours, "--", *engine.command]
    check_refused(engine, kinds.SAVES_NO_STATE)
