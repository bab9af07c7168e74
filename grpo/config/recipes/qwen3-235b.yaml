# Qwen3-235B-A22B on 16 nodes of 4 GB200s in one NVLink domain. It has never run at this size: see docs/megatron.md.
# Add your partition and account under cluster.slurm, and data that is harder than GSM8K.
extends: gsm8k
model: {name: Qwen/Qwen3-235B-A22B}
steps: 500
rollout: {prompts: 512, group: 32, max_new_tokens: 7680}
algorithm: {importance_cap: 2.0}
optimizer: {lr: 5.0e-7, warmup_steps: 2}
trainer:
  backend: megatron
  workers: 64
  activation_checkpointing: true
  megatron:
    tensor_parallel: 2
    context_parallel: 2
    pipeline_parallel: 4
    expert_parallel: 16
    overrides: {moe_router_dtype: fp32}
generator:
  backend: vllm
  tensor_parallel: 8
  vllm: {moe_backend: triton}
cluster:
  kind: slurm
  gpus_per_node: 4
  segment_size: 16
  slurm: {time: "04:00:00"}
checkpoint: {every: 10, keep: 3}
evaluate: {every: 10, prompts: 64}
stop_if: [{metric: reward/mean, of: mean, steps: [-10, -1], min: 0.05}]
