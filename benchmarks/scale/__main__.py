"""The cost of orchestration at 8, 64 and 512 ranks: python -m benchmarks.scale.

The stand-ins take no time to compute. So a step's seconds are those of the flow, the driver, the journal and the
scorers.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.scale.measurement import measure
from flows.embedded import PrefectSession
from flows.terminal import noise_sent_to

_STEPS, _TOKENS = 4, 256

if __name__ == "__main__":
    with (
        PrefectSession() as prefect,
        tempfile.TemporaryDirectory() as scratch,
        noise_sent_to(Path(scratch, "log")) as out,
    ):
        for ranks in (8, 64, 512):
            found = prefect.run(partial(measure, Path(scratch, str(ranks)), ranks, ranks, _TOKENS, _STEPS))
            usual = found.metrics[:-1]
            stages = {
                name: median(line[f"time/{name}"] for line in usual)
                for name in ("step", "generate", "score", "train", "refit")
            }
            figures = {"ranks and groups": ranks, "bytes a step": found.bytes[2]}
            print(
                json.dumps(figures | {name: round(seconds, 2) for name, seconds in stages.items()}),
                file=out,
                flush=True,
            )
