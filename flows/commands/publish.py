import math
import tempfile
from pathlib import Path

from flows.embedded import PrefectSession
from flows.terminal import noise_sent_to, say
from grpo.errors import BadInput
from grpo.recipe import Publish, PublishDtype


def main(
    path: str,
    to: str,
    checkpoint: str | None,
    dtype: PublishDtype,
    shard_megabytes: float | None,
    public: bool,
    adapter: bool = False,
) -> None:
    if not Path(path).is_dir():
        raise BadInput(f"There is no folder {path}.")
    megabytes = Publish().shard_megabytes if shard_megabytes is None else shard_megabytes
    if not 0 < megabytes < math.inf:
        raise BadInput("--shard-megabytes must be above 0.")
    with PrefectSession() as prefect, tempfile.NamedTemporaryFile() as log, noise_sent_to(Path(log.name)):
        from flows.publication import publish

        result = prefect.run(lambda: publish(path, to, checkpoint, dtype, not public, megabytes, adapter))
    what = f"step {result.step}" if result.step else "the model"
    say(*result.remarks, f"Published {what} to {result.to}" + (f", commit {result.commit}" if result.commit else ""))
