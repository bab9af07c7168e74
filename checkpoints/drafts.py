"""A checkpoint's manifest, as far as it is known before the files are written."""

from checkpoints.inputs import Inputs, Survey
from checkpoints.store import Manifest
from checkpoints.versions import library_versions


def draft_manifest(inputs: Inputs, survey: Survey, step: int) -> Manifest:
    return Manifest(
        step=step,
        metrics={},
        evaluations={},
        versions=library_versions(),
        model=inputs.model,
        teacher=inputs.teacher,
        recipe=inputs.recipe,
        fingerprints=inputs.fingerprints,
        system_prompt=inputs.shared_system_prompt,
        uses_chat_template=survey.uses_chat_template,
        stop_ids=list(survey.stop_tokens),
        dtype=survey.plan.dtype,
    )
