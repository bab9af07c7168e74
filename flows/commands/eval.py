from flows.commands import run as run_command
from grpo.config.recipe_files import ONLY_EVALUATING


def main(recipe: str, overrides: list[str]) -> None:
    run_command.main(recipe, [*overrides, ONLY_EVALUATING])
