"""Builds models from transformers and from megatron-core."""
