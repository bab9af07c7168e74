"""The tools that a recipe can name without a file."""

from grpo.sandbox.programs import require_sandbox, run

require_sandbox()  # Only a process that is to offer the tool imports this.


def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Nothing is kept from one call to the next.

    Args:
        code: The program.
    """
    result = run(code, echoes=True)
    stopped = f"\nThe program was stopped at its limit on {result.limit}." if result.limit else ""
    return (result.stdout + result.stderr + stopped).strip() or "The program has printed nothing."
