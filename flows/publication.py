"""The publication flow. It runs on a CPU, and reserves nothing."""

from functools import partial
from pathlib import Path

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from checkpoints.run_folder import Publication
from flows.deployment_context import working_folder
from flows.durable import DurableFlow
from grpo.config.recipe import PublishDtype, Recovery
from grpo.errors import BadInput
from tasks.artifacts import links_to
from tasks.display import tolerantly
from tasks.publication import publish_folder
from tasks.stage import retryable


@partial(DurableFlow, name="publish")
def publish(
    path: str,
    to: str | None = None,
    checkpoint: str | int | None = None,
    dtype: PublishDtype | None = None,
    private: bool | None = None,
    shard_megabytes: float | None = None,
    adapter: bool | None = None,
    replace: bool = False,
    metric: str | None = None,
) -> Publication:
    """Publishes a Hugging Face model that is sure to load. What is left empty is as in the run's recipe.

    Args:
        path: A run folder, a checkpoint of grpoflow or NeMo RL, or a Hugging Face folder.
        to: A folder, or hf://OWNER/NAME.
        checkpoint: Which of a run's checkpoints: last, best or a step.
        dtype: What the tensors are stored as. With auto, that is what the run computed with.
        private: Make a new Hub repository private, and refuse a public one.
        shard_megabytes: The size of a safetensors file.
        adapter: Of a LoRA run, publish the PEFT adapter instead of the merged model.
        replace: Let the destination lose a model that this run did not publish.
        metric: Publish the checkpoint that is best by this metric, such as eval/aime/pass@8.
    """
    if shard_megabytes is not None and not 0 < shard_megabytes < float("inf"):
        raise BadInput("The size of a shard, in megabytes, must be above 0.")
    workdir = working_folder()
    place = to if not to or "://" in to else str((workdir / Path(to).expanduser()).resolve())
    options = {
        "dtype": dtype,
        "private": private,
        "shard_megabytes": shard_megabytes,
        "adapter": adapter,
        "metric": metric,
    }
    given = {key: value for key, value in (*options.items(), ("replace", replace)) if value is not None}
    if metric and checkpoint not in (None, "best"):
        raise BadInput(
            "A metric says which checkpoint is the best, so it does not go with another choice of checkpoint."
        )
    choice = "best" if metric else None if checkpoint is None else str(checkpoint)
    publication: Publication = retryable(publish_folder, Recovery())(
        workdir / Path(path).expanduser(), place or None, choice, given
    )
    for remark in publication.remarks:
        get_run_logger().warning("%s", remark)
    get_run_logger().info(
        "Published %s to %s.", f"step {publication.step}" if publication.step else "the model", publication.to
    )
    link = links_to([publication])
    tolerantly("An artifact", lambda: create_markdown_artifact(link.data, description=link.description))
    return publication
