"""Time and peak memory from the command to the first step, on two million rows: python -m benchmarks.large_data."""

import csv
import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.models import save_tiny_model
from tests.support.project import Project
from tests.support.shapes import SHAPES

ROWS = 2_000_000
QUESTION = "A shop sells {n} pens on Monday and twice as many on Tuesday. Each costs 3 euros. How much does it take in?"


def rows(shape, numbers=range(ROWS)):
    return (SHAPES[shape](QUESTION.format(n=n), str(9 * n)) for n in numbers)


def write(file):
    if file.suffix == ".parquet":
        tables = (pa.Table.from_pylist(list(rows("verl", range(at, at + 100_000)))) for at in range(0, ROWS, 100_000))
        pq.write_table(pa.concat_tables(tables), file)
        return
    with file.open("w") as stream:
        if file.suffix == ".csv":
            csv.writer(stream).writerows([["prompt", "answer"], *(row.values() for row in rows("text"))])
        else:
            stream.writelines(json.dumps(row) + "\n" for row in rows("gsm8k"))


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1000 if "VmHWM" in status else 0


def main(suffixes):
    with tempfile.TemporaryDirectory() as name:
        project = Project(Path(name), save_tiny_model("llama", Path(name) / "model"))
        for suffix in suffixes:
            write(project.path / f"large.{suffix}")
            output, peaks, began = project.path / suffix, {}, time.monotonic()
            settings = [f"data.train=large.{suffix}", "data.eval=null", "rewards=[number]", f"output={suffix}"]
            flow = project.start("run", "recipe.yaml", *settings, "steps=100000", "checkpoint.every=100000")
            while not (output / "metrics.jsonl").exists():
                if flow.poll() is not None:
                    sys.exit(project.output)
                for process in (psutil.Process(flow.pid), *psutil.Process(flow.pid).children()):
                    with suppress(psutil.Error, OSError):
                        if process.pid == flow.pid or "gpu.preflight.probe" in process.cmdline():
                            role = "flow" if process.pid == flow.pid else "probe"
                            peaks[role] = max(peaks.get(role, 0), peak_megabytes(process))
                time.sleep(0.2)
            print(f"{suffix}: first step done after {time.monotonic() - began:.0f} s; peak MB: {peaks}", flush=True)
            flow.terminate()
            flow.wait()


if __name__ == "__main__":
    main(sys.argv[1:] or ["jsonl", "csv", "parquet"])
