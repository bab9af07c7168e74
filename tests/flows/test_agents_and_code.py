"""Agents, MCP servers and the sandbox in the real flow."""

import numpy as np
import pytest

import grpoflow
from checkpoints.journal.snapshots import read_snapshot
from flows.cli import main
from tests.flows.test_many_workers import VLLM
from tests.flows.test_partial import GENTLE, QUICK, batches, require_a_sound_run
from tests.flows.test_resume import interrupt, undisturbed
from tests.support.needs import REPOSITORY, require_program

pytestmark = pytest.mark.slow

BRANCHING = "agent=tests.support.agents:branching", "rollout.max_new_tokens=600", "steps=2"
WALKING = (
    "agent.name=tests.support.agents:walking",
    "rollout={staleness: 2, partial: true, max_new_tokens: 600}",
    GENTLE,
)


def test_a_branching_agent_has_parity_and_ends_bit_for_bit_after_a_kill(project, inline):
    settings = *BRANCHING, "data.eval=null", "checkpoint.every=5"
    expected = undisturbed(project, *settings)
    interrupt(project, inline, "generate", 2, *settings)
    project.flow(*settings)
    assert (project.weights(), project.learning()) == expected
    assert all(line["logprob_error"] < 1.001 and line["reward/agent"] > 0 for line in project.learning())
    warnings = [event["message"] for event in project.events("warning")]
    assert sum("`temperature` is overruled" in warning for warning in warnings) == 2, "once for each start"
    assert all(c.parents is not None for group in batches(project)[2] for c in group.completions)


def test_a_branching_agent_has_parity_with_vllm(project, forked):
    project.flow(*BRANCHING, *QUICK, *VLLM, "data.max_prompt_tokens=300")
    assert [line["logprob_error"] < 1.001 for line in project.learning()] == [True, True]


def test_a_kill_in_mid_episode_loses_no_committed_turn(project, inline, monkeypatch):
    settings = *WALKING, "steps=3", *QUICK
    interrupt(project, inline, "train", 1, *settings)
    backlog = project.folder.rollouts.backlog
    saved = [read_snapshot(backlog.folder, one) for one in backlog.read().snapshots.values()]
    turns = {(g.id, at): log.replies for g in saved for at, log in enumerate(g.episodes) if not log.is_closed}
    assert sum(map(len, turns.values())) > 1
    monkeypatch.setattr("gpu.generators.pending_group.PendingGroup.sampling_seed", lambda *_: 7)
    project.flow(*settings)
    ended = {group.id: group for groups in batches(project).values() for group in groups}
    for (group, copy), replies in turns.items():
        before, now = [token for reply in replies for token in reply.ids], ended[group].completions[copy]
        np.testing.assert_array_equal(now.ids[now.loss_mask][: len(before)], before)
    assert require_a_sound_run(project, steps=3) > 0


@pytest.mark.long
def test_an_agent_that_asks_for_something_else_after_a_kill_starts_again(project, inline):
    settings = *WALKING, "agent.args.salted=true", "turns.timeout=5", "steps=3", *QUICK
    interrupt(project, inline, "train", 1, *settings)
    project.flow(*settings)
    require_a_sound_run(project, steps=3)
    assert all(line["unscored"] == 0 for line in project.learning())


def test_check_plays_an_episode_and_names_what_breaks(project, inline, capsys, monkeypatch):
    monkeypatch.setenv("AGENT_LOG", str(project.path / "log"))
    assert (
        main(["check", str(project.recipe), "agent=tests.support.agents:mistaken", "data.max_prompt_tokens=400"]) == 0
    )
    assert "request was refused. In training, `n` can only be 1" in capsys.readouterr().out
    main(
        [
            "check",
            str(project.recipe),
            "agent={name: 'tests.support.agents:ending', args: {how: wrongly}}",
            "turns.timeout=2",
        ]
    )
    assert "`n` can only be 1" in "".join(capsys.readouterr()), "also if it is refused until its time is up"
    assert main(["check", str(project.recipe), *BRANCHING]) == 0
    assert "`temperature` is overruled" in capsys.readouterr().out
    assert (
        main(["check", str(project.recipe), "agent={name: 'tests.support.agents:ending', args: {how: by a bug}}"]) == 2
    )
    assert "raised KeyError: 'mine'" in capsys.readouterr().err


def test_a_run_grades_code_and_is_refused_without_a_sandbox_unless_told(project, inline, monkeypatch, capsys):
    require_program("bwrap")
    # The stub is right already, so a reply passes unless it is a syntax error.
    row = {"entry_point": "one", "test": "def check(f):\n    assert f() == 1"}
    project.write_rows("train.jsonl", [row | {"prompt": f"def one(n={n}):\n    return 1\n"} for n in range(3)])
    settings = "rewards=[code]", "steps=1", "rollout={max_new_tokens: 1, group: 12}", *QUICK
    project.flow(*settings)
    assert 0 < project.learning()[0]["reward/code"] < 1
    monkeypatch.setenv("PATH", str(project.path))
    for use in ("rewards=[code]", "tools=[python]"):
        assert main(["check", str(project.recipe), "output=other", "data.eval=null", use]) == 2
        assert "apt-get install bubblewrap" in capsys.readouterr().err
    monkeypatch.setenv("GRPOFLOW_SANDBOX", "off")
    assert main(["check", str(project.recipe), "output=other", *settings]) == 0


@pytest.mark.long
@pytest.mark.ray
@pytest.mark.parametrize("example", ["agents_sdk", "short_memory"])
def test_an_example_agent_raises_its_held_out_reward(tmp_path, example):
    run = grpoflow.train(REPOSITORY / "examples" / example / "recipe.yaml", {"output": str(tmp_path / "run")})
    before, after = run.metrics["eval/reward"].drop_null().to_pylist()
    print(f"{example}: from {before:.2f} to {after:.2f}")
    assert after > before + 0.15
