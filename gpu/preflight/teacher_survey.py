"""Whether the teacher can score the student's tokens."""

from pathlib import Path

from transformers import AutoTokenizer

from checkpoints.inputs import Inputs, as_teachers_fault
from gpu.preflight.model_survey import SurveyedModel, survey_model
from grpo.errors import BadInput
from grpo.planning.teacher import teachers_recipe


def survey_teacher(inputs: Inputs, student: Path, scratch: Path) -> SurveyedModel | None:
    if inputs.teacher is None:
        return None
    if inputs.data.has_images:
        raise BadInput("A `teacher` cannot be shown images. Set `data.image_column: false` to do without.")
    with as_teachers_fault():
        teacher = survey_model(inputs.teacher, teachers_recipe(inputs.recipe), scratch, has_images=False)
    try:
        ours, theirs = (
            AutoTokenizer.from_pretrained(one, trust_remote_code=False).get_vocab() for one in (student, teacher.folder)
        )
    except Exception as error:  # transformers has no one class for files that it cannot use.
        raise BadInput(f"`teacher.name`: the tokenizer of {inputs.teacher.name} cannot be loaded: {error}") from None
    # The teacher may have further tokens, as a later release of the same family often does.
    if differing := sorted((at, token) for token, at in ours.items() if theirs.get(token) != at):
        (at, token), count = differing[0], len(differing)
        there = f"id {theirs[token]}" if token in theirs else "unknown"
        raise BadInput(
            f"`teacher.name`: {inputs.teacher.name} has another vocabulary than {inputs.model.name}, so it cannot "
            f"score its tokens. {count:,} of {len(ours):,} differ: {token!r} is id {at} here, and {there} there."
        )
    return teacher
