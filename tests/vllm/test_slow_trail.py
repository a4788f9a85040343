"""An output's windows, when it outruns their stores."""

import threading

from tests.vllm.rig import prompt


def test_a_window_that_lands_after_the_output_has_left_it_is_not_kept(engine, server):
    rig, go = engine(lambda _: ["gpt-oss window", "full"]), threading.Event()
    rig.workers[0].gpu.fault = lambda batch: go.wait(4) and None
    answer = rig.add(prompt(10), 800)
    rig.run_until(lambda: answer.finish_reason is not None)
    go.set()
    rig.drain()
    assert len(server.files()) == 3 + 1  # full attention, and the last window
