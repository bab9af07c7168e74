"""What a line of metrics.jsonl or events.jsonl must hold for the code that reads it. Each function names a flaw."""

from checkpoints.lines import Line

_NEEDED_BY_KIND = {
    "fault": ("stage", "step"),
    "warning": ("step",),
    "changed": ("key", "step"),
    "recovered": ("seconds",),
}


def flaw_in_metrics(line: Line) -> str | None:
    if type(line.get("step")) is not int:
        return "has no whole number as its `step`"
    if "eval/series" in line and not ("eval/reward" in line and type(line["eval/series"]) is int):
        return "has only a part of an evaluation"
    return next((f"has no number for `{k}`" for k, v in line.items() if not isinstance(v, int | float | None)), None)


def flaw_in_event(line: Line) -> str | None:
    for key, default in {"event": None, "message": None, "time": "", "key": ""}.items():
        if not isinstance(line.get(key, default), str):
            return f"has no text for `{key}`"
    if not isinstance(line.get("step"), int | None):
        return "has no whole number as its `step`"
    return next((f"lacks `{key}`" for key in _NEEDED_BY_KIND.get(line["event"], ()) if key not in line), None)
