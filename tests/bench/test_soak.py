"""The soak's checks can fail."""

from types import SimpleNamespace as Plain

import pytest
import torch

from kvtier.errors import UserError
from kvtier.tools.bench.options import ModelShape, Soak, SoakSetup
from kvtier.tools.bench.results import Figure, Run
from kvtier.tools.bench.session import Session
from kvtier.tools.bench.soak.run import UNERASED, judge
from kvtier.tools.bench.soak.tally import ModelTally, coverage, findings
from kvtier.tools.bench.soak.verdicts import TENANT_FIELD, Verdict, read_verdicts
from kvtier.tools.bench.soak.worker import VerifyingWorker

PROMPT, HIT, WINDOW = [3] * 300, 256, 100
FULL_TABLE, WINDOW_TABLE = [5, 2, 7], [1, 4, 3]


@pytest.fixture
def kv():
    """As in vLLM, the groups' layers are views of one tensor, and their blocks differ."""
    return torch.zeros(8, 1, 128, 256, dtype=torch.bfloat16)


@pytest.fixture
def hit(tmp_path, kv):
    """Tenant 1 has computed the prompt. This gives the verdict on a hit in its blocks."""
    worker = VerifyingWorker.__new__(VerifyingWorker)
    worker.model_config = Plain(model=tmp_path)
    groups = [
        Plain(layer_names=[f"model.layers.{number}.attn"], kv_cache_spec=Plain(sliding_window=size))
        for number, size in enumerate([None, WINDOW])
    ]
    worker.model_runner = Plain(kv_caches=[kv, kv], kv_cache_config=Plain(kv_cache_groups=groups))

    def step(start, tokens=PROMPT, tenant=1):
        request = Plain(prompt_token_ids=tokens, output_token_ids=[], num_computed_tokens=start)
        request.block_ids = [FULL_TABLE, WINDOW_TABLE]
        request.sampling_params = Plain(extra_args={TENANT_FIELD: tenant})
        worker.model_runner.requests = {"a": request}
        worker.step = Plain(num_scheduled_tokens={"a": len(tokens) - start})
        worker.step.scheduled_new_reqs = [Plain(req_id="a")]
        worker.step.scheduled_cached_reqs = Plain(resumed_req_ids=set())
        worker.compute(None, None)
        return read_verdicts(tmp_path)

    assert step(0) == []
    return lambda **changes: step(HIT, **changes)[-1]


def test_a_true_hit_is_verified_as_far_as_attention_reads(hit):
    assert hit() == Verdict(1, HIT, full_bytes=512 * HIT, window_bytes=512 * (WINDOW - 1))


@pytest.mark.parametrize(
    ("table", "token", "wrong"),
    [
        (FULL_TABLE, 0, 1),
        (WINDOW_TABLE, HIT - 1, 1),
        (WINDOW_TABLE, HIT - WINDOW + 1, 1),
        (WINDOW_TABLE, HIT - WINDOW, 0),
    ],
)
def test_one_wrong_bit_is_noticed_wherever_attention_reads(hit, kv, table, token, wrong):
    kv.view(torch.uint8)[table[token // 128], 0, token % 128, 9] ^= 1
    assert hit().wrong_words == wrong


@pytest.mark.parametrize("changes", [{"tenant": 2}, {"tenant": 0}, {"tokens": [4, *PROMPT[1:]]}])
def test_all_kv_of_another_tenant_or_prompt_is_wrong(hit, changes):
    assert hit(**changes).wrong_words == 64 * (HIT + WINDOW - 1)


def soak(folder, minutes=30, remote=1, unerased=0, **changes):
    """Ends a soak that has found this, and gives its notes."""
    verdict = Verdict(**{"tenant": 1, "tokens": 1, "window_bytes": 1} | changes)
    models = [ModelTally(ModelShape.GEMMA3, [verdict], {"ram": 1, "disk": 1, "remote": remote}, {})]
    figures = [*findings(models), Figure(UNERASED, unerased, "", "lower")]
    workload = Soak(minutes)
    with Session("soak", workload, SoakSetup(output=folder)) as session:
        judge(session, workload, Run("kvtier", "soak", figures), list(coverage(models)))
    return session.results.notes


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ({"wrong_words": 1, "minutes": 1}, "wrong KV"),
        ({"unerased": 1, "minutes": 1}, "erasure"),
        ({"remote": 0}, "never came to these: gemma3, tokens from remote"),
        ({"window_bytes": 0}, "windows verified"),
        ({"tenant": 0}, "salted tenants"),
    ],
)
def test_a_soak_fails_for_a_fault_or_for_what_it_left_out(tmp_path, found, cause):
    with pytest.raises(UserError, match=cause):
        soak(tmp_path, **found)


def test_a_short_soak_only_tells_what_it_left_out(tmp_path):
    assert soak(tmp_path) == []
    assert "tokens from remote" in soak(tmp_path, minutes=3, remote=0)[0]
