# GRPO on two tasks at once. Each held-out set takes its template and columns from the training set of its name.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
rewards: [rewards.py:answered]
data:
  train:
    - {name: ages, source: data/ages.jsonl}
    - name: cities
      source: data/cities.jsonl
      template: "{{ facts }} Who lives in {{ city }}?"
      answer_column: person
  eval:
    - {name: ages, source: data/ages-test.jsonl}
    - {name: cities, source: data/cities-test.jsonl}
steps: 40
rollout: {prompts: 8, group: 8, max_new_tokens: 8}
optimizer: {lr: 2.0e-5}
evaluate: {every: 20, samples: 8, temperature: 1.0, pass_at: [1, 8]}
checkpoint: {every: 20, keep: 1}
publish: {checkpoint: best, metric: eval/pass@1}
