"""Short programs graded in a second, by as many processes as there are cores."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from grpo.rewards.built_in import code

PROGRAMS = 200
SHAPES = {
    "three asserts": (
        "def double(x): return 2 * x",
        {"test_list": [f"assert double({n}) == {2 * n}" for n in range(3)]},
    ),
    "one input": ("print(2 * int(input()))", {"tests": [{"input": "2", "output": "4"}]}),
    "three inputs": ("print(2 * int(input()))", {"tests": [{"input": n, "output": 2 * n} for n in range(3)]}),
}


def score(shape: str, _: int) -> float:
    program, row = SHAPES[shape]
    return code()(program, **row)["score"]


if __name__ == "__main__":
    with ProcessPoolExecutor(cores := len(os.sched_getaffinity(0))) as pool:
        for shape in SHAPES:
            began = time.perf_counter()
            assert {*pool.map(partial(score, shape), range(PROGRAMS))} == {1}
            print(f"With {shape}: {PROGRAMS / (time.perf_counter() - began):.0f} programs a second on {cores} cores")
