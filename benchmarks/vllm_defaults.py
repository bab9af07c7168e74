"""Gives a rival's vLLM the defaults of grpoflow's own."""

import os


def use_our_vllm_defaults() -> None:
    """On a B200, vLLM would otherwise pick FlashInfer, which fetches its kernels from NVIDIA."""
    from gpu.generators.vllm_environment import _DEFAULTS, _hide_flashinfer

    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    _hide_flashinfer()
