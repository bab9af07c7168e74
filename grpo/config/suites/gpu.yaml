# For one GPU of 80 GB, with the extras vllm and megatron. It has not run yet, so its limits are estimates.
cases:
  - name: gsm8k
    recipe: gsm8k
    overrides: [steps=100]
    minutes: 60
    gates:
      - {metric: eval/reward, of: last, min: 0.65, max_fall: 0.05}
      - &parity {metric: logprob_error, of: median, max: 1.05}
      - &pace {metric: time/step, of: median, max_rise: 0.15}

  - name: fsdp-torch
    recipe: quickstart
    overrides: [generator.backend=torch]
    minutes: 20
    gates: &learns [{metric: eval/reward, of: last, min: 0.8}, *parity, *pace]

  - name: megatron-vllm
    recipe: quickstart
    overrides: [trainer.backend=megatron, generator.backend=vllm]
    minutes: 20
    gates: *learns

  - name: megatron-megatron
    recipe: quickstart
    overrides: [trainer.backend=megatron, generator.backend=megatron]
    minutes: 20
    gates: *learns

  - {name: lora-vllm, recipe: quickstart-lora, minutes: 20, gates: *learns}
  - {name: images-vllm, recipe: quickstart-images, minutes: 20, gates: *learns}
  - {name: tools-vllm, recipe: quickstart-tools, minutes: 20, gates: *learns}
