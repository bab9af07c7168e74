# What runs on any CPU.
cases:
  - name: quickstart
    recipe: quickstart
    minutes: 30
    gates:
      - {metric: eval/reward, of: first, max: 0.4}
      - {metric: eval/reward, of: last, min: 0.8}
      - &parity {metric: logprob_error, of: median, max: 1.05}
      - {metric: time/step, of: median, max_rise: 0.5}

  - name: stale-generator-apart
    recipe: quickstart
    overrides: [&number "rewards=[{name: number, args: {pick: first}}]", steps=3, data.eval=null, rollout.prompts=4, optimizer.lr=1e-6, generator.colocated=false, rollout.staleness=1]
    minutes: 15
    same_weights: true
    gates: [*parity]

  - name: two-trainers
    recipe: quickstart
    overrides: [*number, steps=2, data.eval=null, rollout.prompts=4, trainer.workers=2, generator.workers=1]
    minutes: 15
    same_weights: true
    gates: [*parity]

  - name: lora
    recipe: quickstart-lora
    minutes: 30
    gates: [{metric: eval/reward, of: first, max: 0.4}, {metric: eval/reward, of: last, min: 0.8}, *parity]

  - name: lora-generator-apart
    recipe: quickstart-lora
    overrides: [generator.colocated=false, model.dtype=bfloat16]
    minutes: 60
    gates: [{metric: eval/reward, of: last, min: 0.8}, *parity]

  - name: images
    recipe: quickstart-images
    minutes: 30
    gates: [{metric: eval/reward, of: first, max: 0.6}, {metric: eval/reward, of: last, min: 0.7}, *parity]

  - name: tools
    recipe: quickstart-tools
    minutes: 30
    gates: [{metric: eval/reward, of: first, max: 0.6}, {metric: eval/reward, of: last, min: 0.7}, *parity]

  - name: game
    recipe: quickstart-game
    minutes: 30
    gates: [{metric: eval/reward, of: first, max: 0.3}, {metric: eval/reward, of: last, min: 0.4}, *parity]
