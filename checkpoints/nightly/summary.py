"""A night's results in words, and as JUnit XML."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from checkpoints.files import write_whole
from checkpoints.nightly.history import Night, Result
from grpo.units import duration

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_JUNIT_KINDS = {"regressed": "failure", "crashed": "error", "out of time": "error", "never scheduled": "error"}


def headline(suite: str, results: Sequence[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return f"{suite}: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def verdict_of(result: Result) -> str:
    recovered = result.recoveries and result.verdict in ("passed", "regressed")
    retried = f", on attempt {result.attempt} (before: {', '.join(result.earlier_verdicts)})"
    return (
        result.verdict
        + (retried if result.earlier_verdicts else "")
        + (f", after recovering from {result.recoveries} fault(s)" if recovered else "")
    )


def details(result: Result) -> list[str]:
    lines = [line for finding in result.findings for line in finding.splitlines()]
    if result.verdict == "passed":
        return [*(f"{label}: {value:.4g}" for label, value in result.values.items()), *lines]
    if result.last_good:
        lines.append(f"Failing since {result.failing_since}. Changed since the last good night, {result.last_good}:")
        lines += [f"  {change}" for change in result.changes or ["nothing that is recorded"]]
    else:
        lines.append("It has had no good night yet.")
    return [*lines, f"Reproduce it: {result.reproduce}"]


def in_words(result: Result) -> str:
    return "\n  ".join([f"{result.case}: {verdict_of(result)} ({duration(result.seconds)})", *details(result)])


def write_summaries(night: Night, suite: str, results: Sequence[Result]) -> None:
    kinds = Counter(_JUNIT_KINDS.get(result.verdict) for result in results)
    totals = {"tests": len(results), "failures": kinds["failure"], "errors": kinds["error"]}
    root = ElementTree.Element("testsuite", {key: str(count) for key, count in totals.items()}, name=suite)
    for result in results:
        case = ElementTree.SubElement(root, "testcase", classname=suite, name=result.case, time=f"{result.seconds:.1f}")
        if kind := _JUNIT_KINDS.get(result.verdict):
            ElementTree.SubElement(case, kind, type=result.verdict, message=details(result)[0]).text = in_words(result)
        else:
            ElementTree.SubElement(case, "system-out").text = in_words(result)
    xml = ElementTree.tostring(root, "unicode")
    write_whole(night.path / "junit.xml", _NOT_IN_XML.sub("\ufffd", xml) + "\n")
    text = "\n".join([*map(in_words, results), headline(suite, results), ""])
    write_whole(night.path / "report.txt", _NOT_IN_XML.sub("\ufffd", text))
