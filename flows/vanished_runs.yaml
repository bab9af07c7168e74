# A Prefect automation. Without it, a flow run whose process has vanished stays Running, and cannot be retried.
name: grpoflow-vanished-runs
description: Marks a grpoflow run as crashed when its heartbeats stop.
trigger:
  type: event
  posture: Proactive
  match: {prefect.resource.id: prefect.flow-run.*}
  match_related: {prefect.resource.role: tag, prefect.resource.id: prefect.tag.grpoflow}
  for_each: [prefect.resource.id]
  after: [prefect.flow-run.heartbeat]
  expect: [prefect.flow-run.*]
  threshold: 1
  within: 90
actions:
  - type: change-flow-run-state
    state: CRASHED
    message: No heartbeat for 90 seconds, so its process or machine is gone. Retry resumes the run.
