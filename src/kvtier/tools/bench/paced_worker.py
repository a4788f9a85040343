"""vLLM's CPU worker with the model's arithmetic replaced by a sleep."""

import time
from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class PacedWorker(CPUWorker):
    """KV tensors are real, and resident from the start because vLLM fills them with zeros."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.config = self.model_config.hf_config
        most_tokens = self.scheduler_config.max_num_batched_tokens
        self.hidden = torch.zeros(most_tokens, self.config.hidden_size, dtype=torch.bfloat16)
        model = self.model_runner.get_model()
        model.forward = self.forward
        model.compute_logits = self.compute_logits

    def compute(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None:
        """A subclass's work for one step. Its time counts as part of the step's."""

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, **_: Any) -> torch.Tensor:
        tokens = len(positions)
        end = time.perf_counter() + self.config.step_seconds + tokens / self.config.prefill_speed
        self.compute(input_ids, positions)
        time.sleep(max(0.0, end - time.perf_counter()))
        return self.hidden[:tokens]

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Always the first word, so an answer runs to its full length."""
        logits = torch.zeros(len(hidden), self.config.vocab_size)
        logits[:, 0] = 100
        return logits
