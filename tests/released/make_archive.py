"""Makes run folders with the code of a released commit, and packs them for `test_released_runs.py`.

    .venv/bin/python tests/released/make_archive.py cb2cc3d tests/released/format-1.tar.xz

An archive is made once and never again. For a later format, bring `make_runs` up to that commit's test helpers, and
add an archive beside the others.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from contextlib import chdir
from pathlib import Path

# Runs store absolute paths. The test replaces this one with the folder that it unpacks them to.
MADE_IN = Path("/tmp/grpoflow-released")
REPOSITORY = Path(__file__).parents[2]

# It logs each call, so that a score which is paid for twice shows.
REWARD = """
from pathlib import Path

def letters(completion, step):
    calls = Path("calls.txt")
    calls.touch()
    if Path("outage").exists() and calls.read_text().split().count("4") >= 4:
        raise ConnectionError("The judge is down.")
    with calls.open("a") as log:
        print(step, file=log)
    return sum(c.isalpha() for c in completion) / 8
"""
# Settings that are not named here have their defaults, so the test notices when a default changes.
COMMON = {
    "model": {"name": "../model", "dtype": "float32"},
    "data": {"train": "../train.jsonl", "eval": "../eval.jsonl"},
    "rewards": ["rewards.py:letters"],
    "output": "run",
    "steps": 4,
    "rollout": {"prompts": 3, "group": 4, "max_new_tokens": 8},
    # With the default `eps`, AdamW would turn another CPU's rounding of a tiny gradient into a whole step.
    "optimizer": {"lr": 0.01, "eps": 1e-4},
    "cluster": {"scorers": 1},
    "checkpoint": {"every": 2},
    "evaluate": {"every": 2, "temperature": 1.0},
}
RECIPES = {
    "completed": COMMON | {"steps": 2},
    "stopped": COMMON | {"algorithm": {"kl": 0.1}, "optimizer": COMMON["optimizer"] | {"schedule": "cosine"}},
    "lora": COMMON | {"steps": 2, "model": COMMON["model"] | {"lora": {"rank": 2}}},
    "episodes": COMMON
    | {
        "tools": ["grpo.turns.toy:age_of"],
        "environment": "grpo.turns.toy:Doors",
        "turns": {"max": 3, "max_reply_tokens": 6},
        "rollout": COMMON["rollout"] | {"max_new_tokens": 256},
        "rewards": [
            *("rewards.py:letters", "exact", "number", "math", "overlong"),
            {"name": "regex", "args": {"pattern": "red|blue"}},
            {"name": "json", "args": {"schema": {"type": "integer"}}},
        ],
    },
    # At a rate of zero, the weights and so their hash are the same on every CPU.
    "nightly": COMMON | {"steps": 1, "optimizer": {"lr": 0}},
}
GATE = {"metric": "reward/mean", "of": "mean", "max_fall": 0.5}
SUITE = {
    "output": "nights",
    "cases": [{"name": "steady", "recipe": "recipe.yaml", "same_weights": True, "gates": [GATE]}],
}


def write_inputs():
    from tests.support.models import byte_tokenizer, save_tiny_model

    shape = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny_model("llama", Path("model"), head_dim=8, **shape)
    # With these as single tokens, even a random model calls the tool and opens doors.
    calls = [json.dumps({"name": "age_of", "arguments": {"name": name}}) for name in "ABCDEFGHIJKL"]
    colours = [form % colour for colour in ("red", "blue", "green", "black", "white") for form in ("%s!", "%s?", "%s,")]
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*(f"<tool_call>{call}</tool_call>" for call in calls), *colours])
    tokenizer.save_pretrained("model")
    for name, numbers in {"train.jsonl": range(5), "eval.jsonl": range(100, 103)}.items():
        rows = [{"prompt": f"Say something about {n}.", "answer": str(n)} for n in numbers]
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, recipe in RECIPES.items():
        Path(name).mkdir()
        Path(name, "recipe.yaml").write_text(json.dumps(recipe, indent=1))
        Path(name, "rewards.py").write_text(REWARD)
    Path("nightly/suite.yaml").write_text(json.dumps(SUITE, indent=1))


def make_runs():
    """Each folder gets `run/`, what the release publishes from it, and the end of an undisturbed run of four steps."""
    import pytest
    from prefect.settings import PREFECT_API_URL, temporary_settings

    import flows.cli
    from flows.embedded import PrefectSession
    from tests.support.inline_cluster import install

    assert Path(flows.cli.__file__).is_relative_to(MADE_IN), "This is not the released code."

    def grpoflow(*arguments, status=0):
        assert flows.cli.main(arguments) == status, arguments

    def make_run(name):
        grpoflow("run", "recipe.yaml", "steps=4", "output=whole")
        Path("undisturbed").mkdir()
        for file in ("whole/metrics.jsonl", "whole/model/model.safetensors", "calls.txt"):
            shutil.move(file, "undisturbed")
        shutil.rmtree("whole")
        if name == "stopped":  # Step 3 is applied and not saved. Step 4 is generated, and a third of it is scored.
            Path("outage").touch()
        if name == "episodes":  # Step 4 is scored, and not applied.
            inline.before("train", interrupt, call=4)
        grpoflow("run", "recipe.yaml", status=int(name in ("stopped", "episodes")))
        Path("outage").unlink(missing_ok=True)
        grpoflow("publish", "run", "--to", "published")
        if name == "lora":
            grpoflow("publish", "run", "--adapter", "--to", "published-adapter")

    def interrupt(worker):
        raise KeyboardInterrupt

    socket.gethostname = lambda: "this-host"
    write_inputs()
    with PrefectSession() as session, temporary_settings({PREFECT_API_URL: session.run(PREFECT_API_URL.value)}):
        inline = install(pytest.MonkeyPatch())
        for name in ("completed", "stopped", "lora", "episodes"):
            with chdir(name):
                make_run(name)
        with chdir("nightly"):
            for _ in range(3):  # A relative gate applies after three good nights.
                grpoflow("nightly", "suite.yaml")
        session.run(lambda: None)  # Lets the background senders finish.


def pack(folder, archive):
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file.suffix not in (".log", ".pyc")]
    with tarfile.open(archive, "w:xz") as tar:
        for file in files:
            for private in (str(REPOSITORY), sys.prefix, sys.base_prefix, f'"{socket.gethostname()}"'):
                assert private.encode() not in file.read_bytes(), f"{file} holds {private}"
            member = tarfile.TarInfo(str(file.relative_to(folder)))
            member.size = file.stat().st_size
            with file.open("rb") as content:
                tar.addfile(member, content)


def main(commit, archive):
    MADE_IN.mkdir()
    try:
        (source := MADE_IN / ".source").mkdir()
        tree = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x"], input=tree, cwd=source, check=True)
        # The release's conftest keeps Prefect away from the developer's profile, and turns telemetry off.
        program = f"import runpy, tests.conftest; runpy.run_path({__file__!r})['make_runs']()"
        env = os.environ | {"PYTHONPATH": str(source), "CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-P", "-c", program], cwd=MADE_IN, env=env, check=True)
        shutil.rmtree(source)
        pack(MADE_IN, archive)
    finally:
        shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    main(*sys.argv[1:])
