# Grade-school word problems (GSM8K, by OpenAI) on one GPU of 24 GB or more.
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
data:
  train: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
  eval: hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet
rewards: [math]
steps: 200
rollout: {prompts: 32, group: 8, max_new_tokens: 512}
optimizer: {lr: 1.0e-6, warmup_steps: 10}
checkpoint: {every: 25}
evaluate: {every: 25}
