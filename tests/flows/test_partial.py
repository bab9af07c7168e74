"""Partial rollouts and deep staleness in the real flow."""

import os
import random
import signal
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from checkpoints.journal.journal import Journal
from checkpoints.run_folder import RunFolder
from gpu.generators import engine, partial_dispatch
from gpu.generators.torch_generator import TorchGenerator
from grpo.errors import UnsoundStep
from grpo.planning.plan import Plan
from tests.flows.test_many_workers import VLLM, kill
from tests.flows.test_resume import APART, DEMANDING, interrupt, undisturbed
from tests.support.inline_cluster import Killed
from tests.support.needs import long

pytestmark = pytest.mark.slow

# At the usual rate, one update moves a random model further than old tokens may be off.
GENTLE = "optimizer.lr=2e-4"
PARTIAL = "rollout={staleness: 2, partial: true, max_new_tokens: 60}", GENTLE
QUICK = "data.eval=null", "publish.enabled=false"
GAME = """
import os, pathlib, random

HERE = pathlib.Path(__file__).parent


def note(what):
    with (HERE / "calls").open("a") as file:
        file.write(f"{what}\\n")


class Game:
    def reset(self, seed):
        self.seed, self.total = seed, 0
        return f"Start at {random.randrange(1000)}."

    def step(self, action):
        note(f"{self.seed} {self.total} {random.random()}")
        self.total += len(action) + 1
        return f"Now {self.total}{SALT}.", len(action) / 8, random.random() < 0.25
"""


def game(project, salt="''"):
    (project.path / "game.py").write_text(GAME.replace("SALT", salt))
    turns = "turns={max_reply_tokens: 6, max: 8}"
    return f"environment={project.path}/game.py:Game", turns, "rollout.max_new_tokens=400"


def batches(project, output="run"):
    journal = RunFolder(project.path / output).rollouts
    return {step: journal.read(step).groups for step in journal.steps()}


def require_a_sound_run(project, steps=6, staleness=2, prompts=3):
    """Returns how many completions have tokens of several versions."""
    found = batches(project)
    ids = sorted(group.id for groups in found.values() for group in groups)
    assert ids == [(step, 0, slot) for step in range(1, steps + 1) for slot in range(prompts)]
    assert {len(groups) for groups in found.values()} == {prompts}
    completions = [(step, c) for step, groups in found.items() for group in groups for c in group.completions]
    for step, completion in completions:
        assert step - 1 - staleness <= completion.versions[0] <= completion.versions[-1] <= step - 1
        assert (np.diff(completion.versions) >= 0).all()
    assert all(line.get("logprob_error/fresh", 1) < 1.001 for line in project.learning())
    assert not project.folder.rollouts.backlog.folder.exists()
    return sum(c.versions[0] < c.versions[-1] for _, c in completions)


def test_a_step_takes_the_groups_that_finish_first_and_the_others_go_on(project, inline):
    project.flow(*PARTIAL, "steps=6")
    assert require_a_sound_run(project) > 3
    assert any(group.id.step > step for step, groups in batches(project).items() for group in groups)
    lines = project.folder.metrics.read()[1:]
    assert max(line["age/max"] for line in lines) == 2 and sum("logprob_error/fresh" in line for line in lines) > 2
    assert all(0.5 < line["effective_sample_size"] <= 1 for line in lines)
    project.flow("rollout.max_new_tokens=60", "steps=6", *QUICK, output="whole")
    whole = RunFolder(project.path / "whole").metrics.read()
    ours, theirs = (np.mean([line.get("time/decode_occupancy", 1) for line in own[:4]]) for own in (lines, whole))
    assert theirs + 0.2 < ours <= 1


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("recurrent", ()),
        ("moe", ("rollout.router_replay=true",)),
        ("moe", (*VLLM, "rollout.router_replay=true")),
        long("llama", (*VLLM, "trainer.workers=2", "generator.tensor_parallel=2")),
    ],
    ids=["torch by rows", "torch, experts", "vllm, experts", "vllm in two parts"],
)
def test_every_generator_pauses_and_has_parity_on_fresh_tokens(project, forked, tiny, kind, settings):
    project.flow(*PARTIAL, "steps=4", f"model.name={tiny(kind)}", *QUICK, *settings)
    assert require_a_sound_run(project, steps=4) > 0
    assert any("logprob_error/fresh" in line for line in project.learning())
    assert not project.events("fault")


def test_old_tokens_do_not_hide_a_fault_in_the_fresh_ones(project, inline, monkeypatch):
    stream = TorchGenerator.stream

    def slightly_off(generator, sampling, stop_ids):
        return stream(generator, replace(sampling, temperature=1.05) if inline.count("train") else sampling, stop_ids)

    monkeypatch.setattr(TorchGenerator, "stream", slightly_off)
    with pytest.raises(UnsoundStep, match=r"`train` at step 2 failed.*the limit is 0\.01\."):
        project.flow(*PARTIAL, *QUICK)
    assert project.folder.rollouts.steps() == [1] and not project.folder.rollouts.backlog.folder.exists()


