"""Times the rollout viewer on a large run, which is made up from the last step of a small one.

python -m benchmarks.viewer RUN [--steps 200] [--groups 64] [--tokens 500]
"""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from checkpoints.journal.group_files import write_commit
from checkpoints.run_folder import RunFolder
from checkpoints.viewer.site import write_viewer
from grpo.algorithm.rollouts import Completion, GroupId, Score

_GROUP = 8
_ADDRESSES = {
    "one step": "",
    "a search of all steps": "step=all&search=w17+w18",
    "a reward filter on all steps": "step=all&minReward=0.999",
    "one prompt across steps": "step=all&problem=3",
    "one step, shaded": "shade=on",
}


def enlarge(run: RunFolder, steps: int, groups: int, tokens: int) -> None:
    last, random = run.rollouts.read(run.rollouts.steps()[-1]), np.random.default_rng(0)
    assert last

    def completion() -> Completion:
        ids, logprobs = random.integers(250, size=tokens, dtype=np.int32), -random.random(tokens, np.float32)
        text, score = " ".join(f"w{at}" for at in ids.tolist()), Score(random.random())
        return Completion(ids, logprobs, np.ones(tokens, bool), text, False, score, versions=np.zeros_like(ids))

    for step in range(1, steps + 1):
        made = [
            replace(
                last.groups[0],
                id=GroupId(step, 0, slot),
                problem_index=(step * groups + slot) % 1000,
                completions=tuple(completion() for _ in range(_GROUP)),
            )
            for slot in range(groups)
        ]
        write_commit(run.rollouts.path(step).parent, run.rollouts.path(step).name, made, last.stamp)


def measure(run: RunFolder) -> None:
    for label in ("writing it", "writing it again"):
        began, index = time.perf_counter(), write_viewer([run], print)
        print(f"{label}: {time.perf_counter() - began:.1f} s")
    print(f"on disk: {sum(file.stat().st_size for file in run.viewer.rglob('*.js')) / 1e6:.0f} MB")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"])
        for label, address in _ADDRESSES.items():
            page, began = browser.new_page(), time.perf_counter()
            page.goto(f"{index.as_uri()}#{address}")
            page.locator(".token" if "shade" in address else ".group").first.wait_for()
            first = time.perf_counter() - began
            page.locator("#status", has_text="completion").wait_for(timeout=0)
            print(f"{label}: first result {first:.1f} s, all counted {time.perf_counter() - began:.1f} s")
            page.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    for name, default in (("steps", 200), ("groups", 64), ("tokens", 500)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(shutil.copytree(given.run, Path(scratch, "run"), symlinks=True))
        enlarge(run, given.steps, given.groups, given.tokens)
        print(f"{given.steps * given.groups * _GROUP:,} completions of {given.tokens} tokens")
        measure(run)


if __name__ == "__main__":
    main()
