# In this folder:
#   python -m venv .venv && .venv/bin/pip install "openenv==0.10.*"
#   .venv/bin/uvicorn server:app --port 8000 &
#   grpoflow run recipe.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: rows.jsonl}
environment:
  name: environment.py:OpenEnv
  args: {url: "ws://127.0.0.1:8000/ws", action: message, observation: text}
turns: {max: 2, max_reply_tokens: 4}
steps: 4
rollout: {prompts: 2, group: 4, max_new_tokens: 128}
optimizer: {lr: 1.0e-5}