def test_a_colocated_run_ends_bit_for_bit_wherever_it_is_killed(project, inline, monkeypatch):
    settings = *DEMANDING, *PARTIAL
    expected, add_commit, commits = undisturbed(project, *settings), Journal.add_commit, Counter()

    def killed_between_two_ledger_lines(journal, *arguments):
        commits.update([journal.folder.name])
        if journal.folder.name == "rollouts" and commits["rollouts"] in (2, 9):
            raise Killed
        add_commit(journal, *arguments)

    monkeypatch.setattr(Journal, "add_commit", killed_between_two_ledger_lines)
    for method, call in ("generate", 7), ("save_unfinished", 2), ("train", 4), ("begin_save", 1):
        inline.kill_flow(method, call=call)
    inline.kill_worker("generate", call=20)
    inline.kill_worker("save_unfinished", call=4)
    for _ in range(6):
        with pytest.raises(Killed):
            project.flow(*settings)
    project.flow(*settings)
    assert (project.weights(), project.learning(), project.events("set aside")) == (*expected, [])


def test_two_colocated_engines_end_bit_for_bit_after_one_has_died(project, forked):
    settings = *PARTIAL, "steps=4", "trainer.workers=2", "data.eval=null"
    expected = undisturbed(project, *settings)
    forked.before("generate", lambda: kill(project, "generator", 1), call=12)
    forked.before("save_unfinished", lambda: kill(project, "generator", 0), call=3)
    project.flow(*settings)
    assert (project.weights(), project.learning(), len(project.events("fault"))) == (*expected, 2)


def test_with_engines_apart_kills_lose_no_prompt_and_a_replay_gives_the_same_weights(project, forked, monkeypatch):
    monkeypatch.setattr(partial_dispatch, "_SECONDS_BETWEEN_SAVES", 0)
    settings = *PARTIAL, APART, "generator.workers=2", "steps=6", "checkpoint.every=100", "data.eval=null"
    rng = random.Random(0)
    for method, role in ("generate", "generator"), ("save_unfinished", "generator"), ("train", "trainer"):
        forked.before(method, lambda role=role: kill(project, role, 0), call=rng.randint(2, 5))
    forked.before("train", lambda: os.kill(os.getpid(), signal.SIGINT), call=7)
    with pytest.raises(KeyboardInterrupt):
        project.flow(*settings)
    project.flow(*settings)
    require_a_sound_run(project)
    weights, generated = project.weights(), forked.calls.count("generate")
    project.folder.checkpoints.keep_only(set())
    project.folder.write_record(project.folder.require_record().model_copy(update={"state": "failed"}))
    (project.folder.path / "model" / "model.safetensors").unlink()
    project.flow(*settings)
    assert (project.weights(), forked.calls.count("generate")) == (weights, generated)


def test_colocated_engines_out_of_lockstep_as_on_a_gpu_lose_no_prompt_to_kills(project, inline, monkeypatch):
    monkeypatch.setattr(Plan, "in_lockstep", False)
    inline.kill_worker("generate", call=9)
    inline.kill_worker("save_unfinished", call=2)
    interrupt(project, inline, "save_unfinished", 3, *PARTIAL, "steps=6", *QUICK)
    project.flow(*PARTIAL, "steps=6", *QUICK)
    assert require_a_sound_run(project) > 0 and len(project.events("fault")) == 2


