"""Models on megatron-core, for its trainer and its generator."""
