"""How a teacher is run, and how much of a GPU it takes."""

from grpo.config.recipe import ComputeDtype, Model, Publish, Recipe, Trainer
from grpo.planning.architecture import Architecture
from grpo.planning.memory import GB, LOGITS_IN_A_CHUNK, value_bytes

TOKENS_IN_A_PASS = 4096
_CONTEXT_AND_BUFFERS = 2 * GB


def teacher_workers(recipe: Recipe) -> int:
    if not (recipe.teacher and recipe.steps):
        return 0
    return recipe.trainer.workers if recipe.teacher.colocated else recipe.teacher.workers or 1


def teachers_recipe(recipe: Recipe) -> Recipe:
    """The teacher is loaded as an `fsdp` trainer loads its model. It has the student's temperature, and no top-p."""
    assert recipe.teacher
    return recipe.model_copy(
        update={
            "model": Model(name=recipe.teacher.name),
            "rollout": recipe.rollout.model_copy(update={"top_p": 1.0, "top_k": None, "router_replay": False}),
            "trainer": Trainer(workers=teacher_workers(recipe), compile=recipe.trainer.compile),
            "publish": Publish(),
        }
    )


def teacher_bytes(model: Architecture, workers: int, dtype: ComputeDtype, longest_sequence: int) -> int:
    """On each of its GPUs. Without a backward pass, only one layer's activations exist at a time."""
    size, tokens = value_bytes(dtype), max(TOKENS_IN_A_PASS, longest_sequence * 5 // 4)
    gathered = model.parameters - (model.layers - 2) * model.layer_parameters if workers > 1 else 0
    layer = tokens * (3 * model.mlp_width + (8 + 2 * model.experts_per_token) * model.width) * size
    logits = min(TOKENS_IN_A_PASS // 4 * model.vocabulary, LOGITS_IN_A_CHUNK) * (size + 8)
    return (model.parameters // workers + gathered) * size + max(layer, logits) + _CONTEXT_AND_BUFFERS
