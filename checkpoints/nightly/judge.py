"""From how a case's run ended, and from its earlier nights, to its verdict."""

import math
from dataclasses import dataclass, field

from checkpoints.nightly.facts import weights_hash
from checkpoints.nightly.history import History, Result, Verdict
from checkpoints.run_folder import RunFolder
from grpo.config.gates import LEAST_NIGHTS
from grpo.config.suite import Case
from grpo.errors import GateFailed, NeverScheduled, Paused, TimeSpent

_ENDINGS: dict[type[BaseException], Verdict] = {
    GateFailed: "regressed",
    TimeSpent: "out of time",
    Paused: "out of time",
    NeverScheduled: "never scheduled",
}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    findings: list[str]
    values: dict[str, float | None] = field(default_factory=dict)
    weights: str | None = None


def of_stopped_run(run: RunFolder, error: BaseException) -> Judgement:
    verdict, record = _ENDINGS.get(type(error), "crashed"), run.read_record()
    progress = [f"It got to step {record.step} of {record.recipe.steps}."] if record else []
    return Judgement(verdict, [str(error), *progress * (verdict == "out of time")])


def of_finished_run(run: RunFolder, case: Case, history: History, good: list[Result]) -> Judgement:
    good = [result for result in good if not case.since or result.night >= case.since.isoformat()]
    lines, past = run.metrics.read(), history.metrics_of(good) if any(g.is_relative for g in case.gates) else []
    breaches, remarks, values = [], [], {}
    for gate in case.gates:
        value = gate.value(lines)
        values[gate.label] = value if value is not None and math.isfinite(value) else None
        earlier = [found for found in map(gate.value, past) if found is not None and math.isfinite(found)]
        if breach := gate.breach(lines) or (value is not None and gate.drift(value, earlier)):
            breaches.append(breach)
        elif gate.is_relative and len(earlier) < LEAST_NIGHTS:
            remarks.append(f"{gate.label} is compared after {LEAST_NIGHTS} good nights, and has {len(earlier)}.")
    weights = weights_hash(run) if case.same_weights else None
    known = next((result for result in reversed(good) if result.weights), None)
    if weights and not known:
        remarks.append("Its weights are the first, so there were none to compare with.")
    if weights and known and weights != known.weights:
        breaches.append(f"The weights differ from those of {known.night}.")
    return Judgement("regressed" if breaches else "passed", breaches or remarks, values, weights)
