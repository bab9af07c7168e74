"""Groups go from the engines to the scorers and the trainers one wave at a time, in real processes.

A tool holds one episode up until something else has happened. Without the overlap, it would wait in vain.
"""

import os
import signal

import pytest

from checkpoints.journal.journal import Journal
from grpo.errors import Damaged, EnvironmentFailed, RewardFailed
from tests.flows.test_many_workers import STALE, kill
from tests.flows.test_resume import APART, interrupt, undisturbed

pytestmark = pytest.mark.slow

FOUR_ENGINES = APART, "generator={workers: 4, max_batch: 4}", "rollout.prompts=12", "data.eval=null"
GATE = """
import pathlib, time

HERE = pathlib.Path(__file__).parent


class Gate:
    \"""Its first step in a row with `until` waits for that file.\"""

    def reset(self, until=None):
        self.until = until
        return ""

    def step(self, action):
        deadline = time.monotonic() + 20
        while self.until and not (HERE / self.until).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return "", float(not self.until or (HERE / self.until).exists()), True
"""


def gated(project, rows):
    (project.path / "gate.py").write_text(GATE)
    project.write_rows("train.jsonl", [{"prompt": f"Row {at}.", "until": until} for at, until in enumerate(rows)])
    return f"environment={project.path}/gate.py:Gate", f"rollout={{prompts: {len(rows)}, group: 2}}", "data.eval=null"


def pids(project):
    return {(worker.role, worker.rank): worker.pid for worker in project.folder.require_record().workers}


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_dead_engine_costs_only_its_unfinished_groups(project, forked, monkeypatch, staleness):
    settings = *FOUR_ENGINES, f"rollout.staleness={staleness}"
    expected, committed, seen, add_commit = undisturbed(project, *settings), [], [], Journal.add_commit

    def recorded(journal, step, groups, *rest):
        committed.extend(group.summary.id for group in groups)
        add_commit(journal, step, groups, *rest)

    def kill_the_engine_that_is_called():
        seen.append(pids(project))
        os.kill(seen[0]["generator", int(forked.called[0].split("-")[1])], signal.SIGKILL)

    monkeypatch.setattr(Journal, "add_commit", recorded)
    forked.calls.clear()
    forked.before("generate", kill_the_engine_that_is_called, call=12 + 11)  # The last wave but one of step 2.
    forked.before("begin_save", lambda: seen.append(pids(project)), call=2)
    project.flow(*settings)
    assert (project.weights(), project.learning()) == expected
    assert (len(committed), len(set(committed)), forked.calls.count("generate")) == (48, 48, 49)
    assert len(seen[0].items() - seen[1].items()) == 1, "only the engine that died has a new process"
    assert (len(project.events("fault")), forked.calls.count("start_trainer")) == (1, 1)


def test_a_group_is_scored_while_another_is_still_being_generated(project, forked):
    project.write_reward(
        "import pathlib\ndef letters(completion): pathlib.Path('%s').touch()" % (project.path / "scored")
    )
    project.flow(*gated(project, [None, "scored"]), APART, "generator.workers=2", "steps=1")
    assert project.learning()[0]["reward/environment"] == 1


def test_a_stale_run_generates_the_next_step_while_it_trains(project, forked):
    settings = *gated(project, [None, None]), *STALE, "steps=2", "checkpoint.every=1"
    (project.path / "gate.py").write_text(
        GATE.replace(
            "self.until = until", "self.until = 'run/rollouts/step-000001.parquet' * (HERE / 'ahead').exists()"
        )
    )
    forked.before("generate", (project.path / "ahead").touch, call=2)
    project.flow(*settings)  # Step 1 gets its file only once the flow has come to `train`.
    assert [line["reward/environment"] for line in project.learning()] == [1, 1]


def test_a_failed_reward_lets_generation_finish_and_leaves_the_step_to_look_at(project, forked):
    project.write_reward("def letters(completion): raise ValueError('not today')")
    with pytest.raises(RewardFailed, match="`score` at step 1 failed"):
        project.flow(*FOUR_ENGINES)
    assert len(project.folder.rollouts.read(1).groups) == 12 and project.folder.rollouts.path(1).exists()


