# In this folder:
#   python -m venv .venv && .venv/bin/pip install "verifiers==0.4.*" uv
#   .venv/bin/python play.py sums > tasks.jsonl
#   grpoflow run recipe.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: tasks.jsonl}
agent: agent.py:solve
turns: {max_reply_tokens: 16, timeout: 300, concurrency: 8}
steps: 4
rollout: {prompts: 2, group: 4, max_new_tokens: 256}
optimizer: {lr: 1.0e-5}
