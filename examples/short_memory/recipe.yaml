# grpoflow run examples/short_memory/recipe.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:doors/train", eval: "builtin:doors/eval"}
agent: agent.py:solve
steps: 16
rollout: {prompts: 4, group: 6, max_new_tokens: 256}
algorithm: {aggregation: token}
optimizer: {lr: 3.0e-5}
checkpoint: {every: 16, keep: 1}
evaluate: {every: 16, prompts: 30, temperature: 1.0}
