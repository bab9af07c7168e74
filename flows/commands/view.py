from pathlib import Path

from checkpoints.run_folder import RunFolder
from checkpoints.viewer.site import write_viewer
from flows.terminal import say


def main(runs: list[Path]) -> None:
    page = write_viewer([RunFolder(run) for run in dict.fromkeys(run.resolve() for run in runs)], say)
    say(f"Open this in a browser: {page.as_uri()}")
