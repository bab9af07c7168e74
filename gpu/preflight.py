"""Everything that can be refused before a worker is reserved. It changes nothing in the run folder."""

import functools
import pickle
import subprocess
import tempfile
from pathlib import Path

from checkpoints.inputs import Inputs, Survey, read_inputs
from checkpoints.publishing.destinations import destination
from checkpoints.resume import refuse_conflicts
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.space import require_space
from gpu.environment import child_environment, python_module
from grpo.errors import BadInput, LastingFault
from grpo.recipe import Recipe

_PROBE_SECONDS = 1800


def preflight(recipe: Recipe, workdir: Path, *, weights: bool = True) -> tuple[Inputs, RunRecord | None]:
    """Returns the inputs, and the record of the run that the recipe's folder already holds."""
    folder = RunFolder(Path(recipe.output))
    folder.require_usable()
    earlier = folder.read_record()
    inputs = read_inputs(recipe, workdir, earlier, weights=weights)
    refuse_conflicts(inputs, folder, earlier)
    has_finished = earlier is not None and earlier.state == "completed" and earlier.step == recipe.steps
    if not has_finished:
        if recipe.steps not in folder.checkpoints.steps():
            require_space(survey(inputs).plan, folder)
        _require_destinations(recipe, folder)
    return inputs, earlier


def survey(inputs: Inputs) -> Survey:
    """Runs `gpu.probe`, which keeps torch, CUDA, vLLM and the user's code out of this process."""
    return _probe(pickle.dumps(inputs), inputs.workdir)


@functools.lru_cache(maxsize=1)  # The command line asks before it starts the flow, and then the flow does.
def _probe(inputs: bytes, workdir: Path) -> Survey:
    with tempfile.TemporaryDirectory(prefix="grpoflow-probe-") as scratch:
        request, answer, log = (Path(scratch, name) for name in ("request", "answer", "log"))
        request.write_bytes(inputs)
        with log.open("wb") as output:
            command = [*python_module("gpu.probe"), str(request), str(answer)]
            subprocess.run(
                command,
                env=child_environment(),
                cwd=workdir,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_PROBE_SECONDS,
            )
        if not answer.exists():
            raise LastingFault(
                f"Examining the model and the rewards crashed:\n{log.read_text(errors='replace')[-3000:]}"
            )
        result: Survey | LastingFault = pickle.loads(answer.read_bytes())
    if isinstance(result, LastingFault):
        raise result
    return result


def _require_destinations(recipe: Recipe, folder: RunFolder) -> None:
    to = recipe.publish.to
    if to and (folder.path.is_relative_to(to) or Path(to).is_relative_to(folder.path)):
        raise BadInput(f"`publish.to` overlaps with the run folder, which gets the model anyway, in {folder.model}.")
    if recipe.publish.enabled:
        for place in filter(None, (str(folder.model), to)):
            destination(place, private=recipe.publish.private).require_ready()
