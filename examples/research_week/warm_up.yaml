# A few supervised steps teach the model the form of an answer. Without rewards, it is evaluated by its loss.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
algorithm: {name: sft}
data: {train: data/chats.jsonl, eval: data/chats-test.jsonl}
steps: 10
rollout: {prompts: 8}
optimizer: {lr: 5.0e-5}
checkpoint: {drop_after_publish: true}
