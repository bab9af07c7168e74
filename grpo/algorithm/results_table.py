"""An evaluation as a table, with a row for each set, for the terminal, the report and the model card."""

import re

from grpo.algorithm.evaluations import Evaluation


def results_table(evaluation: Evaluation) -> list[list[str]]:
    """Its first row is the heading. Each value comes with its standard error."""
    metrics, starts = evaluation.metrics, {name: f"eval/{name}/" for name in evaluation.sets}
    starts |= {} if len(starts) == 1 else {"all sets" if starts else evaluation.name: "eval/"}
    measured = (key.removeprefix(start) for start in starts.values() for key in metrics if key.startswith(start))
    names = list(dict.fromkeys(name for name in measured if re.fullmatch(r"reward|loss|(pass|maj)@\d+", name)))

    def cell(key: str) -> str:
        error = metrics.get(f"{key}_stderr")
        return f"{metrics[key]:.3f}" + ("" if error is None else f" ± {error:.3f}") if key in metrics else "-"

    rows = [[title, *(cell(start + name) for name in names)] for title, start in starts.items()]
    if any(metrics.get(f"{start}unscored") for start in starts.values()):
        names.append("unscored")
        rows = [[*row, cell(f"{start}unscored")] for row, start in zip(rows, starts.values(), strict=True)]
    return [["Set", *names], *rows]
