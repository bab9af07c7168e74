# The `cpu` suite, and the backends that run on a CPU only with the tests' stand-ins: python -m tests.cpu_suite
extends: cpu
output: ../nightly/cpu-with-stand-ins
cases:
  - name: megatron-quickstart
    recipe: quickstart
    overrides: [trainer.backend=megatron, generator.backend=megatron]
    minutes: 30
    gates:
      - {metric: eval/reward, of: last, min: 0.8}
      - &parity {metric: logprob_error, of: median, max: 1.05}

  - name: vllm
    recipe: quickstart
    overrides:
      - steps=2
      - data.eval=null
      - rollout.prompts=2
      - model.dtype=float32
      - generator.backend=vllm
      - "generator.vllm={enforce_eager: true, block_size: 32, kv_cache_memory_bytes: 500000000, gpu_memory_utilization: 0.05}"
    minutes: 15
    gates: [*parity]
