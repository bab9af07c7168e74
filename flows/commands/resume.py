from pathlib import Path

from checkpoints.run_folder import RunFolder
from flows.commands import run as run_command
from grpo.errors import BadInput


def main(run: Path, overrides: list[str]) -> None:
    folder = RunFolder(run.resolve())
    folder.require_record()
    if not folder.recipe_file.exists():
        raise BadInput(f"{folder.recipe_file} is missing. Run the first command again, with output={folder.path}.")
    if any(override.startswith("output=") for override in overrides):
        raise BadInput("`grpoflow resume` goes on in the folder that it is given, so `output` cannot be set.")
    run_command.main(str(folder.recipe_file), [*overrides, f"output={folder.path}"])
