from vllm.v1.worker.cpu_worker import CPUWorker


class StagedWorker(CPUWorker):
    """vLLM allocates a stage's input while it warms up, which its eager CPU worker never does."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, self.model_config.dtype, runner.device
        )
