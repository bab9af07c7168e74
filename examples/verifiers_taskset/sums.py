"""A small taskset, in place of one that you have installed."""

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    total: int


class Sum(vf.Task[SumData]):
    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(str(self.data.total) in trace.last_reply)


class Sums(vf.Taskset[Sum]):
    def load(self):
        for a in range(1, 9):
            for b in range(1, 9):
                yield Sum(SumData(prompt=f"What is {a} + {b}?", total=a + b), self.config.task)
