"""The publication flow. It runs on a CPU, and reserves nothing."""

from pathlib import Path

from prefect import flow

from checkpoints.run_folder import Publication
from flows.deployment_context import working_folder
from grpo.recipe import Publish, PublishDtype, Recovery
from tasks.artifacts import link_to
from tasks.publication import publish_folder
from tasks.stage import retryable


@flow(name="publish", persist_result=False)
def publish(
    path: str,
    to: str,
    checkpoint: str | int | None = None,
    dtype: PublishDtype = "source",
    private: bool = True,
    shard_megabytes: float = Publish().shard_megabytes,
    adapter: bool = False,
) -> Publication:
    """Publishes a Hugging Face model that is sure to load.

    Args:
        path: A run folder, a checkpoint of grpoflow or NeMo RL, or a Hugging Face folder.
        to: A folder, or hf://OWNER/NAME.
        checkpoint: Which of a run's checkpoints: last, best or a step.
        dtype: What the tensors are stored as. The default is as in the base model.
        private: Make a new Hub repository private, and refuse a public one.
        shard_megabytes: The size of a safetensors file.
        adapter: Of a LoRA run, publish the PEFT adapter instead of the merged model.
    """
    workdir = working_folder()
    place = to if "://" in to else str(workdir / Path(to).expanduser())
    settings = Publish(dtype=dtype, private=private, shard_megabytes=shard_megabytes, adapter=adapter)
    choice = None if checkpoint is None else str(checkpoint)
    publication: Publication = retryable(publish_folder, Recovery())(
        workdir / Path(path).expanduser(), place, choice, settings
    )
    link_to(publication)
    return publication
