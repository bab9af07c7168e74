# `prefect deploy --all` applies these, and so does `grpoflow up`. See docs/deployments.md.
name: grpoflow

# The flows come from the worker's installed grpoflow, so nothing is fetched. This step keeps each run in its own
# temporary folder, where a folder of the user's that is also called `flows` or `tasks` cannot hide them.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  pool: &pool
    name: grpoflow
    job_variables:
      env:
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"

deployments:
  - name: train
    entrypoint: flows.training.grpo
    tags: [grpoflow]
    parameters: {recipe: quickstart, overrides: []}
    work_pool: *pool

  - name: eval
    entrypoint: flows.evaluation.evaluate
    tags: [grpoflow]
    parameters: {recipe: quickstart, overrides: []}
    work_pool: *pool

  - name: checkpoint
    entrypoint: flows.publication.publish
    tags: [grpoflow]
    work_pool: *pool

  - name: repro
    entrypoint: flows.nightly.nightly
    tags: [grpoflow]
    parameters: {suite: cpu}
    schedules: [{cron: "0 2 * * *", timezone: UTC, slug: each-night}]
    work_pool: *pool
