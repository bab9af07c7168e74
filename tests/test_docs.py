"""Keeps the manual true to the code. Run as a module, it writes the table of settings in docs/recipe.md."""

import json
import re
from typing import Literal, get_args, get_origin

from grpo.config.recipe_files import load_recipe
from grpo.config.recipe_messages import recipe_fields
from tests.support.needs import REPOSITORY

RECIPE_PAGE = REPOSITORY / "docs" / "recipe.md"


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def recipe_page():
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in recipe_fields():
        if any(other.startswith(f"{key}.") for other, _ in recipe_fields()):
            continue
        assert field.description, key
        default = "" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        options = choices(field.annotation)
        listed = f" One of {', '.join(f'`{option}`' for option in options)}." if len(options) > 1 else ""
        rows.append(f"| `{key.replace('rewards.', 'rewards[].')}` | {default} | {field.description}{listed} |")
    return "".join(RECIPE_PAGE.read_text().partition("-->\n")[:2]) + "\n" + "\n".join(rows) + "\n"


def test_the_table_of_settings_is_current():
    assert RECIPE_PAGE.read_text() == recipe_page()


def test_links_lead_somewhere_and_the_recipes_shown_load(tmp_path):
    recipes = 0
    for page in (REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")):
        text = page.read_text()
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
        for recipe in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
            if re.search(r"^(model|extends):", recipe, re.MULTILINE):
                (tmp_path / "shown.yaml").write_text(recipe)
                recipes += bool(load_recipe("shown.yaml", workdir=tmp_path))
    assert recipes >= 2


if __name__ == "__main__":
    RECIPE_PAGE.write_text(recipe_page())
