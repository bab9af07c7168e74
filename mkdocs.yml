# `make docs` builds the manual into site/, and fails on a broken link or anchor, or on a page that is not listed here.
site_name: grpoflow
use_directory_urls: false # So that the pages also open from disk.
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
  navigation_depth: 2
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - tutorial.md
      - moving.md
  - Prepare a run:
      - data.md
      - rewards.md
      - models.md
      - mixing.md
      - lora.md
      - images.md
      - secrets.md
  - Choose a method:
      - algorithms.md
      - sft.md
      - distillation.md
      - own-method.md
      - long-rollouts.md
  - Train agents:
      - tools.md
      - agents.md
      - code.md
  - Follow and finish a run:
      - watching.md
      - evaluation.md
      - runbook.md
      - publication.md
  - Use GPUs and clusters:
      - doctor.md
      - gpu-memory.md
      - vllm.md
      - clusters.md
      - megatron.md
  - Automate with Prefect:
      - deployments.md
      - nightly.md
  - Reference:
      - commands.md
      - recipe.md
      - python.md
      - run-folder.md
      - glossary.md
  - How it is built:
      - architecture.md
      - performance.md
      - testing.md
      - gpu-check.md
