from types import SimpleNamespace as Plain

import torch

from kvtier.tools.bench.soak.run import VERDICTS
from kvtier.tools.bench.soak.worker import VerifyingWorker


def test_the_soak_notices_one_wrong_bit_and_blocks_of_another_prompt(tmp_path):
    layers = [torch.zeros(8, 1, 128, 256, dtype=torch.bfloat16) for _ in range(2)]
    worker = VerifyingWorker.__new__(VerifyingWorker)
    worker.model_config = Plain(model=tmp_path)

    def step(tokens, start):
        state = Plain(prompt_token_ids=tokens, output_token_ids=[], block_ids=[[5, 2, 7]])
        state.num_computed_tokens = start
        worker.model_runner = Plain(kv_caches=layers, requests={"a": state})
        worker.step = Plain(num_scheduled_tokens={"a": len(tokens) - start})
        worker.step.scheduled_new_reqs = [Plain(req_id="a")]
        worker.step.scheduled_cached_reqs = Plain(resumed_req_ids=set())
        worker.compute(None, None)

    step([3] * 300, 0)
    step([3] * 300, 256)
    layers[1].view(torch.uint8)[2, 0, 100, 9] ^= 1
    step([3] * 300, 256)
    step([4] + [3] * 299, 256)
    assert (tmp_path / VERDICTS).read_text().splitlines() == ["256 0", "256 1", "256 32768"]