def test_a_dead_scorer_costs_no_generation_and_a_dead_engine_in_a_refit_no_other_process(project, forked):
    expected, seen = undisturbed(project, *FOUR_ENGINES), []
    forked.calls.clear()
    forked.before("train", lambda: seen.append(pids(project)))
    forked.before("receive_weights", lambda: kill(project, "generator", 2), call=7)
    forked.before("score", lambda: kill(project, "scorer", 0), call=30)
    forked.before("begin_save", lambda: seen.append(pids(project)), call=2)
    project.flow(*FOUR_ENGINES)
    assert ((project.weights(), project.learning()), forked.calls.count("generate")) == (expected, 48)
    assert dict(seen[0].items() - seen[1].items()).keys() == {("generator", 2), ("scorer", 0)}


def test_an_interrupted_evaluation_goes_on_with_its_next_wave_and_gets_no_columns(project, inline, monkeypatch):
    project.write_rows("eval.jsonl", [{"prompt": f"And {n}?", "tests": "x" * 10**5} for n in range(12)])
    settings = "generator.max_batch=4", "steps=1"
    interrupt(project, inline, "generate", 3, *settings)
    (handouts,) = project.folder.evaluations.commits(0).glob("assignments-*")
    assert (len(project.folder.evaluations.entry(0).groups), handouts.stat().st_size < 10**5) == (4, True)
    inline.calls.clear()
    project.flow(*settings)
    assert inline.count("generate") == 2 + 3 + 3  # The other waves, a step's three groups, and the next evaluation.


def test_trainers_find_a_changed_byte_in_their_checkpoint_and_take_the_one_before(project, forked):
    settings = "trainer.workers=2", "checkpoint.every=1"
    expected = undisturbed(project, *settings)
    project.flow(*settings, "steps=3")
    file = project.folder.checkpoints.path(3) / "optimizer" / "__1_0.distcp"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    project.flow(*settings)
    assert project.weights() == expected[0]
    assert "optimizer/__1_0.distcp has changed" in project.events("set aside")[0]["message"]


def test_lost_episodes_count_for_the_whole_step_however_small_the_waves_are(project, inline):
    (project.path / "gate.py").write_text(
        "import os\nclass Gate:\n    def reset(self): return ''\n    def step(self, action): os._exit(7)"
    )
    with pytest.raises(EnvironmentFailed, match=r"over a tenth\. On .*, the environment's `step` ended its process"):
        project.flow(f"environment={project.path}/gate.py:Gate", "generator.max_batch=4", "data.eval=null")


def test_a_steps_file_is_not_replaced_while_trainers_read_it(project, inline):
    interrupt(project, inline, "score", 1, "data.eval=null")
    file, seen = project.folder.rollouts.path(1), []
    unscored = file.read_bytes()
    inline.before("train", lambda _: seen.append(file.read_bytes()), call=1)
    inline.before("receive_weights", lambda _: seen.append(file.read_bytes()), call=1)
    project.flow("data.eval=null", APART)
    assert seen == [unscored, unscored] != [file.read_bytes()] * 2


def test_a_bounded_journal_still_replays(project, inline):
    settings = "steps=6", "journal.max_gigabytes=1e-9", "checkpoint.keep=1"
    expected = undisturbed(project, "steps=6")
    interrupt(project, inline, "train", 6, *settings)
    assert project.folder.rollouts.steps() == [5, 6]
    inline.calls.clear()
    project.flow(*settings)
    assert ((project.weights(), project.learning()), inline.count("generate")) == (expected, 1)


def test_a_commit_that_a_trainer_finds_damaged_is_the_only_one_generated_again(project, inline):
    settings = "generator.max_batch=4", "data.eval=null"
    expected = undisturbed(project, *settings)

    def damage(_):
        file = min(project.folder.rollouts.commits(2).glob("*.parquet"))
        file.write_bytes(file.read_bytes().replace(b"Say", b"Sax"))

    inline.before("compact", damage, call=2)
    with pytest.raises(Damaged, match="SHA-256 is not the recorded one"):
        project.flow(*settings)
    inline.calls.clear()
    project.flow(*settings)
    assert ((project.weights(), project.learning()), inline.count("generate")) == (expected, 1 + 3 + 3)
    assert "Its groups are generated again" in project.events("warning")[-1]["message"]
