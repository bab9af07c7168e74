from vllm.platforms.cpu import CpuPlatform


class PlainTorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        """The CUDA wheel has none for a CPU."""

    @classmethod
    def pre_register_and_update(cls, parser=None):
        """vLLM starts a new Python to look at each architecture, which takes ten seconds."""
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda function: function()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.PlainTorchWorker"
        overlaps_steps = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = overlaps_steps  # As on a GPU, where a step is still in flight.
        vllm_config.compilation_config.custom_ops = ["none"]
