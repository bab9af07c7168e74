# pip install openai-agents, then: grpoflow run examples/agents_sdk/recipe.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:lookups/train", eval: "builtin:lookups/eval"}
agent: agent.py:solve
turns: {max: 2, max_reply_tokens: 40}
steps: 8
rollout: {prompts: 2, group: 8, max_new_tokens: 120}
optimizer: {lr: 1.0e-5}
checkpoint: {every: 8, keep: 1}
evaluate: {every: 8, prompts: 20, samples: 2, temperature: 1.0}
