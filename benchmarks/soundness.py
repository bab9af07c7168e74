"""What a run on a real GPU must show: it learns in every step, and needs no second try at anything."""

from collections.abc import Sequence
from pathlib import Path

from checkpoints.run_folder import RunFolder
from gpu.preflight.preflight import preflight, survey
from grpo.config.recipe_files import load_recipe


def planned_microbatch(folder: Path, overrides: Sequence[str] = ()) -> int:
    """Of the folder's recipe.yaml. The metrics alone would not show a halving in the first step."""
    inputs, _ = preflight(load_recipe("recipe.yaml", overrides, workdir=folder), folder, is_rehearsal=True)
    return survey(inputs).plan.fit.microbatch_tokens


def require_sound(run: RunFolder, steps: int, microbatch: int) -> list[dict]:
    """Returns the steps' metrics."""
    lines = [line for line in run.metrics.read() if line["step"]]
    assert len(lines) >= steps, f"The run made {len(lines)} of {steps} steps."
    faults = [event["message"] for event in run.events.read() if event["event"] == "fault"]
    assert not faults, f"The run had to recover: {faults[0]}"
    assert all(line["grad_norm"] > 0 for line in lines), "A step had no gradient."
    error, least = max(line["logprob_error"] for line in lines), min(line["microbatch_tokens"] for line in lines)
    assert error < 1.1, f"logprob_error reached {error:.3f}."
    assert least == microbatch, f"The micro-batch was planned at {microbatch} tokens, and went down to {least}."
    return lines
