"""The error for a machine that has to be mended before it can train."""

from grpo.errors import BadInput


class MachineFault(BadInput):
    """The remedy is kept apart from the finding, so that `grpoflow doctor --json` can report each."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"{finding} {remedy}".strip())
        self.finding, self.remedy = finding, remedy
