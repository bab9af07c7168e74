import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from flows.embedded import PrefectSession
from flows.terminal import noise_sent_to, say
from grpo.errors import BadInput


def main(path: str, **options: Any) -> None:
    """The options are the flow's parameters."""
    if not Path(path).is_dir():
        raise BadInput(f"There is no folder {path}.")
    with PrefectSession() as prefect, tempfile.NamedTemporaryFile() as log, noise_sent_to(Path(log.name)):
        from flows.publication import publish

        import_module("checkpoints.publishing.delivery")  # With torch, while the server starts.

        result = prefect.run(lambda: publish(path, **options))
    what = f"step {result.step}" if result.step else "the model"
    where = result.to + (f", commit {result.commit}" if result.commit else "")
    say(*result.remarks, *filter(None, [result.step and result.proof]), f"Published {what} to {where}")
