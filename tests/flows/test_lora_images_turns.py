"""LoRA, images and turns on the one loop: its journal, its recovery and its publication."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from flows.cli import main
from grpo.errors import BadInput, EnvironmentFailed
from tests.flows.test_many_workers import VLLM, kill
from tests.flows.test_resume import APART, DEMANDING, interrupt
from tests.support import environments
from tests.support.needs import long
from tests.support.vision_models import noise

pytestmark = pytest.mark.slow

# Prints the log-probabilities that a published model gives a completion, with nothing of grpoflow's.
USE_MODEL = """
import io, json, sys, torch, pyarrow.parquet, transformers, PIL.Image
folder, row = sys.argv[1], pyarrow.parquet.read_table(sys.argv[2]).to_pylist()[0]
ids, given = torch.tensor([row["prompt_ids"] + row["completion_ids"][:1 if row.get("images") else None]]), {}
if row.get("images"):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    given = processor.image_processor([[PIL.Image.open(io.BytesIO(row["images"][0]))]], return_tensors="pt")
kind = transformers.AutoModelForImageTextToText if given else transformers.AutoModelForCausalLM
start = len(row["prompt_ids"])
logprobs = kind.from_pretrained(folder)(ids[:, :-1], **given).logits[0, start - 1 :].log_softmax(-1)
print(json.dumps(logprobs.gather(1, ids[0, start:, None])[:, 0].tolist()))
"""


def lora(project, tiny):
    return ["model.lora.rank=4"]


def images(project, tiny):
    for name, numbers in (("train", range(5)), ("eval", range(100, 103))):
        for n in numbers:
            noise(n, 20 + n % 7, 30).save(project.path / f"{n}.jpg")
        project.write_rows(f"{name}.jsonl", [{"prompt": "What is this?", "image": f"{n}.jpg"} for n in numbers])
    return [f"model.name={tiny('idefics3')}", "data.processor_args.do_image_splitting=false"]


def turns(project, tiny):
    file = shutil.copy(environments.__file__, project.path / "world.py")
    settings = [f"model.name={tiny('calling')}", f"tools={file}:add", f"environment={file}:Counting"]
    return [*settings, "rollout.max_new_tokens=120", "turns={max: 3, max_reply_tokens: 10}"]


def all_three(project, tiny):
    game = shutil.copy(environments.__file__, project.path / "world.py")
    images(project, tiny)
    settings = [f"model.name={tiny('qwen3_vl')}", f"environment={game}:Counting"]
    return [*settings, *lora(project, tiny), "rollout.max_new_tokens=80", "turns={max: 3, max_reply_tokens: 4}"]


@pytest.mark.parametrize("feature", [*map(long, (lora, images, turns)), all_three])
def test_a_run_whose_workers_are_killed_ends_as_an_undisturbed_one(project, forked, tiny, feature):
    settings = (*DEMANDING, APART, "trainer.workers=2", *feature(project, tiny))
    project.flow(*settings, output="undisturbed")
    forked.before("train", lambda: kill(project, "trainer", 1), call=3)
    forked.before("generate", lambda: kill(project, "generator", 0), call=6)
    project.flow(*settings)
    assert len(project.events("fault")) == 2
    assert (project.weights(), project.learning()) == (project.weights("undisturbed"), project.learning("undisturbed"))
    assert all(line["logprob_error"] < 1.001 and line["grad_norm"] > 0 for line in project.learning()[1:])


@pytest.mark.parametrize("feature", [lora, long(images), long(turns)])
def test_a_killed_flow_resumes_exactly_and_publishes_what_it_trained(project, inline, tiny, feature):
    settings = (*DEMANDING, "optimizer.lr=1e-2", *feature(project, tiny))
    project.flow(*settings, output="undisturbed")
    interrupt(project, inline, "train", 6, *settings)
    project.flow(*settings)
    assert (project.weights(), project.learning()) == (project.weights("undisturbed"), project.learning("undisturbed"))
    project.flow(*settings, "steps=7")  # Its last step is sampled from the weights that were published.
    command = [sys.executable, "-c", USE_MODEL, project.path / "undisturbed" / "model", project.folder.rollouts.path(7)]
    found = np.array(json.loads(subprocess.run(command, check=True, capture_output=True).stdout))
    sampled = project.folder.rollouts.read(7).groups[0].completions[0]
    own = sampled.loss_mask[: len(found)]
    np.testing.assert_allclose(found[own], sampled.logprobs[: len(found)][own], atol=1e-4)


@pytest.mark.parametrize("feature", [long(turns), all_three])
def test_the_ranks_of_one_vllm_engine_play_together(project, forked, tiny, feature):
    split = ("trainer.workers=2", "generator.tensor_parallel=2", "steps=2", "data.eval=null", "publish.enabled=false")
    project.flow(*feature(project, tiny), *VLLM, *split)
    assert all(line["logprob_error"] < 1.001 and line["turns/mean"] > 1 for line in project.learning())
    assert project.events("fault") == []


def test_a_replay_calls_no_tool_and_changed_code_sets_aside_only_what_was_not_applied(
    project, inline, tiny, monkeypatch
):
    settings, log = (*turns(project, tiny), "data.eval=null", "checkpoint.every=9"), project.path / "calls"
    monkeypatch.setenv("CALL_LOG", str(log))
    interrupt(project, inline, "train", 3, *settings)
    calls = log.read_text()
    interrupt(project, inline, "generate", 1, *settings)
    assert (project.step(), log.read_text()) == (3, calls)
    assert calls
    interrupt(project, inline, "score", 1, *settings)
    with (project.path / "world.py").open("a") as file:
        file.write("# Changed.")
    generated = inline.count("generate")
    project.flow(*settings)
    assert inline.count("generate") == generated + 1
    assert {"step-000004" in event["message"] for event in project.events("set aside")} == {True}


def test_rewards_get_the_transcript_and_lost_episodes_get_no_reward(project, inline, tiny, capsys):
    project.write_reward(
        "def letters(completion, transcript):\n"
        "    return 100 * len(transcript) * (completion == transcript[-1]['content'])"
    )
    (project.path / "game.py").write_text(
        "import os, random\nclass Game:\n    def reset(self, n): self.n = n\n    def step(self, action):\n"
        "        if random.random() < 0.06: os._exit(7)\n        return 'Again.', self.n, False"
    )
    project.flow(
        f"environment={project.path}/game.py:Game",
        "turns={max: 2, max_reply_tokens: 3}",
        "rollout.max_new_tokens=60",
        "data.eval=null",
    )
    groups = [group for step in range(1, 5) for group in project.folder.rollouts.read(step).groups]
    assert {c.episode.ending for group in groups for c in group.completions} == {"turns", "lost"}
    for group in groups:
        assert group.rewards() == [
            None if c.episode.failure else 300 + 2 * group.problem_index for c in group.completions
        ]
    assert "`step` ended its process with status 7" in project.events("warning")[0]["message"]
    assert main(["samples", str(project.folder.path)]) == 0
    assert "user: Again." in capsys.readouterr().out


def test_check_tries_the_environment_and_a_run_goes_on_once_it_is_mended(project, inline, tiny, capsys):
    game = project.path / "game.py"
    game.write_text(
        "class Game:\n    def reset(self): return 'Guess.'\n    def step(self, action): return '', int(action), True"
    )
    assert main(["check", str(project.recipe), f"environment={game}:Game"]) == 2
    assert "row 1, the environment's `step` raised ValueError" in capsys.readouterr().err
    with pytest.raises(EnvironmentFailed, match="`step` raised ValueError"):
        project.flow(f"environment={game}:Game")
    game.write_text(game.read_text().replace("int(", "len("))
    assert main(["check", str(project.recipe), f"environment={game}:Game"]) == 0
    assert "Guess." in capsys.readouterr().out
    assert project.flow(f"environment={game}:Game").steps == 4


def test_an_adapter_is_published_on_request_and_its_rank_cannot_change(project, inline):
    interrupt(project, inline, "train", 3, "model.lora.rank=4")
    with pytest.raises(BadInput, match=r"another `model\.lora`"):
        project.flow("model.lora.rank=8")
    project.flow("model.lora.rank=4", "publish.adapter=true")
    assert {"adapter_config.json", "adapter_model.safetensors"} < {file.name for file in project.folder.model.iterdir()}
    assert main(["verify", str(project.folder.model)]) == 0


def test_images_that_would_go_unseen_are_warned_of_or_refused(project, inline, tiny, capsys):
    assert main(["check", str(project.recipe), f"model.name={tiny('idefics3')}"]) == 0
    assert "No row has an image" in capsys.readouterr().out
    images(project, tiny)
    assert main(["check", str(project.recipe)]) == 2
    assert "the model would never see the column `image`" in capsys.readouterr().err
