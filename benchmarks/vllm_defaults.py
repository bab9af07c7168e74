"""Gives a rival's vLLM the defaults of grpoflow's own."""


def use_our_vllm_defaults() -> None:
    """On a B200, vLLM would otherwise pick FlashInfer, which fetches its kernels from NVIDIA."""
    from gpu.generators.vllm_environment import hide_flashinfer, set_default_kernels

    set_default_kernels()
    hide_flashinfer()