def test_tokens_in_flight_are_saved_and_go_on_after_a_kill(project, inline, monkeypatch):
    monkeypatch.setattr(partial_dispatch, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(engine, "_STEPS_A_POLL", 2)
    interrupt(project, inline, "generate", 4, *PARTIAL, APART, "steps=6", *QUICK)
    backlog = project.folder.rollouts.backlog
    saved = [engine.read_snapshot(backlog.folder, one) for one in backlog.read().snapshots.values()]
    begun = {(g.id, copy): log.begun.ids for g in saved for copy, log in enumerate(g.episodes) if len(log.begun.ids)}
    assert len(begun) > 4
    # With the usual seeds, starting over would draw the same tokens.
    monkeypatch.setattr("tasks.batches.sampling_seed", lambda *_: 7)
    project.flow(*PARTIAL, APART, "steps=6", *QUICK)
    ended = {group.id: group for groups in batches(project).values() for group in groups}
    for (group, copy), ids in begun.items():
        np.testing.assert_array_equal(ended[group].completions[copy].ids[: len(ids)], ids)


def test_episodes_keep_their_processes_over_refits_and_are_restored_after_a_kill(project, inline):
    settings = *PARTIAL, "steps=4", "data.eval=null", *game(project)
    project.flow(*settings, output="undisturbed")
    calls = (project.path / "calls").read_text().splitlines()
    assert len(calls) == len(set(calls)) > 100
    interrupt(project, inline, "train", 2, *settings)
    project.flow(*settings)
    assert (project.weights(), project.learning()) == (project.weights("undisturbed"), project.learning("undisturbed"))
    assert require_a_sound_run(project, steps=4) > 3


def test_an_episode_whose_state_cannot_be_restored_starts_again_alone(project, inline):
    settings = *PARTIAL, "steps=3", *QUICK, *game(project, salt="os.getpid()")
    interrupt(project, inline, "train", 1, *settings)
    backlog = project.folder.rollouts.backlog
    saved = [engine.read_snapshot(backlog.folder, one) for one in backlog.read().snapshots.values()]
    project.flow(*settings)
    ended, seen = {group.id: group for groups in batches(project).values() for group in groups}, set()
    for group in saved:
        for log, completion in zip(group.episodes, ended[group.id].completions, strict=True):
            assert completion.episode.ending != "lost"
            if log.answers:
                assert (completion.versions[0] == 0) == log.is_closed or log.answers[-1].is_done
                seen.add(log.is_closed)
    assert seen == {True, False}


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_a_task_whose_right_answers_are_the_long_ones_is_learned_as_well(project, inline):
    """By the mean of three seeds. A single run's result moves by up to a tenth with the seed, or the CPU's rounding."""
    project.write_reward("def letters(completion, completion_ids): return float(len(completion_ids) >= 20)")
    settings = "steps=160", "rollout={prompts: 4, group: 8, max_new_tokens: 60}", "optimizer.lr=4e-4"
    settings += "evaluate={every: 160, samples: 64, temperature: 1}", "checkpoint.every=160", "publish.enabled=false"
    means = {}
    for mode, own in {"whole": (), "partial": ("rollout={staleness: 4, partial: true}",)}.items():
        runs = [project.flow(*settings, *own, f"seed={seed}", output=f"{mode}-{seed}") for seed in range(3)]
        print(mode, [run.evaluations for run in runs])
        assert all(run.evaluations[0] < 0.3 for run in runs)
        means[mode] = fmean(run.evaluations[160] for run in runs)
    assert means["partial"] > max(0.8, means["whole"] - 0.1)
    assert max(line["age/max"] for line in project.learning("partial-0")[1:]) > 1


def test_a_damaged_backlog_costs_only_its_tokens(project, inline):
    interrupt(project, inline, "train", 2, *PARTIAL, "steps=6", *QUICK)
    for file in project.folder.rollouts.backlog.folder.glob("*.parquet"):
        file.write_bytes(file.read_bytes()[:-9])
    project.flow(*PARTIAL, "steps=6", *QUICK)
    require_a_sound_run(project)
    assert "is damaged" in project.events("set aside")[0]["message"]


@pytest.mark.long
def test_a_branch_and_a_longer_run_go_on_with_the_prompts_that_are_left(project, inline):
    project.flow(*PARTIAL, "steps=6", "checkpoint={every: 1, keep: 6}", *QUICK, output="trunk")
    trunk = batches(project, "trunk")
    at = next(step for step in trunk if any(group.id.step > step for group in trunk[step]))
    settings = *PARTIAL, f"branch_from={RunFolder(project.path / 'trunk').checkpoints.path(at)}", *QUICK
    project.flow(*settings, "steps=6")
    project.flow(*settings, "steps=8")
    steps = {step: trunk[step] for step in range(1, at + 1)} | batches(project)
    assert sorted(g.id for groups in steps.values() for g in groups) == [
        (n, 0, s) for n in range(1, 9) for s in range(3)
    ]


def test_an_engine_with_continuous_batching_samples_several_steps_at_once(project, inline, monkeypatch):
    monkeypatch.setattr(Plan, "decodes_in_waves", False)
    project.flow(APART, GENTLE, "rollout.staleness=3", "steps=5", "checkpoint.every=9", *QUICK)
    require_a_sound_run(project, steps=5, staleness=3)
    assert all(group.id.step == step for step, groups in batches(project).items() for group in groups)
    assert inline.count("generate") == 2


def test_deep_staleness_refits_seldom_and_resumes_exactly(project, inline):
    settings = APART, GENTLE, "rollout.staleness=3", "steps=9", "checkpoint.every=7", "data.eval=null"
    expected = undisturbed(project, *settings)
    for method, call in ("generate", 6), ("train", 5), ("begin_save", 1):
        interrupt(project, inline, method, call, *settings)
    project.flow(*settings)
    assert (project.weights(), project.learning(), project.events("set aside")) == (*expected, [])
    versions = [
        {int(v) for g in groups for c in g.completions for v in c.versions} for groups in batches(project).values()
    ]
    assert versions == [{0}, {0}, {0}, {0}, {3}, {3}, {3}, {6}, {7}]
