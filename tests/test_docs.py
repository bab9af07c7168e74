"""Keeps the manual true to the code. Run as a module, it writes the tables of settings and of families."""

import json
import re
from typing import Literal, get_args, get_origin

from grpo.config.recipe_files import load_recipe
from grpo.config.recipe_messages import recipe_fields
from tests.support.families import FAMILIES
from tests.support.needs import REPOSITORY

RECIPE_PAGE = REPOSITORY / "docs" / "recipe.md"
MODELS_PAGE = REPOSITORY / "docs" / "models.md"


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def recipe_page():
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in recipe_fields():
        is_a_section = not field.description and any(other.startswith(f"{key}.") for other, _ in recipe_fields())
        if is_a_section or re.match(r"data\.(eval\.|train\.\w+\.)", key):  # Those repeat other rows.
            continue
        assert field.description, key
        default = "" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        options = choices(field.annotation)
        listed = f" One of {', '.join(f'`{option}`' for option in options)}." if len(options) > 1 else ""
        shown = re.sub(r"^(rewards|data\.train)\.", r"\1[].", key)
        rows.append(f"| `{shown}` | {default} | {field.description}{listed} |")
    return "".join(RECIPE_PAGE.read_text().partition("-->\n")[:2]) + "\n" + "\n".join(rows) + "\n"


def test_the_table_of_settings_is_current():
    assert RECIPE_PAGE.read_text() == recipe_page()


def models_page():
    rows = [
        "| Family | `fsdp` and `torch` | `megatron` | vLLM | Tool calls | Real weights |",
        "|---|---|---|---|---|---|",
    ]
    for family in FAMILIES.values():
        vllm = f"Not tested, as it has no {family.no_vllm_on_cpu} on a CPU" if family.no_vllm_on_cpu else "Yes"
        cells = [family.title, "Yes", "Yes" if family.on_megatron else "Refused", vllm]
        cells += [family.tool_format or "Taught in the prompt", family.real_weights or "Not run"]
        rows.append(f"| {' | '.join(cells)} |")
    return re.sub(r"(?<=-->\n\n)(\|.*\n)+", "\n".join(rows) + "\n", MODELS_PAGE.read_text())


def test_the_table_of_families_is_current():
    assert MODELS_PAGE.read_text() == models_page()
    assert "| Gemma 4 | Yes |" in models_page()


def test_links_lead_somewhere_and_the_recipes_shown_load(tmp_path):
    recipes = 0
    for page in (page for folder in (".", "docs", "examples") for page in (REPOSITORY / folder).glob("*.md")):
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
    MODELS_PAGE.write_text(models_page())
